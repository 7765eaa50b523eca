"""Site energies as users write them, for the tests and for benchmarks/eam.py. tests/data/lammps_v2.pkl names one."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
from ase.calculators.eam import EAM
from ase.data import atomic_masses, atomic_numbers

from gradlib import Table, atomistic

EAM_CUTOFF = 5.5
_BONDS = {"Cu": 2.556, "Ag": 2.889}


def write_eam(path, elements=("Cu", "Ag"), points=2000):
    """A made-up metal of the second-moment form, as a setfl file for LAMMPS's `eam/alloy`."""
    r, density = np.linspace(0, EAM_CUTOFF, points), np.linspace(0, 100, points)
    taper = (1 - (r / EAM_CUTOFF) ** 8) ** 4
    lines = ["A made-up potential, in the setfl format", "", "", f"{len(elements)} {' '.join(elements)}"]
    lines.append(f"{points} {density[1]:.17g} {points} {r[1]:.17g} {EAM_CUTOFF}")
    for i, element in enumerate(elements):
        lines.append(f"{atomic_numbers[element]} {atomic_masses[atomic_numbers[element]]} 3.6 fcc")
        embedding = -(1.3 - 0.1 * i) * (np.sqrt(density + 1) - 1)
        lines += [f"{value:.12e}" for value in (*embedding, *np.exp(-4.6 * (r / _BONDS[element] - 1)) * taper)]
    for i, j in zip(*np.tril_indices(len(elements))):
        bond = (_BONDS[elements[i]] + _BONDS[elements[j]]) / 2
        lines += [f"{value:.12e}" for value in r * 0.17 * np.exp(-11 * (r / bond - 1)) * taper]
    Path(path).write_text("\n".join(lines) + "\n")
    return str(path)


def eam(tables, site):
    """`radial` has the density and r times the pair energy. For an alloy, the tables are stacks."""
    own = pairs = None
    if tables["embedding"].knots.ndim > 1:
        own, pairs = site.center_type, site.center_type * len(tables["embedding"].knots) + site.types
    density, r_phi = jnp.unstack(tables["radial"](site.distances, which=pairs), axis=-1)
    embedding = tables["embedding"](jnp.where(site.mask, density, 0).sum(), which=own)[0]
    return embedding + jnp.where(site.mask, r_phi / site.distances, 0).sum() / 2


def read_eam(path):
    file = EAM(potential=path, form="alloy")
    radial = [
        Table.from_data(file.r, np.column_stack([file.density_data[j], file.rphi_data[min(i, j), max(i, j)]]))
        for i, j in np.ndindex(file.Nelements, file.Nelements)
    ]
    embedding = [Table.from_data(file.rho, values) for values in file.embedded_data]
    joined = Table.stack if file.Nelements > 1 else lambda tables: tables[0]
    tables = {"radial": joined(radial), "embedding": joined(embedding)}
    return atomistic.from_function(eam, tables, rcut=file.cutoff, type_map=file.elements)


def tabulated_pairs(parameters, site):
    energies = parameters["table"](site.distances)[:, 0] * parameters["scales"][site.types]
    return jnp.where(site.mask, energies, 0).sum() + parameters["offset"] * (site.center_type == parameters["which"])
