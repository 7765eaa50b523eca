"""A script that unpacks the HDF5 file on its standard input. It imports nothing of gradlib, so that it starts fast.

The HDF5 library trusts a file's own bookkeeping, and one wrong byte can make it loop for ever or crash. Here that ends
only this process. Standard output gets a line of JSON, {"error": ...} or {"json": ..., "names": ...}, and then one .npy
record for each name. The argument is the most bytes that the datasets may add up to.
"""

import contextlib
import faulthandler
import io
import json
import os
import sys
from collections.abc import Callable
from typing import Any

import h5py
import numpy as np

_SECONDS_PER_STEP = 3.0  # a step takes a millisecond, unless it moves many bytes
_BYTES_PER_SECOND = 5e6
_SPARE_MEMORY = 2**29


def allow_step(size: int) -> None:
    """Ends the process if the next step, on `size` bytes, stalls. The timer runs outside the interpreter."""
    faulthandler.dump_traceback_later(_SECONDS_PER_STEP + size / _BYTES_PER_SECOND, exit=True)


def allow_memory(size: int) -> None:
    with contextlib.suppress(ImportError, ValueError, OSError):  # not on Windows, nor above the user's own limit
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ceiling = resource.getrlimit(resource.RLIMIT_DATA)[1]
        resource.setrlimit(resource.RLIMIT_DATA, (_SPARE_MEMORY + 4 * size, ceiling))


class RefusalError(Exception):
    """The file is not damaged, but holds something that is not allowed in a model."""


def checked_size(file: h5py.File, name: str) -> int:
    """The bytes in a dataset, found without reading it or following a link."""
    link = file.get(name, getlink=True)
    if not isinstance(link, h5py.HardLink):
        kind = "an external" if isinstance(link, h5py.ExternalLink) else "a soft"
        raise RefusalError(f"{name} is {kind} link, and a model must hold its own data")
    dataset = file[name]
    if not isinstance(dataset, h5py.Dataset):
        raise RefusalError(f"{name} is no dataset, and a DeePMD model holds nothing else")
    if dataset.external or dataset.is_virtual:
        kind = "is a virtual dataset" if dataset.is_virtual else "has external storage"
        raise RefusalError(f"{name} {kind}, and a model must hold its own data")
    if dataset.dtype.kind not in "fiub" or dataset.dtype.itemsize > 8 or dataset.shape is None:
        raise RefusalError(f"{name} is no array of real numbers")
    return int(np.prod(dataset.shape, dtype=object)) * dataset.dtype.itemsize


def unpack(
    data: bytes, limit: int, allow_memory: Callable[[int], None], allow_step: Callable[[int], None]
) -> tuple[str, dict[str, np.ndarray]]:
    allow_memory(len(data))
    allow_step(len(data))
    file = h5py.File(io.BytesIO(data), "r")
    if "json" not in file.attrs:
        raise RefusalError('it is an HDF5 file without the attribute "json", so no DeePMD model')
    text = file.attrs["json"]
    sizes = {}
    for name in list(file):
        allow_step(0)
        sizes[name] = checked_size(file, name)
    if sum(sizes.values()) > limit:
        raise RefusalError(f"the sum of its arrays is past the size limit of {limit / 2**20:g} MiB")
    allow_memory(len(data) + sum(sizes.values()))
    arrays = {}
    for name, size in sizes.items():
        allow_step(size)
        dataset = file[name]
        if size and not dataset.id.get_storage_size():
            raise RefusalError(f"it is damaged: the values of {name} were never written")
        arrays[name] = np.asarray(dataset[()], dataset.dtype.newbyteorder("="))
    file.close()
    return text.decode() if isinstance(text, bytes) else str(text), arrays


def answer(data: bytes, limit: int, *, is_own_process: bool) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The line of JSON, and the arrays. Time and memory are limited only if this is the worker's own process."""
    guards = (allow_memory, allow_step) if is_own_process else (lambda size: None,) * 2
    try:
        text, arrays = unpack(data, limit, *guards)
    except RefusalError as error:
        return {"error": str(error)}, {}
    except Exception as error:  # h5py reports damage through half a dozen classes
        return {"error": f"it is a damaged HDF5 file ({error})"}, {}
    return {"json": text, "names": list(arrays)}, arrays


def main() -> None:
    header, arrays = answer(sys.stdin.buffer.read(), int(sys.argv[1]), is_own_process=True)
    faulthandler.cancel_dump_traceback_later()
    output = io.BytesIO()
    output.write(json.dumps(header).encode() + b"\n")
    for array in arrays.values():
        np.save(output, array)
    sys.stdout.buffer.write(output.getbuffer())
    sys.stdout.buffer.flush()
    os._exit(0)  # h5py's clean-up could stall on a damaged file


if __name__ == "__main__":
    print("ready", file=sys.stderr, flush=True)
    main()
