"""Pickles a user's function and parameters so that another program, with later versions of the libraries, reads them.

Arrays and tables are stored in their own file formats. Functions and classes are stored by name, as pickle does.
"""

import io
import pickle
import tempfile
import types
from pathlib import Path
from typing import Any

import jax
import numpy as np

from gradlib.tabulate.table import Table


def dumps(value: Any) -> bytes:
    try:
        _Pickler(stream := io.BytesIO(), protocol=5).dump(value)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise ValueError(
            f"the model's function or its parameters cannot be pickled for LAMMPS: {error}. Define the function with "
            "def at the top level of a module that LAMMPS's Python can import, and import it from there"
        ) from None
    return stream.getvalue()


def loads(data: bytes) -> Any:
    return _Unpickler(io.BytesIO(data)).load()


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> tuple[str, bytes] | None:
        if isinstance(value, types.FunctionType | type) and value.__module__ == "__main__":
            raise pickle.PicklingError(f"{value.__name__} is defined in the running script or notebook (__main__)")
        if isinstance(value, Table):
            with tempfile.TemporaryDirectory() as folder:
                value.save(path := Path(folder, "table.npz"))
                return "table", path.read_bytes()
        if isinstance(value, jax.Array | np.ndarray) and not np.asarray(value).dtype.hasobject:
            np.save(stream := io.BytesIO(), value)
            return "jax" if isinstance(value, jax.Array) else "numpy", stream.getvalue()
        return None


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, stored: tuple[str, bytes]) -> Any:
        kind, contents = stored
        if kind == "table":
            with tempfile.TemporaryDirectory() as folder:
                (path := Path(folder, "table.npz")).write_bytes(contents)
                return Table.load(path)
        array = np.load(io.BytesIO(contents))
        return jax.device_put(array) if kind == "jax" else array

    def find_class(self, module: str, name: str) -> Any:
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError) as error:
            raise ValueError(
                f"the model needs {name} from the module {module}, which cannot be imported here: {error}. Put the "
                "folder of that module on PYTHONPATH"
            ) from None
