"""`gradlib demo`, the model that it ships, and the script that trains it."""

import re
import runpy
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.phonons import Phonons
from ase.units import _e, _hplanck

from gradlib import atomistic, tabulate
from gradlib.atomistic import formats
from gradlib.atomistic._api.loading import to_tree
from gradlib.cli import demo
from tests.atomistic import oracle

pytestmark = pytest.mark.usefixtures("quick_compilation")

ROOT = Path(__file__).parents[2]
MODEL = ROOT / "gradlib" / "data" / "copper.dp"


def emt_phonons():
    """In THz at X, L and W, by ASE's own phonon code."""
    crystal = bulk("Cu", a=3.59)
    phonons = Phonons(crystal, EMT(), supercell=(4, 4, 4), delta=1e-3)
    phonons.run()
    phonons.read()
    points = [crystal.cell.get_bravais_lattice().get_special_points()[name] for name in "XLW"]
    return phonons.band_structure(np.array(points)) * _e / _hplanck / 1e12


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning:ase")
def test_the_demo_prints_what_it_promises(gradlib, monkeypatch):
    monkeypatch.setattr(demo, "TASK_SIZES", {"forces": 1, "Hessian": 1})  # the same work on fewer atoms
    status, out, err = gradlib("demo")
    assert (status, err) == (0, "")

    def numbers(label):
        return np.array(re.findall(r"\d[\d.]*(?:e[-+]\d+)?", re.search(rf"^{label} (.*)", out, re.MULTILINE)[1]), float)

    assert f"Backend: {tabulate.default_implementation()}" in out
    rows, width, *errors = numbers("se_e2_a Cu-Cu")
    assert (rows > 16, width, len(errors)) == (True, 100, 3)
    assert 0 < max(errors) <= 1e-7
    assert 0 < numbers("forces")[1] < 4e-7
    assert 0 < numbers("Hessian")[1] < 6e-6
    assert len(re.findall(r" \d+\.\dx$", out, re.MULTILINE)) == 2
    for point, expected in zip("XLW", emt_phonons()):
        np.testing.assert_allclose(numbers(point)[3:6], expected, atol=0.006)
        np.testing.assert_allclose(numbers(point)[:3], expected, rtol=0.03)


def test_the_model_follows_emt_on_a_crystal_that_it_has_not_seen():
    atoms = bulk("Cu", a=3.62, cubic=True).repeat((2, 1, 1))
    atoms.rattle(0.1, seed=5)
    atoms.calc = EMT()
    tree, structure = formats.read_model(MODEL), (atoms.positions, np.zeros(8, int), atoms.cell.array)
    assert oracle.atomic_energies(tree, *structure).mean() == pytest.approx(atoms.get_potential_energy() / 8, abs=3e-3)
    forces = atoms.get_forces()
    assert -oracle.slope(tree, *structure, forces) == pytest.approx(np.vdot(forces, forces), rel=0.02)


def test_the_model_is_small_and_loads_in_the_default_float():
    assert MODEL.stat().st_size < 1e6
    assert not re.search(r'"/(?!variable_)', str(formats.read_model(MODEL)).replace("'", '"')), "it holds a path"
    with jax.enable_x64(False), warnings.catch_warnings(action="error"):
        model = atomistic.demo_model()
    assert (model.dtype, model.type_map, model.is_tabulated) == (np.float32, ("Cu",), False)


def test_the_training_script_describes_the_model_that_ships():
    script = runpy.run_path(str(ROOT / "scripts" / "train_demo_model.py"))
    frames = atomistic.read_frames(script["structures"](8, np.random.default_rng(0)), ["Cu"])
    assert [len(frame.types) for frame in frames] == [16, 16, 16, 15, 16, 16, 16, 16]
    new = to_tree(atomistic.create(script["CONFIG"], frames, key=jax.random.key(0)))["model_def_script"]
    shipped = formats.read_model(MODEL)["model_def_script"]
    assert new | {"descriptor": new["descriptor"] | {"sel": shipped["descriptor"]["sel"]}} == shipped
