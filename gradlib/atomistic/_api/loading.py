"""Models from files."""

import os
from importlib import resources
from typing import Any

import jax
from jax.typing import DTypeLike

from gradlib.atomistic import formats
from gradlib.atomistic._api.atomic_model import AtomicModel, deepmd
from gradlib.atomistic._api.potential import Potential
from gradlib.atomistic._api.tensor_model import TensorModel, require_potential
from gradlib.atomistic._engine.protocol import LocalModel
from gradlib.atomistic._model import reading, source, writing
from gradlib.atomistic._model.deep_model import DeepModel
from gradlib.atomistic._model.deep_tensor_model import DeepTensorModel
from gradlib.atomistic._model.tensor_fitting import TensorFitting
from gradlib.atomistic._runtime.forks import require_jax
from gradlib.atomistic.formats.dp.tree import Tree

AnyModel = Potential | TensorModel


def load(path: str | os.PathLike[str], dtype: DTypeLike | None = None) -> Potential | TensorModel:
    """The DeePMD model in a file. The format is recognised by content.

    An energy model gives a `Potential`, and a model of dipoles or polarisabilities gives a `TensorModel`.

    Args:
        path: a .dp, .yaml, .pth or .pb file. One that `Potential.save` wrote from a tabulated model gives such a model.
        dtype: float32 or float64. The default is the file's; if that is float64 while `jax_enable_x64` is off, the
            model is float32 and a warning says so.

    Raises:
        ValueError: if the file is damaged, or holds something that is not supported. It names the file and the key.
    """
    dtype = reading.checked_dtype(dtype)
    return from_tree(formats.read_model(path), os.fspath(path), dtype)


def from_tree(tree: Tree, name: str = "the model", dtype: DTypeLike | None = None) -> AnyModel:
    """The model in DeePMD's top-level `tree`. Errors and warnings call it `name`."""
    require_jax()
    model, float64_model = reading.from_tree(tree, name, reading.checked_dtype(dtype))
    key = jax.device_put(source.remembered(writing.source_of(model, tree, float64_model)).astype(model.dtype))
    fields = vars(model) | {"source_key": key}
    return public(DeepTensorModel(**fields) if isinstance(model.fitting, TensorFitting) else DeepModel(**fields))


def public(core: LocalModel) -> AnyModel:
    return Potential(core) if core.kind == "energy" else TensorModel(core)


def potential_from(action: str, source: Any) -> Potential:
    """The potential for an `action`, which may be given as a file. That is read in its own precision."""
    if isinstance(source, str | os.PathLike):
        with jax.enable_x64(True):
            source = load(source)
    return require_potential(action, source, "model_or_path must be a Potential or a path")


def to_tree(model: AtomicModel) -> Tree:
    """DeePMD's top-level tree for `model`."""
    return writing.to_tree(deepmd("saving", model))


def demo_model(dtype: DTypeLike | None = None) -> Potential:
    """A small se_e2_a model of copper, on its networks, for trying things out without a download.

    It was trained on ASE's EMT: on strained and shaken fcc crystals near a = 3.59 Å, some with a vacancy or a surface.
    It is no model for research.

    Args:
        dtype: float32 or float64. The default is JAX's default float.
    """
    with resources.as_file(resources.files("gradlib") / "data" / "copper.dp") as path:
        return Potential(load(path, jax.dtypes.canonicalize_dtype(float) if dtype is None else dtype).core)
