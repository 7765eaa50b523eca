"""DeePMD-kit's models of dipoles and polarisabilities in tests/data, and systems with random labels for such."""

import functools
import json
from pathlib import Path

import numpy as np

from gradlib import atomistic
from tests.atomistic.formats.model_files import MODELS
from tests.atomistic.training.jobs import changed, write_system

TENSORS = MODELS / "tensors"
POLAR_JOB = changed(
    model__fitting_net={"type": "polar", "neuron": [6], "scale": [1.5, 0.7], "seed": 3},
    loss={"type": "tensor", "pref": 0.5, "pref_atomic": 2, "enable_atomic_weight": True},
)


@functools.cache
def loaded(name):
    return atomistic.load(TENSORS / name)


def reference(name):
    """The arguments of `evaluate`, and DeePMD-kit's atomic values."""
    record = json.loads((TENSORS / f"{name.partition('.')[0]}.json").read_text())
    inputs = {key: np.array(value) for key, value in record.items()}
    return inputs, inputs.pop("atomic").reshape(12, *(3,) * (1 if "dipole" in name else 2))


def assert_close(actual, expected, tolerance):
    np.testing.assert_allclose(actual, expected, 0, tolerance * np.abs(expected).max(), strict=False)
    assert np.shape(actual) == np.shape(expected)


def write_tensor_system(folder, atoms=5, frames=2, *, seed=0, **shapes):
    """A system with no energies. Each keyword names a file of random labels, and gives their shape for one frame."""
    arrays, types = write_system(folder, atoms, frames, seed=seed, labels=())
    for name in "energy", "force":
        Path(folder, "set.000", f"{name}.npy").unlink()
        del arrays[name]
    rng = np.random.default_rng(seed)
    for name, shape in shapes.items():
        arrays[name] = rng.normal(1, 1, (frames, *shape))
        np.save(Path(folder, "set.000", name), arrays[name].reshape(frames, -1))
    return arrays, types
