"""Published and trained models under the defaults, from the file to forces, Hessians and dynamics.

GRADLIB_ALL_MODELS=1 makes the run ten times as long.
"""

import os

import ase
import numpy as np
import pytest
from ase import units
from ase.build import bulk
from ase.md.verlet import VelocityVerlet

from gradlib import atomistic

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
