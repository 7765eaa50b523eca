"""DeePMD's .dp format: HDF5 datasets, and a JSON tree that names them."""

import json
import os
from typing import IO, Any

import h5py
import numpy as np

from gradlib.atomistic.formats.tree import Tree, map_variables


def read(stream: IO[bytes]) -> Tree:
    with h5py.File(stream, "r") as file:
        return map_variables(lambda name: np.asarray(file[name]), json.loads(file.attrs["json"]))


def write(path: os.PathLike[str], tree: Tree) -> None:
    with h5py.File(path, "w") as file:

        def store(array: Any) -> str:
            return file.create_dataset(f"variable_{len(file):04d}", data=np.asarray(array)).name

        file.attrs["json"] = json.dumps(map_variables(store, tree), separators=(",", ":"))
