"""The event file that summaries go to."""

import contextlib
import importlib
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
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

    It is open from the moment it is made, for all threads. If several are open, the one that was last made or entered
    by `with` receives the summaries, and closing it hands them back to the one before. Each summary is flushed as it
    arrives, so a crash loses none that were written. It needs the `summaries` extra.

    Raises:
        ImportError: if tensorboardX or Pillow is missing.
        RuntimeError: if another thread has a writer in use. A summary does not know which thread it came from.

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
        self._event, self._step, self._folder = Event, 0, folder.resolve()
        self._owner, self._is_entered = threading.current_thread(), False
        with _turn_of(self, rivals=lambda writer: True):
            folder.mkdir(parents=True, exist_ok=True)
            # TensorBoard reads a folder's files in the order of their names, and never goes back to an earlier one.
            suffix = f".{time.time_ns():020d}.{os.getpid()}"
            self._file = self._shared_file() or EventsWriter(str(folder / "events"), filename_suffix=suffix)
            self._file.flush()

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
                    if self._shared_file() is None:
                        self._file.close()

    def __enter__(self) -> Self:
        if self not in _OPEN:
            raise ValueError("cannot reopen a closed SummaryWriter; make a new one")
        with _turn_of(self, rivals=lambda writer: writer._is_entered):
            self._owner, self._is_entered = threading.current_thread(), True
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _shared_file(self) -> Any:
        return next((writer._file for writer in _OPEN if writer._folder == self._folder), None)

    def _write(self, records: list[dict[str, Any]], step: int | None) -> None:
        step = self._step if step is None else step
        self._file.write_event(self._event(wall_time=time.time(), step=step, summary={"value": records}))
        self._file.flush()


@contextlib.contextmanager
def _turn_of(writer: SummaryWriter, rivals: Callable[[SummaryWriter], bool]) -> Iterator[None]:
    """After the block, summaries go to `writer`. None of the `rivals` may belong to another living thread."""
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        wait_for_host()  # what is still under way belongs to the time before this writer, and so do its failures
    with _LOCK:
        others = [other for other in _OPEN if other is not writer]
        for other in filter(rivals, others):
            if other._owner is not threading.current_thread() and other._owner.is_alive():
                raise RuntimeError(
                    f"the thread {other._owner.name} has a writer open on {other._folder}, and summaries cannot be "
                    "told apart by thread; use one writer with a tag for each thread, or a process for each writer"
                )
        yield
        _OPEN[:] = [*others, writer]


@contextlib.contextmanager
def current() -> Iterator[SummaryWriter | None]:
    """The writer whose turn it is, if any. It stays open, at one step, for the length of the block."""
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
