"""`read_frames` equals dpdata on the layouts that both read."""

import ase.io
import dpdata
import numpy as np
import pytest

from gradlib.atomistic import read_frames
from tests.atomistic.formats.vasp_output import outcar, vasprun
from tests.atomistic.training.data import labelled

NAMES = ["H", "Cu", "O"]


def assert_equal(frames, systems, rtol=1e-12):
    """dpdata groups frames by formula, and may sort their atoms, so both are put in one order."""
    theirs = sorted((system[i].data for system in systems for i in range(len(system))), key=lambda d: d["energies"][0])
    assert theirs
    for frame, data in zip(sorted(frames, key=lambda frame: frame.energy), theirs, strict=True):
        mine, its = np.argsort(frame.forces[:, 0]), np.argsort(data["forces"][0, :, 0])
        assert np.take(frame.symbols, mine).tolist() == np.take(data["atom_names"], data["atom_types"][its]).tolist()
        assert (all(frame.pbc), frame.virial is None) == (not data.get("nopbc"), "virials" not in data)
        pairs = [(frame.energy, data["energies"][0]), (frame.forces[mine], data["forces"][0, its])]
        pairs += [(frame.positions[mine], data["coords"][0, its])] + [(frame.cell, data["cells"][0])] * all(frame.pbc)
        for found, right in pairs + ([] if frame.virial is None else [(frame.virial, data["virials"][0])]):
            np.testing.assert_allclose(found, right, rtol, 1e-12)


def system(types, frames, seed, periodic=True):
    rng, n = np.random.default_rng(seed), len(types)
    data = {"atom_names": ["O", "H"], "atom_numbs": np.bincount(types).tolist(), "atom_types": np.array(types)}
    shapes = {"coords": (n, 3), "forces": (n, 3), "energies": (), "virials": (3, 3)}
    data |= {name: rng.normal(size=(frames, *shape)) for name, shape in shapes.items()}
    data |= {"cells": 5 * np.eye(3) + rng.uniform(size=(frames, 3, 3)), "orig": np.zeros(3), "nopbc": not periodic}
    return dpdata.LabeledSystem(data=data)


@pytest.mark.parametrize("periodic", [True, False])
@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("deepmd/raw", {}),
        ("deepmd/npy", {"set_size": 2}),
        ("deepmd/npy/mixed", {}),
        ("deepmd/npy/mixed", {"atom_numb_pad": 8}),
        ("deepmd/hdf5", {"set_size": 2}),
        ("deepmd/hdf5/mixed", {}),
    ],
)
def test_deepmds_layouts(tmp_path, layout, options, periodic):
    path = str(tmp_path / "data.hdf5" if "hdf5" in layout else tmp_path)
    kinds = [([0, 1, 1], 5), ([1, 0, 0], 1), ([1, 0, 1, 0], 2)]
    dpdata.MultiSystems(*(system(*kind, seed, periodic) for seed, kind in enumerate(kinds))).to(layout, path, **options)
    assert_equal(read_frames(path, NAMES), dpdata.MultiSystems().load_systems_from_file(path, fmt=layout))


@pytest.mark.filterwarnings("ignore:.*unconverged")
@pytest.mark.parametrize(
    ("name", "write", "layout"), [("OUTCAR", outcar, "vasp/outcar"), ("vasprun.xml", vasprun, "vasp/xml")]
)
def test_vasps_output(tmp_path, name, write, layout):
    (path := tmp_path / name).write_text(write((-7, 2), (-3, 4), (-8, 3)))
    # ASE's electronvolt is that of CODATA 2014.
    assert_equal(read_frames(path, NAMES), [dpdata.LabeledSystem(str(path), fmt=layout)], 1e-7)
    assert_equal(read_frames(path, NAMES, format=layout), [dpdata.LabeledSystem(str(path), fmt=layout)])


@pytest.mark.parametrize(
    "keys",
    [
        'energy=-2 virial="1 2 3 2 4 5 3 5 6"',
        'Energy=-2 stress="1 2 3 4 5 6" stress-unit=kbar',
        'free_energy=-2 stresses="1 2 3 2 4 5 3 5 6" energy_unit=Ry force_unit=kcal/mol/angstrom',
        'energy=-2 virials="1 2 3 2 4 5 3 5 6" energy-unit=hartree force-unit=a.u.',
        'energy=-2 pbc="F F F"',
    ],
)
def test_extended_xyz(tmp_path, keys):
    head = f'Lattice="4 0 0 1 5 0 0 2 6" Properties=species:S:1:pos:R:3:force:R:3 {keys}'
    (path := tmp_path / "a.xyz").write_text(f"2\n{head}\nO 0 0 0 1 2 3\nH 0 0 1 4 5 6\n")
    assert_equal(read_frames(path, NAMES), dpdata.MultiSystems.from_file(str(path), fmt="extxyz"), 1e-8)


def test_an_ase_trajectory(tmp_path):
    atoms = labelled()
    atoms.calc.results["free_energy"] = -5.0
    ase.io.write(path := str(tmp_path / "a.traj"), atoms)
    assert_equal(read_frames(path, NAMES), [dpdata.LabeledSystem(path, fmt="ase/traj")])
