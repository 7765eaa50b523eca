"""Models in the real LAMMPS. These skip without a build that has ML-IAP with Python; `.ci/run lammps` installs one."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import ase
import ase.io
import numpy as np
import pytest

from gradlib import atomistic
from gradlib.atomistic._api.loading import from_tree
from gradlib.cli import main
from tests.atomistic.trees import model_tree, random_structure

pytest.importorskip("lammps.mliap")
pytestmark = pytest.mark.skipif(not (shutil.which("lmp") and shutil.which("mpirun")), reason="needs lmp and mpirun")

ORDER = ["C", "H", "O"]  # the model's is O, H, C
START = """units {units}
boundary {boundary}
processors * 1 1
read_data atoms.data
pair_style mliap unified {file}
pair_coeff * * {elements}
"""
MEASURE = """compute virial all pressure NULL virial
compute energy all pe/atom
compute stress all stress/atom NULL virial
thermo_style custom step pe c_virial[*]
dump 1 all custom 1 atoms.dump id c_energy fx fy fz c_stress[*]
dump_modify 1 sort id format float %.16g
run 0
print "$(pe:%.16g) PRESSURE" file totals.txt
""".replace("PRESSURE", " ".join(f"$(c_virial[{i}]:%.16g)" for i in range(1, 7)))
BAR = 1 / 1.6021765e6  # in eV/Å³, as LAMMPS has it


@pytest.fixture(scope="module")
def model():
    return from_tree(model_tree(types=3, sel=[30, 30, 30])).tabulated()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, model):
    monkeypatch.chdir(tmp_path)
    atomistic.to_lammps(model).pickle("model.pkl")


def tilted_box():
    positions, types, old = random_structure(60, types=3, edge=8.0)
    cell = np.array([[9.0, 0, 0], [1.7, 8.1, 0], [-1.2, 2.1, 7.7]])
    fractions = np.linalg.solve(old.T, positions.T).T
    return ase.Atoms(np.take(["O", "H", "C"], types), scaled_positions=fractions % 1, cell=cell, pbc=True)


def start(atoms, units="metal", file="model.pkl 0", elements=ORDER):
    ase.io.write("atoms.data", atoms, format="lammps-data", specorder=ORDER, masses=True)
    boundary = "p p p" if atoms.pbc.all() else "f f f"
    return START.format(units=units, boundary=boundary, file=file, elements=" ".join(elements))


def launch(ranks, *command):
    launcher = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", str(ranks)]
    variables = os.environ | {"OMPI_MCA_btl": "self,sm"}
    done = subprocess.run([*launcher, *command], env=variables, capture_output=True, text=True, timeout=200)
    return done.returncode, done.stdout + done.stderr


def lmp(script, ranks, *, fails=False):
    Path("in.test").write_text(script)
    status, output = launch(ranks, "lmp", "-in", "in.test")
    assert bool(status) == fails, output
    return output


def assert_like_evaluate(model, atoms):
    want, (energy, *pressure) = model.evaluate(atoms), np.loadtxt("totals.txt")
    columns = np.loadtxt("atoms.dump", skiprows=9)
    virial = want.virial[[0, 1, 2, 0, 0, 1], [0, 1, 2, 1, 2, 2]]
    assert min(abs(want.forces).max(), abs(virial).min()) > 1e-4
    close = {"rtol": 0, "atol": 1e-10}
    np.testing.assert_allclose(energy, want.energy, **close)
    np.testing.assert_allclose(columns[:, 1], want.atomic_energy, **close)
    np.testing.assert_allclose(columns[:, 2:5], want.forces, **close)
    np.testing.assert_allclose(np.multiply(pressure, BAR * atoms.cell.volume), virial, **close)
    np.testing.assert_allclose(-BAR * columns[:, 5:].sum(0), virial, **close)


@pytest.mark.parametrize(("ranks", "ghosts"), [(1, 0), (2, 0), (2, 1)])
def test_a_tilted_box_with_its_types_in_another_order(model, ranks, ghosts):
    lmp(start(atoms := tilted_box(), file=f"model.pkl {ghosts}") + MEASURE, ranks)
    assert_like_evaluate(model, atoms)


@pytest.mark.parametrize("loner", [False, True])
def test_a_rank_with_no_atoms_or_with_no_pairs(model, loner):
    atoms = tilted_box()[:20] + ase.Atoms("H" * loner, [[50, 5, 5]] * loner)
    atoms.set_cell([60, 20, 20])
    atoms.translate(3)
    atoms.pbc = False
    output = lmp(start(atoms) + MEASURE, 2)
    assert re.search(rf"Nlocal:.* 20 max +{loner:d} min", output)
    assert_like_evaluate(model, atoms)


def test_nve_conserves_energy_and_compiles_nothing_as_atoms_change_ranks():
    script = """python count here \"""
import jax
def count():
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: print(name, flush=True))
\"""
    velocity all create 3000 1 mom yes
    fix 1 all nve
    timestep 0.0002
    thermo_style custom step pe etotal
    thermo_modify format float %.14g
    thermo 50
    run 0
    python count invoke
    run 1000
    """
    output = lmp(start(tilted_box()) + script, 2)
    rows = np.array(re.findall(r"(?m)^ +\d+ +(\S+) +(\S+) *$", output), float)
    assert len(rows) > 20 and np.ptp(rows[:, 1]) < 1e-3 * np.ptp(rows[:, 0])
    assert len(set(re.findall(r"Nlocal:.*", output))) == 2 and "compile" not in output


def test_an_element_that_the_model_lacks_is_refused():
    assert "pair_coeff * * C H Xe" in lmp(start(tilted_box(), elements=["C", "H", "Xe"]) + "run 0\n", 1, fails=True)


def test_an_error_on_one_rank_ends_them_all():
    atoms = tilted_box()[:2]
    atoms.set_cell([40, 10, 10])
    atoms.positions = [[5, 5, 5]] * 2
    assert "an atom coincides with another" in lmp(start(atoms) + "run 0\n", 2, fails=True)


@pytest.mark.parametrize("units", ["metal", "real"])
def test_python_drives_lammps_in_metal_units_alone(model, units):
    model.save("model.dp")
    Path("in.copper").write_text(start(atoms := tilted_box(), units, "EXISTS 0") + MEASURE)
    status, output = launch(1, sys.executable, "-c", block_of_manual("py").replace("copper.dp", "model.dp"))
    if units == "metal":
        assert status == 0, output
        assert_like_evaluate(model, atoms)
    else:
        assert status and "must say `units metal`" in output and "`units real`" in output


def block_of_manual(language):
    page = (Path(__file__).parents[2] / "docs" / "lammps.md").read_text(encoding="utf-8")
    return re.search(rf"(?ms)^```{language}\n(.*?)^```$", page)[1]


def test_the_script_in_the_manual():
    model = atomistic.demo_model().tabulated()
    model.save("copper.dp")
    assert main(["lammps", "copper.dp", "-o", "copper.pkl"]) == 0
    rows = np.array(re.findall(r"(?m)^ +\d+ +(\S+) +(\S+) +(\S+) +\S+ *$", lmp(block_of_manual("text"), 2)), float)
    verlets_error = (2 * np.pi * 8 * 0.002) ** 2 / 4  # (ω dt)² / 4, for copper's highest phonons at 8 THz
    assert np.ptp(rows[:, 2]) < verlets_error * np.ptp(rows[:, 1]) and rows[-1, 0] > 100
    last = ase.io.read("copper.lammpstrj")
    assert model.evaluate(last).energy == pytest.approx(rows[-1, 1], abs=1e-2)
