"""`gradlib test` and `gradlib deviation`, against the oracle; and what `train` and `lammps` refuse."""

import json
import re
from pathlib import Path

import ase.io
import numpy as np
import pytest

from gradlib.atomistic import formats
from tests.atomistic import oracle
from tests.atomistic.training.data import labelled
from tests.atomistic.training.jobs import changed, write_system
from tests.atomistic.trees import model_tree

pytestmark = pytest.mark.usefixtures("quick_compilation")

TREES = [model_tree("se_r", neuron=[2], seed=seed) for seed in range(3)]


@pytest.fixture(autouse=True)
def files(gradlib):
    for i, tree in enumerate(TREES):
        formats.write_model(f"{i}.dp", tree)


def by_oracle(tree, positions, types, cell):
    n, structure = len(types), (tree, positions, types, cell)
    forces = [-oracle.slope(*structure, unit.reshape(n, 3)) for unit in np.eye(3 * n)]
    virial = [-oracle.slope(*structure, np.zeros((n, 3)), unit.reshape(3, 3)) for unit in np.eye(9)]
    return oracle.atomic_energies(*structure).sum(), np.reshape(forces, (n, 3)), np.reshape(virial, (3, 3))


def test_errors_of_each_system_and_of_all(gradlib):
    errors = {}
    for name, atoms, labels in ("a", 2, ["virial"]), ("b", 3, []):
        arrays, types = write_system(f"data/{name}", atoms, labels=labels)
        found = [by_oracle(TREES[0], x, types, cell) for x, cell in zip(arrays["coord"], arrays["box"])]
        each = zip(zip(*found), ("energy", "force", "virial"), (atoms, 1, atoms))
        errors[f"data/{name}"] = [np.ravel(x - arrays[key] if key in arrays else []) / n for x, key, n in each]
    errors["all"] = list(map(np.concatenate, zip(*errors.values())))
    status, out, err = gradlib("test", "0.dp", "data")
    assert (status, err) == (0, "") and Path("parity.png").read_bytes().startswith(b"\x89PNG")
    for name, own in errors.items():
        frames, *cells = re.search(rf"(?m)^{name} (.*)", out)[1].split()
        want = [value for x in own if len(x) for value in (np.sqrt(np.mean(x**2)), np.abs(x).mean())]
        assert [float(cell) for cell in cells if cell != "-"] == pytest.approx(want, rel=1e-4)
        assert (int(frames), len(cells)) == (len(own[0]), 6)


@pytest.mark.slow
def test_hessians_and_labels_under_other_names(gradlib):
    atoms = ase.Atoms("OH", [[0, 0, 0], [0.9, 0.3, 0.1]])
    structure = TREES[0], atoms.positions, np.array([0, 1]), None
    units = np.eye(6).reshape(6, 2, 3)
    hessian = np.array([[oracle.curvature(*structure, a, b) for a in units] for b in units])
    atoms.info |= {"E": 1.0, "hessian": 1e3 * (hessian.ravel() + 0.25), "hessian_unit": "meV/Angstrom^2"}
    atoms.arrays["forces"] = np.zeros((2, 3))
    ase.io.write("a.xyz", atoms)
    out = gradlib("test", "0.dp", "a.xyz", "--hessians", "--keys", "energy=E", "-o", "plot.svg").out
    assert "Hessian RMSE" in out and re.search(r"(?m)^all .* 2.5000e-01 +2.5000e-01$", out)
    assert "<svg" in Path("plot.svg").read_text()


@pytest.mark.slow
def test_the_output_of_evaluate_is_compared_with_its_reference_labels(gradlib, refusal):
    crystal, molecule = labelled(2), labelled(2, pbc=False, virial=np.full((3, 3), 1e3))
    ase.io.write("a.xyz", [crystal, molecule])
    ase.io.write("crystal.xyz", crystal)

    def errors(*words):
        return re.search(r"(?m)^all +\d+ (.*)", gradlib("test", "0.dp", *words).out)[1].split()

    want = errors("a.xyz")
    assert want[4:] == errors("crystal.xyz")[4:], "as in `dp test`, a molecule's virial does not count"
    assert gradlib("evaluate", "0.dp", "a.xyz", "-o", "once.xyz").status == 0
    assert gradlib("evaluate", "1.dp", "once.xyz", "-o", "twice.xyz").status == 0
    assert errors("twice.xyz", "--keys", "energy=ref_energy", "forces=ref_forces") == want

    Path("REF.xyz").write_text(re.sub("(energy|forces|stress|virial)", r"REF_\1", Path("a.xyz").read_text()))
    advice = refusal("test", "0.dp", "REF.xyz").partition("or give ")[2].split()
    assert advice == ["--keys", "energy=REF_energy", "forces=REF_forces"]
    assert errors("REF.xyz", *advice, "stress=") == want[:4]


def test_deviations_in_the_columns_that_dp_gen_reads(gradlib):
    arrays, types = write_system("data", 2)
    status, _, err = gradlib(
        "deviation", "data", "--models", "0.dp", "1.dp", "2.dp", "-o", "model_devi.out", "--atomic"
    )
    assert (status, err) == (0, "")
    names = "step max_devi_v min_devi_v avg_devi_v max_devi_f min_devi_f avg_devi_f devi_e atm_devi_f(N)"
    assert Path("model_devi.out").read_text().splitlines()[0].split() == ["#", *names.split()]
    for step, row in enumerate(np.loadtxt("model_devi.out")):
        found = [by_oracle(tree, arrays["coord"][step], types, arrays["box"][step]) for tree in TREES]
        e, f, v = (np.mean((x - np.mean(x, 0)) ** 2, 0) for x in map(np.array, zip(*found)))
        f, v = np.sqrt(f.sum(1)), np.sqrt([v.max(), v.min(), v.mean()]) / 2
        assert row == pytest.approx([step, *v, f.max(), f.min(), f.mean(), np.sqrt(e) / 2, *f], rel=1e-5)


def test_steps_are_a_dumps_own_or_counted_through_the_files(gradlib):
    frame = "ITEM: TIMESTEP\n{}\nITEM: NUMBER OF ATOMS\n2\nITEM: BOX BOUNDS pp pp pp\n0 9\n0 9\n0 9\n"
    frame += "ITEM: ATOMS id type x y z\n1 1 0 0 0\n2 2 1 0 0\n"
    Path("md.lammpstrj").write_text(frame.format(0) + frame.format(50))
    write_system("data", 2)
    for words, steps in (["md.lammpstrj"], [0, 50]), (["md.lammpstrj", "data", "--frequency", 10], [0, 10, 20, 30]):
        gradlib("deviation", *words, "--elements", "O", "H", "--models", "0.dp", "1.dp", "-o", "out")
        assert np.loadtxt("out")[:, 0].tolist() == steps


def test_refusals(refusal):
    write_system("data", 2)
    write_system("foreign", 2, type_map="O Xe")
    Path("input.json").write_text(json.dumps(changed(loss__relative_f=0.1)))
    assert "input.json: loss.relative_f = 0.1 is not supported" in refusal("train", "input.json", "-o", "new.dp")
    Path("input.json").write_text(json.dumps(changed()))
    assert "is an input" in refusal("train", "input.json", "-o", "0.dp", "--finetune", "0.dp")
    assert "must end in .dp or .yaml" in refusal("train", "input.json", "-o", "new.pb")
    assert "foreign/set.000, frame 0: the element 'Xe'" in refusal("test", "0.dp", "data", "foreign")
    assert "no frame has a hessian" in refusal("test", "0.dp", "data", "--hessians")
    assert "two or more" in refusal("deviation", "data", "--models", "0.dp", "-o", "out")
    formats.write_model("copy.yaml", TREES[1])
    assert "1.dp and copy.yaml are identical" in refusal(
        "deviation", "data", "--models", "0.dp", "1.dp", "copy.yaml", "-o", "out"
    )
    assert "foreign, frame 0" in refusal("deviation", "data", "foreign", "--models", "0.dp", "1.dp", "-o", "out")
    assert "fparam must be None" in refusal("lammps", "0.dp", "-o", "model.pkl", "--fparam", 1)
