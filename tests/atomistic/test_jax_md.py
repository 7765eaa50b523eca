"""The adaptor under jax-md's own integrators, pressure and stress."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gradlib import atomistic
from gradlib.atomistic._api.loading import from_tree
from tests.atomistic.sharded_work import shaken_crystal
from tests.atomistic.trees import model_tree
from tests.jax_md_support import skip_if_jax_md_lags_behind_jax
from tests.quick import quick_jit

skip_if_jax_md_lags_behind_jax()
from jax_md import quantity, simulate, space  # noqa: E402

pytestmark = pytest.mark.usefixtures("quick_compilation")

POSITIONS, TYPES, CELL = shaken_crystal((2, 3, 3))
FRACTIONS = POSITIONS @ np.linalg.inv(CELL) % 1
MASSES, KT, DT = np.array([16.0, 2.0])[TYPES], 0.05, 1 / 32
SHORT_CHAIN = {"chain_length": 2, "chain_steps": 1, "sy_steps": 1}


@pytest.fixture(scope="module")
def model():
    return from_tree(model_tree(type_one_side=True, sel=[24, 24], neuron=[2], fitting={"neuron": [3]}))


def run(model, make, invariant, fractional, steps=240, **start):
    """Integrates in a triclinic box that wraps, and checks the last forces against a fresh evaluation."""
    neighbor_fn, energy_fn = atomistic.to_jax_md(model, TYPES, CELL.T, fractional_coordinates=fractional, skin=0.5)
    shift = space.periodic_general(jnp.asarray(CELL.T), fractional_coordinates=fractional)[1]
    position = FRACTIONS if fractional else FRACTIONS @ CELL

    @quick_jit
    def simulation(energy_fn, neighbor):
        init, apply = make(energy_fn, shift)

        def step(carry, _):
            state = apply(carry[0], neighbor=carry[1])
            box = simulate.npt_box(state) if "box" in start else CELL.T
            return (state, neighbor_fn.update(state.position, carry[1], box=box)), (state, box)

        state = init(jax.random.key(0), position, mass=MASSES, neighbor=neighbor, **start)
        return jax.lax.scan(step, (state, neighbor), length=steps)

    (_, neighbor), (states, boxes) = simulation(energy_fn, first := neighbor_fn.allocate(position))
    cells = np.swapaxes(boxes, 1, 2)
    path = np.asarray(states.position) @ cells if fractional else np.asarray(states.position)
    assert np.abs(np.diff(path, axis=0)).max() > 3, "an atom should have been wrapped"
    assert not neighbor.did_buffer_overflow and (neighbor.neighbors.blocks.index != first.neighbors.blocks.index).any()
    sampled = slice(7, None, 8)
    fresh = [model.evaluate(x, TYPES, cell) for x, cell in zip(path[sampled], cells[sampled])]
    np.testing.assert_allclose(states.force[sampled], [found.forces for found in fresh], atol=1e-11)

    def conserved(state, energy):
        return invariant(lambda *args, **kwargs: energy, state)

    potential = np.array([found.energy for found in fresh])
    totals = quick_jit(jax.vmap(conserved))(jax.tree.map(lambda leaf: np.asarray(leaf)[sampled], states), potential)
    return np.ptp(totals) / np.ptp(potential), cells


def test_nve(model):
    def total(energy_fn, state):
        return energy_fn() + quantity.kinetic_energy(momentum=state.momentum, mass=state.mass)

    drift, _ = run(model, lambda energy_fn, shift: simulate.nve(energy_fn, shift, DT), total, False, kT=KT)
    assert drift < 1e-3


@pytest.mark.slow
def test_nvt(model):
    drift, _ = run(
        model,
        lambda energy_fn, shift: simulate.nvt_nose_hoover(energy_fn, shift, DT, KT, **SHORT_CHAIN),
        lambda energy_fn, state: simulate.nvt_nose_hoover_invariant(energy_fn, state, KT),
        True,
    )
    assert drift < 1e-3


@pytest.mark.slow
def test_npt_while_the_box_shrinks(model):
    pressure, chains = 0.01, ({**SHORT_CHAIN, "tau": 6.0}, SHORT_CHAIN)

    def make(energy_fn, shift):
        return simulate.npt_nose_hoover(energy_fn, shift, DT, pressure, KT, *chains)

    def invariant(energy_fn, state):
        return simulate.npt_nose_hoover_invariant(energy_fn, state, pressure, KT)

    # Given fractions, jax-md's barostat adds their growth as if it were Cartesian, which spoils its own invariant.
    drift, cells = run(model, make, invariant, False, box=jnp.asarray(CELL.T))
    assert cells[:, 0, 0].min() < 0.9 * CELL[0, 0]
    assert drift < 1e-3


@quick_jit
def observables(energy_fn, position, box, neighbor):
    energy, slopes = jax.value_and_grad(energy_fn)(position, neighbor, box=box)
    pressure = quantity.pressure(energy_fn, position, box, neighbor=neighbor)
    return energy, -slopes, pressure, quantity.stress(energy_fn, position, box, neighbor=neighbor)


@pytest.mark.slow
def test_pressure_and_stress_are_the_virials_even_with_a_stale_list_and_nan_on_overflow(model):
    neighbor_fn, energy_fn = atomistic.to_jax_md(model, TYPES, CELL.T, fractional_coordinates=True, capacity=32)
    neighbor = neighbor_fn.allocate(FRACTIONS)
    for fractions, cell in (FRACTIONS, CELL), (FRACTIONS[::-1], CELL), (FRACTIONS + 3, 0.8 * CELL @ (np.eye(3) + 0.05)):
        want, volume = model.evaluate(fractions @ cell, TYPES, cell), np.linalg.det(cell)
        energy, forces, pressure, stress = observables(energy_fn, fractions, cell.T, neighbor)
        np.testing.assert_allclose(energy, want.energy, rtol=1e-14)
        np.testing.assert_allclose(forces, want.forces, atol=1e-12)
        np.testing.assert_allclose(pressure, np.trace(want.virial) / (3 * volume), rtol=1e-10)
        np.testing.assert_allclose(stress, want.virial / volume, atol=1e-14)

    squeezed = observables(energy_fn, FRACTIONS, 0.5 * CELL.T, neighbor)
    assert all(np.isnan(result).all() for result in squeezed)
    with pytest.warns(UserWarning, match="sel is|left out"):
        overflowed = neighbor_fn.allocate(FRACTIONS, box=0.5 * CELL.T)
    assert overflowed.did_buffer_overflow
    assert all(np.isnan(result).all() for result in observables(energy_fn, fractions, cell.T, overflowed))


def test_boxes_and_perturbations_mean_what_they_do_to_jax_mds_spaces(model):
    neighbor_fn, energy_fn = atomistic.to_jax_md(model, TYPES, 6.0, fractional_coordinates=True, capacity=32)
    neighbor = neighbor_fn.allocate(FRACTIONS, extra_capacity=4)
    assert neighbor.neighbors.capacity == (36, 36)
    np.testing.assert_array_equal(neighbor.neighbors.cell, 6 * np.eye(3))
    edges, shear = np.array([5.0, 6.5, 7.0]), np.array([[1, 0.2, 0], [0, 1, 0], [0.1, 0, 0.9]])
    got = quick_jit(energy_fn)(FRACTIONS, neighbor, new_box=edges, perturbation=shear, kT=1.0)
    positions, cell = (space.transform(shear, space.transform(edges, x)) for x in (FRACTIONS, np.eye(3)))
    np.testing.assert_allclose(got, model.evaluate(positions, TYPES, cell).energy, rtol=1e-14)


@pytest.mark.slow
def test_free_space_in_float32_on_several_devices_with_frame_parameters():
    with jax.enable_x64(False):
        model = from_tree(model_tree(dtype="float32", neuron=[2], fitting={"neuron": [3], "numb_fparam": 1}))
        neighbor_fn, energy_fn = atomistic.to_jax_md(model, TYPES, mesh=jax.make_mesh((4,), ("atoms",)))
        neighbor = neighbor_fn.allocate(POSITIONS)
        forces = quick_jit(quantity.force(energy_fn))(POSITIONS[::-1], neighbor=neighbor, fparam=0.7)
    assert forces.dtype == np.float32 and len(neighbor.neighbors.blocks.index.devices()) == 4
    np.testing.assert_allclose(forces, model.evaluate(POSITIONS[::-1], TYPES, fparam=0.7).forces, atol=1e-6)


def test_wrong_arguments_are_refused(model):
    with pytest.raises(TypeError, match="model must be a Potential"):
        atomistic.to_jax_md("model.dp", TYPES)
    with pytest.raises(ValueError, match=r"box must be one number, three, or a 3 by 3 matrix, but had shape \(2,\)"):
        atomistic.to_jax_md(model, TYPES, [5.0, 5.0])
    with pytest.raises(ValueError, match="box must be given with fractional_coordinates"):
        atomistic.to_jax_md(model, TYPES, fractional_coordinates=True)[0].allocate(FRACTIONS)
    neighbor_fn, energy_fn = atomistic.to_jax_md(model, TYPES, CELL.T)
    neighbor = neighbor_fn.allocate(POSITIONS)
    with pytest.raises(TypeError, match="neighbor must be the result of"):
        energy_fn(POSITIONS, neighbor.neighbors)
    with pytest.raises(ValueError, match="new_box needs fractional_coordinates"):
        energy_fn(POSITIONS, neighbor, new_box=CELL.T)
    with pytest.raises(ValueError, match=r"position must have shape \(n, 3\)"):
        energy_fn(POSITIONS[:, :2], neighbor)
