"""DeePMD-kit's compressed models, on its PyTorch backend."""

import importlib.util
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.systems import Structure
from gradlib.atomistic import Potential, formats
from gradlib.atomistic._api.loading import to_tree

Results = tuple[Any, Any, Any]
"""Energy, forces and virial."""


def compressed(model: Potential, stem: Path) -> str | None:
    """The path of DeePMD-kit's own compression of `model`, or None if it is not installed."""
    if not all(importlib.util.find_spec(package) for package in ("deepmd", "torch")):
        return None
    saved, dense, path = f"{stem}.dp", frozen(stem), f"{stem}_compressed.pth"
    if not Path(path).exists():
        tree = to_tree(model.dense())
        tree["@variables"] = {"min_nbor_dist": np.array(float(model.min_nbor_dist) or 1.5)}
        formats.write_model(saved, tree)
        for command in ["convert-backend", saved, dense], ["--pt", "compress", "-i", dense, "-o", path]:
            done = subprocess.run([sys.executable, "-m", "deepmd", *command], capture_output=True, cwd=stem.parent)
            if done.returncode:
                print(f"DeePMD-kit failed on {stem.name}: {done.stderr.decode().splitlines()[-1]}", file=sys.stderr)
                return None
    return path


def frozen(stem: Path) -> str:
    """The path of the model that `compressed` started from."""
    return f"{stem}.pth"


def with_search(path: str) -> Callable[[Structure], Results]:
    """`DeepPot.eval`, from NumPy arrays to NumPy arrays."""
    from deepmd.infer import DeepPot

    _device()
    try:
        import vesin
        import vesin_torch
    except ImportError:  # its own search is quadratic in atoms, and would flatter us
        raise SystemExit('DeePMD-kit needs its fast neighbour search: pip install "vesin[torch]"') from None
    sys.modules["vesin.torch"] = vesin.torch = vesin_torch  # the name that it had before vesin 0.7
    try:
        peer = DeepPot(path, nlist_backend="vesin")
    except ValueError:  # a model that runs on a list of edges
        peer = DeepPot(path, neighbor_graph_method="vesin")
    return lambda structure: tuple(x[0] for x in peer.eval(structure[0][None], structure[2][None], structure[1]))


def with_list_given(path: str, model: Potential, structure: Structure) -> tuple[Callable[[], Any], Results]:
    """A call of `forward_lower` with everything on the device, and its results.

    The call leaves the forces on the periodic images, as it does for LAMMPS: folding them back is not timed.
    """
    import torch

    device = _device()
    peer = torch.jit.load(path, map_location=device)
    *arrays, owners = _with_images(model, structure)
    arguments = [torch.as_tensor(array[None], device=device) for array in (*arrays, owners)]

    def run() -> Any:
        found = peer.forward_lower(*arguments)
        if device.type == "cuda":
            torch.cuda.synchronize()
        return found

    found = {name: array[0].detach().cpu().numpy() for name, array in run().items()}
    forces = np.zeros_like(structure[0])
    np.add.at(forces, owners, found["extended_force"])
    return run, (found["energy"], forces, found["virial"])


def unless_out_of_memory(function: Callable[[], Any]) -> Any:
    """The result of `function`, or None if DeePMD-kit runs out of memory in it. Its cached memory is released."""
    import torch
    from deepmd.utils.errors import OutOfMemoryError

    try:
        return function()
    except (OutOfMemoryError, RuntimeError) as error:  # TorchScript turns PyTorch's own class into a RuntimeError
        if not isinstance(error, OutOfMemoryError) and "out of memory" not in str(error):
            raise
        return None
    finally:
        torch.cuda.empty_cache()


def _device() -> Any:
    from deepmd.pt.utils.env import DEVICE  # this also loads the kernels that a compressed model calls

    if (DEVICE.type == "cpu") != (jax.default_backend() == "cpu"):
        raise SystemExit(f"DeePMD-kit runs on {DEVICE} and JAX on {jax.default_backend()}; they must be alike")
    return DEVICE


def _with_images(model: Potential, structure: Structure) -> tuple[np.ndarray, ...]:
    """Positions and types with the periodic images appended, a list into those, and the atom that each one is."""
    positions, types, cell = structure
    n = len(types)
    atoms, _, index, shifts = jax.device_get(model.neighbors(*structure, capacity=model.sel).blocks)
    order = np.argsort(atoms.ravel())[:n]
    index, shifts = (array.reshape(atoms.size, *array.shape[2:])[order] for array in (index, shifts))
    slots, is_image = np.where(index < n, index, -1).astype(np.int64), shifts.any(-1)
    images, numbers = np.unique(np.column_stack([index[is_image], shifts[is_image]]), axis=0, return_inverse=True)
    slots[is_image] = n + numbers.ravel()
    owners = np.concatenate([np.arange(n), images[:, 0]])
    extended = np.concatenate([positions, positions[images[:, 0]] + images[:, 1:] @ cell])
    return extended, types[owners].astype(np.int64), slots, owners
