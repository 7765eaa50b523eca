"""PDB and GROMACS files, whose atoms have names. ASE reads CL as carbon, and every atom of a PDB as whole."""

import io
import itertools
from collections.abc import Iterator

import ase.io

from gradlib.atomistic.formats.structures.text import element, of_label


def read_pdb(text: Iterator[str], *_: object) -> Iterator[ase.Atoms]:
    cell, rows = "", []  # one CRYST1 serves all the models after it
    for line in (line.rstrip("\n").ljust(80) for line in itertools.chain(text, ["END"])):
        if line.startswith("CRYST1"):
            cell = "" if {*map(float, line[6:33].split())} <= {0, 1} else line + "\n"  # the format's mark for no cell
            if cell and line[55:66].replace(" ", "").upper() not in ("", "P1", "P111"):
                raise ValueError(f"the space group is {line[55:66].strip()}; write all the cell's atoms, under P 1")
        elif line.startswith(("ATOM", "HETATM")):
            symbol = element(line[76:78].strip()) if line[76:78].strip().isalpha() else of_label(line[12:16].strip())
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
            atoms.set_chemical_symbols([of_label(name) for name in atoms.arrays["atomtypes"].tolist()])
            yield atoms
