"""Attention, ZBL, dpa4c and compressed graphs in the adaptors, the properties and the trainer."""

import pickle
import warnings

import jax
import numpy as np
import pytest
from ase import Atoms

from gradlib import atomistic
from tests.atomistic.formats.model_files import MODELS, references
from tests.atomistic.test_lammps_adaptor import computed
from tests.atomistic.test_reference_values import assert_close
from tests.atomistic.training import jobs

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick_compilation"), pytest.mark.filterwarnings("error")]

TRAINABLE = ["attention.pth", "zbl.pth", "expt_dpa4c.pt"]


@pytest.fixture(scope="module", params=[*TRAINABLE, "v3_compressed_hybrid.pb.gz"])
def case(request):
    """A tabulated model, a structure, and DeePMD-kit's values."""
    inputs, expected = references(request.param)["roomy"]
    structure = inputs["positions"], inputs["types"], inputs["cell"]
    return atomistic.load(MODELS / request.param).tabulated(), structure, expected


def test_lammps_gets_deepmds_values_from_the_pickle(case):
    model, structure, expected = case
    data = computed(pickle.loads(pickle.dumps(atomistic.to_lammps(model))), *structure)
    for name, found in ("atomic_energy", data.eatoms), ("forces", data.forces), ("virial", data.virial):
        assert_close(found, expected[name], 1e-6)


def test_jax_md_gets_deepmds_forces(case):
    model, (positions, types, cell), expected = case
    neighbor_fn, energy_fn = atomistic.to_jax_md(model, types, cell.T, fractional_coordinates=False)
    gradient = jax.jit(jax.grad(energy_fn))(positions, neighbor=neighbor_fn.allocate(positions))
    assert_close(-gradient, expected["forces"], 1e-6)


def test_elastic_constants_are_differences_of_the_calculators_stresses(case):
    model, (positions, types, cell), _ = case
    calculator, h = atomistic.Calculator(model), 1e-5

    def stress(strain):
        moved = np.diag(1 + strain * np.array([1, 2, -1]))
        atoms = Atoms(np.take(model.type_map, types), positions @ moved, cell=cell @ moved, pbc=True)
        return calculator.get_stresses(atoms).sum(0)

    constants = model.elastic_constants(positions, types, cell, relaxed=False)
    assert_close(constants[:, :3] @ [1, 2, -1], (stress(h) - stress(-h)) / (2 * h), 1e-5)


@pytest.mark.parametrize("name", TRAINABLE)
def test_fine_tuning_lowers_the_error_and_saves_the_model(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    warnings.filterwarnings("ignore", "a TensorFlow graph converted")  # as a mark, it would lose to that of the module
    jobs.write_system("data", atoms=3, frames=1)
    entries = jobs.changed(model=None, learning_rate__start_lr=1e-3, learning_rate__stop_lr=1e-4)
    rows = []
    trained = atomistic.train(
        entries, "tuned.dp", finetune=MODELS / name, report=rows.append, devices=jax.devices()[:1]
    )
    assert rows[-1]["rmse_f_trn"] < rows[0]["rmse_f_trn"]
    (frame,) = atomistic.read_frames("data", trained.type_map)
    forces = atomistic.load("tuned.dp").evaluate(frame.positions, frame.types, frame.cell).forces
    assert np.sqrt(np.mean((forces - frame.forces) ** 2)) == pytest.approx(rows[-1]["rmse_f_trn"], rel=1e-5)
