"""The units of a LAMMPS script, which ML-IAP does not pass to a model, so that they must be asked of LAMMPS itself."""

import ctypes
import functools
import os
import struct
from typing import Any, NamedTuple

_BOLTZMANN = 8.617343e-5  # in eV/K, as LAMMPS has it under `units metal`
_WORD = ctypes.sizeof(ctypes.c_void_p)


class Units(NamedTuple):
    """One Å and one eV in the units of the script."""

    length: float = 1.0
    energy: float = 1.0


def units_of(lammps: Any) -> Units:
    """The factors that `pair_style deepmd` uses, from a `lammps.lammps` instance."""
    if lammps.extract_global("units") == "lj":
        raise ValueError(
            "the model needs physical units, but the script has `units lj`, which is LAMMPS's default; "
            "begin the script with `units metal` or `units real`"
        )
    return Units(lammps.extract_global("angstrom"), lammps.extract_global("boltz") / _BOLTZMANN)


def is_minimising(lammps: Any) -> bool:
    """The library answers 1 during `run` and 2 during `minimize`. Python's `is_running` tells only the first."""
    return lammps.lib.lammps_is_running(lammps.lmp) == 2


def owner_of(wrapper: Any) -> Any:
    """The `lammps.lammps` instance behind ML-IAP's `interface` or `data` object.

    No function gives it. But these Python objects hold a pointer to a C++ object of LAMMPS's base class `Pointers`.
    That class stores the address of the instance, followed by the addresses of the instance's own fields in order.
    LAMMPS is called only if this pattern is found.
    """
    for pointer in _read_words(id(wrapper), type(wrapper).__basicsize__ // _WORD):
        words = _read_words(pointer, 8)[1:]  # the first word points to the virtual functions
        if words and words[1:] == [words[0] + i * _WORD for i in range(6)]:
            return _instance_at(words[0])
    raise ValueError(
        "this build of LAMMPS does not let the model find the script's units. `gradlib lammps MODEL -o FILE` also "
        "writes FILE.in, which passes them on: replace the script's `pair_style` line by `include FILE.in`"
    )


def _read_words(address: int, count: int) -> list[int]:
    """The words at an address, or none if it is invalid. A pipe reports that as an error, where Python would crash."""
    reader, writer = os.pipe()
    try:
        size = os.write(writer, (ctypes.c_size_t * count).from_address(address))
        return list(struct.unpack(f"{count}P", os.read(reader, size))) if size == count * _WORD else []
    except OSError:
        return []
    finally:
        os.close(reader)
        os.close(writer)


@functools.cache
def _instance_at(address: int) -> Any:
    import lammps

    signature = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
    return lammps.lammps(ptr=signature(("PyCapsule_New", ctypes.pythonapi))(address, None, None))
