"""The structures and models that the benchmarks run on: real ones from ../shared, or else generated stand-ins."""

import numpy as np

from benchmarks.harness import SHARED
from gradlib import atomistic
from gradlib.atomistic._api.loading import from_tree

Structure = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Positions, types and cell."""

MODELS = SHARED / "deepmd" / "models"
_WATER = SHARED / "deepmd" / "data" / "water"


def water_box(copies: int | tuple[int, int, int] = 1) -> Structure:
    """Liquid water, 192 atoms of types O and H, repeated `copies` times along each axis: 2 gives 1,536 atoms."""
    if not _WATER.is_dir():
        return repeated(_generated_water(), copies)
    positions, cell = (np.load(_WATER / "set.000" / f"{name}.npy")[0].reshape(-1, 3) for name in ("coord", "box"))
    return repeated((positions.astype(float), np.loadtxt(_WATER / "type.raw", int), cell.astype(float)), copies)


def bcc_crystal(lattice_constant: float, copies: int) -> Structure:
    """A shaken body-centred cubic crystal of one type, with 2 copies³ atoms."""
    unit = np.array([[0, 0, 0], [0.5, 0.5, 0.5]]) * lattice_constant, np.zeros(2, int), lattice_constant * np.eye(3)
    positions, types, cell = repeated(unit, copies)
    return positions + np.random.default_rng(0).normal(0, 0.05, positions.shape), types, cell


def repeated(structure: Structure, copies: int | tuple[int, int, int]) -> Structure:
    positions, types, cell = structure
    counts = np.broadcast_to(copies, 3)
    origins = np.indices(tuple(counts)).reshape(3, -1).T @ cell
    return (origins[:, None] + positions).reshape(-1, 3), np.tile(types, len(origins)), cell * counts[:, None]


def water_model(dtype: str | None = None) -> atomistic.Potential:
    """The standard water model, dense: trained if ../shared is there, and else of that shape with random weights."""
    if (path := MODELS / "trained_water.dp").exists():
        return atomistic.load(path, dtype)
    return from_tree(random_water_tree(), dtype=dtype)


def random_water_tree() -> dict:
    from tests.atomistic.trees import model_tree

    descriptor = {"rcut": 6.0, "rcut_smth": 0.5, "sel": [46, 92], "neuron": [25, 50, 100], "axis_neuron": 16}
    return model_tree(**descriptor, type_one_side=True, fitting={"neuron": [240, 240, 240], "resnet_dt": True})


def _generated_water() -> Structure:
    """Rigid molecules in random orientations on a shaken grid, at the liquid's density."""
    rng = np.random.default_rng(0)
    oxygens = 3.11 * np.indices((4, 4, 4)).reshape(3, -1).T + rng.uniform(-0.15, 0.15, (64, 3))
    molecule = np.array([[0, 0, 0], [0.757, 0.586, 0], [-0.757, 0.586, 0]])
    rotations = np.linalg.qr(rng.normal(size=(64, 3, 3)))[0]
    return (oxygens[:, None] + molecule @ rotations).reshape(-1, 3), np.tile([0, 1, 1], 64), 12.44 * np.eye(3)
