"""`with_offsets`."""

import dataclasses

import ase
import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

from gradlib import atomistic
from gradlib.atomistic._api.loading import from_tree
from tests.atomistic.trees import model_tree, random_structure

pytestmark = pytest.mark.usefixtures("quick_compilation")

SYMBOLS = ["O", "H", "C"]


@pytest.fixture(scope="module")
def model():
    return from_tree(model_tree("se_r", types=3, neuron=[2], dtype="float32"))


@pytest.fixture(scope="module")
def frames(model):
    """Of O and H in three compositions, with the model's own labels."""
    structures = []
    for n in 2, 3, 5:
        positions, types, cell = random_structure(n, seed=n)
        structures.append(atoms := ase.Atoms(np.take(SYMBOLS, types), positions, cell=cell, pbc=True))
    for atoms, found in zip(structures, model.evaluate_many(structures)):
        atoms.info["energy"], atoms.arrays["forces"] = found.energy, found.forces
    return atomistic.read_frames(structures, ["H", "O"])


@hypothesis.given(shifts=st.tuples(st.floats(-3e4, 3e4), st.floats(-3e4, 3e4)))
@hypothesis.settings(max_examples=5)
def test_a_shift_of_each_element_is_found_and_changes_nothing_else(model, frames, shifts, tmp_path_factory):
    by_symbol = dict(zip(SYMBOLS, [*shifts, 0]))
    moved = [dataclasses.replace(f, energy=f.energy + sum(map(by_symbol.get, f.symbols))) for f in frames]
    model.with_offsets(moved).save(path := tmp_path_factory.mktemp("offsets") / "model.dp")
    structure = random_structure(6, types=3)
    before, after = (each.evaluate(*structure) for each in (model, atomistic.load(path)))
    np.testing.assert_array_equal(after.forces, before.forces)
    want = np.take([*shifts, 0], structure[1])
    np.testing.assert_allclose(after.atomic_energy - before.atomic_energy, want, rtol=0, atol=1e-8)


def test_a_frame_that_does_not_fit_is_named(model, frames):
    foreign = dataclasses.replace(frames[1], type_map=("H", "Xe"))
    with pytest.raises(ValueError, match="frame 1: the element 'Xe' is not in type_map"):
        model.with_offsets([frames[0], foreign])
