"""The symmetry, cells and occupancies of CIF and PDB files. spglib says where the atoms belong."""

import numpy as np
import pytest
import spglib

from tests.atomistic.formats.structure_files import read

pytestmark = [pytest.mark.usefixtures("in_scratch_folder"), pytest.mark.filterwarnings("ignore::DeprecationWarning")]

SITE = np.array([0.11, 0.237, 0.379])
CUBE = [9, 9, 9, 90, 90, 90]


def cif(symmetry, cell=CUBE, site=SITE):
    names = [f"length_{axis}" for axis in "abc"] + [f"angle_{angle}" for angle in ("alpha", "beta", "gamma")]
    lines = ["data_a", *(f"_cell_{name} {value}" for name, value in zip(names, cell)), symmetry, "loop_"]
    lines += [f"_atom_site_{name}" for name in ("label", "fract_x", "fract_y", "fract_z")]
    return "\n".join([*lines, "C1 {} {} {}\n".format(*site)])


def cell_for(group):
    if group.number <= 15:
        return [7, 8, 9, *(101 if group.number <= 2 or axis == group.choice.strip("-")[0] else 90 for axis in "abc")]
    if group.choice == "R":
        return [8, 8, 8, 70, 70, 70]
    return [
        7,
        8 if group.number < 75 else 7,
        9 if group.number < 195 else 7,
        90,
        90,
        120 if 142 < group.number < 195 else 90,
    ]


def assert_is_orbit(atoms, hall_number):
    operations = spglib.get_symmetry_from_database(hall_number)
    right = operations["rotations"] @ SITE + operations["translations"]
    gaps = atoms.get_scaled_positions()[:, None] - right
    assert len(atoms) == len(right)
    assert np.abs(gaps - gaps.round()).max(2).min(0).max() < 1e-6


def test_a_named_space_group_is_right_or_refused_in_any_setting():
    outcomes = set()
    for hall_number in range(1, 531, 5):
        group = spglib.get_spacegroup_type(hall_number)
        origin = f" :{group.choice[0]}" if group.choice[:1] in tuple("12HR") else ""
        symmetry = (
            f"_space_group_name_H-M_alt '{group.international_full}{origin}'\n_space_group_IT_number {group.number}"
        )
        try:
            (atoms,) = read("a.cif", cif(symmetry, cell_for(group)))
        except ValueError as error:
            assert "setting" in str(error)
            assert group.number < 75 and group.choice not in ("", "1", "2", "b", "b1"), error
            outcomes.add("refused")
        else:
            assert_is_orbit(atoms, hall_number)
            outcomes.add("read")
    assert outcomes == {"read", "refused"}


@pytest.mark.parametrize(
    ("symmetry", "site", "count"),
    [
        ("_symmetry_space_group_name_H-M 'F d -3 m :2'\n_symmetry_Int_Tables_number 227", [0.125] * 3, 8),
        ("_symmetry_space_group_name_H-M 'F d -3 m Z'", [0.125] * 3, 8),
        ("_symmetry_space_group_name_H-M 'Fd-3m:1'", [0] * 3, 8),
        ("_space_group_IT_number 227\n_space_group_name_Hall '-F 4vw 2vw 3'", [0.125] * 3, 8),
        ("_space_group_IT_number 225", [0] * 3, 4),
        ("_space_group_name_Hall 'P 1'", [0] * 3, 1),
    ],
)
def test_origins(symmetry, site, count):
    assert len(read("a.cif", cif(symmetry, site=site))[0]) == count


def test_listed_operations_are_all_that_is_applied():
    listed = "loop_\n_symmetry_equiv_pos_as_xyz\nx,y,z\n1/2-x,-y,-z"  # the centre of inversion is not at the origin
    (atoms,) = read("a.cif", cif(f"_space_group_IT_number 2\n{listed}"))
    np.testing.assert_allclose(atoms.get_scaled_positions(), [SITE, ([0.5, 0, 0] - SITE) % 1])


@pytest.mark.parametrize(
    ("symmetry", "cell"),
    [
        ("_symmetry_space_group_name_Hall '-F 4 2 3'", CUBE),
        ("_symmetry_space_group_name_H-M 'F d -3 m'", CUBE),
        ("_symmetry_space_group_name_H-M 'P 21/n'\n_space_group_IT_number 14", CUBE),
        ("_space_group_IT_number 14", [7, 8, 9, 90, 90, 101]),
    ],
)
def test_a_setting_in_doubt_is_refused(symmetry, cell):
    with pytest.raises(ValueError, match=r"setting of the space group .* is in doubt"):
        read("a.cif", cif(symmetry, cell))


def pdb(edge=9, group="P 1", sites=((" ", 1),)):
    atom = "HETATM    1  O  {}HOH A   1       1.000   1.500   0.500{:6.2f}  0.00           O\n"
    return f"CRYST1{f'{edge:9.3f}' * 3}{'  90.00' * 3} {group}\n" + "".join(atom.format(*s) for s in sites) + "END\n"


@pytest.mark.parametrize(("edge", "periodic"), [(9, True), (1, False), (0, False)])
def test_a_pdb_cell_may_be_a_placeholder(edge, periodic):
    (atoms,) = read("a.pdb", pdb(edge))
    assert (atoms.pbc.tolist(), atoms.cell.rank) == ([periodic] * 3, 3 * periodic)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (pdb(group="P 21 21 21"), "space group is P 21 21 21"),
        (pdb(sites=[("A", 1), ("B", 1)]), "alternate locations"),
        (pdb(sites=[(" ", 0.5)]), "partial occupancy"),
    ],
)
def test_a_pdb_that_does_not_list_each_atom_once_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        read("a.pdb", text)
