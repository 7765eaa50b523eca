import io
import os
import subprocess
import sys
import warnings
from importlib import metadata

import pytest

from gradlib.cli import console, main, ops, program


def test_version(gradlib):
    assert gradlib("--version") == (0, f"gradlib {metadata.version('gradlib')}\n", "")


@pytest.mark.parametrize("command", program.COMMANDS)
def test_every_command_has_help(gradlib, command):
    status, out, _ = gradlib(command, "--help")
    assert status == 0
    assert out.startswith(f"usage: gradlib {command}")


def test_help_loads_no_large_library_and_survives_an_ascii_terminal():
    command = [sys.executable, "-X", "importtime", "-m", "gradlib", "evaluate", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "PYTHONIOENCODING": "ascii"})
    imported = {line.split()[-1] for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "--hessian" in done.stdout
    assert "argparse" in imported
    assert not imported & {"jax", "numpy", "ase", "h5py"}


@pytest.mark.parametrize(
    ("words", "message"),
    [([], "required: COMMAND"), (["tabulat"], "invalid choice"), (["ops", "a", "b"], "unrecognized arguments: b")],
)
def test_a_mistake_in_the_arguments_gets_one_line(refusal, words, message):
    assert message in refusal(*words)


def test_a_closed_pipe_ends_quietly(monkeypatch, capsys):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        assert main(["ops"]) == 141
    assert capsys.readouterr().err == ""


def test_running_out_of_memory_gets_one_line_but_a_bug_keeps_its_traceback(refusal, monkeypatch):
    monkeypatch.setattr(ops, "run", lambda args: bytearray(2**62))
    assert "out of memory" in refusal("ops")
    monkeypatch.setattr(ops, "run", lambda args: {}["key"])
    with pytest.raises(KeyError):
        main(["ops"])


def test_warnings_are_single_lines_and_repeats_are_counted(gradlib, monkeypatch):
    def run(args):
        for frame in range(3):
            with console.working_on(f"frame {frame}"):
                warnings.warn(f"atom {10 * frame} is\n  crowded", stacklevel=1)
        warnings.warn("something else", stacklevel=1)

    monkeypatch.setattr(ops, "run", run)
    assert gradlib("ops").err.splitlines() == [
        "gradlib: warning: frame 0: atom 0 is crowded",
        "gradlib: warning: something else",
        "gradlib: warning: and 2 more like those above",
    ]


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_only_on_a_terminal(monkeypatch, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    with console.progress("frames") as report:
        report(0, 7)
    assert ("0/7" in stream.getvalue()) if is_terminal else stream.getvalue() == ""
