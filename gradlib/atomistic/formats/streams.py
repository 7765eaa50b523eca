"""Opening a model file that may be gzipped, under the size limit."""

import gzip
import os
import zlib
from typing import IO

from gradlib.atomistic.formats import limits

_GZIP_MAGIC = b"\x1f\x8b"


def open_bytes(path: str | os.PathLike[str]) -> IO[bytes]:
    """A seekable stream of the file's bytes, gunzipped if its content is gzip.

    Raises:
        ValueError: naming the file, if its gzip is damaged or it unpacks to more than `limits.MAX_UNPACKED_BYTES`.
    """
    with open(path, "rb") as file:
        gzipped = file.read(2) == _GZIP_MAGIC
    if not gzipped:
        limits.check_size(os.path.getsize(path), str(path))
        return open(path, "rb")
    # A first pass that keeps nothing finds the true size, and checks the checksum before anything is parsed.
    try:
        with gzip.open(path) as unpacked:
            while unpacked.read(2**20):
                limits.check_size(unpacked.tell(), f"{path}, unpacked,")
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is a damaged gzip file: {error}") from error
    return gzip.open(path)  # type: ignore[return-value]
