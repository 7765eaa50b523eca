"""Labelled structures for the tests, and the files that hold them."""

import ase
import numpy as np
from ase.calculators.singlepoint import SinglePointCalculator

from tests.atomistic.trees import random_structure

TYPE_MAP = ["O", "H"]
OFFSETS = np.array([-432.123456789, -13.612345678])
SMALL = {"rcut": 3.0, "rcut_smth": 0.8, "neuron": [2, 4]}
CONFIG = {
    "type_map": TYPE_MAP,
    "descriptor": {"type": "se_e2_a", "axis_neuron": 2, **SMALL},
    "fitting_net": {"neuron": [5, 5]},
}


def labelled(count=5, seed=0, pbc=True, noise=0.1, **info):
    """An `ase.Atoms` with random labels, whose energy is near the sum of OFFSETS."""
    rng = np.random.default_rng(seed)
    positions, types, cell = random_structure(count, seed=seed)
    positions = positions @ np.linalg.inv(cell) % 1 @ cell
    atoms = ase.Atoms(np.take(TYPE_MAP, types), positions, cell=cell if np.any(pbc) else None, pbc=pbc, info=info)
    results = {"energy": OFFSETS[types].sum() + noise * rng.normal(), "forces": rng.normal(size=(count, 3))}
    atoms.calc = SinglePointCalculator(atoms, **results, stress=rng.normal(size=6) if np.all(pbc) else None)
    return atoms


def system_arrays(frames=3, atoms=4, seed=0):
    """The arrays of a DeePMD set, by the names of their files."""
    rng = np.random.default_rng(seed)
    widths = {"coord": 3 * atoms, "force": 3 * atoms, "virial": 9, "fparam": 2, "aparam": 2 * atoms}
    arrays = {name: rng.uniform(0, 4, (frames, width)) for name, width in widths.items()}
    box = 4 * np.eye(3).ravel() + rng.uniform(0, 0.3, (frames, 9))
    return arrays | {"box": box, "energy": rng.normal(-29944, 1, frames)}


def write_system(folder, arrays, *, types="0 1 1 0", type_map="H\nO\n", form="npy", subfolder="set.000"):
    """An entry of None is left out. The types of the system are not in the order of TYPE_MAP."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in ("type.raw", types), ("type_map.raw", type_map):
        if text is not None:
            (folder / name).write_text(text)
    for name, array in arrays.items():
        if array is not None and form == "raw":
            np.savetxt(folder / f"{name}.raw", array)
        elif array is not None:
            (folder / subfolder).mkdir(exist_ok=True)
            np.save(folder / subfolder / f"{name}.npy", array)
    return folder
