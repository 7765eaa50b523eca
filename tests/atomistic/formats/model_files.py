"""The files in tests/data/models, what DeePMD-kit computed from them, and ways to edit them."""

import gzip
import json
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest

from gradlib.atomistic import formats
from gradlib.atomistic.formats.graphs.graph_def import graph_class
from tests.atomistic import oracle

MODELS = Path(__file__).parents[2] / "data" / "models"


def readable(pattern):
    return sorted(path.name for path in MODELS.glob(pattern) if "refuse" not in path.name)


_FEATURES = "atten(tion|_[^v]|_v2.pb)|zbl|dpa4c|compressed_|v[0-9]+_se_r|v(3|20)_hybrid|_se_e3.pb|type_embedding"
BEYOND_ORACLE = [name for name in readable("*.p[bt]*") if re.search(_FEATURES, name)]
"""The files whose features the NumPy oracle lacks. They go through the library itself."""


def within_oracle(pattern):
    return [name for name in readable(pattern) if name not in BEYOND_ORACLE]


def references(name):
    """By structure: the arguments of `evaluate`, and DeePMD-kit's results."""
    records = json.loads((MODELS / f"{name.partition('.')[0]}.json").read_text())
    outputs = ("energy", "atomic_energy", "forces", "virial")
    return {
        label: (
            {key: np.array(value) for key, value in record.items() if key not in outputs},
            {key: np.array(record[key]) for key in outputs},
        )
        for label, record in records.items()
    }


def assert_tree_gives_reference(tree, name, tolerance):
    """Through the NumPy oracle, which needs no compiling."""
    for inputs, expected in references(name).values():
        np.testing.assert_allclose(oracle.atomic_energies(tree, **inputs), expected["atomic_energy"], 0, tolerance)


def assert_model_gives_reference(model, name, tolerance):
    for label, (inputs, expected) in references(name).items():
        if label == "crowded" and "dpa4c" not in name and "expt_attention" not in name:  # these have no sel
            with pytest.warns(UserWarning, match="more neighbours"):
                result = model.evaluate(**inputs)
        else:
            result = model.evaluate(**inputs)
        # The energy of a smooth graph with exclusions changes under rotation. We give the virial's symmetric part.
        expected["virial"] = (expected["virial"] + expected["virial"].T) / 2
        for key, value in expected.items():
            np.testing.assert_allclose(getattr(result, key), value, 0, tolerance * np.abs(value).max(), err_msg=key)


def assert_same_tree(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_same_tree(actual[key], expected[key])
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_same_tree(*pair)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


def assert_refused(path, cause):
    """Returns the message, which must name the file and the cause."""
    with pytest.raises(ValueError) as refusal:
        formats.read_model(path)
    message = str(refusal.value)
    assert str(path) in message
    assert cause in message.replace(str(path), "").replace(Path(path).name.removesuffix(".gz"), "")
    return message


def members(name):
    """An archive's files, without their top folder."""
    with zipfile.ZipFile(MODELS / name) as archive:
        return {member.partition("/")[2]: archive.read(member) for member in archive.namelist()}


def write_archive(path, contents):
    with zipfile.ZipFile(path, "w") as archive:
        for member, data in contents.items():
            archive.writestr(zipfile.ZipInfo(f"model/{member}"), data)
    return path


def graph_bytes(name):
    return gzip.decompress((MODELS / f"{name}.pb.gz").read_bytes())


class EditedGraph:
    def __init__(self, name):
        self.message = graph_class().FromString(graph_bytes(name))
        self.nodes = {node.name: node for node in self.message.node}

    def attribute(self, name, key):
        return next(entry.value for entry in self.nodes[name].attr if entry.key == key)

    def set_constant(self, name, values):
        tensor = self.attribute(name, "value").tensor
        tensor.content = np.asarray(values, {2: "<f8", 3: "<i4"}[tensor.dtype]).tobytes()

    def remove(self, prefix):
        kept = [node for node in self.message.node if not node.name.startswith(prefix)]
        assert len(kept) < len(self.message.node)
        self.message = graph_class()(node=kept)
        self.nodes = {node.name: node for node in self.message.node}

    def write(self, folder):
        path = folder / "edited.pb"
        path.write_bytes(self.message.SerializeToString())
        return path
