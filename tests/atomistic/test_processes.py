"""Models in other processes: pickled, forked, and inside a program that embeds Python."""

import copy
import multiprocessing
import pickle
import sys

import ase
import jax
import numpy as np
import pytest

from gradlib import atomistic
from gradlib.atomistic import formats
from gradlib.atomistic._api.loading import from_tree
from tests.atomistic import oracle
from tests.atomistic.trees import SYMBOLS, model_tree, random_structure

pytestmark = pytest.mark.usefixtures("quick_compilation")

TREE = model_tree("se_r", neuron=[2]) | {"note": "kept"}
POSITIONS, TYPES, CELL = STRUCTURE = random_structure()
ENERGY = oracle.atomic_energies(TREE, *STRUCTURE).sum()


@pytest.fixture(scope="module")
def model():
    return from_tree(TREE).tabulated()


@pytest.mark.slow
@pytest.mark.parametrize("send", [lambda x: pickle.loads(pickle.dumps(x)), copy.deepcopy], ids=["pickle", "deepcopy"])
def test_a_float64_model_stays_float64_where_x64_is_off(model, send, tmp_path):
    atoms = ase.Atoms(np.take(SYMBOLS, TYPES), POSITIONS, cell=CELL, pbc=True)
    with jax.enable_x64(False):
        sent = send(model)
        assert sent.evaluate(atoms).energy == pytest.approx(ENERGY, abs=1e-9)
        assert send(atomistic.Calculator(model)).get_potential_energy(atoms) == pytest.approx(ENERGY, abs=1e-9)
        derived = sent.tabulated(1e-4), sent.measured(), sent.tables, atomistic.stack([sent, sent])
        assert {leaf.dtype.name for leaf in jax.tree.leaves(derived)} == {"float64"}
        sent.save(tmp_path / "sent.dp")
        for pure in lambda: sent.energy(POSITIONS, CELL, sent.neighbors(atoms)), lambda: sent.with_parameters(0):
            with pytest.raises(ValueError, match="needs jax_enable_x64"):
                pure()
    saved = formats.read_model(tmp_path / "sent.dp")
    assert (saved["note"], oracle.atomic_energies(saved, *STRUCTURE).sum()) == ("kept", ENERGY)


def energy_in_a_worker(model):
    return (atomistic.demo_model() if model is None else model).evaluate(*STRUCTURE).energy


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="this system cannot fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_says_to_spawn_and_does_not_hang(model):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        for argument in model, None:
            with pytest.raises(RuntimeError, match=r'get_context\("spawn"\)'):
                pool.apply_async(energy_in_a_worker, (argument,)).get(60)


@pytest.mark.slow
def test_a_spawned_worker_answers(model):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply_async(model.evaluate, STRUCTURE).get(300).energy == pytest.approx(ENERGY, abs=1e-9)


@pytest.mark.parametrize("has_interpreter", [True, False])
@pytest.mark.parametrize("executable", [None, "", "/bin/false"])
def test_a_file_loads_whatever_sys_executable_is(tmp_path, monkeypatch, executable, has_interpreter):
    formats.write_model(tmp_path / "model.dp", TREE)
    (tmp_path / "cut.dp").write_bytes((tmp_path / "model.dp").read_bytes()[:5000])
    monkeypatch.setattr(sys, "executable", executable)
    for prefix in () if has_interpreter else ("exec_prefix", "base_exec_prefix"):
        monkeypatch.setattr(sys, prefix, str(tmp_path))
    assert oracle.atomic_energies(formats.read_model(tmp_path / "model.dp"), *STRUCTURE).sum() == ENERGY
    with pytest.raises(ValueError, match="damaged"):
        atomistic.load(tmp_path / "cut.dp")
