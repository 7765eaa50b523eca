"""VASP's OUTCAR and vasprun.xml. For a step with unreliable labels, the readers yield the reason as text."""

import io
from collections.abc import Iterator
from typing import IO
from xml.etree import ElementTree
from xml.parsers.expat import errors

import ase.io
from ase.calculators.singlepoint import SinglePointCalculator

from gradlib.atomistic.formats.structures.elements import element

_UNCONVERGED = "unconverged after NELM iterations"


def read_outcar(text: IO[str], *_: object) -> Iterator[ase.Atoms | str]:
    """Parses each step with dpdata, whose own loop would keep all in memory. ASE would read ML steps as DFT."""
    from dpdata.formats.vasp import outcar

    names, _counts, types, nelm, _nwrite = outcar.system_info(block := outcar.get_outcar_block(text), True)
    while block and "free  energy   TOTEN" in block[-1] and "eV" in block[-1]:
        positions, cell, energy, forces, kbar, converged = outcar.analyze_block(block, len(types), nelm)
        if forces:
            atoms = ase.Atoms([element(names[t]) for t in types], positions, cell=cell[-3:], pbc=True)
            stress = None if kbar is None else ase.stress.full_3x3_to_voigt_6_stress(-0.1 * ase.units.GPa * kbar)
            atoms.calc = SinglePointCalculator(atoms, energy=energy, forces=forces, stress=stress)
        yield _UNCONVERGED if not converged else atoms if forces else "without forces"
        block = outcar.get_outcar_block(text)
    if any("Iteration" in line for line in block):
        yield "unfinished"


def read_vasprun(text: IO[str], *_: object) -> Iterator[ase.Atoms | str]:
    """Gives ASE the header and one step at a time. Subtracts PSTRESS times the volume from each energy."""
    header, kbar = ElementTree.Element("modeling"), 0.0
    try:
        for _event, node in ElementTree.iterparse(text):
            if node.tag in ("kpoints", "parameters", "atominfo", "calculation") or node.get("name") == "initialpos":
                header.append(node)
            elif node.get("name") == "PSTRESS":  # hidden from ASE, as only its later versions take it out
                kbar, node.text = float(node.text or 0), "0"
            if node.tag == "calculation":
                (atoms,) = ase.io.iread(io.BytesIO(ElementTree.tostring(header)), ":", "vasp-xml", parallel=False)
                for name in "energy", "free_energy":
                    atoms.calc.results[name] -= kbar * atoms.cell.volume / 1602.17733  # VASP's own constant
                nelm = float(header.findtext("parameters//i[@name='NELM']", "inf"))
                yield atoms if len(node.findall("scstep")) < nelm else _UNCONVERGED
                header.remove(node)
                node.clear()
    except ElementTree.ParseError as error:
        if errors.messages[error.code] not in (errors.XML_ERROR_NO_ELEMENTS, errors.XML_ERROR_UNCLOSED_TOKEN):
            raise
        yield "unfinished"
