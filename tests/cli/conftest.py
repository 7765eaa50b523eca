from typing import NamedTuple

import pytest

from gradlib.atomistic import formats
from gradlib.cli import main
from tests.atomistic.trees import model_tree


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def gradlib(capsys, tmp_path, monkeypatch):
    """Runs a command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    return lambda *words: Outcome(main([str(word) for word in words]), *capsys.readouterr())


@pytest.fixture
def refusal(gradlib, tmp_path):
    """Runs a command that must fail with one line and change no file, and gives that line."""

    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    def run(*words):
        before = files()
        status, out, err = gradlib(*words)
        assert status in (1, 2)
        assert (out, err.count("\n")) == ("", 1)
        assert err.startswith("gradlib: error: ")
        assert files() == before
        return err

    return run


@pytest.fixture(scope="session")
def trees():
    return {
        "plain": model_tree(type_one_side=True),
        "parameters": model_tree(type_one_side=True, fitting={"numb_fparam": 2, "numb_aparam": 1}),
        "relu": model_tree(type_one_side=True, activation_function="relu"),
        "few slots": model_tree(type_one_side=True, sel=[1, 1]),
    }


@pytest.fixture(scope="session")
def models(trees, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, tree in trees.items():
        formats.write_model(folder / f"{name}.dp", tree)
    return {name: folder / f"{name}.dp" for name in trees}
