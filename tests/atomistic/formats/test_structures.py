import bz2
import gzip
import json
import lzma
import os
import re
import tracemalloc
from pathlib import Path

import ase
import ase.io
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradlib.atomistic.formats.structures.reading import read_structures
from tests.atomistic.formats.structure_files import frames_of, read

SYMBOLS = ["Si", "O", "O"]
POSITIONS = np.array([[0.5, 1.0, 1.5], [2.0, 1.0, 1.5], [0.5, 2.5, 3.0]])
CELL = np.diag([4.0, 5.0, 6.0])

ATOM_LINES = "Si 0.5 1.0 1.5\nO 2.0 1.0 1.5\nO 0.5 2.5 3.0\n"
XYZ = "3\nlow energy, it's relaxed\n" + ATOM_LINES
EXTXYZ = '3\nLattice="4 0 0 0 5 0 0 0 6" Properties=species:S:1:pos:R:3 pbc="T T T" step=7\n' + ATOM_LINES
POSCAR = "CO on Pt\n1.0\n4 0 0\n0 5 0\n0 0 6\nSi O\n1 2\nCartesian\n0.5 1.0 1.5\n2.0 1.0 1.5\n0.5 2.5 3.0\n"
VASP4 = POSCAR.replace("Si O\n", "")
CIF = """data_silica
_cell_length_a 4
_cell_length_b 5
_cell_length_c 6
_cell_angle_alpha 90
_cell_angle_beta 90
_cell_angle_gamma 90
_space_group_name_H-M_alt 'P 1'
loop_
_atom_site_type_symbol
_atom_site_label
_atom_site_fract_x
_atom_site_fract_y
_atom_site_fract_z
_atom_site_occupancy
Si Si1 0.125 0.2 0.25 1.0
O O1 0.5 0.2 0.25 1.0
O O2 0.125 0.5 0.5 1.0
"""
CIF_LABELS = re.sub(r"(?m)^(Si|O) |_atom_site_type_symbol\n", "", CIF)
MASSES = "Masses\n\n1 28.085\n2 15.999\n\n"
DATA = (
    f"silica\n\n3 atoms\n2 atom types\n\n0 4 xlo xhi\n0 5 ylo yhi\n0 6 zlo zhi\n\n{MASSES}"
    "Atoms # atomic\n\n3 2 0.5 2.5 3.0\n1 1 0.5 1.0 1.5\n2 2 2.0 1.0 1.5\n"
)
DUMP = (
    "ITEM: TIMESTEP\n0\nITEM: NUMBER OF ATOMS\n3\nITEM: BOX BOUNDS pp pp pp\n0 4\n0 5\n0 6\n"
    "ITEM: ATOMS id type element x y z\n3 2 O 0.5 2.5 3.0\n1 1 Si 0.5 1.0 1.5\n2 2 O 2.0 1.0 1.5\n"
)
DUMP_TYPES = re.sub(" (element|Si|O) ", " ", DUMP)
GRO = "silica\n3\n{}   0.4   0.5   0.6\n".format(
    "".join(f"    1SIL  {name:>5}    1{x:8.3f}{y:8.3f}{z:8.3f}\n" for name, (x, y, z) in zip(SYMBOLS, POSITIONS / 10))
)
PDB = "".join(
    f"ATOM      1 {name:<4} SIL     1    {x:8.3f}{y:8.3f}{z:8.3f}  1.00  0.00          {name.upper():>2}\n"
    for name, (x, y, z) in zip(SYMBOLS, POSITIONS)
)
SAMPLES = {"a.xyz": XYZ, "a.extxyz": EXTXYZ, "POSCAR": POSCAR, "a.cif": CIF, "a.data": DATA, "a.lammpstrj": DUMP}


pytestmark = pytest.mark.usefixtures("in_scratch_folder")


def assert_silica(frames, count=1, periodic=True):
    assert len(frames) == count
    for atoms in frames:
        assert atoms.get_chemical_symbols() == SYMBOLS
        np.testing.assert_allclose(atoms.positions, POSITIONS, atol=1e-12)
        np.testing.assert_allclose(atoms.cell.array, CELL * periodic, atol=1e-12)
        assert atoms.pbc.tolist() == [periodic] * 3


WAYS_TO_SAVE = {
    "clean": lambda text: text,
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "old mac": lambda text: text.replace("\n", "\r"),
    "blank lines at the end": lambda text: text + "\n \n\n",
    "blank line at the top": lambda text: "\n" + text,
    "no last newline": str.rstrip,
    "tabs": lambda text: text.replace(" ", "\t").replace("P\t1", "P 1"),
    "trailing spaces": lambda text: text.replace("\n", "  \n"),
    "lower-case symbols": lambda text: re.sub(r"\b(Si|O)\b", lambda match: match[0].lower(), text),
    "upper-case symbols": lambda text: text.replace("Si", "SI"),
    "signs and exponents": lambda text: re.sub(r"(?<= )\d\.\d+(?=\s)", r"+\g<0>E+00", text),
    "gzip": lambda text: gzip.compress(("\ufeff" + text).encode()),
}


@pytest.mark.parametrize("way", WAYS_TO_SAVE)
@pytest.mark.parametrize("name", SAMPLES)
def test_a_file_as_people_save_it(name, way):
    assert_silica(read(name, WAYS_TO_SAVE[way](SAMPLES[name])), periodic=name != "a.xyz")


@pytest.mark.parametrize("name", SAMPLES)
def test_the_content_tells_the_format_when_the_name_does_not(name):
    assert_silica(read("structure.final", SAMPLES[name]), periodic=name != "a.xyz")


@pytest.mark.parametrize("name", ["café au lait.xyz", "run@300K.XYZ", "mysql.xyz", "POSCAR.xyz", "-"])
def test_no_file_name_is_special(name):
    assert_silica(read(name, EXTXYZ))


@pytest.mark.parametrize(("ending", "module"), [(".gz", gzip), (".bz2", bz2), (".xz", lzma)])
def test_compressed_files(ending, module):
    packed = module.compress(POSCAR.encode() + b"\n" * 1000)
    assert_silica(read("POSCAR" + ending, packed))
    with pytest.raises(ValueError, match=f"POSCAR{ending}: .*ended before"):
        read("POSCAR" + ending, packed[:-12])


@pytest.mark.parametrize("name", ["a.traj", "a.db", "a.json", "a.xsf", "XDATCAR", "a.bundle"])
def test_other_formats_are_left_to_ase(name):
    frames = [ase.Atoms(SYMBOLS, POSITIONS, cell=CELL, pbc=True)] * 2
    ase.io.write(name, frames, format="bundletrajectory" if name == "a.bundle" else None)
    assert_silica(frames_of(name), count=2)
    if name != "a.bundle":
        assert_silica(read(name + ".gz", gzip.compress(Path(name).read_bytes())), count=2)


@pytest.mark.parametrize(("name", "text"), [("a.xyz", EXTXYZ), ("a.lammpstrj", DUMP), ("a.cif", CIF)])
def test_frames_after_a_blank_line_are_kept(name, text):
    assert_silica(read(name, text + "\n" + text + text), count=3)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.xyz", EXTXYZ.replace("Lattice", "lattice").replace("Properties", "PROPERTIES")),
        ("a.xyz", XYZ + "VEC1 4 0 0\nVEC2 0 5 0\nVEC3 0 0 6\n"),
        ("a.xyz", EXTXYZ.replace("species:S", "Z:I").replace("Si ", "14 ").replace("O ", "8 ")),
        ("a.xyz", EXTXYZ.replace("species:S:1:pos:R", "SPECIES:s:1:POS:r").replace("T T T", "t t t")),
        ("a.xyz", EXTXYZ.replace("Lattice", "note=it's Lattice")),
        ("a.xyz", EXTXYZ.replace("Lattice", 'note="" Lattice')),
        ("a.xyz", EXTXYZ.replace("Lattice=", "note= Lattice = ")),
        ("a.xyz", EXTXYZ.replace("2.5", "0.25D1").replace(" 6", " 6.d0")),
        ("a.xyz", EXTXYZ.replace("1.5\n", "1.5 -0.4\n").replace("3.0\n", "3.0 0.8\n")),
        ("POSCAR", POSCAR.replace("2.5", "25d-1").replace("4 0 0", "4.D0 −0 .0")),
        ("a.lmp", DATA.upper().replace("2.5", "0.25D+01")),
        ("a.lmp", DATA.lower()),
        ("POSCAR", POSCAR.replace("Si O", "Si_sv/6a2f O_h ! potentials")),
        ("POSCAR", VASP4.replace("CO on Pt", "Si O")),
        ("POSCAR", VASP4.replace("CO on Pt", "Si1 O2")),
        ("POSCAR", POSCAR.replace("CO on Pt", "") + "\n0 0 0\n0 0 0\n0 0 0\n"),
        ("a.cif", CIF.replace("Si Si1", "Si4+ T1").replace("O O", "O2- OW")),
        ("a.cif", CIF_LABELS.replace("O1", "OW1")),
        ("a.cif", CIF_LABELS.replace("Si1", "SI1") + "_chemical_formula_sum 'O2 Si'\n"),
        ("a.cif", (CIF + "_publ_contact_author_name 'Müller'\n").encode("latin-1")),
        ("input.data", DATA),
        ("a.lmp", DATA.replace("28.085", "1.0 # Si").replace("15.999", "1.0 # O")),
        ("a.lmp", DATA.replace("15.999", "18.0 # O")),
        ("a.lmp", DATA.replace("15.999", "16.0 # OS")),
        ("a.lmp", DATA.replace(MASSES, "Atom Type Labels\n\n1 Si\n2 O\n\n").replace("3 2 ", "3 O ")),
        ("a.lmp", re.sub(r"(?m)^(\d) (\d) (\d\.)", r"\1 9 \2 -0.1 \3", DATA).replace(" # atomic", "")),
        ("a.dump", DUMP.replace("element", "mass").replace(" Si ", " 28.085 ").replace(" O ", " 16 ")),
        ("a.gro", GRO.replace("    O", "  OW1")),
    ],
)
def test_other_ways_to_name_elements_and_cells(name, text):
    assert_silica(read(name, text))


def test_pdb_uses_its_column_of_elements():
    assert_silica(read("a.pdb", PDB.replace("Si  ", "CA  ")), periodic=False)


def test_a_potcar_outranks_the_title():
    Path("POTCAR").write_text("   TITEL  = PAW_PBE Si 05Jan2001\n   TITEL  = PAW_PBE O_h 08Apr2002\n")
    assert_silica(read("POSCAR", VASP4.replace("CO on Pt", "O Si")))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.lmp", DATA.replace(MASSES, "")),
        ("a.lmp", DATA.replace("28.085", "1.0").replace("15.999", "1.0")),
        ("a.lmp", DATA.replace("15.999", "4.032")),
        ("a.lmp", DATA.replace("15.999", "15.999 # C")),
        ("a.dump", DUMP_TYPES),
        ("a.dump", re.sub(" (Si|O) ", " C ", DUMP)),
        ("a.xyz", EXTXYZ.replace("Si ", "1 ").replace("O ", "2 ")),
        ("POSCAR", VASP4),
    ],
)
def test_numbered_types_need_their_elements(name, text):
    with pytest.raises(ValueError, match=f"{name}, frame 0.*name the elements"):
        read(name, text)
    assert_silica(frames_of(name, elements=["si", "O"]))
    with pytest.raises(ValueError, match="has atom type 2, but elements were given for types 1 to 1"):
        frames_of(name, elements=["Si"])


def test_keys_are_data_and_free_text_is_a_comment():
    plain, extended = read("a.xyz", XYZ + EXTXYZ)
    assert (plain.info, plain.calc) == ({"comment": "low energy, it's relaxed"}, None)
    assert extended.info == {"step": 7}


def test_an_empty_value_leaves_the_next_key_alone():
    (atoms,) = read("a.xyz", EXTXYZ.replace('pbc="T T T"', 'config_type= pbc="T T F"'))
    assert atoms.pbc.tolist() == [True, True, False]


@given(st.lists(st.text("ab '\"={}[]\\,é", max_size=8).map(lambda text: "x" + text), max_size=3))
def test_quoted_text_stays_text(texts):
    pairs = "".join(f"key{i}={json.dumps(text, ensure_ascii=False)} " for i, text in enumerate(texts))
    frames = read("a.xyz", EXTXYZ.replace("Lattice", pairs + "Lattice"))
    assert_silica(frames)
    assert frames[0].info == {f"key{i}": text for i, text in enumerate(texts)} | {"step": 7}


@pytest.mark.parametrize("same_cell", [True, False])
def test_an_xdatcar_has_all_its_frames_under_any_name(same_cell):
    frames = [
        ase.Atoms(SYMBOLS, POSITIONS + i / 8, cell=CELL * (1 if same_cell else 1 + i), pbc=True) for i in range(3)
    ]
    with open("a.vasp", "w") as file:
        for part in [frames] if same_cell else frames:  # each part gets a header
            ase.io.write(file, part, format="vasp-xdatcar")
    for found, atoms in zip(frames_of("a.vasp"), frames, strict=True):
        np.testing.assert_allclose([*found.positions, *found.cell], [*atoms.positions, *atoms.cell], atol=1e-7)


bounds = st.none() | st.integers(-7, 7)


@given(st.builds(slice, bounds, bounds, st.sampled_from([None, 1, 2, -1, -3])))
def test_frames_are_chosen_as_python_slices(chosen):
    Path("a.xyz").write_text("".join(EXTXYZ.replace("step=7", f"step={i}") for i in range(5)))
    if not (right := range(5)[chosen]):
        with pytest.raises(ValueError, match=r"selects nothing from a\.xyz, whose frames are 0 to 4"):
            frames_of("a.xyz", chosen=chosen)
    else:
        assert [(i, a.info["step"]) for i, a in read_structures("a.xyz", chosen=chosen)] == [(i, i) for i in right]


XDATCAR_STEP = "Direct configuration= 1\n0.125 0.2 0.25\n0.5 0.2 0.25\n0.125 0.5 0.5\n"
TRAJECTORIES = {
    "a.xyz": ("", EXTXYZ),
    "a.dump": ("", DUMP),
    "XDATCAR": (POSCAR[: POSCAR.index("Cart")], XDATCAR_STEP),
    "a.gro": ("", GRO),
    "a.pdb": ("CRYST1    4.000    5.000    6.000  90.00  90.00  90.00 P 1\n", PDB + "ENDMDL\n"),
}


@pytest.mark.parametrize("name", TRAJECTORIES)
def test_the_first_frames_are_read_without_the_rest(name):
    head, frame = TRAJECTORIES[name]
    packed = gzip.compress((head + frame * 20_000).encode(), compresslevel=1)[:-100]
    assert_silica(read(name + ".gz", packed, chosen=slice(2)), count=2)
    assert_silica(read(name, head + frame * 2 + frame[:40], chosen=slice(2)), count=2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.xyz", "a.dump", "XDATCAR"])
def test_memory_does_not_grow_with_the_file(name):
    head, frame = TRAJECTORIES[name]
    peaks = []
    for count in 1, 1000, 3000:  # the first run pays for imports
        Path(name).write_text(head + frame * count)
        tracemalloc.start()
        assert_silica(frames_of(name, chosen=slice(-1, None)))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 1000 * len(frame)


def test_a_dump_with_forces_has_no_energy():
    text = re.sub(r"(?m)(\.\d)$", r"\1 1 2 3", DUMP.replace("x y z", "x y z fx fy fz"))
    assert list(read("a.dump", text)[0].calc.results) == ["forces"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.xyz", XYZ + XYZ[:-14], "frame 1.*ends after 2 of 3 atoms"),
        ("a.xyz", XYZ + XYZ.replace("2.5", "2,5"), "frame 1.*line 10.*'2,5'"),
        ("a.xyz", XYZ + XYZ.replace("Si", "Xx"), "frame 1.*line 8.*'Xx' is not the symbol"),
        ("a.xyz", XYZ + EXTXYZ.replace(" 6", ""), "frame 1.*Lattice"),
        ("a.xyz", XYZ.replace("3\n", "2\n", 1), "line 5 must be a number of atoms"),
        ("a.xyz", XYZ.replace(" 3.0", ""), "line 5: an atom needs 4 columns"),
        ("a.xyz", "9" * 30 + XYZ, "ends after 3 of"),
        ("a.xyz", EXTXYZ.replace("T T T", "no no no"), "pbc must be three of T and F"),
        ("a.xyz", EXTXYZ.replace(":pos:", ":velo:"), "must name a species and a pos column"),
        ("a.xyz", XYZ.encode("utf-16"), "is not UTF-8 text"),
        ("a.xyz", " \n", "is empty"),
        ("a.xyz", EXTXYZ.replace("step=7", 'note="open'), "no closing quotation"),
        ("a.xyz", XYZ.replace("Si", "Si 14.0").replace("O", "O 8.0"), "nuclear charge"),
        ("a.xyz", XYZ.replace("Si", "Si 1").replace("O", "O 2"), "or an index"),
        ("a.xyz", XYZ.replace("low energy", "# CELL(abcABC): 9 9 9 90 90 90 positions{atomic_unit}"), "i-PI cell"),
        ("a.xyz", XYZ.replace("low energy", "silica, in Bohr"), "gives units"),
        ("POSCAR", POSCAR + POSCAR, "more than one structure"),
        ("POSCAR", POSCAR + "\n" + POSCAR, "more than one structure"),
        ("a.lmp", DATA + DATA, "more than one Masses section"),
        ("a.lmp", DATA.replace("silica", "units = lj"), "in lj units"),
        ("a.txt", "Dear reader,", "its format is not recognised"),
        ("POSCAR", POSCAR.replace("1 2", "1 1"), "more positions than the 2 atoms"),
        ("POSCAR", POSCAR.replace("1 2", "1 999999999999"), "ends before the position of atom 4"),
        ("POSCAR", POSCAR[:-9], "expected the position of atom 3"),
        ("POSCAR", POSCAR.replace("Cartesian\n", ""), "expected Direct or Cartesian"),
        ("a.cif", CIF_LABELS.replace("Si1", "SI1"), "'SI1' could be S or Si"),
        ("a.cif", CIF + CIF.replace("0.5 1.0", "0.5 0.5"), "frame 1.*site 3 has occupancy 0.5"),
        ("a.cif", CIF.replace("O O1", "O O 1"), "Wrong number 7 of tokens"),
        ("a.cif", "data_nothing\n", "holds no structure"),
        ("a.gro", GRO.replace("Si", "CL"), "'CL' could be C or Cl"),
        ("a.pdb", PDB.replace("Si  ", "CA  ").replace("SI\n", "\n"), "'CA' could be C or Ca"),
        ("a.lmp", DATA.replace("3 atoms", "2 atoms"), "declares 2 atoms, and the Atoms section has 3"),
        ("a.lmp", DATA.replace("0 6 zlo zhi\n", ""), "must give the box"),
        ("a.dump", DUMP + DUMP[:-18], "frame 1.*only 2 of the 3 atoms"),
        ("a.dump", DUMP + DUMP[:40], "frame 1.*ends before the atoms"),
        ("a.traj", b"- of UlmASE-Trajectory  \x03", "frame 0, read as traj"),
    ],
)
def test_refusals_name_the_file_and_the_cause(name, content, message):
    with pytest.raises(ValueError, match=message) as refusal:
        read(name, content)
    assert name in str(refusal.value)


def test_what_is_not_a_file():
    with pytest.raises(FileNotFoundError):
        frames_of("absent.xyz")
    with pytest.raises(ValueError, match="is a folder"):
        frames_of(".")
    os.mkfifo("pipe.xyz")
    with pytest.raises(ValueError, match="must be a regular file"):
        frames_of("pipe.xyz")


def test_a_named_format_outranks_the_ending():
    assert_silica(read("a.xyz", POSCAR, format="vasp"))
    with pytest.raises(ValueError, match="format must be one that ASE reads"):
        frames_of("a.xyz", format="poscar")


@settings(max_examples=150)
@given(st.sampled_from(list(SAMPLES)), st.integers(0, 400), st.integers(0, 400), st.binary(max_size=2))
def test_a_damaged_file_gives_atoms_or_names_itself(name, start, length, insertion):
    content = SAMPLES[name].encode()
    start %= len(content)
    try:
        frames = read(name, content[:start] + insertion + content[start + length :])
    except ValueError as error:
        assert name in str(error)
    else:
        assert frames
        assert all(atoms.numbers.all() for atoms in frames)
