"""VASP's output for a CuO pair. A step is its free energy and its number of iterations, of at most NELM = 4."""

import numpy as np

CELL = np.array([[4.0, 0, 0], [0.5, 5, 0], [0.25, -1, 6]])
FRACTIONS = np.array([[0, 0, 0], [0.5, 0.25, 0.5]])
FORCES = np.array([[0.1, -0.2, 0.3], [-0.1, 0.2, -0.3]])
KBAR = np.array([[1.0, 4, 6], [4, 2, 5], [6, 5, 3]])


def _rows(*arrays, form=" {}\n"):
    return "".join(form.format(" ".join(f"{x:12.6f}" for x in row)) for row in np.hstack(arrays))


def outcar(*steps, vdw=""):
    """A step of no iterations is a force field's."""
    text = " POTCAR:    PAW_PBE Cu_pv 06Sep2000\n POTCAR:    PAW_PBE O 08Apr2002\n" * 2
    text += "   ions per type =   1   1\n   NELM   =   4;\n"
    for energy, iterations in steps:
        ml = "" if iterations else "ML "
        text += "".join(f"----- Iteration      1({i + 1:4d})  -----\n" for i in range(iterations))
        if iterations:
            text += (
                "  FORCE on cell =-STRESS in cart. coord.  units (eV):\n" + "  a term\n" * 13 + "  in kB  1 2 3 4 5 6\n"
            )
            text += " VOLUME and BASIS-vectors are now :\n" + " a heading\n" * 4 + _rows(CELL, np.linalg.inv(CELL).T)
        text += f" POSITION      TOTAL-FORCE (eV/Angst){' (ML)' if ml else ''}\n ---\n{_rows(FRACTIONS @ CELL, FORCES)}"
        text += f"  free  energy {ml or '  '}TOTEN  = {energy:.8f} eV{vdw}\n\n"
        text += f"  {ml}energy  without entropy= {energy + 0.2}{vdw}  {ml}energy(sigma->0) = {energy + 0.1}\n"
    return text


def vasprun(*steps, pressure=0.0):
    def varray(name, array):
        return f'<varray name="{name}">{_rows(array, form="<v>{}</v>")}</varray>\n'

    def energies(free):
        values = {"fr_energy": free, "wo_entrp": free + 0.2, "0_energy": free + 0.1}
        return "<energy>" + "".join(f'<i name="e_{name}">{x}</i>' for name, x in values.items()) + "</energy>\n"

    atoms = f"<crystal>{varray('basis', CELL)}</crystal>{varray('positions', FRACTIONS)}"
    text = f"""<?xml version="1.0" encoding="ISO-8859-1"?>
<modeling><kpoints>{varray("kpointlist", np.zeros((1, 3)))}{varray("weights", np.ones((1, 1)))}</kpoints>
<parameters><separator name="electronic"><i type="int" name="NELM">4</i><i name="PSTRESS">{pressure}</i></separator>
</parameters><atominfo><array name="atoms"><set><rc><c>Cu</c><c>1</c></rc><rc><c>O </c><c>2</c></rc></set></array>
</atominfo><structure name="initialpos">{atoms}</structure>"""
    for energy, iterations in steps:
        text += (
            "<calculation>" + f"<scstep>{energies(energy)}</scstep>" * iterations + f"<structure>{atoms}</structure>"
        )
        enthalpy = energy + pressure * 120 / 1602.17733  # with VASP's own electronvolt
        text += f"{varray('forces', FORCES)}{varray('stress', KBAR)}{energies(enthalpy)}</calculation>\n"
    return text + "</modeling>\n"
