"""What `save` writes means the same to the oracle, to `load` and to DeePMD-kit."""

import warnings
from pathlib import Path

import jax
import numpy as np
import pytest

from gradlib import atomistic
from gradlib.atomistic import formats
from gradlib.atomistic._api.loading import from_tree, to_tree
from tests.atomistic import oracle
from tests.atomistic.test_descriptors import MODELS
from tests.atomistic.test_reading import edited, places
from tests.atomistic.trees import model_tree, random_structure, without_source

pytestmark = [pytest.mark.usefixtures("quick_compilation"), pytest.mark.filterwarnings("ignore:a TensorFlow graph")]

VERSION_1 = Path(__file__).parents[1] / "data" / "potential_v1.dp"
"""`from_tree(model_tree(type_one_side=True)).tabulated(1e-5, 0.6).save(...)`, as format version 1 wrote it."""


def assert_same_leaves(a, b, tolerance=0):
    assert jax.tree.structure(a) == jax.tree.structure(b)
    for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b)):
        np.testing.assert_allclose(x, y, rtol=0, atol=tolerance)


@pytest.mark.parametrize("options", MODELS.values(), ids=MODELS)
def test_the_written_tree_keeps_every_key_and_every_value(options):
    tree = model_tree(**options) | {"model_def_script": {"descriptor": {"seed": 7}, "fitting_net": {}}, "note": "é"}
    written = to_tree(from_tree(tree))
    assert set(places(tree)) <= set(places(written))
    assert (written["note"], written["model_def_script"]["descriptor"]) == ("é", {"seed": 7})
    assert (written["model"]["@variables"]["out_std"] == 1).all()
    inputs = {"fparam": [0.1, 0.2], "aparam": np.ones((7, 1))} if tree["model"]["fitting"]["numb_aparam"] else {}
    energies = [oracle.atomic_energies(t, *random_structure(), **inputs) for t in (tree, written)]
    np.testing.assert_array_equal(*energies)


@pytest.mark.parametrize("name", ["model.dp", "model.yaml"])
def test_new_weights_are_what_is_saved(tmp_path, name):
    model = from_tree(model_tree("se_atten_v2"))
    model = model.with_parameters(jax.tree.map(lambda w: np.asarray(w) + 0.25, model.parameters))
    model.save(tmp_path / name)
    assert_same_leaves(atomistic.load(tmp_path / name), model)


def test_float32_keeps_the_offsets_exact_and_says_its_precision():
    tree = model_tree()
    for network in tree["model"]["fitting"]["nets"]["networks"]:
        network["layers"][-1]["@variables"]["b"] += -1234.56789
    with jax.enable_x64(False):
        written = to_tree(from_tree(tree, dtype="float32"))
    offsets = [from_tree(t, dtype="float64").core.offsets() for t in (tree, written)]
    np.testing.assert_allclose(*offsets, rtol=1e-15)
    assert written["model"]["descriptor"]["embeddings"]["networks"][0]["layers"][0]["precision"] == "float32"
    assert written["model_def_script"]["fitting_net"]["precision"] == "float32"


@pytest.mark.slow
def test_float64_weights_that_were_read_with_x64_off_are_saved_unrounded(tmp_path):
    tree = model_tree("se_r", neuron=[2])
    for network in tree["model"]["fitting"]["nets"]["networks"]:
        network["layers"][-1]["@variables"]["b"] += -1234.56789
    with jax.enable_x64(False), pytest.warns(UserWarning, match="read as float32"):
        model = jax.jit(lambda model: model)(from_tree(tree))
    with jax.enable_x64(False):
        model.tabulated().save(tmp_path / "same.dp")
        parameters = jax.tree.map(np.array, model.parameters)
        parameters["fitting"][-1]["b"] += 1
        model.with_parameters(parameters).save(tmp_path / "changed.dp")
    same, changed, exact = (
        atomistic.load(tmp_path / "same.dp"),
        atomistic.load(tmp_path / "changed.dp"),
        from_tree(tree),
    )
    assert same.is_tabulated
    assert_same_leaves(without_source(same.dense()), without_source(exact))
    assert_same_leaves(changed.parameters["descriptor"], exact.parameters["descriptor"])
    np.testing.assert_allclose(changed.core.offsets(), exact.core.offsets() + 1, rtol=1e-14)


@pytest.mark.slow
def test_tables_of_order_3_are_saved_as_version_2_and_give_the_networks_third_derivatives(tmp_path):
    model = atomistic.load(VERSION_1.with_name("potential_v2.dp"))
    model.with_parameters(model.parameters).tabulated(1e-6).save(tmp_path / "again.yaml")
    assert formats.read_model(tmp_path / "again.yaml")["gradlib"]["format_version"] == 2
    assert {table.order for table in atomistic.load(tmp_path / "again.yaml").tables.values()} == {3}
    positions, types, cell = random_structure(3, types=1)
    neighbors = model.neighbors(positions, types, cell)

    @jax.jit
    def third(model):
        return jax.jacfwd(jax.jacfwd(jax.jacfwd(lambda t: model.energy(positions + t * np.eye(3), cell, neighbors))))(
            0.0
        )

    np.testing.assert_allclose(third(model), third(model.dense()), rtol=1e-6)


def test_tables_come_back_from_their_knots_and_version_1_stays_readable(tmp_path):
    tree = model_tree(type_one_side=True)
    fast = from_tree(tree).tabulated(1e-5, 0.6)
    fast.save(tmp_path / "fast.dp")
    loaded, first = (
        [(table.knots, table.coefficients, table.error) for table in model.tables.values()]
        for model in (atomistic.load(tmp_path / "fast.dp"), fast)
    )
    assert_same_leaves(loaded, first, 1e-6)

    old = atomistic.load(VERSION_1)
    assert float(old.min_distance) == 0.6
    assert all(max(table.error) < 1e-5 for table in old.tables.values())
    saved = formats.read_model(VERSION_1)
    assert saved["gradlib"]["format_version"] == 1
    structure = random_structure()
    np.testing.assert_allclose(old.evaluate(*structure).atomic_energy, oracle.atomic_energies(saved, *structure), 1e-8)

    for change, message in (np.fliplr, "increasing"), (lambda k: k / 2, "cover"), (lambda k: k[:1], "shape"):
        with pytest.raises(ValueError, match=f"knots_0 must be .*{message}"):
            from_tree(edited(to_tree(fast), "gradlib.@variables.knots_0", change))
    with pytest.raises(ValueError, match="limits of 65536 rows"):
        from_tree(edited(to_tree(fast), "gradlib.@variables.knots_0", np.tile(np.linspace(-1, 9, 70_000), (2, 1))))


def test_deepmds_own_tables_are_dropped_since_new_weights_would_leave_them_stale():
    tree = model_tree(**{"@version": 3, "compress": {"@variables": {"compress_data": [np.zeros((2, 24))]}}})
    descriptor = to_tree(from_tree(tree))["model"]["descriptor"]
    assert (descriptor["@version"], "compress" in descriptor) == (2, False)


def test_saving_warns_where_a_converted_graph_would_differ(tmp_path):
    with pytest.warns(UserWarning, match="TensorFlow graph converted from.*layer 1"):
        from_tree(model_tree(fitting={"neuron": [3, 6]})).save(tmp_path / "doubling.dp")
    with warnings.catch_warnings(action="default", record=True) as caught:  # the filter that users have
        from_tree(model_tree(fitting={"neuron": [3, 6]})).save(tmp_path / "doubling.dp")
    assert len(caught) == 1
    with warnings.catch_warnings(action="error"):
        from_tree(model_tree()).save(tmp_path / "plain.dp")
        atomistic.load(tmp_path / "plain.dp")
        from_tree(model_tree("se_e3_tebd", fitting={"neuron": [3, 6]})).save(tmp_path / "no_graph_has_this.dp")


def test_a_frozen_graph_keeps_its_rules_and_is_marked_where_deepmd_lacks_them(tmp_path):
    rules = {"gradlib": {"format_version": 1, "rules": "tensorflow"}}
    two_sided = model_tree(exclude_types=[[0, 0]]) | rules
    from_tree(two_sided).save(tmp_path / "model.dp")
    assert "exclude_types" in formats.read_model(tmp_path / "model.dp")["gradlib"]["only"]

    for layer in two_sided["model"]["descriptor"]["embeddings"]["networks"][0]["layers"]:
        layer["@variables"] |= {key: 0 * layer["@variables"][key] for key in "wb"}
        layer["resnet"] = True
    for network in two_sided["model"]["descriptor"]["embeddings"]["networks"]:
        network["layers"][0]["resnet"] = False
    written = to_tree(from_tree(two_sided))
    assert from_tree(written).core.parts[0].settings.tensorflow_rules
    del written["gradlib"]
    np.testing.assert_array_equal(*(oracle.atomic_energies(t, *random_structure()) for t in (two_sided, written)))


def test_a_diverged_model_does_not_overwrite_a_good_file(tmp_path):
    model = from_tree(model_tree())
    model.save(tmp_path / "model.dp")
    before = (tmp_path / "model.dp").read_bytes()
    with pytest.raises(ValueError, match="finite"):
        model.with_parameters(jax.tree.map(lambda w: np.nan * np.asarray(w), model.parameters)).save(
            tmp_path / "model.dp"
        )
    assert (tmp_path / "model.dp").read_bytes() == before


@pytest.mark.parametrize("options", MODELS.values(), ids=MODELS)
def test_a_model_whose_source_is_not_known_saves_the_same_numbers(options):
    tree = model_tree(**options)
    written = to_tree(without_source(from_tree(tree)))
    inputs = {"fparam": [0.1, 0.2], "aparam": np.ones((7, 1))} if tree["model"]["fitting"]["numb_aparam"] else {}
    np.testing.assert_array_equal(*(oracle.atomic_energies(t, *random_structure(), **inputs) for t in (tree, written)))
    assert_same_leaves(*(without_source(from_tree(each)) for each in (written, tree)))


def test_after_jit_a_model_saves_its_own_atom_ener_and_training_input():
    step, models = jax.jit(lambda model: model), []
    for energies, seed in ([-1.0, -2.0], 111), ([-3.0, -4.0], 222):
        script = {"descriptor": {}, "fitting_net": {"seed": seed, "atom_ener": energies}}
        models.append(from_tree(model_tree(fitting={"atom_ener": energies}) | {"model_def_script": script}))
    tree = to_tree([step(model) for model in models][1])
    script = tree["model_def_script"]["fitting_net"]
    assert tree["model"]["fitting"]["atom_ener"] == script["atom_ener"] == [-3, -4] and script["seed"] == 222
    assert to_tree(models[1].tabulated(1e-3))["model_def_script"]["fitting_net"]["seed"] == 222


def test_types_past_a_short_atom_ener_count_as_listed_as_they_do_in_deepmd():
    short, full = (model_tree(fitting={"atom_ener": energies}) for energies in ([-1.5], [-1.5, 0.0]))
    written = to_tree(from_tree(short))
    np.testing.assert_array_equal(*(oracle.atomic_energies(t, *random_structure()) for t in (full, written)))


def test_se_r_is_saved_as_one_sided_whatever_its_input_said():
    tree = model_tree("se_r")
    tree["model"]["descriptor"]["type_one_side"] = False
    assert to_tree(from_tree(tree))["model"]["descriptor"]["type_one_side"] is True


def test_tables_that_were_stepped_apart_from_their_networks_are_not_dropped_silently(tmp_path):
    fast = from_tree(model_tree("se_r")).tabulated(1e-4)
    stepped = jax.tree.map(lambda array: array * (1 + 1e-6 * (array.ndim == 4)), fast)
    with pytest.raises(ValueError, match=r"model\.with_parameters"):
        stepped.save(tmp_path / "model.dp")
    assert not list(tmp_path.iterdir())
    stepped.with_parameters(stepped.parameters).save(tmp_path / "model.dp")
    stepped.dense().save(tmp_path / "model.dp")
