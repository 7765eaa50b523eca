"""A potential in LAMMPS, through ML-IAP's unified interface. Nothing here imports LAMMPS."""

import os
import pickle
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from gradlib._core.files import atomic_write
from gradlib.atomistic import formats
from gradlib.atomistic._adaptors import ranks
from gradlib.atomistic._adaptors.given_pairs import GivenPairs, PairEvaluator
from gradlib.atomistic._api.loading import load
from gradlib.atomistic._api.potential import Potential
from gradlib.atomistic._model import writing
from gradlib.atomistic._model.model import is_ensemble

FORMAT_VERSION = 1
"""Of the pickled file. That names `restored` in this module, so the function must stay here."""


def to_lammps(
    model_or_path: Potential | str | os.PathLike[str],
    *,
    fparam: ArrayLike | None = None,
    aparam: ArrayLike | None = None,
) -> "Unified":
    """The model as an ML-IAP "unified" object, for `lammps.mliap.load_unified`. Its `pickle(path)` writes the file.

    It gives the numbers of `Potential.evaluate`, on tables if the model has them, and needs `units metal`.

    Args:
        model_or_path: a `Potential`, or a file that `load` reads, in its own precision.
        fparam: the frame parameters. The default is the model's own.
        aparam: the atom parameters, which are the same for every atom.
    """
    ranks.limit_xla_threads()
    if isinstance(model_or_path, str | os.PathLike):
        with jax.enable_x64(True):
            model_or_path = load(model_or_path)
    if not isinstance(model_or_path, Potential):
        raise TypeError(f"model_or_path must be a Potential or a path, but was a {type(model_or_path).__name__}")
    if is_ensemble(model_or_path):
        raise ValueError("LAMMPS needs a single model, not an ensemble; pass one of its members")
    return Unified(model_or_path, *model_or_path.fitting.checked_inputs(fparam, aparam, 1, np))


class Unified:
    """What LAMMPS's `MLIAPUnified` asks for. Each rank has one, and sees its own atoms and their neighbours."""

    ndescriptors = nparams = 1  # LAMMPS sets memory aside for these, which nothing here uses

    def __init__(self, model: Potential, fparam: Any, aparam: Any) -> None:
        self.model, self._inputs = model, (fparam, aparam)
        self.interface = None
        self.element_types = list(model.type_map)
        self.rcutfac = model.rcut / 2
        self._evaluator = PairEvaluator(model, fparam, aparam, ranks.own_cores())

    def compute_forces(self, data: Any) -> None:
        """Adds this rank's forces to `data`, and sets its energies."""
        _require_metal_units()
        try:
            self._compute(data)
        except Exception:
            ranks.end_if_others_would_wait()
            raise

    def compute_descriptors(self, data: Any) -> None:
        """`compute_forces` does it all."""

    def compute_gradients(self, data: Any) -> None:
        """`compute_forces` does it all."""

    def pickle(self, path: str | os.PathLike[str]) -> None:
        """Writes, atomically, the file for `pair_style mliap unified FILE 0`."""
        if os.fspath(path).endswith((".pt", ".pth")):
            raise ValueError(f"cannot write {path}: LAMMPS would hand such a file to PyTorch; end its name in .pkl")
        with atomic_write(path) as scratch:
            scratch.write_bytes(pickle.dumps(self))

    def __reduce__(self) -> tuple[Any, ...]:
        """A .dp file and plain numbers, which later versions of gradlib, JAX and NumPy can read."""
        with tempfile.TemporaryDirectory() as folder, jax.enable_x64(True):
            formats.write_model(path := Path(folder, "model.dp"), writing.to_tree(self.model))
            inputs = (None if values is None else values.ravel().tolist() for values in self._inputs)
            return restored, (FORMAT_VERSION, path.read_bytes(), *inputs)

    def _compute(self, data: Any) -> None:
        # Views of no atoms or no pairs raise. With `ghostneigh`, ghosts and their pairs come last.
        if not (n := data.nlistatoms):
            data.energy = 0.0
            return
        others, vectors = (data.jelems, data.rij) if data.npairs else (np.zeros(0, np.int32), np.zeros((0, 3)))
        pairs = GivenPairs(np.array(data.ielems[:n]), np.array(data.numneighs[:n]), others, vectors)
        if min(pairs.types.min(), others.min(initial=0)) < 0:
            raise ValueError("an atom's type is NULL in pair_coeff; that needs pair_style hybrid, with a style for it")
        energies, slopes = self._evaluator(pairs)
        data.eatoms, data.energy = energies, float(energies.sum())
        if data.npairs:
            data.update_pair_forces(slopes)


def restored(version: int, *contents: Any) -> Unified:
    """What a pickled `Unified` calls."""
    if version > FORMAT_VERSION:
        raise ValueError(f"the file has format {version}, but this gradlib reads up to {FORMAT_VERSION}; upgrade it")
    model, fparam, aparam = contents
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.dp")).write_bytes(model)
        return to_lammps(path, fparam=fparam, aparam=aparam)


def _require_metal_units() -> None:
    """The interface does not tell. But where Python drives LAMMPS, the call that led here is a method of its own."""
    if (driver := getattr(sys.modules.get("lammps"), "lammps", None)) is None:
        return
    for frame, _ in traceback.walk_stack(sys._getframe()):
        caller: Any = frame.f_locals.get("self") if frame.f_globals.get("__name__") == driver.__module__ else None
        if isinstance(caller, driver):
            if (units := caller.extract_global("units")) != "metal":
                raise ValueError(f"the script must say `units metal`, for eV and Å, but has `units {units}`")
            return
