"""CIF. On its own, ASE would read SI1 as sulphur, and assume the first setting of every space group."""

import io
import re
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import ase
import numpy as np
from ase.io.cif import CIFBlock, old_spacegroup_names, parse_cif
from ase.spacegroup import Spacegroup, crystal

from gradlib.atomistic.formats.structures.elements import SYMBOLS, element_of_name

_TWO_ORIGINS = {48, 50, 59, 68, 70, 85, 86, 88, 125, 126, 129, 130, 133, 134, 137, 138, 141, 142}
_TWO_ORIGINS |= {201, 203, 222, 224, 227, 228}


def read(text: Iterable[str], *_: object) -> Iterator[ase.Atoms]:
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Wrong number")  # ASE drops such a row, which may be an atom
        blocks = list(parse_cif(io.StringIO("".join(line.expandtabs() for line in text if line.strip()))))
    for block in blocks:
        tags = {t: [v] if t.startswith("_atom_site_") and not isinstance(v, list) else v for t, v in block.items()}
        if not (names := tags.get("_atom_site_type_symbol") or tags.get("_atom_site_label")):
            continue
        for site, occupancy in enumerate(tags.get("_atom_site_occupancy", []), 1):
            if occupancy not in (".", "?") and abs(float(occupancy) - 1) > 1e-3:
                raise ValueError(f"site {site} has occupancy {occupancy}, but each site must hold one whole atom")
        formula = {word.capitalize() for word in re.findall("[A-Za-z]+", str(tags.get("_chemical_formula_sum", "")))}
        plain, names = {"D", *(SYMBOLS if "_atom_site_type_symbol" in tags else ())}, [str(name) for name in names]
        letters = [re.split("[^A-Za-z]", name)[0].capitalize() for name in names]  # without a charge, as in Fe3+
        symbols = [word if word in plain else element_of_name(name, formula) for word, name in zip(letters, names)]
        tags["_atom_site_type_symbol"] = symbols
        sites = CIFBlock(block.name, tags).get_unsymmetrized_structure()
        if "_cell_length_a" in tags and sites.cell.rank < 3:
            raise ValueError("the cell needs all three lengths and all three angles")
        yield crystal(sites, spacegroup=_space_group(tags, sites.cell)) if sites.cell.rank == 3 else sites


def _space_group(tags: dict[str, Any], cell: ase.cell.Cell) -> Spacegroup:
    def stated(ending: str) -> Any:
        return next((v for tag, v in tags.items() if re.search(f"{ending}$", tag) and v not in ("?", ".")), "")

    if operations := stated("(symop.operation|equiv.pos_as)_xyz"):  # with group 1, ASE uses only these
        listed = {"_symmetry_equiv_pos_as_xyz": operations, "_space_group_it_number": 1}
        return CIFBlock("", listed).get_spacegroup(subtrans_included=True)
    number, hall = int(stated("(group.it|int_tables)_number") or 0), str(stated("name_hall"))
    symbol = re.sub("[_()]", "", str(stated(r"group.name_h-m\w*")))
    name, _, choice = re.sub(r" ([SZHR])$", r":\1", symbol).partition(":")
    name = old_spacegroup_names.get(name.replace(" ", ""), re.sub(r"^(\w) ?1 (\S+) 1$", r"\1\2", name.strip()))
    choice = choice.strip() or str(stated("(group_setting|coordinate_system_code)"))
    group = Spacegroup(number or name or 1)
    # Up to number 74, a group has a name for each choice of axes. The others can differ only in their centring.
    ours, theirs = (re.sub(r"\d+/| " if group.no > 15 else " ", "", text).lower() for text in (group.symbol, name))
    known = ours == theirs or (group.no > 74 and theirs[:1] in ours[0]) or (not name and hall in ("", "P 1"))
    if group.symbol[0] == "R":
        group = Spacegroup(group.no, 1 if abs(cell.angles()[2] - 120) < 0.1 else 2)
    elif group.no in _TWO_ORIGINS:  # the second origin is a centre of inversion, which Hall marks with a minus
        known &= choice in ("1", "2", "S", "Z") or bool(hall and not choice)
        group = Spacegroup(group.no, 2 if choice in ("2", "Z") or (not choice and hall[:1] == "-") else 1)
    else:
        known &= choice in ("", "1", "b", "b1", "abc")
    metric, rotations = cell.array @ cell.array.T, group.get_rotations()
    if not known or not np.allclose(rotations.mT @ metric @ rotations, metric, atol=1e-2 * metric.max()):
        advice = "list its operations under _space_group_symop_operation_xyz, or give its origin as in 'F d -3 m :2'"
        raise ValueError(f"the setting of the space group {name or hall or number} is in doubt; {advice}")
    return group
