"""A potential in LAMMPS, through ML-IAP's unified interface."""

import contextlib
import hashlib
import os
import pickle
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from gradlib._core.files import atomic_write
from gradlib.atomistic import formats
from gradlib.atomistic._adaptors import mliap_data, portable_pickle, ranks
from gradlib.atomistic._adaptors.lammps_units import Units, is_minimising, owner_of, units_of
from gradlib.atomistic._api.arguments import checked_inputs
from gradlib.atomistic._api.functions import from_function
from gradlib.atomistic._api.loading import potential_from, to_tree
from gradlib.atomistic._api.potential import Potential
from gradlib.atomistic._engine.forces import PairEvaluator
from gradlib.atomistic._function_model.model import FunctionModel

FORMAT_VERSION = 2
"""The newest version of FILE and FILE.in. Version 1 holds a DeePMD model, and version 2 a model from a function.

The files call `restored` and `included` by name, so both must stay in this module.
"""

_HEADING = "# Written by gradlib. Include this file in place of the pair_style line."
_INCLUDE_FILE = '''{heading}
python gradlib_pair_style input 1 SELF format p here """
def gradlib_pair_style(handle):
    from gradlib.atomistic._adaptors.lammps import included
    included({version}, handle, {checksum!a}, {paths!a})
"""
python gradlib_pair_style invoke
'''
_including: list[Any] = []  # the LAMMPS instance that is reading a FILE.in, if there is one


def to_lammps(
    model_or_path: Potential | str | os.PathLike[str],
    *,
    fparam: ArrayLike | None = None,
    aparam: ArrayLike | None = None,
) -> "Unified":
    """The model as an ML-IAP "unified" object, for `lammps.mliap.load_unified`. Its `pickle(path)` writes the file.

    It gives the numbers of `Potential.evaluate` in the units of the script, which may be any but `lj`.

    Args:
        model_or_path: a `Potential`, or a file that `load` reads, in its own precision.
        fparam: the frame parameters. The default is the model's own.
        aparam: the atom parameters, which are the same for every atom.
    """
    ranks.share_the_node()
    model = potential_from("LAMMPS", model_or_path)
    if model.core.ensemble_shape:
        raise ValueError("LAMMPS needs a single model, not an ensemble; pass one of its members")
    return Unified(model, **checked_inputs(model.core, fparam, aparam, 1, np))


class Unified:
    """The interface of LAMMPS's `MLIAPUnified`. Each rank has one, which sees its atoms and their neighbours."""

    ndescriptors = nparams = 1  # LAMMPS sizes arrays by these numbers, and gradlib does not use the arrays

    def __init__(self, model: Potential, fparam: Any, aparam: Any) -> None:
        self.model, self._inputs = model, (fparam, aparam)
        self._interface, self._lammps = None, _including[-1] if _including else None
        self._version = 2 if isinstance(model.core, FunctionModel) else 1
        self.element_types = list(model.type_map)
        self.rcutfac = model.rcut / 2
        self._evaluator = PairEvaluator(model.core, fparam, aparam, ranks.own_cores())

    @property
    def interface(self) -> Any:
        """`pair_style` sets this, and then reads `rcutfac`, which is half the cutoff in the units of the script."""
        return self._interface

    @interface.setter
    def interface(self, interface: Any) -> None:
        self.rcutfac = self.model.rcut / 2 * (self._lammps or owner_of(interface)).extract_global("angstrom")
        self._interface = interface

    def compute_forces(self, data: Any) -> None:
        """Adds this rank's forces to `data`, and sets its energies. Outside LAMMPS the units are eV and Å."""
        # The units are read on every step, as they can change after `pair_style`, and instances can share this object.
        wrapper = self._interface if mliap_data.is_from_kokkos(data) else data  # Kokkos's data does not lead to LAMMPS
        instance = None if self._interface is None else self._lammps or owner_of(wrapper)
        units = Units() if instance is None else units_of(instance)
        if self.rcutfac != self.model.rcut / 2 * units.length:
            raise ValueError("the unit of length has changed since `pair_style`; put `pair_style` after `units`")
        try:
            self._compute(data, units, instance is not None and is_minimising(instance))
        except Exception:
            ranks.abort_if_parallel()
            raise

    def compute_descriptors(self, data: Any) -> None:
        """LAMMPS calls this, but all the work is done in `compute_forces`."""

    def compute_gradients(self, data: Any) -> None:
        """LAMMPS calls this, but all the work is done in `compute_forces`."""

    def pickle(self, path: str | os.PathLike[str]) -> None:
        """Writes, atomically, the file for `pair_style mliap unified FILE 0`, and FILE.in for `include`."""
        path, include = os.fspath(path), Path(f"{os.fspath(path)}.in")
        if path.endswith((".pt", ".pth")):
            raise ValueError(f"cannot write {path}: LAMMPS would hand such a file to PyTorch; end its name in .pkl")
        if include.is_file() and not include.read_bytes().startswith(_HEADING.encode()):
            raise ValueError(f"cannot write {include}: it exists, and gradlib did not write it; choose another name")
        pickled, paths = pickle.dumps(self), list(dict.fromkeys([os.path.abspath(path), path, os.path.basename(path)]))
        fields = {"version": self._version, "checksum": hashlib.sha256(pickled).hexdigest(), "paths": paths}
        with atomic_write(path) as model_file:
            model_file.write_bytes(pickled)
            with atomic_write(include) as include_file:  # only now, so that an error names the right file
                include_file.write_text(_INCLUDE_FILE.format(heading=_HEADING, **fields))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles only files, names and plain numbers, so that later versions of gradlib, JAX and NumPy can read it."""
        if isinstance(core := self.model.core, FunctionModel):
            function, stored = core.function, portable_pickle.dumps((core.function.function, core.weights))
            options = {"rcut": function.rcut, "type_map": function.type_map, "dtype": core.dtype.name}
            return restored, (self._version, stored, options, function.had_x64)
        with tempfile.TemporaryDirectory() as folder, jax.enable_x64(True):
            formats.write_model(path := Path(folder, "model.dp"), to_tree(self.model))
            inputs = (None if values is None else values.ravel().tolist() for values in self._inputs)
            return restored, (self._version, path.read_bytes(), *inputs)

    def _compute(self, data: Any, units: Units, in_minimize: bool) -> None:
        if not data.nlistatoms:
            data.energy = 0.0
            return
        pairs = mliap_data.read_pairs(data)
        if min(pairs.types.min(), pairs.other_types.min(initial=0)) < 0:
            raise ValueError("an atom's type is NULL in pair_coeff; use pair_style hybrid, with another style for it")
        pairs = pairs._replace(vectors=_scaled(pairs.vectors, 1 / units.length))
        energies, slopes = self._evaluator(pairs, is_minimising=in_minimize)
        mliap_data.write_results(data, _scaled(energies, units.energy), _scaled(slopes, units.energy / units.length))


def restored(version: int, *contents: Any) -> Unified:
    """Rebuilds a `Unified` when its pickle is loaded."""
    _check_version(version)
    if version == 2:
        stored, options, had_x64 = contents
        ranks.share_the_node()  # before the first array starts JAX
        with jax.enable_x64(had_x64):
            return to_lammps(from_function(*portable_pickle.loads(stored), **options))
    model, fparam, aparam = contents
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.dp")).write_bytes(model)
        return to_lammps(path, fparam=fparam, aparam=aparam)


def included(version: int, *contents: Any) -> None:
    """Runs `pair_style` for FILE.in, which passes the handle of the LAMMPS instance.

    LAMMPS does not say where an included file lies. So FILE is looked for in several places, and known by its checksum.
    """
    import lammps

    _check_version(version)
    handle, checksum, paths = contents
    for path in filter(os.path.isfile, paths):
        if hashlib.sha256(Path(path).read_bytes()).hexdigest() == checksum:
            _including.append(instance := lammps.lammps(ptr=handle))
            try:
                with contextlib.chdir(Path(path).parent):  # LAMMPS garbles a folder's name that is not ASCII
                    return instance.command(f'pair_style mliap unified """{Path(path).name}""" 0')
            finally:
                _including.pop()
    raise FileNotFoundError(
        f"the model that was written with this include file is not at {' or '.join(paths)}; "
        "copy it into the folder where LAMMPS runs, or write both files again with `gradlib lammps`"
    )


def _check_version(version: int) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(f"the file has format {version}, but this gradlib reads up to {FORMAT_VERSION}; upgrade it")


def _scaled(values: np.ndarray, factor: float) -> np.ndarray:
    return values if factor == 1 else values * factor  # `units metal` needs no copy
