"""Parses the command line, runs a command, and turns whatever stops it into one line and an exit status."""

import argparse
import contextlib
import gc
import importlib
import io
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import NoReturn

from gradlib._core.advice import offering
from gradlib.cli import console

# Each is a module here with `add_arguments(parser)` and `run(args)`, whose docstring is its help. A command imports
# the library inside `run`, which keeps `--help` quick.
COMMANDS = (
    "demo",
    "evaluate",
    "phonons",
    "tabulate",
    "train",
    "test",
    "deviation",
    "lammps",
    "ops",
)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command in `argv`, by default the process's own arguments, and gives its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # not every terminal has Å
    try:
        try:
            args = _parser().parse_args(argv)
            with (
                _unwinding_on_termination(),
                console.warnings_as_lines(),
                offering(*vars(args), command_line=True),
                _starting_quickly() if argv is None else contextlib.nullcontext(),
            ):
                _check_environment()
                args.run(args)
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's last flush fails as well
        return 141
    except KeyboardInterrupt:
        console.note("interrupted")
        return 130
    except SystemExit as stop:
        return int(stop.code or 0)
    except OSError as error:
        console.note(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}")
        return 1
    except ValueError as error:
        console.note(f"error: {error}")
        return 1
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        console.note(f"error: out of memory. {error}")
        return 1
    return 0


def _check_environment() -> None:
    """A misspelt backend must stop a command now, and not hours later when it first evaluates a table."""
    from gradlib._core.implementations import chosen_implementation

    chosen_implementation()


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        console.note(f"error: {message} (see `{self.prog} --help`)")
        self.exit(2)


class _Version(argparse.Action):
    """Looks the version up only when it is asked for."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib import metadata

        print("gradlib", metadata.version("gradlib"))
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="gradlib", description="Train, test, tabulate and run DeePMD potentials; look up ops.")
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = importlib.import_module(f"gradlib.cli.{name}")
        about = module.__doc__ or ""
        command = commands.add_parser(name, help=about.partition("\n")[0], description=about, allow_abbrev=False)
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    return parser


@contextlib.contextmanager
def _starting_quickly() -> Iterator[None]:
    """Changes settings of the whole process, so it is only for a process that runs nothing but the command."""
    gc.disable()  # importing makes many objects and no garbage

    import jax

    from gradlib.cli.code_cache import keeping_compiled_code

    gc.freeze()
    gc.enable()
    if "JAX_TRACEBACK_IN_LOCATIONS_LIMIT" not in os.environ:
        jax.config.update("jax_traceback_in_locations_limit", 0)  # only a profiler reads these
    with keeping_compiled_code():
        yield
    gc.freeze()  # or Python would search all objects for garbage as it ends


@contextlib.contextmanager
def _unwinding_on_termination() -> Iterator[None]:
    """Turns SIGTERM, as from a batch queue, into an exception, so that unfinished files are removed."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
