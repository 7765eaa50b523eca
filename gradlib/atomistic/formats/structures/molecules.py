"""PDB and GROMACS files. On its own, ASE would read the atom name CL as carbon, and ignore partial occupancy."""

import io
import itertools
from collections.abc import Iterator

import ase.io

from gradlib.atomistic.formats.structures.elements import element, element_of_name


def read_pdb(text: Iterator[str], *_: object) -> Iterator[ase.Atoms]:
    cell, rows = "", []  # a CRYST1 line applies to all the models after it
    for line in (line.rstrip("\n").ljust(80) for line in itertools.chain(text, ["END"])):
        if line.startswith("CRYST1"):
            cell = "" if {*map(float, line[6:33].split())} <= {0, 1} else line + "\n"  # the format's mark for no cell
            if cell and line[55:66].replace(" ", "").upper() not in ("", "P1", "P111"):
                raise ValueError(f"the space group is {line[55:66].strip()}; write all the cell's atoms, under P 1")
        elif line.startswith(("ATOM", "HETATM")):
            stated = line[76:78].strip()
            symbol = element(stated) if stated.isalpha() else element_of_name(line[12:16].strip())
            rows.append(f"{line[:76]}{symbol.upper():>2}{line[78:]}\n")
        elif line.startswith(("END", "MODEL")) and rows:
            (atoms,) = ase.io.iread(io.StringIO(cell + "".join(rows)), ":", "proteindatabank", parallel=False)
            if len({row[16] for row in rows} - {" "}) > 1 or any(0 < x < 1 for x in atoms.arrays.get("occupancy", ())):
                raise ValueError("some atoms have alternate locations or a partial occupancy; keep one of each, at 1")
            yield atoms
            rows = []


def read_gromacs(text: Iterator[str], *_: object) -> Iterator[ase.Atoms]:
    for title, count in zip(text, text):
        if count.strip():
            if len(lines := list(itertools.islice(text, int(count) + 1))) <= int(count):
                raise ValueError(f"the file ends before its {int(count)} atoms and its box")
            (atoms,) = ase.io.iread(io.StringIO("".join([title, count, *lines])), ":", "gromacs", parallel=False)
            atoms.set_chemical_symbols([element_of_name(name) for name in atoms.arrays["atomtypes"].tolist()])
            yield atoms
