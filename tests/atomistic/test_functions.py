"""Potentials from users' functions, against ASE's calculators and against plain autodiff over all pairs."""

import dataclasses
import functools
import pickle
import sys
from pathlib import Path

import ase
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ase.build import bulk
from ase.calculators.eam import EAM
from ase.calculators.lj import LennardJones
from ase.calculators.singlepoint import SinglePointCalculator

from gradlib import Table, atomistic
from gradlib.atomistic import Potential, from_function
from tests.atomistic import functions
from tests.atomistic.mliap import computed

pytestmark = [pytest.mark.usefixtures("quick_compilation"), pytest.mark.filterwarnings("error")]
assert_close = functools.partial(np.testing.assert_allclose, rtol=0, atol=1e-9)

RCUT, TYPES, CELL = 3.0, np.array([0, 1, 1, 0, 1]), np.array([[3.6, 0, 0], [0.4, 3.5, 0], [0.2, -0.3, 3.9]])
POSITIONS = np.array([[0.1, 0.2, 0.1], [1.6, 0.3, 0.5], [0.5, 1.9, 1.0], [2.2, 2.0, 2.1], [0.9, 0.8, 2.6]])
STRUCTURE = POSITIONS, TYPES, CELL
PARAMETERS = {"strength": np.array([[1.0, 0.6], [0.8, 1.3]]), "bend": 0.7, "power": 4}


def lennard_jones(parameters, site):
    def pair(r):
        return 4 * parameters["epsilon"] * ((parameters["sigma"] / r) ** 12 - (parameters["sigma"] / r) ** 6)

    return jnp.where(site.mask, pair(site.distances) - pair(6.0), 0).sum() / 2


def many_body(parameters, site):
    """The root has no slope for a lone atom, and the last term is not isotropic."""
    fading = (1 - (site.distances / RCUT) ** 2) ** parameters["power"]
    weights = site.mask * parameters["strength"][site.center_type, site.types] * fading
    directions = site.vectors / site.distances[:, None]
    angular = weights @ (directions @ directions.T + 1 / 3) ** 2 @ weights
    return parameters["bend"] * angular - jnp.sqrt(weights.sum()) + weights @ directions[:, 2] ** 2


def plain_energies(parameters, positions, cell=CELL, types=TYPES):
    """Every atom against every image of every atom, with no list."""
    images = np.array(list(np.ndindex(3, 3, 3))) - 1
    vectors = (positions[None, :, None] - positions[:, None, None] + images @ cell).reshape(len(types), -1, 3)
    squares = (vectors**2).sum(-1)
    mask = (squares > 0) & (squares < RCUT**2)
    vectors = jnp.where(mask[..., None], vectors, 1.0)
    others = np.tile(types.repeat(27), (len(types), 1))
    sites = atomistic.Site(vectors, jnp.linalg.norm(vectors, axis=-1), others, types, mask)
    return jax.vmap(many_body, (None, 0))(jax.tree.map(jnp.asarray, parameters), sites)


def plain_energy(*arguments):
    return plain_energies(*arguments).sum()


plain_gradients = jax.jit(jax.value_and_grad(plain_energy, (0, 1, 2), allow_int=True))
gradients = jax.jit(jax.value_and_grad(Potential.energy, (0, 1, 2), allow_int=True))


def made(function=many_body, parameters=PARAMETERS, **options):
    return from_function(function, parameters, **{"rcut": RCUT, "type_map": ["O", "H"]} | options)


def as_atoms(positions=POSITIONS, types=TYPES):
    return ase.Atoms(np.take(["O", "H"], types), positions, cell=CELL, pbc=True)


@pytest.fixture(scope="module")
def model():
    return made()


@pytest.fixture(scope="module")
def expected():
    energy, (by_parameters, by_position, by_cell) = plain_gradients(PARAMETERS, POSITIONS, CELL)
    return atomistic.Evaluation(
        energy, None, -by_position, -POSITIONS.T @ by_position - CELL.T @ by_cell
    ), by_parameters


def assert_same_results(atoms, model, calculator, atol):
    ours, theirs = atoms.copy(), atoms.copy()
    ours.calc, theirs.calc = atomistic.Calculator(model), calculator
    for get in ase.Atoms.get_potential_energy, ase.Atoms.get_forces, ase.Atoms.get_stress:
        assert np.abs(get(theirs)).max() > 1e3 * atol
        assert_close(get(ours), get(theirs), atol=atol)


# Values


def test_lennard_jones_equals_ase_in_a_cell_smaller_than_the_cutoff():
    atoms = bulk("Ar", a=3.9).repeat((2, 1, 1))
    atoms.rattle(0.1, seed=1)
    model = from_function(lennard_jones, {"epsilon": 0.1, "sigma": 2.5}, rcut=6.0, type_map=["Ar"])
    assert_same_results(atoms, model, LennardJones(epsilon=0.1, sigma=2.5, rc=6.0), 1e-9)


@pytest.mark.slow
def test_an_eam_in_tables_equals_ase(tmp_path):
    atoms, path = bulk("Cu", a=3.8, cubic=True), functions.write_eam(tmp_path / "made_up.eam.alloy")
    atoms.symbols[0] = "Ag"
    atoms.rattle(0.1, seed=1)
    assert_same_results(atoms, functions.read_eam(path), EAM(potential=path), 1e-6)


def test_the_host_functions_and_lammps_equal_plain_autodiff(model, expected):
    want, data = expected[0], computed(atomistic.to_lammps(model), *STRUCTURE)
    for found in model.evaluate(*STRUCTURE), model.prepared().evaluate(*STRUCTURE):
        assert_close(found.energy, want.energy)
        assert_close(found.forces, want.forces)
        assert_close(found.virial, (want.virial + want.virial.T) / 2)
    assert_close(data.energy, want.energy)
    assert_close(data.forces, want.forces)


def test_the_pure_energy_equals_plain_autodiff_in_the_geometry_and_the_parameters(model, expected):
    energy, (by_model, by_position, by_cell) = gradients(model, POSITIONS, CELL, model.neighbors(*STRUCTURE, skin=0.5))
    assert_close(energy, expected[0].energy)
    assert_close(-by_position, expected[0].forces)
    assert_close(-POSITIONS.T @ by_position - CELL.T @ by_cell, expected[0].virial)
    for name in "strength", "bend":
        assert_close(by_model.parameters[name], expected[1][name])


@pytest.mark.slow
def test_second_derivatives_equal_plain_autodiff(model):
    hessian = np.asarray(jax.jit(jax.hessian(plain_energy, 1))(PARAMETERS, POSITIONS))
    matrix, masses = hessian.reshape(15, 15), as_atoms().get_masses().repeat(3)
    assert_close(model.hessian(*STRUCTURE), matrix)
    assert_close(model.sparse_hessian(*STRUCTURE).toarray(), matrix)
    assert_close(model.hessian_operator(*STRUCTURE) @ masses, matrix @ masses)
    assert_close(model.dynamical_matrix(as_atoms(), [[0, 0, 0]])[0], matrix / np.sqrt(np.outer(masses, masses)))
    rows = jax.jit(Potential.hessian_rows)(
        model.prepared(2), POSITIONS, CELL, model.neighbors(*STRUCTURE), np.array([3])
    )
    assert_close(rows[0], hessian[3].swapaxes(0, 1))


@pytest.mark.slow
def test_the_third_order_equals_plain_autodiff_even_where_the_crystal_has_more_symmetry_than_the_function(model):
    cube, types = 3.2 * np.eye(3), np.array([0, 1, 1, 1])
    positions = 1.6 * np.array([[0, 0, 0], [0, 1, 1], [1, 0, 1], [1, 1, 0]]) + [0.4, 0.4, 0.4] * (types == 0)[:, None]
    want = jax.jit(jax.jacfwd(jax.hessian(lambda x: plain_energy(PARAMETERS, x, cube, types))))(positions)
    assert_close(model.force_constants(positions, types, cube, order=3), want.transpose(0, 2, 4, 1, 3, 5))


@pytest.mark.slow
def test_elastic_constants_equal_differences_of_ases_stress():
    atoms, reference = bulk("Ar", a=3.9), LennardJones(epsilon=0.1, sigma=2.5, rc=6.0)
    model = from_function(lennard_jones, {"epsilon": 0.1, "sigma": 2.5}, rcut=6.0, type_map=["Ar"])

    def stress(strain):
        strained = atoms.copy()
        strained.set_cell(atoms.cell.array * [1 + strain, 1, 1], scale_atoms=True)
        return reference.get_stress(strained)

    assert_close(model.elastic_constants(atoms)[:, 0], (stress(1e-5) - stress(-1e-5)) / 2e-5, atol=1e-7)


@pytest.mark.slow
def test_the_heat_flux_of_a_molecule_is_the_rate_of_change_of_its_first_moment_of_energy(model):
    velocities, masses = np.random.default_rng(0).normal(size=(5, 3)), np.arange(1.0, 6)
    energies = functools.partial(plain_energies, PARAMETERS, cell=100 * np.eye(3))
    accelerations = -jax.grad(lambda x: energies(x).sum())(POSITIONS) / masses[:, None]

    def moment(positions, velocities):
        return (energies(positions) + masses * (velocities**2).sum(1) / 2) @ positions

    want = jax.jvp(moment, (POSITIONS, velocities), (velocities, accelerations))[1]
    assert_close(model.heat_flux(POSITIONS, TYPES, velocities=velocities, masses=masses), want)


@pytest.mark.slow
def test_many_structures_jax_md_and_a_sharded_list(model, expected):
    lone, found = model.evaluate_many([ase.Atoms("H"), as_atoms()])
    assert lone.energy == 0 and not lone.forces.any()
    assert_close(found.forces, expected[0].forces)
    for mesh in None, jax.make_mesh((4,), ("atoms",)):
        neighbor_fn, energy_fn = atomistic.to_jax_md(model, TYPES, CELL.T, skin=0.3, mesh=mesh)
        assert_close(jax.jit(jax.grad(energy_fn))(POSITIONS, neighbor_fn.allocate(POSITIONS)), -expected[0].forces)
    by_model = gradients(model, POSITIONS, CELL, model.neighbors(*STRUCTURE).sharded(mesh))[1][0]
    assert_close(by_model.parameters["strength"], expected[1]["strength"])


@pytest.mark.slow
def test_a_loss_on_padded_batches_has_the_gradient_of_plain_autodiff(model):
    structures = [as_atoms(), as_atoms()[:3]]
    for atoms in structures:
        atoms.calc = SinglePointCalculator(atoms, energy=0.0, forces=np.zeros((len(atoms), 3)))
    [batch] = atomistic.Batches(model, atomistic.read_frames(structures, model.type_map), 3, max_shapes=1)

    def loss(strength):
        return batch.mean_squared_errors(model.with_parameters(PARAMETERS | {"strength": strength})).forces

    def plain_loss(strength):
        slopes = functools.partial(jax.grad(plain_energy, 1), PARAMETERS | {"strength": strength})
        return sum((slopes(POSITIONS[:n], CELL, TYPES[:n]) ** 2).sum() for n in (5, 3)) / 24

    assert_close(*(jax.jit(jax.grad(each))(PARAMETERS["strength"]) for each in (loss, plain_loss)))


def test_a_list_with_no_slots_still_gives_the_function_a_masked_one():
    model = made(lambda _, site: site.distances.min() + site.center_type, None)
    neighbors = model.neighbors([[0, 0, 0], [9, 0, 0]], [0, 1])
    assert neighbors.capacity == (0, 0)
    assert model.atomic_energies(neighbors.positions, None, neighbors).tolist() == [RCUT, RCUT + 1]


# Parameters, ensembles and files


def pair_model(rows=4, outside="tangent", scale=2.0):
    table = Table.from_function(lambda r: (RCUT - r) ** 3, np.linspace(1, RCUT, rows + 1), outside=outside)
    return made(functions.tabulated_pairs, {"table": table, "scales": np.array([1, scale]), "offset": -1.5, "which": 1})


DIMER, DIMER_ENERGY = (np.array([[0.0, 0, 0], [2, 0, 0]]), np.array([0, 1]), None), 1 + 2 - 1.5


@pytest.fixture(scope="module")
def pairs():
    return pair_model()


def test_other_parameters_are_copied_and_compile_nothing(model, compilations):
    model.with_parameters(PARAMETERS).evaluate(*STRUCTURE)
    want = plain_gradients(PARAMETERS | {"strength": np.ones((2, 2))}, POSITIONS, CELL)[0]
    compilations.clear()
    for make in model.with_parameters, functools.partial(made, many_body):
        other = make(PARAMETERS | {"strength": (strength := np.ones((2, 2)))})
        strength *= 2
        assert_close(other.evaluate(*STRUCTURE).energy, want)
    assert not compilations


def test_with_parameters_takes_a_longer_table_and_refuses_what_does_not_fit(pairs):
    parameters = pairs.parameters
    assert pairs.with_parameters(parameters | {"table": parameters["table"].padded(6)}).parameters["table"].rows == 6
    for change, message in [
        ({"more": 1.0}, "structure of model.parameters"),
        ({"scales": np.ones(3)}, r"\['scales'\] must have shape \(2,\)"),
        ({"which": 0.5}, r"\['which'\] must hold int64"),
        ({"table": Table.stack([parameters["table"]])}, "the width and the stack"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            pairs.with_parameters(parameters | change)


@pytest.mark.slow
def test_models_with_tables_of_different_lengths_stack_and_form_a_committee(pairs):
    ensemble = atomistic.stack([pairs, pair_model(rows=6, scale=3.0)])
    assert repr(ensemble).endswith("tabulated_pairs, type_map=['O', 'H'], rcut=3, dtype=float64, ensemble of 2)")
    for each in ensemble, ensemble.with_parameters(ensemble.parameters):
        energies = jax.vmap(lambda model: model.energy(DIMER[0], None, ensemble.neighbors(*DIMER)))(each)
        assert_close(energies, [DIMER_ENERGY, DIMER_ENERGY + 1])
    assert_close(atomistic.Calculator(ensemble).get_property("energy_deviation", ase.Atoms("OH", DIMER[0])), 0.5)


def test_a_committee_tells_functions_apart_and_a_stack_needs_one_function(model):
    one, two = made(lambda _, site: 1.0, None), made(lambda _, site: 2.0, None)
    assert len(atomistic.Calculator([one, two]).model) == 2
    with pytest.raises(ValueError, match="are identical"):
        atomistic.Calculator(atomistic.stack([one, one]))
    with pytest.raises(ValueError, match="in its function"):
        atomistic.stack([one, two])
    with pytest.raises(ValueError, match="in being from a function"):
        atomistic.stack([model, atomistic.demo_model()])


@pytest.mark.slow
def test_the_dtype_follows_the_arrays_and_else_jax():
    def with_constants(table, site):
        return jnp.where(site.mask, table(site.distances * jnp.ones(1))[:, 0], 0).sum()

    def count(parameters, site):
        return site.mask.sum()

    given = None, 1.0, [1.0, np.ones(2, "float32")], [np.float32(1), np.ones(2)]
    assert [made(count, each).dtype.name for each in given] == ["float64", "float64", "float32", "float64"]
    assert made(count, np.ones(2), dtype="float32").parameters.dtype == np.float32
    with jax.enable_x64(False):
        model = made(with_constants, Table.from_function(jnp.square, [1.0, RCUT]))
        assert model.dtype == np.float32 and model.evaluate(*DIMER).energy == pytest.approx(8)


def test_it_pickles_and_so_does_its_form_for_lammps(pairs, tmp_path):
    atomistic.to_lammps(pairs).pickle(path := tmp_path / "model.pkl")
    assert "included(2," in Path(f"{path}.in").read_text()
    assert b"jax._src" not in path.read_bytes() and b"gradlib.tabulate" not in path.read_bytes()
    sample = Path(__file__).parents[1] / "data" / "lammps_v2.pkl"
    for unified in (
        atomistic.to_lammps(pickle.loads(pickle.dumps(pairs))),
        *(pickle.loads(each.read_bytes()) for each in (path, sample)),
    ):
        data = computed(unified, *DIMER)
        assert_close([data.energy, data.forces[1, 0]], [DIMER_ENERGY, 9])


def test_a_function_that_lammps_could_not_import_is_named(pairs, tmp_path, monkeypatch):
    def in_a_script(_, site):
        return 0.0

    with pytest.raises(ValueError, match=r"cannot be pickled for LAMMPS.*in_a_script.*top level of a module"):
        atomistic.to_lammps(model := made(in_a_script, None)).pickle(tmp_path / "model.pkl")
    in_a_script.__module__ = "__main__"
    with pytest.raises(ValueError, match="in_a_script is defined in the running script"):
        atomistic.to_lammps(model).pickle(tmp_path / "model.pkl")
    assert not list(tmp_path.iterdir())
    pickled = pickle.dumps(atomistic.to_lammps(pairs))
    monkeypatch.setitem(sys.modules, functions.__name__, None)
    with pytest.raises(ValueError, match=r"needs tabulated_pairs from the module .* PYTHONPATH"):
        pickle.loads(pickled)


def test_what_only_deepmd_models_have_says_so(model, tmp_path):
    calls = {"save": [tmp_path / "a.dp"], "descriptor": [POSITIONS, CELL, None], "with_offsets": [[]]}
    for name in *calls, "tabulated", "dense", "measured", "tables", "descriptor_types", "has_networks", "table_order":
        with pytest.raises(ValueError, match=f"{name} does not apply"):
            getattr(model, name)(*calls.get(name, ()))


# Mistakes


@dataclasses.dataclass
class Unhashable:
    def __call__(self, parameters, site):
        return 0.0


def unmasked(scale, site):
    return (scale / site.distances**6).sum()


@pytest.mark.parametrize(
    ("function", "parameters", "message"),
    [
        (unmasked, 1.0, "must ignore masked slots.*site.mask"),
        (unmasked, np.float32(0.01), "must ignore masked slots"),
        (lambda _, site: (site.mask * site.distances).mean(), None, "must ignore masked slots"),
        (lambda _, site: (site.mask | (site.center_type == 1)).sum(), None, "must ignore masked slots"),
        (lambda _, site: site.mask * site.distances, None, "must return a scalar.*shape"),
        (lambda _, site: None, None, "must return a scalar.*None"),
        (lambda _, site: 1j, None, "must return a real number"),
        (lambda _, site: 1 / (site.mask.sum() + 1 - site.center_type), None, "finite for a lone atom.*type H"),
        (unmasked, {"activation": np.tanh}, r"\['activation'\] must be a number, an array or a table"),
        (Unhashable(), None, "must be hashable"),
        ("eam", None, "must be a function"),
    ],
)
def test_a_mistake_is_named(function, parameters, message):
    with pytest.raises((ValueError, TypeError), match=message):
        made(function, parameters)


def test_a_forgotten_mask_that_zeros_hide_is_found_later_and_gives_nan_under_jit():
    model = made(unmasked, 0.0)
    with pytest.raises(ValueError, match="must ignore masked slots"):
        jax.grad(lambda scale: model.with_parameters(scale).parameters)(1.0)
    energy = jax.jit(lambda scale: made(unmasked, scale).energy(DIMER[0], None, model.neighbors(*DIMER)))
    assert energy(0.0) == 0 and np.isnan(energy(1.0))
    with pytest.raises(TypeError, match="must not close over a traced value"):
        jax.grad(lambda scale: made(lambda _, site: scale * site.mask.sum(), None))(1.0)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_rounding_is_not_taken_for_a_forgotten_mask(dtype):
    def network(layers, site):
        fading = jnp.cos(np.pi * site.distances / RCUT) + 1  # it needs no mask, as it is 0 at the cutoff
        features = fading.astype("float32") @ jnp.sin(site.distances[:, None] * layers[0][site.types]).astype("float32")
        return jnp.tanh(features @ layers[1]) @ layers[2]

    for seed in range(20):
        layers = list(map(np.random.default_rng(seed).standard_normal, [(2, 32), (32, 64), (64,)]))
        assert made(network, layers, dtype=dtype).dtype == dtype


@pytest.mark.slow
def test_a_distance_beyond_a_table_that_gives_nan_is_named_on_the_host():
    with pytest.raises(ValueError, match=r"not finite.*beyond a table"):
        pair_model(outside="nan").evaluate(DIMER[0] / 4, DIMER[1])
