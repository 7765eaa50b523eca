import errno
import os
import re
import signal
from pathlib import Path

import ase
import ase.io
import jax
import numpy as np
import pytest
from ase.calculators.singlepoint import SinglePointCalculator
from ase.constraints import FixAtoms

from gradlib.atomistic import Calculator, Potential, read_frames
from tests.atomistic import oracle
from tests.atomistic.training.data import write_system
from tests.atomistic.trees import SYMBOLS, random_structure

pytestmark = pytest.mark.usefixtures("quick_compilation")

POSITIONS, TYPES, CELL = random_structure(5)
POSITIONS = POSITIONS.round(6)  # so that a text file holds them exactly


def crystal(**options):
    return ase.Atoms([SYMBOLS[t] for t in TYPES], POSITIONS, **{"cell": CELL, "pbc": True, **options})


def molecule():
    return ase.Atoms("OH2", [[0, 0, 0], [1, 0, 0], [0, 1.1, 0]])


def energy(tree, **parameters):
    return oracle.atomic_energies(tree, POSITIONS, TYPES, CELL, **parameters).sum()


def test_results_match_the_oracle_in_the_file_and_in_the_summary(gradlib, models, trees):
    ase.io.write("in.xyz", [crystal(), molecule()])
    with jax.enable_x64(False):
        status, out, err = gradlib("evaluate", models["plain"], "in.xyz", "-o", "out.xyz.gz")
    assert (status, err) == (0, "")
    periodic, isolated = ase.io.read("out.xyz.gz", ":")

    tree, rng = trees["plain"], np.random.default_rng(0)
    direction, strain = rng.normal(size=(5, 3)), np.diag(rng.normal(size=3)) + 0.3
    slope = oracle.slope(tree, POSITIONS, TYPES, CELL, direction)
    work = oracle.slope(tree, POSITIONS, TYPES, CELL, 0 * direction, strain)
    assert periodic.get_potential_energy() == pytest.approx(energy(tree), abs=1e-10)
    assert periodic.get_potential_energies().sum() == pytest.approx(energy(tree), abs=1e-7)
    assert -np.vdot(periodic.get_forces(), direction) == pytest.approx(slope, abs=1e-6)
    assert np.vdot(periodic.get_stress(voigt=False), strain) * periodic.get_volume() == pytest.approx(work, abs=1e-6)
    assert -np.vdot(periodic.info["virial"], strain) == pytest.approx(work, abs=1e-6)
    alone = oracle.atomic_energies(tree, isolated.positions, np.array([0, 1, 1])).sum()
    assert isolated.get_potential_energy() == pytest.approx(alone, abs=1e-10)
    assert "stress" not in isolated.calc.results

    first, second = (line.split() for line in out.splitlines() if re.match(r"\d ", line))
    assert (first[:3], second[:3], second[-1]) == (["0", "H2O3", "5"], ["1", "H2O", "3"], "-")
    pressure = -periodic.get_stress()[:3].mean() * 160.21766
    want = [energy(tree), energy(tree) / 5, np.linalg.norm(periodic.get_forces(), axis=1).max(), pressure]
    np.testing.assert_allclose(np.array(first[3:], float), want, rtol=0, atol=6e-5)


@pytest.mark.slow
def test_hessians(gradlib, models, trees):
    ase.io.write("in.xyz", [crystal(cell=1.01 * CELL), crystal()])
    assert gradlib("evaluate", models["plain"], "in.xyz", "--hessian", "all.npz").status == 0
    assert gradlib("evaluate", models["plain"], "in.xyz", "--hessian", "last.npy", "--frames", "-1").status == 0
    with np.load("all.npz") as archive:
        assert archive.files == ["hessian_0", "hessian_1"]
        np.testing.assert_array_equal(archive["hessian_1"], np.load("last.npy"))
    a, b = np.random.default_rng(0).normal(size=(2, 5, 3))
    want = oracle.curvature(trees["plain"], POSITIONS, TYPES, CELL, a, b)
    assert a.ravel() @ np.load("last.npy") @ b.ravel() == pytest.approx(want, rel=1e-5)


def test_the_inputs_own_data_is_kept(gradlib, models, trees):
    text = {"config_type": 'café, it\'s "hot"', "folder": r"C:\runs\new", "step": 7}
    atoms = crystal(info={**text, "virial": np.eye(3), "note": "two\nlines", "empty": ""}, tags=range(5))
    atoms.set_constraint(FixAtoms([1]))
    labels = {"energy": -450.0, "forces": np.ones((5, 3)), "magmoms": np.arange(5.0)}
    atoms.calc = SinglePointCalculator(atoms, **labels)
    with ase.io.Trajectory("in.traj", "w") as trajectory:
        trajectory.write(atoms, **labels)

    out = gradlib("evaluate", models["plain"], "in.traj", "-o", "once.xyz").out
    assert f"energy, {abs(energy(trees['plain']) + 450) / 5:.3g} eV/atom" in out
    assert gradlib("evaluate", models["plain"], "once.xyz", "-o", "twice.xyz").status == 0
    kept = ase.io.read("twice.xyz")
    assert text.items() <= kept.info.items()
    assert (kept.info["note"], kept.info["ref_energy"]) == ("two lines", -450)
    assert kept.info["ref2_energy"] == kept.get_potential_energy() == pytest.approx(energy(trees["plain"]), abs=1e-10)
    np.testing.assert_array_equal(kept.info["ref_virial"], np.eye(3))
    np.testing.assert_array_equal(kept.arrays["ref_forces"], 1)
    np.testing.assert_array_equal(kept.get_magnetic_moments(), range(5))
    np.testing.assert_array_equal(kept.get_tags(), range(5))
    assert kept.constraints[0].index.tolist() == [1]
    assert kept.get_forces(apply_constraint=False)[1].all()


def test_labels_are_found_and_set_aside_by_the_rules_of_read_frames(gradlib, models, trees):
    atoms = crystal(info={"Energy": -16.5, "dft_energy": -1.0, "energy-unit": "hartree", "force_unit": "eV/Å"})
    atoms.new_array("force", np.ones((5, 3)))
    ase.io.write("in.xyz", atoms)
    out = gradlib("evaluate", models["plain"], "in.xyz", "-o", "out.xyz").out
    assert f"energy, {abs(energy(trees['plain']) + 16.5 * 27.211386) / 5:.3g} eV/atom; forces" in out
    assert read_frames("out.xyz", SYMBOLS)[0].energy == pytest.approx(energy(trees["plain"]), abs=1e-10)
    assert ase.io.read("out.xyz").info["ref_energy-unit"] == "hartree"
    keys = {"energy": "dft_energy", "forces": "ref_force", "virial": None}
    assert read_frames("out.xyz", SYMBOLS, keys=keys)[0].energy == pytest.approx(-27.211386)


def test_a_column_of_parameters_outranks_a_key_everywhere(gradlib, models, trees):
    fparam, aparam = np.array([0.5, -1.0]), np.arange(5.0)[:, None]
    atoms = crystal(info={"fparam": fparam, "aparam": np.ones(5)})
    atoms.new_array("aparam", aparam[:, 0])
    ase.io.write("in.xyz", atoms)
    gradlib("evaluate", models["parameters"], "in.xyz", "-o", "out.xyz")
    (frame,) = read_frames("out.xyz", SYMBOLS)
    want = pytest.approx(energy(trees["parameters"], fparam=fparam, aparam=aparam), abs=1e-9)
    assert (frame.energy, Calculator(models["parameters"]).get_potential_energy(atoms)) == (want, want)
    np.testing.assert_array_equal(frame.aparam, aparam)


def test_a_deepmd_system_is_evaluated_with_its_parameters(gradlib, models, trees):
    parameters = {"fparam": np.array([0.5, -1.0]), "aparam": np.arange(5.0)[:, None]}
    arrays = {"coord": POSITIONS, "box": CELL, "energy": -450.0, "force": np.ones((5, 3)), **parameters}
    names = {"types": " ".join(map(str, TYPES)), "type_map": " ".join(SYMBOLS)}
    write_system(Path("system"), {name: np.reshape(array, (1, -1)) for name, array in arrays.items()}, **names)
    out = gradlib("evaluate", models["parameters"], "system", "-o", "out.xyz").out
    want, found = energy(trees["parameters"], **parameters), ase.io.read("out.xyz")
    assert found.get_potential_energy() == pytest.approx(want, abs=1e-9)
    assert (found.info["ref_energy"], found.arrays["ref_forces"].min()) == (-450, 1)
    assert f"energy, {abs(want + 450) / 5:.3g} eV/atom" in out


def test_a_text_column_with_blanks_is_written_so_that_it_reads_back(gradlib, models):
    atoms = crystal()
    atoms.new_array("residuenames", np.array(["A", "", "B C", "D", "E"]))
    ase.io.write("in.pdb", atoms)
    assert gradlib("evaluate", models["plain"], "in.pdb", "-o", "out.xyz").status == 0
    assert ase.io.read("out.xyz").arrays["residuenames"].tolist() == ["A", "_", "B_C", "D", "E"]


def test_parameters_come_from_the_frame_unless_options_give_them(gradlib, models, trees):
    fparam, aparam = np.array([0.5, -1.0]), np.linspace(0, 1, 5)
    in_column, in_key = crystal(info={"fparam": fparam}), crystal(info={"fparam": fparam, "aparam": aparam})
    in_column.new_array("aparam", aparam)
    ase.io.write("in.xyz", [in_column, in_key])
    tree = trees["parameters"]

    gradlib("evaluate", models["parameters"], "in.xyz", "-o", "own.xyz")
    want = energy(tree, fparam=fparam, aparam=aparam[:, None])
    assert [atoms.get_potential_energy() for atoms in ase.io.read("own.xyz", ":")] == pytest.approx(
        [want] * 2, abs=1e-9
    )

    gradlib("evaluate", models["parameters"], "in.xyz", "-o", "given.xyz", "--fparam", 2, -3, "--aparam", 0.25)
    given = ase.io.read("given.xyz", 0)
    want = energy(tree, fparam=np.array([2, -3]), aparam=np.full((5, 1), 0.25))
    assert given.get_potential_energy() == pytest.approx(want, abs=1e-9)
    assert (given.info["fparam"].tolist(), given.info["ref_fparam"].tolist()) == ([2, -3], [0.5, -1])
    assert (given.arrays["aparam"].tolist(), given.arrays["ref_aparam"].tolist()) == ([0.25] * 5, aparam.tolist())

    assert gradlib("evaluate", models["plain"], "in.xyz").status == 0, "a model that takes none ignores them"


def test_several_files_with_numbered_types(gradlib, refusal, models, trees):
    ase.io.write("conf.lmp", crystal(), format="lammps-data", specorder=["O", "H"])
    ase.io.write("POSCAR", crystal())
    assert "--elements" in refusal("evaluate", models["plain"], "conf.lmp")
    out = gradlib("evaluate", models["plain"], "conf.lmp", "POSCAR", "--elements", "O", "H").out
    assert re.findall(r"(?m)^(\S+) +0 +H2O3 +5 +(\S+)", out) == [
        (name, f"{energy(trees['plain']):.6f}") for name in ("conf.lmp", "POSCAR")
    ]


def test_batches_keep_the_order_of_the_frames_and_bound_their_number(gradlib, models, trees, monkeypatch):
    sizes, evaluate_many = [], Potential.evaluate_many
    monkeypatch.setattr(
        Potential, "evaluate_many", lambda model, each: sizes.append(len(each)) or evaluate_many(model, each)
    )
    monkeypatch.setattr("gradlib.cli.evaluating.batches.MOST_ATOMS", 12)
    cells = [CELL * (1 + i / 100) for i in range(8)]
    ase.io.write("in.xyz", [crystal(cell=cell) for cell in cells])
    gradlib("evaluate", models["plain"], "in.xyz", "-o", "out.xyz")
    want = [oracle.atomic_energies(trees["plain"], POSITIONS, TYPES, cell).sum() for cell in cells]
    assert [atoms.get_potential_energy() for atoms in ase.io.read("out.xyz", ":")] == pytest.approx(want, abs=1e-10)
    assert sizes == [3, 3, 2]


@pytest.mark.slow
def test_a_warning_names_its_frame_and_the_precision_can_be_chosen(gradlib, models):
    ase.io.write("in.xyz", [crystal(), crystal()[:1], crystal(), crystal()])
    status, out, err = gradlib("evaluate", models["few slots"], "in.xyz", "--frames", "1:", "--dtype", "float32")
    assert status == 0
    assert "float32" in out
    assert re.fullmatch(r"gradlib: warning: in.xyz, frame 2: .*sel.*\ngradlib: warning: and 1 more.*\n", err)


@pytest.mark.parametrize(
    ("model", "words", "message"),
    [
        ("plain", ["absent.xyz"], "absent.xyz: No such file"),
        ("plain", ["in.xyz", "--frames", "2"], "selects nothing from in.xyz, whose frames are 0 to 1"),
        ("plain", ["in.xyz", "--frames", "::0"], "--frames: must be a number or START:STOP:STEP"),
        ("plain", ["in.xyz", "--format", "vasp"], "in.xyz, frame 0, read as vasp"),
        ("plain", ["in.xyz", "-o", "in.xyz"], "it is an input"),
        ("plain", ["in.xyz", "-o", "out.cif"], "must end in .xyz or .extxyz"),
        ("plain", ["in.xyz", "-o", "h.npy", "--hessian", "./h.npy"], "a name of its own"),
        ("plain", ["in.xyz", "--hessian", "h.txt"], "must end in .npy or .npz"),
        ("plain", ["in.xyz", "-o", "out.xyz", "--hessian", "h.npy"], "there are 2 frames"),
        ("plain", ["in.xyz", "--fparam", "1"], "takes no fparam"),
        ("plain", ["gold.xyz", "-o", "out.xyz"], "gold.xyz, frame 1: the element 'Au' is unknown"),
        ("plain", ["nan.xyz"], "nan.xyz, frame 0: positions must be finite"),
        ("plain", ["clash.xyz", "-o", "out.xyz"], "clash.xyz, frame 1: "),
        ("parameters", ["in.xyz", "--fparam", "1"], "takes 2 fparam, but --fparam gave 1"),
        (
            "parameters",
            ["in.xyz", "--fparam", "1", "2"],
            "frame 0: this model needs aparam, of shape (5, 1), but none was given; give --aparam X",
        ),
        ("parameters", ["in.xyz", "--fparam", "1", "nan", "--aparam", "1"], "fparam must be finite"),
    ],
)
def test_mistakes(refusal, models, model, words, message):
    ase.io.write("in.xyz", [crystal(), molecule()])
    ase.io.write("gold.xyz", [crystal(), ase.Atoms("Au")])
    ase.io.write("clash.xyz", [crystal(), ase.Atoms("HH")])
    Path("nan.xyz").write_text("1\n\nO 0 nan 0\n")
    Path("out.xyz").write_text("earlier work")
    assert message in refusal("evaluate", models[model], *words)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_no_unfinished_file(gradlib, models, monkeypatch, number):
    ase.io.write("in.xyz", crystal())
    during = []

    def interrupted(*args, **kwargs):
        during.extend(os.listdir())
        signal.raise_signal(number)

    monkeypatch.setattr(Potential, "hessian", interrupted)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    try:
        outcome = gradlib("evaluate", models["plain"], "in.xyz", "-o", "out.xyz", "--hessian", "h.npz")
    finally:
        signal.signal(signal.SIGINT, previous)
    assert outcome == (128 + number, "", "gradlib: interrupted\n" if number == signal.SIGINT else "")
    assert (len(during), os.listdir()) == (3, ["in.xyz"])


@pytest.mark.parametrize(
    ("writer", "culprit"),
    [
        ("numpy.save", "h.npz"),
        ("pickle.dump", "a temporary file"),
        ("gradlib.cli.evaluating.files.write_xyz", "out.xyz"),
    ],
)
def test_a_full_disk_names_the_file(refusal, models, monkeypatch, writer, culprit):
    def fail(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left")

    ase.io.write("in.xyz", crystal())
    monkeypatch.setattr(Potential, "hessian", lambda *args, **kwargs: np.zeros((15, 15)))
    monkeypatch.setattr(writer, fail)
    message = refusal("evaluate", models["plain"], "in.xyz", "-o", "out.xyz", "--hessian", "h.npz")
    assert re.fullmatch(f"gradlib: error: {culprit}.*: it could not be written: No space left\n", message)
