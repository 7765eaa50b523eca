"""Models in the real LAMMPS. These skip without a build that has ML-IAP with Python; `.ci/run lammps` installs one."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import ase
import ase.build
import ase.io
import numpy as np
import pytest
from scipy import constants

from gradlib import atomistic
from gradlib.atomistic._api.loading import from_tree
from gradlib.cli import main
from tests.atomistic import functions
from tests.atomistic.trees import model_tree, random_structure
from tests.quick import quick_environment

pytest.importorskip("lammps.mliap")
pytestmark = [
    pytest.mark.skipif(not (shutil.which("lmp") and shutil.which("mpirun")), reason="needs lmp and mpirun"),
    pytest.mark.usefixtures("quick_compilation"),
]

ORDER = ["C", "H", "O"]  # the model's is O, H, C
START = """units {units}
boundary {boundary}
processors * 1 1
read_data {units}.data
neighbor {skin} bin
{style}
pair_coeff * * {elements}
"""
MEASURE = """compute virial all pressure NULL virial
compute energy all pe/atom
compute stress all stress/atom NULL virial
thermo_style custom step pe c_virial[*]
dump 1 all custom 1 NAME.dump id c_energy fx fy fz c_stress[*]
dump_modify 1 sort id format float %.16g
run 0
print "$(pe:%.16g) PRESSURE" file NAME.txt
""".replace("PRESSURE", " ".join(f"$(c_virial[{i}]:%.16g)" for i in range(1, 7)))
BAR = 1 / 1.6021765e6  # in eV/Å³, as LAMMPS has it
BARE = "pair_style mliap unified model.pkl 0"
UNITS = {  # of length, energy and pressure, in m, J and Pa, from the page on `units` in LAMMPS's manual
    "metal": (1e-10, constants.eV, constants.bar),
    "real": (1e-10, 1e3 * constants.calorie / constants.N_A, constants.atm),
    "si": (1, 1, 1),
    "cgs": (1e-2, 1e-7, 0.1),
    "electron": (constants.value("Bohr radius"), constants.value("Hartree energy"), 1),
    "micro": (1e-6, 1e-15, 1e3),
    "nano": (1e-9, 1e-21, 1e6),
}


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


def start(atoms, units="metal", style=BARE, elements=ORDER):
    angstrom, scaled = 1e-10 / UNITS.get(units, UNITS["metal"])[0], atoms.copy()
    scaled.set_cell(atoms.cell.array * angstrom, scale_atoms=True)
    (x, _, _), (xy, y, _), (xz, yz, z) = scaled.cell.array
    lines = ["atoms", f"{len(atoms)} atoms", f"{len(elements)} atom types", f"0 {x} xlo xhi", f"0 {y} ylo yhi"]
    lines += [f"0 {z} zlo zhi", f"{xy} {xz} {yz} xy xz yz" if xy else "", "\nMasses\n"]
    lines += [f"{i} {ase.Atom(symbol).mass}" for i, symbol in enumerate(elements, 1)] + ["\nAtoms\n"]
    lines += [f"{a.index + 1} {elements.index(a.symbol) + 1} {a.x} {a.y} {a.z}" for a in scaled]
    Path(f"{units}.data").write_text("\n".join(lines) + "\n")  # ASE's writer converts to only a few unit styles
    boundary = "p p p" if atoms.pbc.all() else "f f f"
    return START.format(units=units, boundary=boundary, skin=2 * angstrom, style=style, elements=" ".join(elements))


def measure(name="metal"):
    return MEASURE.replace("NAME", name)


def launch(ranks, *command, quick=True):
    launcher = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", str(ranks)]
    variables = dict(quick_environment() if quick else os.environ)
    variables |= {"OMPI_MCA_btl": "self,sm", "OMPI_MCA_mpi_yield_when_idle": "1"}  # a waiting rank would spin
    done = subprocess.run([*launcher, *command], env=variables, capture_output=True, text=True, timeout=600)
    return done.returncode, done.stdout + done.stderr


def lmp(script, ranks, *, fails=False, quick=True):
    Path("in.test").write_text(script)
    status, output = launch(ranks, "lmp", "-in", "in.test", quick=quick)
    assert bool(status) == fails, output
    return output


def assert_like_evaluate(model, atoms, units="metal", name=None, atol=1e-10):
    want, (energy, *pressure) = model.evaluate(atoms), np.loadtxt(f"{name or units}.txt")
    columns = np.loadtxt(f"{name or units}.dump", skiprows=9)
    angstroms, electronvolts, bars = np.divide(UNITS[units], UNITS["metal"])
    virial = want.virial[[0, 1, 2, 0, 0, 1], [0, 1, 2, 1, 2, 2]]
    assert min(abs(want.forces).max(), abs(virial).min()) > 1e-4
    close = {"rtol": 0 if units == "metal" else 1e-6, "atol": atol}  # LAMMPS's constants are older than SciPy's
    np.testing.assert_allclose(energy * electronvolts, want.energy, **close)
    np.testing.assert_allclose(columns[:, 1] * electronvolts, want.atomic_energy, **close)
    np.testing.assert_allclose(columns[:, 2:5] * electronvolts / angstroms, want.forces, **close)
    np.testing.assert_allclose(np.multiply(pressure, bars * BAR * atoms.cell.volume), virial, **close)
    np.testing.assert_allclose(-bars * BAR * angstroms**3 * columns[:, 5:].sum(0), virial, **close)


@pytest.mark.parametrize(("ranks", "ghosts"), [(1, 0), (2, 0), (2, 1)])
def test_a_tilted_box_with_its_types_in_another_order(model, ranks, ghosts):
    lmp(start(atoms := tilted_box(), style=f"pair_style mliap unified model.pkl {ghosts}") + measure(), ranks)
    assert_like_evaluate(model, atoms)


def test_every_unit_style_is_converted_and_lj_is_refused(model):
    atoms, styles = tilted_box(), [*UNITS, "lj"]
    script = "clear\n".join(start(atoms, units) + measure(units) for units in styles)
    assert "the script has `units lj`" in lmp(script, 1, fails=True)
    for units in UNITS:
        assert_like_evaluate(model, atoms, units)


def test_units_that_are_set_after_pair_style_count_unless_they_change_the_cutoff(model):
    atoms, styles = tilted_box(), ["real", "electron"]
    script = "clear\n".join(f"{BARE}\n" + start(atoms, units, "") + measure(units) for units in styles)
    assert "put `pair_style` after `units`" in lmp(script, 1, fails=True)
    assert_like_evaluate(model, atoms, "real")


def test_the_printed_pair_style_works_with_an_awkward_name_and_in_a_hybrid_style(model, capsys):
    model.save("model.dp")
    assert main(["lammps", "model.dp", "-o", "Ann's $1 #2.pkl"]) == 0
    style = re.search(r"pair_style (.*)", capsys.readouterr().out)[1]
    script = start(atoms := tilted_box(), "real", f"pair_style hybrid/overlay zero 2.0 {style}\npair_coeff * * zero")
    lmp(script.replace("* * C", "* * mliap C") + measure("real"), 1)
    assert_like_evaluate(model, atoms, "real")


def test_an_eam_from_a_function_runs_on_two_ranks_and_equals_eam_alloy(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    atoms, elements = ase.build.bulk("Cu", a=3.8, cubic=True).repeat((3, 2, 2)), ["Ag", "Cu"]
    atoms.symbols[::3] = "Ag"
    atoms.rattle(0.1, seed=1)
    atoms.wrap()
    model = functions.read_eam(functions.write_eam("made_up.eam.alloy"))
    atomistic.to_lammps(model).pickle("eam.pkl")
    native = start(atoms, style="pair_style eam/alloy", elements=elements).replace("* * Ag", "* * made_up.eam.alloy Ag")
    ours = start(atoms, style="include eam.pkl.in", elements=elements)
    lmp(f"{ours}{measure()}clear\n{native}{measure('native')}", 2)
    assert_like_evaluate(model, atoms)
    assert_like_evaluate(model, atoms, name="native", atol=1e-6)


def test_the_files_of_format_1_run():
    for name in "lammps_v1.pkl", "lammps_v1.pkl.in":
        shutil.copy(Path(__file__).parents[1] / "data" / name, name)
    atoms = ase.Atoms("OH2", np.add([[0, 0, 0], [1, 0, 0], [-0.3, 0.9, 0.2]], 5), cell=[10, 10, 10])
    lmp(start(atoms, style="include lammps_v1.pkl.in", elements=["H", "O"]) + measure(), 1)
    assert np.loadtxt("metal.txt")[0] == pytest.approx(-268.6091064772, abs=1e-9)  # from the release that wrote it


def test_the_include_file_works_from_another_folder_after_a_restart_and_where_the_units_cannot_be_found(model):
    for name in "José/my #1 models", "José/elsewhere":
        Path(name).mkdir(parents=True)
    atomistic.to_lammps(model).pickle("José/my #1 models/model.pkl")
    os.chdir("José/elsewhere")
    Path("model.pkl").write_text("another model with the same name")
    atoms, include = tilted_box(), 'include "../my #1 models/model.pkl.in"'
    script = """python source here \"""
from gradlib.atomistic._adaptors import lammps_units
lammps_units._read_words = lambda *_: []
\"""
"""
    script += start(atoms, "nano", include) + measure("nano") + "write_restart saved\nclear\nread_restart saved\n"
    script += f"{include}\npair_coeff * * C H O\n{measure('restarted')}pair_style mliap unified ../../model.pkl 0\n"
    assert "by `include FILE.in`" in lmp(script, 2, fails=True)
    assert_like_evaluate(model, atoms, "nano")
    assert_like_evaluate(model, atoms, "nano", "restarted")


def test_the_include_file_moves_with_its_model_and_never_runs_another(model):
    Path("moved").mkdir()
    for name in "model.pkl", "model.pkl.in":
        shutil.move(name, "moved")
    Path("model.pkl").write_text("another model in the old place")
    os.chdir("moved")
    script = start(atoms := tilted_box(), "real", "include model.pkl.in") + measure("real")
    assert "copy it into the folder" in lmp(script + "shell rm model.pkl\ninclude model.pkl.in\n", 1, fails=True)
    assert_like_evaluate(model, atoms, "real")


@pytest.mark.parametrize("loner", [False, True])
def test_a_rank_with_no_atoms_or_with_no_pairs(model, loner):
    atoms = tilted_box()[:20] + ase.Atoms("H" * loner, [[50, 5, 5]] * loner)
    atoms.set_cell([60, 20, 20])
    atoms.translate(3)
    atoms.pbc = False
    output = lmp(start(atoms) + measure(), 2)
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


def test_the_model_is_told_when_lammps_minimises():
    script = """python spy here \"""
from gradlib.atomistic._engine.forces import PairEvaluator
def spy():
    call = PairEvaluator.__call__
    PairEvaluator.__call__ = lambda *arguments, **options: print(options, flush=True) or call(*arguments, **options)
\"""
    python spy invoke
    run 0
    minimize 0 0 0 0
    run 0
    """
    assert re.findall(r"'is_minimising': (\w+)", lmp(start(tilted_box()) + script, 1)) == ["False", "True", "False"]


def test_an_element_that_the_model_lacks_is_refused():
    assert "pair_coeff * * C H Xe" in lmp(start(tilted_box()) + "pair_coeff * * C H Xe\n", 1, fails=True)


def test_an_error_on_one_rank_ends_them_all():
    atoms = tilted_box()[:2]
    atoms.set_cell([40, 10, 10])
    atoms.positions = [[5, 5, 5]] * 2
    assert "coincides with another" in lmp(start(atoms) + "run 0\n", 2, fails=True)


def test_python_drives_several_instances_each_in_its_own_units(model):
    model.save("model.dp")
    atoms, loaded = tilted_box(), "pair_style mliap unified EXISTS 0"
    Path("in.copper").write_text(start(atoms, "real", loaded))
    Path("in.second").write_text(start(atoms, "metal", loaded) + measure())
    Path("in.third").write_text(start(atoms, "si", "include model.pkl.in") + measure("si"))
    program = block_of_manual("py").replace("copper.dp", "model.dp")
    program += f"""
for script in "in.second", "in.third":
    with lammps.lammps() as other:
        other.file(script)
lmp.commands_string({measure("real")!r})
"""
    status, output = launch(1, sys.executable, "-c", program)
    assert status == 0, output
    for units in "real", "metal", "si":
        assert_like_evaluate(model, atoms, units)


def block_of_manual(language):
    page = (Path(__file__).parents[2] / "docs" / "lammps.md").read_text(encoding="utf-8")
    return re.search(rf"(?ms)^```{language}\n(.*?)^```$", page)[1]


def test_the_script_in_the_manual():
    model = atomistic.demo_model().tabulated()
    model.save("copper.dp")
    assert main(["lammps", "copper.dp", "-o", "copper.pkl"]) == 0
    output = lmp(block_of_manual("text"), 2, quick=False)  # with XLA's own settings, as users have
    rows = np.array(re.findall(r"(?m)^ +\d+ +(\S+) +(\S+) +(\S+) +\S+ *$", output), float)
    verlets_error = (2 * np.pi * 8 * 0.002) ** 2 / 4  # (ω dt)² / 4, for copper's highest phonons at 8 THz
    assert np.ptp(rows[:, 2]) < verlets_error * np.ptp(rows[:, 1]) and rows[-1, 0] > 100
    last = ase.io.read("copper.lammpstrj")
    assert model.evaluate(last).energy == pytest.approx(rows[-1, 1], abs=1e-2)


@pytest.mark.filterwarnings("ignore:a TensorFlow graph")
def test_a_published_model_is_fine_tuned_with_its_types_in_the_other_order_and_runs_on_two_ranks(shared):
    published, data = shared / "deepmd/frozen/published_water.pb", shared / "deepmd/data/water"
    training = {"training_data": {"systems": [str(data)], "batch_size": 1}, "numb_steps": 4, "seed": 1}
    rates = {"type": "exp", "start_lr": 1e-6, "stop_lr": 1e-7, "decay_steps": 1}
    other_order = {"type_map": ["H", "O"], "descriptor": {"type": "se_e2_a", "sel": [92, 46]}}
    job = {"model": other_order, "learning_rate": rates, "training": training}
    Path("input.json").write_text(json.dumps(job))
    assert main(["train", "input.json", "-o", "tuned.dp", "--finetune", str(published)]) == 0
    assert main(["lammps", "tuned.dp", "-o", "model.pkl"]) == 0

    names = "coord", "box", "force"
    positions, cell, labels = (np.load(data / f"set.000/{name}.npy")[0].reshape(-1, 3) for name in names)
    atoms = ase.Atoms(np.take(["O", "H"], np.loadtxt(data / "type.raw", int)), positions, cell=cell, pbc=True)
    lmp("clear\n".join(start(atoms, units, elements=["H", "O"]) + measure(units) for units in ("metal", "real")), 2)
    tuned = atomistic.load("tuned.dp")
    for units in "metal", "real":
        assert_like_evaluate(tuned, atoms, units, atol=1e-7)  # its float32 terms round otherwise in smaller blocks
    before, after = atomistic.load(published).evaluate(atoms).forces, tuned.evaluate(atoms).forces
    assert tuned.is_tabulated and np.std(after - before) > 1e-5
    assert np.std(after - labels) < 1.1 * np.std(before - labels) < 0.5 * np.std(labels)  # no elements were swapped
