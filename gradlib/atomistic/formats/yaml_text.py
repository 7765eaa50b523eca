"""DeePMD's YAML format: the tree itself, with arrays as nested lists."""

import os
from typing import IO, Any

import numpy as np
import yaml

from gradlib.atomistic.formats.tree import Tree, map_variables


def read(stream: IO[bytes]) -> Tree:
    tree = yaml.load(stream, yaml.CSafeLoader)
    return map_variables(lambda node: np.asarray(node["value"], node["dtype"]), tree)


def write(path: os.PathLike[str], tree: Tree) -> None:
    def spell(array: Any) -> Tree:
        array = np.asarray(array)
        return {
            "@class": "np.ndarray",
            "@is_variable": True,
            "@version": 1,
            "dtype": array.dtype.name,
            "value": array.tolist(),
        }

    with open(path, "w", encoding="utf-8") as file:
        yaml.safe_dump(map_variables(spell, tree), file)
