"""Checks on command-line arguments, made before any long work."""

import argparse
import math
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path


def positive_number(text: str) -> float:
    """An argparse type."""
    try:
        if 0 < (number := float(text)) < math.inf:
            return number
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a positive number, but was {text!r}")


def check_outputs(outputs: Sequence[str], inputs: Sequence[str]) -> None:
    """Raises unless every output can be written, and is neither an input nor another output."""
    for i, output in enumerate(outputs):
        target = Path(os.path.realpath(output))
        if target.is_dir() or output.endswith(os.sep):
            raise ValueError(f"cannot write {output}: it must name a file, not a folder")
        if not target.parent.is_dir():
            raise ValueError(f"cannot write {output}: the folder {Path(output).parent} does not exist")
        if any(_same_file(output, other) for other in inputs):
            raise ValueError(f"cannot write {output}: it is an input of this command; choose another name")
        if any(_same_file(output, other) for other in outputs[:i]):
            raise ValueError(f"cannot write {output} twice; give each output a name of its own")
        if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
            raise ValueError(f"cannot write {output}: it is read-only, or not a regular file")
        try:
            tempfile.TemporaryFile(dir=target.parent).close()
        except OSError as error:
            raise ValueError(f"cannot write {output}: {error.strerror}") from None


def _same_file(a: str, b: str) -> bool:
    if os.path.exists(a) and os.path.exists(b):
        return os.path.samefile(a, b)
    return os.path.realpath(a) == os.path.realpath(b)
