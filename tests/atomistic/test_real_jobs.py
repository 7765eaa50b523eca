"""Published and trained models under the defaults, from the file to forces, Hessians, dynamics and fine-tuning.

GRADLIB_ALL_MODELS=1 makes the run ten times as long.
"""

import json
import os
import shutil
from pathlib import Path

import ase
import numpy as np
import pytest
from ase import units
from ase.build import bulk
from ase.md.verlet import VelocityVerlet

from gradlib import atomistic
from gradlib.cli import main

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def water(shared):
    folder = shared / "deepmd" / "data" / "water"
    positions, cell = (np.load(folder / "set.000" / f"{name}.npy")[0].reshape(-1, 3) for name in ("coord", "box"))
    return ase.Atoms(np.take(["O", "H"], np.loadtxt(folder / "type.raw", int)), positions, cell=cell, pbc=True)


@pytest.mark.slow
def test_published_molybdenum(shared):
    dense, stored = atomistic.load(path := shared / "deepmd" / "frozen" / "published_mo.pb"), np.load(f"{path}.npz")
    fast = dense.tabulated()
    found = fast.evaluate(stored["coord"].reshape(-1, 3), stored["atype"].ravel(), stored["cell"].reshape(3, 3))
    np.testing.assert_allclose(found.forces, stored["force"].reshape(-1, 3), rtol=0, atol=1e-6)
    crystal = bulk("Mo", cubic=True)
    crystal.rattle(0.05)
    np.testing.assert_allclose(fast.hessian(crystal), dense.hessian(crystal), rtol=0, atol=1e-4)


@pytest.mark.slow
def test_water_dynamics_on_default_tables_has_the_networks_forces(shared):
    dense, atoms = atomistic.load(shared / "deepmd" / "models" / "trained_water.dp"), water(shared)
    atoms.calc, exact = atomistic.Calculator(dense.tabulated()), atomistic.Calculator(dense)
    thermal = np.sqrt(units.kB * 330 * atoms.get_masses())[:, None]
    atoms.set_momenta(thermal * np.random.default_rng(0).normal(size=(len(atoms), 3)))
    total, potential, differences = np.transpose(
        [
            (
                atoms.get_total_energy(),
                atoms.get_potential_energy(),
                abs(atoms.get_forces() - exact.get_forces(atoms)).max(),
            )
            for _ in VelocityVerlet(atoms, 0.25 * units.fs).irun(400 if os.environ.get("GRADLIB_ALL_MODELS") else 40)
        ]
    )
    assert differences.min() > 0 and differences.max() < 1e-5  # at no step have the networks had to stand in
    assert np.ptp(total) < 1e-2 * np.ptp(potential) and np.ptp(total) / len(atoms) < 1e-4


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the frames hold no")
def test_published_water_is_fine_tuned_from_an_input_with_its_types_in_the_other_order(shared, tmp_path, monkeypatch):
    """A copy of the data only numbers its types, in the input's order. A swap of O and H would ruin the forces."""
    monkeypatch.chdir(tmp_path)
    published, data = shared / "deepmd/frozen/published_water.pb", shared / "deepmd/data/water"
    before = atomistic.load(published)
    shutil.copytree(data / "set.000", "water/set.000")
    np.savetxt("water/type.raw", 1 - np.loadtxt(data / "type.raw"), "%d")
    entries = {
        "model": {"type_map": ["H", "O"], "descriptor": {"type": "se_e2_a", "sel": before.sel[::-1], "seed": 1}},
        "learning_rate": {"start_lr": 1e-5, "stop_lr": 1e-6},
        "training": {
            "training_data": {"systems": [str(data), "water"], "batch_size": 1},
            "numb_steps": 20,
            "disp_freq": 1,
        },
    }
    Path("input.json").write_text(json.dumps(entries))
    assert main(["train", "input.json", "-o", "tuned.dp", "--finetune", str(published)]) == 0
    tuned, frames = atomistic.load("tuned.dp"), atomistic.read_frames(data, ["O", "H"])[::20]

    def errors(model):
        found = [model.evaluate(frame.positions, frame.symbols, frame.cell) for frame in frames]
        forces = np.std([each.forces - frame.forces for each, frame in zip(found, frames)])
        return forces, max(abs(each.energy - frame.energy) / 192 for each, frame in zip(found, frames))

    (forces, energy), (forces_before, _) = errors(tuned), errors(before)
    assert tuned.is_tabulated and tuned.type_map == ("O", "H")
    assert np.genfromtxt("lcurve.out", names=True)["rmse_f_trn"].max() < 0.1 and energy < 0.01
    assert forces != forces_before and forces == pytest.approx(forces_before, rel=0.05)  # it knew this data already
