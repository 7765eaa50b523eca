"""Models whose types are not elements, through ASE and the command line."""

from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import Atoms

from gradlib import atomistic
from gradlib.atomistic import formats
from tests.atomistic import oracle
from tests.atomistic.training.data import write_system
from tests.atomistic.trees import model_tree, random_structure

pytestmark = pytest.mark.usefixtures("quick_compilation")

TREE = model_tree(types=3, type_one_side=True, model={"type_map": ["OW", "H", "D"]})
POSITIONS, TYPES, CELL = random_structure(types=3)
NAMES = np.array(["OW", "H", "D"])[TYPES]
HEAVY = np.where(TYPES == 1, 2, TYPES)


def energy(types):
    return pytest.approx(oracle.atomic_energies(TREE, POSITIONS, types, CELL).sum(), abs=1e-7)


@pytest.fixture
def atoms():
    return Atoms(np.array(["O", "H", "H"])[TYPES], POSITIONS, cell=CELL, pbc=True)


@pytest.fixture
def model(tmp_path):
    formats.write_model(tmp_path / "model.yaml", TREE)
    return tmp_path / "model.yaml"


def test_the_calculator_takes_types_by_element_by_atom_or_from_a_column(atoms, model):
    atoms.calc = atomistic.Calculator(model)
    with pytest.raises(ValueError, match=r"'O' is unknown.*types=\{'O': 'TYPE'\}$"):
        atoms.get_potential_energy()
    atoms.calc.set(types={"O": "OW", "H": "D"})
    assert atoms.get_potential_energy() == energy(HEAVY)
    atoms.calc.set(types=NAMES)
    assert atoms.get_potential_energy() == energy(TYPES)
    atoms.calc.set(types=None)
    atoms.arrays["type_name"] = NAMES.copy()
    assert atoms.get_potential_energy() == energy(TYPES)
    atoms.arrays["type_name"][TYPES == 1] = "D"
    assert atoms.get_potential_energy() == energy(HEAVY)


@pytest.mark.parametrize(
    ("types", "cause"),
    [
        ({"H": "T"}, "held 'T'"),
        ({"OW": "O"}, "started at 'OW'"),
        (["D"], "each of the 7 atoms"),
        ({2: "D"}, "numbered"),
    ],
)
def test_the_calculator_refuses_other_types(atoms, model, types, cause):
    with pytest.raises(ValueError, match=cause):
        atomistic.Calculator(model, types=types).get_potential_energy(atoms)


def test_the_command_line_takes_elements_numbers_a_column_and_a_deepmd_systems_names(gradlib, atoms, model, tmp_path):
    def evaluated(*words):
        assert gradlib("evaluate", model, *words, "-o", "out.extxyz").status == 0
        return ase.io.read("out.extxyz").get_potential_energy()

    ase.io.write("POSCAR", atoms)
    assert evaluated("POSCAR", "--types", "O=OW", "h=D") == energy(HEAVY)
    ase.io.write("in.lmp", Atoms(TYPES + 1, POSITIONS, cell=CELL, pbc=True), "lammps-data")
    assert evaluated("in.lmp", "--elements", "O", "H", "H", "--types", "3=D", "O=OW") == energy(TYPES)
    (tmp_path / "out.extxyz").rename("named.extxyz")
    assert evaluated("named.extxyz") == energy(TYPES)

    (tmp_path / "system" / "set.000").mkdir(parents=True)
    np.savetxt("system/type.raw", TYPES, "%d")
    (tmp_path / "system" / "type_map.raw").write_text("OW\nH\nD\n")
    for name, values in ("coord", POSITIONS), ("box", CELL), ("energy", np.zeros(1)), ("force", POSITIONS):
        np.save(f"system/set.000/{name}.npy", values.reshape(1, -1))
    assert evaluated("system") == energy(TYPES)


def test_a_name_that_was_meant_for_another_element_is_refused(gradlib, model):
    ase.io.write("in.xyz", Atoms("OH2", [[0, 0, 0], [0.96, 0, 0], [-0.24, 0.93, 0]]))
    assert gradlib("evaluate", model, "in.xyz", "--types", "O=OW", "-o", "out.xyz").status == 0
    atoms, potential = ase.io.read("out.xyz"), atomistic.load(model)
    atoms.symbols[0] = "H"
    with pytest.raises(ValueError, match="atom 0 is H, but its type_name 'OW' is that of O; correct that column"):
        potential.evaluate(atoms)
    hydrogen = pytest.approx(oracle.atomic_energies(TREE, atoms.positions, np.ones(3, int)).sum(), abs=1e-7)
    assert atomistic.Calculator(potential, types={"H": "H"}).get_potential_energy(atoms) == hydrogen
    atoms.arrays["type_name"][0] = "H"
    assert potential.evaluate(atoms).energy == hydrogen

    for names in ["OW", "OW", "D"], ["H", "D", "D"]:  # written by hand, for an atom 0 or 1 of another element
        atoms = Atoms("OH2", atoms.positions)
        atoms.arrays["type_name"] = np.array(names)
        with pytest.raises(ValueError, match="but its type_name"):
            potential.validate(atoms)


def test_names_that_look_like_elements_are_not_respelled(gradlib):
    tree = model_tree(types=3, type_one_side=True, model={"type_map": ["OS", "Os", "Cu"]})
    formats.write_model("amber.yaml", tree)
    arrays = {"coord": POSITIONS, "box": CELL, "energy": 0.0, "force": POSITIONS}
    names = {"types": " ".join(map(str, TYPES)), "type_map": "OS Os CU"}
    write_system(Path("system"), {name: np.reshape(array, (1, -1)) for name, array in arrays.items()}, **names)
    assert gradlib("evaluate", "amber.yaml", "system", "-o", "out.xyz").status == 0
    (frame,) = atomistic.read_frames("out.xyz", ["OS", "Os", "Cu"])
    assert frame.types.tolist() == TYPES.tolist()
    assert frame.energy == energy(TYPES)
    with pytest.raises(ValueError, match="'OS' is unknown"):
        atomistic.read_frames("out.xyz", ["Os", "Cu"])


def test_labelled_data_is_compared_under_the_types_given(gradlib, atoms, model):
    atoms.info["energy"] = oracle.atomic_energies(TREE, POSITIONS, HEAVY, CELL).sum()
    atoms.arrays["forces"] = np.zeros((7, 3))
    ase.io.write("data.extxyz", atoms)
    assert "give --types O=TYPE" in gradlib("test", model, "data.extxyz").err
    status, out, _ = gradlib("test", model, "data.extxyz", "--types", "O=OW", "H=D")
    assert status == 0
    assert float(next(line for line in out.splitlines() if line.startswith("all")).split()[2]) < 1e-7


@pytest.mark.parametrize(
    ("words", "cause"),
    [([], "or give --types O=TYPE"), (["--types", "D"], "like H=D"), (["--types", "H=D", "H=H"], "each element once")],
)
def test_the_command_line_refuses_other_types(refusal, atoms, model, words, cause):
    ase.io.write("POSCAR", atoms)
    assert cause in refusal("evaluate", model, "POSCAR", *words)
