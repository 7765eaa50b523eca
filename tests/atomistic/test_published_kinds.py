"""Attention, ZBL, dpa4c and the graphs of every descriptor, against what DeePMD-kit computed from the same files."""

import dataclasses

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation
from scipy.special import eval_legendre

from gradlib import atomistic
from gradlib.atomistic import formats
from gradlib.atomistic._api.loading import from_tree, to_tree
from gradlib.atomistic._model import tables
from gradlib.atomistic._model.harmonics import coupling, solid_harmonics
from tests.atomistic.formats.model_files import BEYOND_ORACLE, MODELS, assert_model_gives_reference, references
from tests.atomistic.test_reference_values import assert_close
from tests.atomistic.trees import without_source
from tests.quick import slow_unless

pytestmark = [pytest.mark.usefixtures("quick_compilation"), pytest.mark.filterwarnings("error")]

ONE_OF_EACH = ["attention.pth", "attention_concat.pth", "zbl.pth", "expt_dpa4c.pt", "v3_compressed_atten_v2.pb.gz"]
DISTINCT = [name for name in BEYOND_ORACLE if f"{name}h" not in BEYOND_ORACLE]  # a checkpoint gives its .pth's tree


def roomy(name):
    return references(name)["roomy"][0]


def tolerance(name):
    # In the first, a direction is so near the cutoff that DeePMD-kit's switch has lost digits. In the second, forces
    # cancel to 3e-3 eV/Å, of which rounding is a larger share.
    ill_conditioned = {"v3_atten_concat.pb.gz": 1e-10, "v3_compressed_one_side.pb.gz": 1e-11}
    return 2e-5 if "float32" in name else ill_conditioned.get(name, 1e-12)


@pytest.mark.parametrize("name", slow_unless(["v3_atten_smooth.pb.gz", "zbl.pth"], DISTINCT))
def test_a_file_gives_deepmds_values(name):
    assert_model_gives_reference(atomistic.load(MODELS / name), name, tolerance(name))


@pytest.mark.parametrize("name", BEYOND_ORACLE)
def test_a_tree_keeps_every_number_and_option(name):
    model = atomistic.load(MODELS / name)
    assert np.array_equal(from_tree(to_tree(model)).core.source_key, model.core.source_key)
    for each in model, without_source(model):
        again = from_tree(to_tree(each))
        assert jax.tree.structure(again) == jax.tree.structure(model)
        for ours, theirs in zip(*(jax.tree.leaves(without_source(m)) for m in (again, model)), strict=True):
            np.testing.assert_array_equal(ours, theirs)


@pytest.mark.slow
@pytest.mark.parametrize("name", slow_unless(["zbl.pth"], ONE_OF_EACH))
def test_tables_give_deepmds_forces_and_are_saved(name):
    model, (inputs, expected) = atomistic.load(MODELS / name).tabulated(), references(name)["roomy"]
    assert_close(model.evaluate(**inputs).forces, expected["forces"], 1e-6)
    again = from_tree(to_tree(model))
    assert again.tables.keys() == model.tables.keys() != set()
    assert_close(again.evaluate(**inputs).forces, expected["forces"], 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_hessians_are_differences_of_forces(name):
    model, inputs = atomistic.load(MODELS / name), roomy(name)
    direction, h = np.random.default_rng(0).normal(size=(12, 3)), 1e-5
    ahead, behind = (model.evaluate(**inputs | {"positions": inputs["positions"] + s * direction}) for s in (h, -h))
    assert_close(model.hessian(**inputs) @ direction.ravel(), (behind.forces - ahead.forces).ravel() / (2 * h), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_the_pure_energy_has_gradients_in_the_positions_and_in_every_weight(name):
    model, (inputs, expected) = atomistic.load(MODELS / name).tabulated(), references(name)["roomy"]
    neighbors = model.neighbors(**inputs, skin=1.0)

    @jax.jit
    @jax.value_and_grad
    def energy(arguments):
        return model.with_parameters(arguments[0]).energy(arguments[1], inputs["cell"], neighbors)

    value, (by_weight, by_position) = energy((model.parameters, inputs["positions"]))
    assert value == pytest.approx(expected["energy"], abs=1e-7)
    assert_close(-by_position, expected["forces"], 1e-6)
    rng, (weights, structure), h = np.random.default_rng(0), jax.tree.flatten(model.parameters), 1e-5
    for i, gradient in enumerate(jax.tree.leaves(by_weight)):
        step = rng.normal(size=gradient.shape)
        moved = ([w + s * step if j == i else w for j, w in enumerate(weights)] for s in (h, -h))
        ahead, behind = (energy((structure.unflatten(each), inputs["positions"]))[0] for each in moved)
        assert np.vdot(gradient, step) == pytest.approx(float(ahead - behind) / (2 * h), rel=1e-5, abs=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["attention_concat.pth", "expt_dpa4c.pt"])
def test_float32_has_finite_hessians_of_a_neighbour_at_the_cutoff(name):
    exact, rough = (atomistic.load(MODELS / name, dtype) for dtype in ("float64", "float32"))
    structure = [[0, 0, 0], [1.6, 0.3, 0], [0, 0, exact.rcut - 1e-3], [30, 0, 0]], [0, 1, 1, 0]
    assert_close(rough.hessian(*structure), exact.hessian(*structure), 2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ONE_OF_EACH[2:])
def test_an_ensemble_has_its_members_energies(name):
    first, inputs = atomistic.load(MODELS / name).tabulated(), roomy(name)
    models = [first, first.with_parameters(jax.tree.map(lambda w: 1.01 * w, first.parameters))]
    neighbors, ensemble = first.neighbors(**inputs), atomistic.stack(models)
    energies = jax.vmap(lambda model: model.energy(inputs["positions"], inputs["cell"], neighbors))(ensemble)
    np.testing.assert_allclose(energies, [model.evaluate(**inputs).energy for model in models], rtol=1e-8)


@pytest.mark.slow
def test_a_network_that_is_a_curve_for_too_many_pairs_stays_a_network(monkeypatch):
    monkeypatch.setattr(tables, "_MOST_PAIR_CURVES", 3)
    model = atomistic.load(MODELS / "attention_concat.pth").tabulated()
    assert (model.is_tabulated, model.tables, model.table_order) == (True, {}, None)
    again = from_tree(to_tree(model.with_parameters(model.parameters)))
    assert again.is_tabulated
    assert_close(
        again.evaluate(**roomy("attention_concat")).forces, references("attention_concat")["roomy"][1]["forces"], 1e-12
    )


def test_a_table_of_pairs_of_types_that_left_its_networks_is_not_saved():
    model = atomistic.load(MODELS / "expt_dpa4c.pt").tabulated()
    torn = dataclasses.replace(part := model.core.parts[0], type_pair_table=1.001 * part.type_pair_table)
    with pytest.raises(ValueError, match="tables are not those of its networks"):
        to_tree(atomistic.Potential(dataclasses.replace(model.core, parts=(torn,))))


def test_atoms_closer_than_a_pair_table_reaches_give_no_number():
    tree = formats.read_model(MODELS / "zbl.pth")
    tree["model"]["models"][1]["tab"]["@variables"]["tab_info"][0] = 1.9
    model, inputs = from_tree(tree), roomy("zbl")
    for function in model.evaluate, model.hessian:
        with pytest.raises(ValueError, match=r"closer than 1\.9 Å, where the model's pair table starts"):
            function(**inputs)


@pytest.mark.parametrize(
    ("name", "path", "value", "cause"),
    [
        ("attention.pth", "descriptor attn_mask", True, "attn_mask"),
        ("attention.pth", "descriptor attention_layers attention_layers 1 attention_layer num_heads", 2, "num_heads"),
        ("attention.pth", "descriptor attn_layer", 3, "3 layers"),
        ("attention_concat.pth", "descriptor lmax", 5, "lmax must be from 1 to 4"),
        ("attention_concat.pth", "descriptor @variables davg", np.tile([0.1, 0, 0, 0], (2, 28, 1)), "atoms' order"),
        ("se_e3_tebd.pth", "descriptor tebd_input_mode", "concat", "tebd_input_mode"),
        ("expt_dpa4c.pt", "descriptor n_blocks", 2, "n_blocks"),
        ("expt_dpa4c.pt", "descriptor use_spin", [True, False], "use_spin"),
        ("expt_dpa4c.pt", "descriptor channels", 12, "channels must be one of"),
        ("expt_dpa4c.pt", "descriptor radial_modes", 2, "radial_mode_head"),
        ("zbl.pth", "models 0 @variables out_bias", np.ones((1, 2, 1)), r"models\[0\].*out_bias must be zero"),
        ("zbl.pth", "models 1 pair_exclude_types", [[0, 1]], "pair_exclude_types"),
        ("zbl.pth", "models 1 rcut", 3.0, "rcut = 3.0"),
        ("zbl.pth", "models 1 sel", 5, "sel = 5"),
        ("zbl.pth", "sw_rmax", 0.1, "above sw_rmin"),
        ("zbl.pth", "type", "linear", "'linear'"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(name, path, value, cause):
    tree = formats.read_model(MODELS / name)
    *keys, last = (int(key) if key.isdigit() else key for key in ["model", *path.split()])
    node = tree
    for key in keys:
        node = node[key]
    node[last] = value
    with pytest.raises(ValueError, match=cause):
        from_tree(tree)


@given(st.integers(0, 2**32))
def test_harmonics_obey_the_addition_theorem_and_couple_to_invariants(seed):
    rng = np.random.default_rng(seed)
    a, b, _ = vectors = rng.normal(size=(3, 3))
    lengths = np.linalg.norm(a) * np.linalg.norm(b)
    for degree, (first, second) in enumerate(zip(solid_harmonics(a, 4), solid_harmonics(b, 4)), 1):
        want = lengths**degree * eval_legendre(degree, a @ b / lengths)
        assert np.dot(first, second) == pytest.approx(want, abs=1e-12 * lengths**degree)
    for degrees in (1, 1, 2), (1, 3, 4), (4, 4, 4):
        found = [
            np.einsum("ijk,i,j,k", coupling(degrees), *(solid_harmonics(v, 4)[n - 1] for v, n in zip(each, degrees)))
            for each in (vectors, Rotation.random(rng=rng).apply(vectors))
        ]
        assert found[0] == pytest.approx(found[1], rel=1e-8, abs=1e-12)
        assert found[0] != 0
