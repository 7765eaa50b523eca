"""CIF, PDB and GROMACS files, whose atoms have names. ASE reads SI1 as sulphur and CL as carbon."""

import io
import re
import warnings
from collections.abc import Iterable, Iterator

import ase
import ase.io
from ase.io.cif import CIFBlock, parse_cif

from gradlib.atomistic.formats.structure_files.elements import SYMBOLS, element, of_label


def read_cif(text: Iterable[str]) -> Iterator[ase.Atoms]:
    clean = "".join(line.expandtabs() for line in text if line.strip())
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Wrong number")  # ASE drops such a row, which may be an atom
        blocks = list(parse_cif(io.StringIO(clean)))
    for block in blocks:
        tags = {
            tag: [value] if tag.startswith("_atom_site_") and not isinstance(value, list) else value
            for tag, value in block.items()
        }
        if "_atom_site_type_symbol" in tags or "_atom_site_label" in tags:
            _require_full_sites(tags.get("_atom_site_occupancy", []))
            tags["_atom_site_type_symbol"] = _cif_symbols(tags)
            tags.pop("_atom_site_occupancy", None)
            atoms = CIFBlock(block.name, tags).get_atoms()
            if "_cell_length_a" in tags and atoms.cell.rank < 3:
                raise ValueError("the cell needs all three lengths and all three angles")
            yield atoms


def read_pdb(text: Iterable[str]) -> Iterator[ase.Atoms]:
    def with_element(line: str) -> str:
        if not line.startswith(("ATOM", "HETATM")):
            return line
        line = line.rstrip("\n").ljust(80)
        symbol = element(line[76:78].strip()) if line[76:78].strip().isalpha() else of_label(line[12:16].strip())
        return f"{line[:76]}{symbol.upper():>2}{line[78:]}\n"

    yield from ase.io.iread(io.StringIO("".join(map(with_element, text))), ":", "proteindatabank", parallel=False)


def read_gromacs(text: Iterable[str]) -> Iterator[ase.Atoms]:
    lines = "".join(text).rstrip().split("\n")
    start = 0
    while start < len(lines):
        stop = start + int(lines[start + 1]) + 3  # with the title, the count and the box
        if not start < stop <= len(lines):
            raise ValueError(f"the file ends before its {lines[start + 1].strip()} atoms and its box")
        atoms = next(ase.io.iread(io.StringIO("\n".join(lines[start:stop])), ":", "gromacs", parallel=False))
        atoms.set_chemical_symbols([of_label(name) for name in atoms.arrays["atomtypes"].tolist()])
        yield atoms
        start = stop


def _cif_symbols(tags: dict) -> list[str]:
    formula = {word.capitalize() for word in re.findall("[A-Za-z]+", str(tags.get("_chemical_formula_sum", "")))}

    def symbol(name: str, is_symbol: bool) -> str:
        letters = re.split("[^A-Za-z]", name)[0].capitalize()  # without a charge, as in Fe3+
        return letters if letters == "D" or (is_symbol and letters in SYMBOLS) else of_label(name, formula)

    has_symbols = "_atom_site_type_symbol" in tags
    return [
        symbol(str(name), has_symbols) for name in tags["_atom_site_type_symbol" if has_symbols else "_atom_site_label"]
    ]


def _require_full_sites(occupancies: list) -> None:
    for site, occupancy in enumerate(occupancies, 1):
        if occupancy not in (".", "?") and abs(float(occupancy) - 1) > 1e-3:
            raise ValueError(f"site {site} has occupancy {occupancy}, but each site must hold one whole atom")
