"""The units, elements and columns of LAMMPS's files."""

import struct

import numpy as np
import pytest

from gradlib.atomistic import read_frames
from tests.atomistic.formats.structure_files import read

pytestmark = pytest.mark.usefixtures("in_scratch_folder")

NEWTON = 1e-10 / 1.602176634e-19  # in eV/Å
# The units of length and force, in Å and eV/Å, from the manual's page on the command `units`.
UNITS = {
    "metal": (1, 1),
    "real": (1, 1 / 23.060548),
    "electron": (0.52917721, 51.422067),
    "si": (1e10, NEWTON),
    "cgs": (1e8, 1e-5 * NEWTON),
    "micro": (1e4, 1e-9 * NEWTON),
    "nano": (10, 1e-12 * NEWTON),
}


def dump(columns, *rows):
    head = f"ITEM: TIMESTEP\n0\nITEM: NUMBER OF ATOMS\n{len(rows)}\nITEM: BOX BOUNDS pp pp pp\n0 9\n0 9\n0 9\n"
    return f"{head}ITEM: ATOMS {columns}\n" + "\n".join(rows) + "\n"


def binary_dump(columns, row, units="", tilt=(), time=()):
    head = struct.pack(
        f"=q10siiqqi6i{6 + len(tilt)}d", -10, b"DUMPCUSTOM", 1, 2, 0, 1, bool(tilt), *[0] * 6, *[0, 5] * 3, *tilt
    )
    head += struct.pack(f"=ii{len(units)}sb{len(time)}d", len(row), len(units), units.encode(), len(time), *time)
    return head + struct.pack(f"=i{len(columns)}sii{len(row)}d", len(columns), columns.encode(), 1, len(row), *row)


@pytest.mark.parametrize("units", UNITS)
def test_stated_units_are_converted_in_every_frame(units):
    columns, (length, force) = "id type x y z fx fy fz", UNITS[units]
    frames = read("a.dump", f"ITEM: UNITS\n{units}\n" + dump(columns, "1 1 1 0 0 1 0 0") * 2, elements=["O"])
    binary = binary_dump(columns, [1, 1, 1, 0, 0, 1, 0, 0], units)
    frames += read("a.bin", binary, format="lammps-dump-binary", elements=["O"])
    np.testing.assert_allclose(
        [[a.positions[0, 0], a.calc.results["forces"][0, 0]] for a in frames], [[length, force]] * 3, 1e-6
    )
    box = "".join(f"0 9 {axis}lo {axis}hi\n" for axis in "xyz")
    data = f"via write_data, units = {units}\n\n1 atoms\n1 atom types\n{box}\nAtoms\n\n1 1 1 0 0\n"
    (atoms,) = read("a.data", data, elements=["O"])
    np.testing.assert_allclose([atoms.positions[0, 0], atoms.cell[2, 2]], [length, 9 * length], 1e-6)


@pytest.mark.parametrize(
    ("text", "elements", "message"),
    [
        ("ITEM: UNITS\nlj\n" + dump("id element x y z", "1 O 0 0 0"), None, "lj units"),
        (dump("id type element mass x y z", "1 1 C 63.546 0 0 0"), None, r"name \(C\) and its mass \(63.546\)"),
        (dump("id element mass x y z", "1 C 63.546 0 0 0"), None, r"name \(C\) and its mass \(63.546\)"),
        (dump("id element x y z", "1 C 0 0 0"), ["Cu"], "has C, and no type column"),
        (dump("id element x y z", "1 C 0 0 0"), ["C", "H"], "has C, and no type column"),
    ],
)
def test_doubtful_dumps_are_refused(text, elements, message):
    with pytest.raises(ValueError, match=message):
        read("a.dump", text, elements=elements)


def test_true_carbon_is_read():
    assert read("a.dump", dump("id type element mass x y z", "1 1 C 12.011 0 0 0"))[0].symbols == "C"


@pytest.mark.parametrize("header", [{}, {"tilt": (0, 0, 0), "time": (0.5,)}])
def test_a_binary_dump_has_the_columns_that_it_names_and_no_energy(header):
    content = binary_dump(
        "id type element xs ys zs fx fy fz vx vy vz", [1, 2, 2, 0.2, 0, 0, 1, 0, 0, 7, 0, 0], **header
    )
    options = {"format": "lammps-dump-binary", "elements": ["H", "O"]}
    (atoms,) = read("a.bin", content, **options)
    np.testing.assert_allclose([atoms.numbers[0], atoms.positions[0, 0], atoms.calc.results["forces"][0, 0]], [8, 1, 1])
    with pytest.raises(ValueError, match="has no energy"):
        read_frames("a.bin", ["O"], **options)
    with pytest.raises(ValueError, match="too old to name its columns"):
        read("a.bin", content[26:], **options)
