"""Calls DeePMD-kit 3.2.0's own table kernels through ctypes. The package is located, never imported.

On a GPU its kernels also need nvidia-cuda-runtime-cu12.
"""

import ctypes
import functools
import importlib.util
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# The parameters of each function, as the Itanium C++ ABI spells them.
_SIGNATURES = {
    "se_a": "PT_PKS1_" + "S4_" * 4 + "iiibi",
    "se_a_grad": "PT_S2_S2_PKS1_" + "S4_" * 5 + "iiibi",
    "se_a_grad_grad": "PT_PKS1_" + "S4_" * 7 + "iiibi",
    "se_t": "PT_PKS1_" + "S4_" * 3 + "iiii",
    "se_t_grad": "PT_S2_PKS1_" + "S4_" * 4 + "iiii",
    "se_r": "PT_PKS1_" + "S4_" * 2 + "iii",
    "se_r_grad": "PT_PKS1_" + "S4_" * 3 + "iii",
}


def is_installed() -> bool:
    return any(peer.version == "3.2.0" for peer in metadata.distributions(name="deepmd-kit"))


def bind(
    kernel: str, shapes: Sequence[Any], table: jax.Array, info: np.ndarray, inputs: Sequence[Any], sizes: Sequence[int]
) -> Callable[[], list[Any]]:
    """A function that allocates outputs of `shapes`, runs `kernel`, waits, and returns them."""
    device = "cpu" if jax.default_backend() == "cpu" else "gpu"
    name = f"tabulate_fusion_{kernel}_{device}"
    function = getattr(_library(device), f"_ZN6deepmd{len(name)}{name}I{table.dtype.char}EEv{_SIGNATURES[kernel]}")
    function.restype = None
    arguments = [table, np.asarray(info, table.dtype), *inputs]  # even the CUDA kernels read info on the host

    def run() -> list[Any]:
        outputs = [shape and (_host_array if device == "cpu" else jnp.empty)(shape, table.dtype) for shape in shapes]
        function(*(ctypes.c_void_p(_address(array)) for array in (*outputs, *arguments)), *sizes)
        return [output for output in outputs if output is not None]

    return run


def _host_array(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An array from plain `malloc`, like those of XLA. By default NumPy would also ask for huge pages."""
    asked = np._core.multiarray._set_madvise_hugepage(False)  # type: ignore[attr-defined]
    array = np.empty(shape, dtype)
    np._core.multiarray._set_madvise_hugepage(asked)  # type: ignore[attr-defined]
    return array


@functools.cache
def _library(device: str) -> ctypes.CDLL:
    if device == "cpu":
        return ctypes.CDLL(_library_path("deepmd", "libdeepmd.so"))
    ctypes.CDLL(_library_path("nvidia.cuda_runtime", "libcudart.so.12"))  # DeePMD-kit then finds it by name
    return ctypes.CDLL(_library_path("deepmd", "libdeepmd_op_cuda.so"))


def _library_path(package: str, name: str) -> str:
    spec = importlib.util.find_spec(package)
    if spec is None or not spec.submodule_search_locations:
        raise ModuleNotFoundError(f"DeePMD-kit's kernels need the package {package}")
    return str(Path(spec.submodule_search_locations[0]) / "lib" / name)


def _address(array: Any) -> int | None:
    if array is None:
        return None
    return array.ctypes.data if isinstance(array, np.ndarray) else array.block_until_ready().unsafe_buffer_pointer()
