"""Model files in and out, whatever their format."""

import os
from pathlib import Path

from gradlib._core.files import atomic_write
from gradlib.atomistic.formats.streams import open_bytes
from gradlib.atomistic.formats.tree import Tree


def read_model(path: str | os.PathLike[str]) -> Tree:
    """DeePMD's tree of dicts and lists, with NumPy arrays in place."""
    from gradlib.atomistic.formats import hdf5, yaml_text

    with open_bytes(path) as stream:
        reader = hdf5 if stream.read(4) == b"\x89HDF" else yaml_text
        stream.seek(0)
        try:
            tree = reader.read(stream)
            tree["model"]
        except Exception as error:
            raise ValueError(f"{path} is damaged, or is no DeePMD model: {error}") from error
    return tree


def write_model(path: str | os.PathLike[str], tree: Tree) -> None:
    """Writes `tree` atomically: as YAML if `path` ends in .yaml or .yml, else as .dp."""
    from gradlib.atomistic.formats import hdf5, yaml_text

    writer = yaml_text if Path(path).suffix.lower() in (".yaml", ".yml") else hdf5
    with atomic_write(path) as scratch:
        writer.write(scratch, tree)
