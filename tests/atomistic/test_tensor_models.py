"""Dipoles and polarisabilities: against DeePMD-kit's values, against symmetry, and against finite differences."""

import pickle

import ase
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from gradlib import atomistic
from gradlib.atomistic import formats
from gradlib.atomistic._api.loading import from_tree
from tests.atomistic.formats.model_files import MODELS, EditedGraph, assert_refused, assert_same_tree
from tests.atomistic.tensors import TENSORS, assert_close, loaded, reference
from tests.atomistic.trees import model_tree, without_source
from tests.quick import slow_unless

pytestmark = [
    pytest.mark.usefixtures("quick_compilation"),
    pytest.mark.filterwarnings("ignore:a TensorFlow graph converted"),
]

FILES = sorted(
    path.name for path in TENSORS.iterdir() if path.suffix != ".json" and not path.with_suffix(".pth").exists()
)
FILES += sorted(path.name for path in TENSORS.glob("*.pth"))
DIPOLE, POLAR = "v3_tensor_dipole.pb.gz", "v3_tensor_polar.pb.gz"


@pytest.mark.parametrize("name", slow_unless([DIPOLE, POLAR, "v3_tensor_polar.dp.gz"], FILES))
def test_a_file_gives_deepmd_kits_values_and_so_does_its_saved_copy(name, tmp_path):
    model, (inputs, expected) = loaded(name), reference(name)
    assert model.kind == ("dipole" if "dipole" in name else "polarizability")
    assert set(model.selected_types) == {model.type_map[t] for t, x in zip(inputs["types"], expected) if x.any()}
    model.save(tmp_path / "model.dp")
    without_source(model).save(tmp_path / "model.yaml")
    for each in model, *map(atomistic.load, tmp_path.iterdir()), pickle.loads(pickle.dumps(model)):
        result, tolerance = each.evaluate(**inputs), 1e-5 if "float32" in name else 1e-12
        assert_close(result.atomic, expected, tolerance)
        assert_close(result.total, expected.sum(0), 10 * tolerance)


@pytest.mark.parametrize("name", ["tensor_dipole", "tensor_polar", "tensor_polar_float32"])
def test_a_checkpoint_gives_the_tree_of_its_frozen_model(name):
    assert_same_tree(formats.read_model(TENSORS / f"{name}.pt"), formats.read_model(TENSORS / f"{name}.pth"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dipole.dp", "polar.dp", "polar.pb", "published_water_dipole.pb"])
def test_reference_files_on_networks_and_on_tables(shared, name):
    model, expected = atomistic.load(shared / "deepmd/tensors" / name), np.load(shared / f"deepmd/tensors/{name}.npz")
    structure = [expected[key] for key in ("coord", "atype", "cell")]
    for each, tolerances in (model, (1e-12, 1e-9)), (model.tabulated(), (1e-6, 1e-5)):
        assert_close(each.evaluate(*structure).atomic, expected["atomic"], tolerances[0])
        assert_close(each.jacobian(*structure), expected["jacobian"], tolerances[1])


@pytest.mark.parametrize("name", slow_unless([DIPOLE], [DIPOLE, POLAR]))
@given(seed=st.integers(0, 2**32 - 1), sign=st.sampled_from([1, -1]))
def test_values_turn_with_the_structure_and_the_jacobian_is_their_derivative(name, seed, sign):
    model, rng, (positions, types, cell) = loaded(name), np.random.default_rng(seed), reference(name)[0].values()
    positions = positions + rng.normal(0, 0.05, (12, 3))
    turn, order = sign * Rotation.from_rotvec(rng.normal(size=3)).as_matrix(), rng.permutation(12)
    before = model.evaluate(positions, types, cell).atomic[order]
    after = model.evaluate(positions[order] @ turn.T + rng.normal(size=3), types[order], cell @ turn.T).atomic
    assert_close(after, before @ turn.T if name == DIPOLE else turn @ before @ turn.T, 1e-11)

    jacobian, step = model.jacobian(positions, types, cell), rng.normal(0, 1e-5, (12, 3))
    plus, minus = (model.evaluate(positions + each, types, cell).total for each in (step, -step))
    np.testing.assert_allclose(np.tensordot(jacobian, step), (plus - minus) / 2, 0, 1e-11 * abs(jacobian).max())
    assert abs(jacobian.sum(-2)).max() < 1e-12 * abs(jacobian).max()


@pytest.mark.slow
def test_many_structures_even_without_a_selected_atom():
    model, (positions, types, cell) = loaded(DIPOLE), reference(DIPOLE)[0].values()
    structures = [(positions[own], types[own], cell) for own in (slice(None), types == 1, slice(0), slice(2, 9))]
    found = model.evaluate_many(structures)
    for result, structure in zip(found, structures, strict=True):
        np.testing.assert_allclose(result.atomic, model.evaluate(*structure).atomic, atol=1e-12, strict=True)
    assert_close(found[0].atomic, reference(DIPOLE)[1], 1e-12)
    np.testing.assert_array_equal(model.jacobian(*structures[1]), np.zeros((3, 8, 3)), strict=True)


@pytest.mark.slow
def test_tables_and_the_pure_function_to_second_order(tune):
    tune(one_step=4, largest_block=2)  # several steps, of which those with only hydrogen are skipped
    dense, (inputs, expected) = loaded(DIPOLE), reference(DIPOLE)
    model, (positions, types, cell) = dense.tabulated(), inputs.values()
    assert isinstance(model, atomistic.TensorModel) and model.is_tabulated
    neighbors, step = model.neighbors(**inputs, skin=3.0), np.random.default_rng(0).normal(0, 1e-5, (12, 3))

    @jax.jit
    def derivatives(positions):
        values = model.atomic_values(positions, cell, neighbors)
        gradient = jax.grad(lambda x: model.atomic_values(x, cell, neighbors).sum(0)[1])
        return values, *jax.jvp(gradient, (positions,), (step,))

    values, gradient, change = derivatives(positions)
    assert_close(values, expected, 1e-7)
    assert_close(gradient, dense.jacobian(**inputs)[1], 1e-6)
    plus, minus = (dense.jacobian(positions + each, types, cell)[1] for each in (step, -step))
    assert_close(change, (plus - minus) / 2, 1e-5)

    positions[0] = positions[1] + 0.01  # closer than the tables cover
    assert all(np.isnan(each).all() for each in derivatives(positions))
    assert_close(model.evaluate(positions, types, cell).atomic, dense.evaluate(positions, types, cell).atomic, 1e-7)


@pytest.mark.slow
def test_tables_so_wide_that_a_potential_would_narrow_them():
    inputs = reference(DIPOLE)[0]
    atoms = ase.Atoms(np.array([8, 1])[inputs["types"]], inputs["positions"], cell=inputs["cell"], pbc=True)
    atoms.info["dipole"] = np.zeros(3)
    descriptor = {"type": "se_e2_a", "rcut": 4.0, "neuron": [16, 32], "type_one_side": True}
    config = {"descriptor": descriptor, "fitting_net": {"type": "dipole", "neuron": [4]}}
    dense = atomistic.create(config, atomistic.read_frames(atoms, ["O", "H"], kind="dipole"), key=jax.random.key(0))
    assert_close(dense.tabulated().evaluate(atoms).atomic, dense.evaluate(atoms).atomic, 1e-7)


def test_constant_matrix_and_bias_atom_e_count_as_in_deepmd_kits_own_formula():
    """Training leaves both at zero. The first adds to `out_bias`, and the second to the last layer's bias."""
    tree, (inputs, expected) = formats.read_model(TENSORS / "tensor_polar.pth"), reference("tensor_polar")
    fitting = tree["model"]["fitting"]
    last = fitting["nets"]["networks"][0]["layers"][-1]["@variables"]
    fitting["@variables"] |= {
        "constant_matrix": np.array([3.0, 2.0]),
        "bias_atom_e": np.stack([0 * last["b"], last["b"]]),
    }
    last["b"] = 0 * last["b"]
    shifts = 0.7 * 2.0 * (inputs["types"] == 1)[:, None, None] * np.eye(3)
    assert_close(from_tree(tree).evaluate(**inputs).atomic, expected + shifts, 1e-12)


def test_saving_warns_if_a_converted_graph_would_differ(tmp_path):
    with pytest.warns(UserWarning, match="without fit_diag; the conversion drops scale; TensorFlow takes each shift"):
        loaded(POLAR).save(tmp_path / "model.dp")


@pytest.mark.parametrize(
    "use",
    [
        atomistic.Calculator,
        atomistic.to_lammps,
        atomistic.to_jax_md,
        lambda model: atomistic.Calculator([atomistic.demo_model(), TENSORS / DIPOLE]),
        lambda model: atomistic.stack([model, model]),
        lambda model: atomistic.Batches(model, []),
        lambda model: atomistic.Potential.hessian(model, **reference(DIPOLE)[0]),
        lambda model: atomistic.Potential.energy(model, None, None, None),
    ],
)
def test_what_needs_an_energy_says_what_the_model_is(use):
    with pytest.raises(ValueError, match="needs an energy model, but this is a dipole model"):
        use(loaded(DIPOLE), *[[0, 1]] * (use is atomistic.to_jax_md))


@pytest.mark.parametrize("name", ["energy", "hessian", "dynamical_matrix", "with_offsets"])
def test_a_method_of_potentials_says_what_the_model_is(name):
    with pytest.raises(AttributeError, match=f"{name} needs an energy model, but this is a polarizability model"):
        getattr(loaded(POLAR), name)


@pytest.mark.parametrize(("kind", "name"), [("se_r", "se_r|se_e2_r"), ("se_e3", "se_e3")])
def test_a_descriptor_without_directions_is_refused_by_name(kind, name):
    tree = model_tree(kind)
    tree["model"]["fitting"]["type"] = "dipole"
    with pytest.raises(ValueError, match=f"the descriptor ({name}) has no directions"):
        from_tree(tree)


def test_a_graph_that_computes_another_tensor_is_refused(tmp_path):
    graph = EditedGraph(f"{TENSORS.relative_to(MODELS)}/v3_tensor_polar")
    [symmetrising] = [node for node in graph.message.node if node.op == "Transpose" and node.name == "transpose"]
    graph.set_constant(symmetrising.input[1], [0, 1, 2])
    assert_refused(graph.write(tmp_path), "atomic tensor is not that of")
    graph.attribute("model_attr/model_type", "value").tensor.string_val[:] = [b"wfc"]
    assert_refused(graph.write(tmp_path), "model type = 'wfc'")
