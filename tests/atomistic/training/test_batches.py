"""Batches: what they hold, and what a model predicts for them."""

import dataclasses
import warnings

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradlib import atomistic
from gradlib.atomistic._api.loading import to_tree
from gradlib.atomistic._training import padding
from tests.atomistic import oracle
from tests.atomistic.training.data import CONFIG, SMALL, TYPE_MAP, labelled
from tests.quick import quick_jit

pytestmark = pytest.mark.usefixtures("quick_compilation")

SIMPLE = {"descriptor": {"type": "se_e2_r", "type_one_side": True, **SMALL}, "fitting_net": {"neuron": [5]}}

predict = quick_jit(atomistic.Batch.predict)


@pytest.fixture(scope="module")
def frames():
    """Of different sizes and periodicities. Only the first has a virial."""
    structures = [labelled(6), labelled(3, 1, pbc=False), labelled(5, 2, pbc=(True, False, True))]
    frames = atomistic.read_frames(structures, TYPE_MAP)
    return [dataclasses.replace(f, fparam=f.forces[0, :2], aparam=f.forces[:, :1]) for f in frames]


@pytest.fixture(scope="module")
def model(frames):
    fitting = {"neuron": [5], "numb_fparam": 2, "numb_aparam": 1}
    return atomistic.create(SIMPLE | {"fitting_net": fitting}, frames, key=jax.random.key(0))


@pytest.fixture(scope="module")
def batches(model, frames):
    return atomistic.Batches(model, frames, 4, max_shapes=1)


def exact_energy(model, frame, positions=None, cell=None):
    positions, cell = (frame.positions, frame.cell) if positions is None else (positions, cell)
    tree = to_tree(model)
    return oracle.atomic_energies(tree, positions, frame.types, cell, frame.pbc, frame.fparam, frame.aparam).sum()


def shifted(model):
    return model.with_parameters(jax.tree.map(lambda array: np.asarray(array) + 0.25, model.parameters))


@pytest.mark.parametrize("one_step", [320, 0])
def test_predictions_are_those_of_each_frame_alone(model, frames, one_step, tune):
    tune(largest_block=2, one_step=one_step)  # the frames then differ in their blocks
    (batch,), model, rng = atomistic.Batches(model, frames, 4, max_shapes=1), shifted(model), np.random.default_rng(0)
    found = jax.tree.map(np.asarray, predict(batch, model))
    for i, frame in enumerate(frames):
        n, step = len(frame.types), 1e-30j
        error = found.energy[i] - batch.labels.energy[i]
        assert error == pytest.approx(exact_energy(model, frame) - frame.energy, abs=1e-11)
        move, strain = rng.normal(size=(n, 3)), np.eye(3) + step * rng.normal(size=(3, 3))
        slope = exact_energy(model, frame, frame.positions + step * move, frame.cell).imag / step.imag
        assert -np.vdot(found.forces[i, :n], move) == pytest.approx(slope, rel=1e-9)
        slope = exact_energy(model, frame, frame.positions @ strain, frame.cell @ strain).imag
        assert -np.vdot(found.virial[i], strain.imag) / slope == pytest.approx(1, rel=1e-9)
        np.testing.assert_array_equal(batch.labels.forces[i, :n], frame.forces)
    assert batch.is_atom.sum(1).tolist() == [6, 3, 5, 0]
    assert not (found.forces[~batch.is_atom].any() or found.energy[3] or found.virial[3].any())


def test_errors_leave_out_padding_and_missing_virials(model, frames, batches):
    (batch,) = batches
    found, errors = jax.tree.map(
        np.asarray, quick_jit(lambda b: (b.predict(model), b.mean_squared_errors(model)))(batch)
    )
    expected = [
        np.mean([((exact_energy(model, frame) - frame.energy) / len(frame.types)) ** 2 for frame in frames]),
        np.mean((found.forces[batch.is_atom] - np.vstack([frame.forces for frame in frames])) ** 2),
        np.mean(((found.virial[0] - frames[0].virial) / 6) ** 2),
    ]
    np.testing.assert_allclose(errors, expected, rtol=1e-9)
    np.testing.assert_allclose(batches.rmse(model), np.sqrt(expected), rtol=1e-9)


def test_the_stacked_lists_serve_the_models_own_energy(model, frames, batches):
    def energy(frame):
        return model.energy(frame.positions, frame.cell, frame.neighbors, fparam=frame.fparam, aparam=frame.aparam)

    expected = [*(exact_energy(model, frame) for frame in frames), 0]
    np.testing.assert_allclose(quick_jit(jax.vmap(energy))(*batches), expected, atol=1e-10)


def test_float32_resolves_energies_far_below_its_step_at_their_size(frames):
    heavy = [dataclasses.replace(frame, energy=frame.energy - 1e5 * len(frame.types)) for frame in frames]
    with jax.enable_x64(False), warnings.catch_warnings(action="error"):
        model = atomistic.create(SIMPLE, heavy, key=jax.random.key(0))
        (batch,) = atomistic.Batches(model, heavy, 3, max_shapes=1)
        errors = np.asarray(predict(batch, shifted(model)).energy) - batch.labels.energy
        expected = [exact_energy(shifted(model), frame) - frame.energy for frame in heavy]
    assert errors.dtype == np.float32
    assert np.spacing(np.float32(abs(heavy[0].energy))) > 0.05
    np.testing.assert_allclose(errors, expected, atol=2e-5)


@pytest.fixture(scope="module")
def by_size():
    frames = atomistic.read_frames([labelled(count, count) for count in range(1, 13)], TYPE_MAP)
    return atomistic.create(CONFIG, frames, key=jax.random.key(0)), frames


def numbers(batches):
    """The frames, which the test has numbered in their forces."""
    return [int(number) for batch in batches for number in batch.labels.forces[:, 0, 0][batch.is_atom[:, 0]]]


@given(sizes=st.lists(st.integers(0, 11), min_size=1, max_size=12), size=st.integers(1, 4), most=st.integers(1, 3))
def test_each_pass_holds_every_frame_once_in_few_shapes(by_size, sizes, size, most):
    model, frames = by_size
    frames = [dataclasses.replace(frames[k], forces=np.full((k + 1, 3), i)) for i, k in enumerate(sizes)]
    batches = atomistic.Batches(model, frames, size, max_shapes=most)
    ordered, shuffled = list(batches), list(batches.shuffled(2 * len(batches)))
    assert len(ordered) == len(batches)
    for one_pass in ordered, shuffled[: len(batches)], shuffled[len(batches) :]:
        assert sorted(numbers(one_pass)) == list(range(len(sizes)))
    leaves = [jax.tree.flatten(batch) for batch in ordered + shuffled]
    assert len({(tree, *((a.shape, a.dtype) for a in arrays)) for arrays, tree in leaves}) <= most
    assert {len(array) for arrays, _ in leaves for array in arrays} == {size}


def test_a_shape_is_added_only_where_it_saves_much(by_size):
    model, frames = by_size
    batches = atomistic.Batches(model, [frames[count - 1] for count in (2, 2, 2, 3, 11, 12, 12)])
    assert {batch.positions.shape[1] for batch in batches} == {3, 12}


def test_the_seed_decides_the_order_and_the_cache_changes_nothing(by_size, monkeypatch):
    def energies(seed):
        return [batch.labels.energy[0] for batch in atomistic.Batches(*by_size).shuffled(24, seed=seed)]

    first = energies(0)
    monkeypatch.setattr(padding, "CACHE_BYTES", 0)
    assert first == energies(0) != energies(1)
    assert first[:12] != first[12:]


def test_frames_that_the_model_cannot_hold_are_reported(by_size):
    _, frames = by_size
    sparse = atomistic.create(CONFIG, frames[:2], key=jax.random.key(0))
    with pytest.warns(UserWarning, match=r"slots for in 2 of the frames, first in .*frame 10: sel is"):
        atomistic.Batches(sparse, frames[:2] + frames[10:])
    fast = by_size[0].tabulated(1e-3, 1.5)
    with pytest.warns(UserWarning, match=r"closer than the tables cover .*frame 11: .*min_distance below 0\.9"):
        atomistic.Batches(fast, frames[11:])


@pytest.mark.slow
def test_beyond_the_tables_predictions_are_nan_and_rmse_uses_the_networks(model, frames, batches):
    narrow = model.tabulated(1e-3, 1.5)
    assert np.isnan(predict(*batches, narrow).forces[0]).all()
    assert batches.rmse(narrow) == batches.rmse(model)


def test_refusals(model, frames):
    with pytest.raises(ValueError, match="size must be 1 or more"):
        atomistic.Batches(model, frames, 0)
    with pytest.raises(ValueError, match="frame 1: this model needs fparam"):
        atomistic.Batches(model, [dataclasses.replace(frames[1], fparam=None)])
    with pytest.raises(ValueError, match="ensemble"):
        atomistic.Batches(jax.tree.map(lambda array: np.stack([array] * 2), model), frames)
