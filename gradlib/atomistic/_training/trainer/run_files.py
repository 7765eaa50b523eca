"""The files that a run writes. They are never its inputs, and no other run may use them at the same time."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from gradlib._core.files import check_outputs
from gradlib.atomistic._runtime.warning import warn
from gradlib.atomistic._training.trainer import checkpoints
from gradlib.atomistic._training.trainer.curve import picture_path
from gradlib.atomistic._training.trainer.training_input import TrainingInput


@contextlib.contextmanager
def owning_files(options: TrainingInput, output: str | None, inputs: list[str]) -> Iterator[None]:
    """Checks and locks the run's files. `inputs` are the files that it reads, apart from those that the input names."""
    prefix, outputs = options.checkpoint_prefix, [] if output is None else [output]
    if output is not None and not output.lower().removesuffix(".gz").endswith((".dp", ".yaml", ".yml")):
        raise ValueError(
            f"cannot write {output}: it must end in .dp or .yaml, from which `dp convert-backend` makes the others"
        )
    outputs += map(str, [options.curve_path, picture_path(options.curve_path)])
    sections = filter(None, [options.training_data, options.validation_data])
    data = [path for section in sections for path in section.items("systems")]
    inputs = [*inputs, *data, *(path.partition("#")[0] for path in data), options.model.text("use_srtab", "")]
    for path in map(Path, outputs):
        if checkpoints.step_of(path, prefix) is not None:
            raise ValueError(f"cannot write {path}: that is the name of one of the run's checkpoints")
        if path.suffix in (".raw", ".npy") and any(path.resolve().is_relative_to(Path(p).resolve()) for p in data):
            inputs.append(str(path))
    for path, given in itertools.product(checkpoints.existing(prefix), filter(os.path.exists, inputs)):
        if path.samefile(given):
            raise ValueError(
                f"{given} is an input of this run, but the run would replace it with a checkpoint of its own; copy it "
                "to another name, or change training.save_ckpt"
            )
    options.save_dir.mkdir(parents=True, exist_ok=True)
    check_outputs([*outputs, f"{prefix}-0.dp"], list(filter(None, inputs)))
    with contextlib.ExitStack() as stack:
        for path in dict.fromkeys(path.resolve() for path in (prefix, *map(Path, outputs))):
            stack.enter_context(_locked(path))
        yield


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The operating system ends the lock with the process, so a lock file that a killed run leaves does no harm."""
    lock = path.with_name(f".{path.name}.lock")
    with lock.open("a") as file:
        try:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(file.fileno()), lock.stat()):  # its last owner has just removed it
                raise BlockingIOError
        except (BlockingIOError, FileNotFoundError):
            raise ValueError(
                f"{path} is in use by another run; wait until that run ends, or start this one in another folder"
            ) from None
        except (OSError, ImportError) as error:  # Windows and some clusters' file systems have no such locks
            warn(f"the run cannot lock its files ({error}); do not start another run in the same folder")
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                lock.unlink()


def set_aside_earlier_run(options: TrainingInput) -> None:
    """Moves away the curve and the checkpoints, so that a user who forgets --restart does not lose them."""
    paths = [*checkpoints.existing(options.checkpoint_prefix), options.curve_path, picture_path(options.curve_path)]
    if not (paths := [path for path in paths if path.exists()]):
        return
    names = (f"earlier-run-{number}" for number in itertools.count(1))
    name = next(name for name in names if not any((path.parent / name).exists() for path in paths))
    for path in paths:
        (path.parent / name).mkdir(exist_ok=True)
        path.rename(path.parent / name / path.name)
    warn(f"the curve and checkpoints of an earlier run were moved to {paths[0].parent / name}")
