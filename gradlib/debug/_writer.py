"""The event file that summaries go to."""

import contextlib
import importlib
import os
import re
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from gradlib._core.arguments import static
from gradlib.debug._host import wait_for_host

# Callbacks run on JAX's threads, where context variables are unset, so the open writers belong to the process.
_LOCK = threading.RLock()
_OPEN: list["SummaryWriter"] = []


class SummaryWriter:
    """A new TensorBoard event file in the folder `logdir`, which receives every summary until it is closed.

    It is open from the moment it is made, for all threads. If several are open the newest receives the summaries, and
    closing it hands them back to the one before. Each summary is flushed as it arrives, so a crash loses none that
    were written. It needs the `summaries` extra.

    Raises:
        ImportError: if tensorboardX or Pillow is missing.

    >>> import gradlib, os, tempfile
    >>> with tempfile.TemporaryDirectory() as logdir, gradlib.debug.SummaryWriter(logdir) as writer:
    ...     writer.set_step(7)
    ...     _ = gradlib.debug.scalar_summary("loss", 0.25)
    ...     os.listdir(logdir)
    ['events.out.tfevents...']
    """

    def __init__(self, logdir: str | os.PathLike[str]) -> None:
        try:
            importlib.import_module("PIL.Image")
            from tensorboardX.event_file_writer import EventsWriter
            from tensorboardX.proto.event_pb2 import Event
        except ImportError as error:
            raise ImportError(
                f"writing summaries needs tensorboardX and Pillow ({error}): pip install 'gradlib[summaries]'"
            ) from error
        if re.match(r"\w\w+://", os.fspath(logdir)):
            raise ValueError(f"logdir must be a local folder, but was {logdir!r}")
        folder = Path(logdir).absolute()  # tensorboardX would take a relative "s3:..." for a bucket
        if folder.exists() and not folder.is_dir():
            raise NotADirectoryError(f"logdir must be a folder, but {logdir} is a file")
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            wait_for_host()  # what is still under way belongs to the time before this writer, and so do its failures
        self._event, self._step = Event, 0
        # The name has the time in whole seconds, so without the suffix a second writer would overwrite the first.
        self._file = EventsWriter(str(folder / "events"), filename_suffix=f".{uuid.uuid4().hex}")
        self._file.flush()
        with _LOCK:
            _OPEN.append(self)

    def set_step(self, n: int) -> None:
        """Sets the step of later summaries that give none. It starts at 0. Those still under way keep the old one."""
        step = checked_step(static("the writer's step", n))
        wait_for_host()
        with _LOCK:
            if self not in _OPEN:
                raise ValueError("cannot set the step of a closed SummaryWriter")
            self._step = step

    def flush(self) -> None:
        """Waits until every summary that this thread has under way is in the file."""
        wait_for_host()

    def close(self) -> None:
        """Flushes and closes the file. Closing it again does nothing."""
        try:
            self.flush()
        finally:
            with _LOCK:
                if self in _OPEN:
                    _OPEN.remove(self)
                    self._file.close()

    def __enter__(self) -> Self:
        if self not in _OPEN:
            raise ValueError("cannot reopen a closed SummaryWriter; make a new one")
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _write(self, records: list[dict[str, Any]], step: int | None) -> None:
        step = self._step if step is None else step
        self._file.write_event(self._event(wall_time=time.time(), step=step, summary={"value": records}))
        self._file.flush()


@contextlib.contextmanager
def current() -> Iterator[SummaryWriter | None]:
    """The newest open writer, if any. It stays open, at one step, for the length of the block."""
    with _LOCK:
        yield _OPEN[-1] if _OPEN else None


def check_step_type(step: Any) -> None:
    """Refuses an array or a tracer that is not one integer."""
    if step.dtype.kind not in "iu":
        raise TypeError(f"step must be an integer, but had dtype {step.dtype}")
    if step.shape != ():
        raise ValueError(f"step must be a scalar, but had shape {step.shape}")


def checked_step(step: Any) -> int:
    """A concrete step as a Python integer."""
    if type(step) is not int:
        check_step_type(np.asarray(step))
    if not -(2**63) <= int(step) < 2**63:
        raise ValueError(f"step must fit in 64 bits, but was {step}")
    return int(step)
