"""What is done for speed changes no number: prepared models, pooled slots and packed structures."""

import ase
import ase.build
import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gradlib
from gradlib import atomistic
from gradlib.atomistic._api.loading import from_tree
from tests.atomistic import oracle
from tests.atomistic.trees import SYMBOLS, model_tree, random_structure
from tests.quick import slow_unless

pytestmark = [pytest.mark.usefixtures("quick_compilation"), pytest.mark.filterwarnings("error")]

WIDE = {"neuron": [3, 48]}
TREE = model_tree("se_r", sel=[12, 12], neuron=[2], fitting={"neuron": [3], "numb_fparam": 1, "numb_aparam": 1})
ONE_TYPE, FEW = model_tree(types=1, sel=[30], fitting={"neuron": [3]}, **WIDE), random_structure(3, types=1)


@pytest.fixture(scope="module")
def model():
    return from_tree(TREE).tabulated(min_distance=0.5)


def assert_like_oracle(result, tree, positions, types, cell, tolerance=1e-8, **options):
    direction, strain = (np.random.default_rng(0).normal(size=shape) for shape in (positions.shape, (3, 3)))
    energies = oracle.atomic_energies(tree, positions, types, cell, **options)
    np.testing.assert_allclose(result.atomic_energy, energies, rtol=0, atol=tolerance)
    slope = -np.vdot(result.forces, direction) - np.vdot(result.virial, strain)
    want = oracle.slope(tree, positions, types, cell, direction, strain, **options)
    assert slope == pytest.approx(want, abs=100 * tolerance)


@pytest.fixture(scope="module")
def wide():
    return from_tree(ONE_TYPE).tabulated()


@pytest.mark.slow
def test_a_prepared_model_has_the_same_second_derivatives_descriptor_and_file(wide, tmp_path):
    prepared, (positions, _, cell), neighbors = wide.prepared(), FEW, wide.neighbors(*FEW)
    first, second = np.random.default_rng(0).normal(size=(2, 3, 3))

    @jax.jit
    def run(model):
        product = gradlib.hvp(lambda x: model.energy(x, cell, neighbors), positions, first)
        return product, model.descriptor(positions, cell, neighbors), model.atomic_energies(positions, cell, neighbors)

    product, features, energies = run(prepared)
    assert np.vdot(product, second) == pytest.approx(oracle.curvature(ONE_TYPE, *FEW, first, second), rel=1e-5)
    np.testing.assert_allclose(features, oracle.features(ONE_TYPE, *FEW), rtol=0, atol=1e-9)
    np.testing.assert_allclose(energies, oracle.atomic_energies(ONE_TYPE, *FEW), rtol=0, atol=1e-8)
    prepared.save(tmp_path / "model.dp")
    assert [table.width for table in atomistic.load(tmp_path / "model.dp").tables.values()] == [48]


def test_a_prepared_model_runs_on_tables_only_up_to_their_order(wide):
    assert [wide.prepared(order).is_tabulated for order in (1, 2, 3)] == [True, True, False]
    assert not wide.dense().prepared().is_tabulated and repr(wide.prepared()).endswith("tabulated, prepared)")
    with pytest.raises(TypeError, match="the model must be a static"):
        jax.eval_shape(lambda model: model.prepared(), wide)


def test_a_model_can_be_prepared_while_another_function_is_traced(wide):
    model, made = wide.with_parameters(wide.parameters), []
    jax.eval_shape(lambda: made.append(model.prepared()))
    assert made[0].is_tabulated and not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(made))


def test_a_prepared_model_refuses_to_be_trained(wide):
    prepared, arguments = wide.prepared(), (FEW[0], FEW[2], wide.neighbors(*FEW))
    for attempt in (
        lambda: prepared.with_parameters(prepared.parameters),
        lambda: jax.grad(atomistic.Potential.energy)(prepared, *arguments),
        lambda: jax.jit(jax.grad(lambda model: jax.jit(atomistic.Potential.energy)(model, *arguments)))(prepared),
    ):
        with pytest.raises(ValueError, match="prepared model cannot be trained"):
            attempt()


def as_atoms(positions, types, cell, **options):
    info = {"fparam": [len(types) / 10], "aparam": np.arange(len(types))[:, None] / 10}
    return ase.Atoms(np.take(SYMBOLS, types), positions, cell=cell, info=info, **options)


@pytest.mark.slow
def test_a_run_that_comes_to_exceed_sel_drops_the_farthest_like_any_other(model):
    positions, types, cell = random_structure(edge=4.4)
    calculator = atomistic.Calculator(model, skin=2.5)
    atoms = as_atoms(positions, 0 * types, cell, pbc=True, calculator=calculator)
    atoms.get_forces()
    atoms.set_cell(0.75 * cell, scale_atoms=True)
    with pytest.warns(UserWarning, match="sel is"):
        found = atoms.get_potential_energies()
    want = oracle.atomic_energies(TREE, atoms.positions, 0 * types, 0.75 * cell, **atoms.info)
    np.testing.assert_allclose(found, want, rtol=0, atol=1e-8)


@pytest.mark.parametrize("kind", slow_unless(["se_e2_a"], ["se_e2_a", "se_r", "se_e3", "se_atten_v2"]))
def test_other_elements_compile_nothing_even_without_tables(kind, compilations):
    tree = model_tree(kind, types=5, neuron=[2, 4], exclude_types=[[0, 1]])
    model, (positions, types, cell) = from_tree(tree), random_structure()
    model.evaluate(positions, types, cell)
    compilations.clear()
    for others in types + 1, 4 * types, np.arange(7) % 5:
        assert_like_oracle(model.evaluate(positions, others, cell), tree, positions, others, cell, 1e-12)
    assert not compilations


@pytest.mark.parametrize("skin", [0, pytest.param(0.5, marks=pytest.mark.slow)])
def test_structures_of_many_sizes_and_densities_share_two_compilations(skin, compilations):
    tree = model_tree("se_r", types=1, rcut=6.0, sel=[200], neuron=[2], fitting={"neuron": [3]})
    calculator, rng = atomistic.Calculator(from_tree(tree), skin=skin), np.random.default_rng(0)
    cells = [ase.build.bulk(SYMBOLS[0], "sc", a=a).repeat(n) for a, n in [(5, 1), (2.2, 2), (3, 4), (2.3, 4), (3, 1)]]
    compilations.clear()
    for atoms in cells:
        atoms.positions += rng.normal(0, 0.05, atoms.positions.shape)
        found = calculator.get_property("energies", atoms)
    np.testing.assert_allclose(found, oracle.atomic_energies(tree, atoms.positions, [0], atoms.cell.array), atol=1e-12)
    assert len(compilations) == 2 + bool(skin)  # with a skin, the first structure may be the start of dynamics


def test_a_molecule_needs_no_search(model, host_searches):
    for count in 1, 2, 7:
        positions, types, _ = random_structure(count, edge=4.4)
        atoms = as_atoms(positions, types, None)
        assert_like_oracle(model.evaluate(atoms), TREE, positions, types, None, **atoms.info)
    assert not host_searches
    with pytest.raises(ValueError, match="atoms 1 and 2 coincide"):
        model.evaluate(as_atoms(positions[[0, 1, 1]], types[:3], None))


def test_evaluate_many_gives_each_structure_its_own_results(model, tune):
    tune(packed_together=12)

    @settings(max_examples=10)
    @given(st.lists(st.tuples(st.integers(1, 7), st.tuples(*[st.booleans()] * 3)), max_size=6))
    def check(shapes):
        structures = [random_structure(count, seed=i, edge=4.4) for i, (count, _) in enumerate(shapes)]
        many = [as_atoms(*structure, pbc=pbc) for structure, (_, pbc) in zip(structures, shapes)]
        for found, structure, atoms in zip(model.evaluate_many(iter(many)), structures, many, strict=True):
            assert_like_oracle(found, TREE, *structure, pbc=atoms.pbc, **atoms.info)
            assert found.energy == found.atomic_energy.sum()

    check()


def test_evaluate_many_names_the_structure_that_it_refuses(model):
    good, unknown, coincident = (as_atoms(*random_structure()) for _ in range(3))
    unknown.symbols[0], coincident.positions[1] = "Xe", coincident.positions[0]
    for bad, cause in (unknown, "the element 'Xe'"), (coincident, "atoms 0 and 1 coincide"):
        with pytest.raises(ValueError, match=f"structure 1: {cause}"):
            model.evaluate_many([good, bad])
    with pytest.raises(TypeError, match="put it in a list"):
        model.evaluate_many(good)
    with pytest.raises(TypeError, match="structure 0 was a str"):
        model.evaluate_many(["POSCAR"])


@pytest.mark.slow
def test_blocks_that_need_too_much_scratch_memory_are_cut(model, tune, compilations):
    structure = random_structure(5)
    atoms = as_atoms(*structure, pbc=True)
    tune(most_scratch=2**13)
    assert_like_oracle(model.evaluate(atoms), TREE, *structure, **atoms.info)
    assert len(compilations) > 1
