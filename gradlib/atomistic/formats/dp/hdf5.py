"""DeePMD's .dp format: HDF5 datasets, and a JSON tree that names them."""

import io
import itertools
import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

import numpy as np

from gradlib.atomistic.formats import limits
from gradlib.atomistic.formats.dp.tree import Tree, map_variables, parse_json


def _python() -> Path | None:
    """The interpreter of this installation. `sys.executable` may be None, or another program such as LAMMPS."""
    version = f"{sysconfig.get_python_version()}{getattr(sys, 'abiflags', '')}"
    names = ("python.exe", "Scripts/python.exe") if os.name == "nt" else (f"bin/python{version}",)
    places = (Path(prefix, name) for prefix in (sys.exec_prefix, sys.base_exec_prefix) for name in names)
    return next((place for place in places if os.access(place, os.X_OK)), None)


def _ask_worker(python: Path, data: bytes) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(str(folder) for folder in sys.path if folder),
        "HDF5_PLUGIN_PRELOAD": "::",  # a file may not make HDF5 load filter libraries
        "OPENBLAS_NUM_THREADS": "1",  # each thread's buffers would count against the memory limit
    }
    command = [str(python), "-P", str(Path(__file__).with_name("hdf5_worker.py")), str(limits.MAX_UNPACKED_BYTES)]
    worker = subprocess.run(command, input=data, capture_output=True, env=environment, check=False)
    if worker.returncode and b"ready" not in worker.stderr.splitlines():
        raise ChildProcessError(f"the HDF5 reader did not start: {worker.stderr.decode(errors='replace')}")
    if worker.returncode:
        raise ValueError("it is a damaged HDF5 file, on which the HDF5 library crashed or stalled")
    output = io.BytesIO(worker.stdout)
    header = json.loads(output.readline())
    return header, {name: np.lib.format.read_array(output) for name in header.get("names", ())}


def decode(data: bytes) -> Tree:
    """Reads the file in a process of its own, if there can be one. hdf5_worker.py says why."""
    if (python := _python()) is None:
        from gradlib.atomistic.formats.dp import hdf5_worker

        header, arrays = hdf5_worker.answer(data, limits.MAX_UNPACKED_BYTES, is_own_process=False)
    else:
        header, arrays = _ask_worker(python, data)
    if "error" in header:
        raise ValueError(header["error"])
    budget = limits.Budget()

    def fetch(name: Any) -> np.ndarray:
        if not isinstance(name, str) or name.lstrip("/") not in arrays:
            raise ValueError(f"it is damaged: it lacks the dataset {name!r:.80}")
        array = arrays[name.lstrip("/")]
        budget.spend(array.nbytes)  # the tree may use one dataset many times
        return array

    return map_variables(fetch, parse_json(header["json"]))


def encode(tree: Tree) -> bytes:
    import h5py

    output, numbers = io.BytesIO(), itertools.count()
    # In the layout of HDF5 1.10, the library's own records have checksums, and one for an array takes little room.
    with h5py.File(output, "w", libver=("v110", "v110")) as file:

        def store(variable: Any) -> str:
            array = np.asarray(variable)
            checksum = {"fletcher32": True, "chunks": array.shape} if array.ndim and array.size else {}
            return file.create_dataset(f"variable_{next(numbers):04d}", data=array, **checksum).name

        file.attrs["json"] = json.dumps(map_variables(store, tree), separators=(",", ":"))
    return output.getvalue()
