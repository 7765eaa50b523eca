"""`read_frames` on what ASE reads."""

import ast
import re

import ase.io
import numpy as np
import pytest
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.constraints import FixAtoms
from hypothesis import given, settings
from hypothesis import strategies as st

from gradlib.atomistic import read_frames
from tests.atomistic.training.data import TYPE_MAP, labelled

HEADER = 'Lattice="4 0 0 0 4 0 0 0 5" Properties=species:S:1:pos:R:3:forces:R:3 energy=-29944.123456789'
GOOD = f"2\n{HEADER}\nH 0 0 0 1 2 3\nO 0 0 1 4 5 6\n"


@pytest.mark.parametrize("name", ["data.extxyz", "data.xyz.gz", "data.traj", "data.db", None])
def test_frames_of_different_sizes(tmp_path, name):
    source = structures = [labelled(5), labelled(3, 1, pbc=False), labelled(4, 2, pbc=(True, True, False))]
    if name:
        ase.io.write(source := tmp_path / name, structures)
    frames = read_frames(source, ["C", "H", "O"])
    for frame, atoms in zip(frames, structures, strict=True):
        assert (frame.symbols, frame.pbc) == (atoms.get_chemical_symbols(), tuple(atoms.pbc))
        assert frame.energy == atoms.get_potential_energy()
        np.testing.assert_allclose(frame.positions, atoms.positions, atol=1e-8)
        np.testing.assert_allclose(frame.forces, atoms.get_forces(), atol=1e-8)
    assert frames[1].virial is None
    assert not frames[2].cell[2].any()


def test_the_virial_is_minus_the_slope_of_the_energy_in_the_strain():
    atoms = bulk("Cu", cubic=True)
    atoms.rattle(0.1)
    direction = np.array([[1.0, 0.3, -0.5], [0.3, -2, 0.9], [-0.5, 0.9, 0.4]])

    def strained(amount):
        other = atoms.copy()
        other.set_cell(atoms.cell @ (np.eye(3) + amount * direction), scale_atoms=True)
        return EMT().get_potential_energy(other)

    atoms.calc = EMT()
    atoms.get_stress()
    slope = (strained(1e-5) - strained(-1e-5)) / 2e-5
    assert np.vdot(read_frames(atoms, ["Cu"])[0].virial, direction) == pytest.approx(-slope, rel=1e-6)


def test_a_constraint_does_not_zero_the_forces(tmp_path):
    atoms = labelled()
    forces = atoms.get_forces()
    atoms.set_constraint(FixAtoms([0, 1]))
    ase.io.write(tmp_path / "a.traj", atoms)
    np.testing.assert_array_equal(read_frames(tmp_path / "a.traj", TYPE_MAP)[0].forces, forces)


@pytest.mark.parametrize(
    ("energy", "forces", "keys"),
    [
        ("Energy", "force", None),
        ("free_energy", "Forces", None),
        ("energy=7 free_energy", "forces", None),
        ("free_energy=7 energy", "forces", {"energy": "energy"}),
        ("energy=7 REF_energy", "REF_forces", {"energy": "REF_energy", "forces": "REF_forces"}),
    ],
)
def test_other_names_of_labels(tmp_path, energy, forces, keys):
    extras = f'virial="1 0 0 0 2 0 0 0 3" fparam=300 aparam="1 2 3 4" {energy}'
    (file := tmp_path / "a.xyz").write_text(GOOD.replace("energy", extras).replace("forces", forces))
    (frame,) = read_frames(file, TYPE_MAP, keys=keys)
    assert (frame.energy, frame.forces.tolist()) == (-29944.123456789, [[1, 2, 3], [4, 5, 6]])
    assert (frame.virial.diagonal().tolist(), frame.fparam.tolist()) == ([1, 2, 3], [300])
    assert frame.aparam.tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("energy", "E", r"no energy, only \['E', 'forces'\].*keys="),
        ("forces", "f", "no forces"),
        ("-29944.123456789", "nan", "energy must be finite"),
        ("-29944.123456789", "unknown", "energy must be numeric|could not convert"),
        ("-29944.123456789", "-29944,5", "energy must have shape|energy must be"),
        ("4 5 6", "4 nan 6", "forces must be finite"),
        ("forces:R:3", "force:R:2", r"forces must have shape \(2, 3\)"),
        ("O 0", "S 0", "the element 'S' is not in type_map"),
        ("energy", "Energy=1 energy", "both .* differ"),
        ("energy", "energy_unit=furlong energy", "'furlong' is no known unit of energy"),
        ("energy", "force-unit=hartree energy", "no known unit of forces"),
        ("energy", "length_unit=bohr energy", "units|must be in Å"),
        ("energy", "units=atomic energy", "units=atomic"),
        ("energy", "energy=1 energy", "comes twice"),
        ("123456789", "1 eV/atom", "'eV/atom' is no known unit of energy"),
        ("123456789", "1 Hartree", "state the unit of its forces too"),
        ('5" ', '5" bohr ', "Lattice_unit=bohr|gives units"),
        ("Lattice", "cell", "the key 'cell' seems to hold one.*Lattice="),
        ("Lattice", "BOX_vectors", "the key 'BOX_vectors' seems to hold one"),
        ('Lattice="4 0 0 0 4 0 0 0 5"', 'box=12.4 pbc="F F F"', "the key 'box' seems to hold one"),
        (HEADER, "water, cell: 4.0 4.0 5.0", "the comment seems to give a cell"),
        ('Lattice="4 0 0 0 4 0 0 0 5"', 'stress="1 1 1 0 0 0"', "a stress, but no cell"),
        ("energy", 'aparam="1 2 3" energy', "aparam must have shape"),
    ],
)
def test_bad_data_is_refused_by_file_and_frame(tmp_path, old, new, message):
    (file := tmp_path / "a.xyz").write_text(GOOD + GOOD.replace(old, new))
    with pytest.raises(ValueError, match=f"{re.escape(str(file))}, frame 1.*({message})"):
        read_frames(file, TYPE_MAP)


@pytest.mark.parametrize(
    ("stated", "energy", "force", "virial"),
    [  # CODATA 2018; the cell holds 80 Å³
        (
            'energy-unit=hartree force-unit=hartree/bohr stress="2 2 2 0 0 0" stress-unit=GPa',
            27.211386,
            51.422067,
            -0.998641,
        ),
        ('Energy_Units=kcal/mol forces_unit="kJ/mol/nm" virial="2 0 0 0 2 0 0 0 2"', 0.0433641, 0.00103643, 0.0867282),
        ('energy_unit=Ry force_unit=eV/Å stresses="2 0 0 0 2 0 0 0 2" stress_unit=eV/Ang^3', 13.605693, 1, -160),
        ('units=eV,Angstrom virial="2 0 0 0 2 0 0 0 2" virial_unit=meV', 1, 1, 0.002),
    ],
)
def test_stated_units_are_converted(tmp_path, stated, energy, force, virial):
    (file := tmp_path / "a.xyz").write_text(GOOD.replace("energy=-29944.123456789", f"E=1 {stated}"), "utf-8")
    (frame,) = read_frames(file, TYPE_MAP, keys={"energy": "E"})
    np.testing.assert_allclose([frame.energy, frame.forces[0, 0], frame.virial[0, 0]], [energy, force, virial], 5e-6)


@pytest.mark.parametrize(
    ("text", "energy"),
    [(f"energy={value}", -13.605693) for value in ("-0.5 Hartree", "-.5 (Ha)", "-5D-1 a.u.", '"-0.5 Eh"', "-1Ry")]
    + [("energy = -2 eV", -2), ("energy=-2 converged", -2), ("energy=9 Ha free_energy=-1 Ry", -13.605693)],
)
def test_a_unit_after_a_number_counts(tmp_path, text, energy):
    stated = f'{text} force_unit=eV/Ang stress="2 2 2 0 0 0" GPa'
    (file := tmp_path / "a.xyz").write_text(GOOD.replace("energy=-29944.123456789", stated))
    (frame,) = read_frames(file, TYPE_MAP)
    np.testing.assert_allclose([frame.energy, frame.virial[0, 0]], [energy, -0.998641], 5e-6)


def with_labels(**sets):
    """A cell of 8 Å³. Each argument is a pattern for names, such as REF_X, and the labels to store, by their value."""
    atoms = ase.Atoms("OH", [[0, 0, 0], [0, 0, 1]], cell=[2, 2, 2], pbc=True)
    shapes = {"energy": (), "forces": (2, 3), "stress": (6,), "virial": (3, 3), "hessian": (36,)}
    for value, (pattern, labels) in enumerate(sets.items(), 1):
        for label in labels.split():
            holder = atoms.arrays if label == "forces" else atoms.info
            holder[pattern.replace("X", label)] = np.full(shapes[label], float(value))
    return atoms


@settings(max_examples=30)
@given(
    st.from_regex(r"[A-Wa-z0-9.+-]{1,3}_?X|X_[a-z0-9]{1,3}", fullmatch=True),
    st.sampled_from([["energy"], ["forces"], ["energy", "forces"]]),
)
def test_the_other_labels_follow_the_prefix_of_the_keys(pattern, named):
    atoms = with_labels(**{"X": "energy forces virial hessian", pattern: "energy forces stress hessian"})
    (frame,) = read_frames(atoms, TYPE_MAP, keys={name: pattern.replace("X", name) for name in named}, hessians=True)
    assert (frame.energy, frame.forces[0, 0], frame.hessian[0, 0]) == (2, 2, 2)
    assert frame.virial[0, 0] == pytest.approx(-16)


def test_a_virial_of_other_forces_is_left_out_with_a_warning():
    keys = {"energy": "REF_energy"}
    with pytest.warns(UserWarning, match="'virial' is not used, as it does not belong to 'REF_forces'"):
        assert (
            read_frames(with_labels(X="energy forces virial", REF_X="energy forces"), TYPE_MAP, keys=keys)[0].virial
            is None
        )
    assert read_frames(with_labels(X="virial", REF_X="energy forces"), TYPE_MAP, keys=keys)[0].virial[0, 0] == 1


@pytest.mark.parametrize(
    ("sets", "virials"),
    [({"REF_X": "energy forces virial"}, [1]), ({"X": "energy forces", "dft_X": "virial"}, [2, None])],
)
def test_advice_on_keys_works_when_followed(sets, virials):
    with pytest.raises(ValueError, match="keys=") as refusal:
        read_frames(with_labels(**sets), TYPE_MAP)
    advice = map(ast.literal_eval, re.findall(r"keys=(\{.*?\})", str(refusal.value)))
    found = [read_frames(with_labels(**sets), TYPE_MAP, keys=keys)[0].virial for keys in advice]
    assert [None if virial is None else virial[0, 0] for virial in found] == virials


def test_a_key_may_be_in_some_frames_only():
    structures = [with_labels(X="energy forces"), with_labels(X="energy forces", old_X="virial")]
    first, second = read_frames(structures, TYPE_MAP, keys={"virial": "old_virial"})
    assert (first.virial, second.virial[0, 0]) == (None, 2)


@pytest.mark.parametrize("key", ["stress", "Stress", "stresses"])
def test_a_stress_of_six_numbers_is_in_voigt_order(tmp_path, key):
    (file := tmp_path / "a.xyz").write_text(GOOD.replace("energy", f'{key}="1 2 3 4 5 6" energy'))
    np.testing.assert_allclose(read_frames(file, TYPE_MAP)[0].virial / -80, [[1, 6, 5], [6, 2, 4], [5, 4, 3]])


def test_a_calculators_free_energy_is_the_label_and_its_atomic_stresses_are_not():
    atoms = labelled(3, pbc=(True, True, False))
    atoms.calc.results |= {"free_energy": -5.0, "stresses": np.ones((3, 6))}
    (frame,) = read_frames(atoms, TYPE_MAP)
    assert (frame.energy, frame.virial) == (-5, None)


def test_results_of_another_structure_are_refused():
    atoms = labelled()
    atoms.positions[0] += 0.1
    with pytest.raises(ValueError, match=r"frame 1: the results .* another structure"):
        read_frames([labelled(), atoms], TYPE_MAP)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"type_map": "OH"}, "type_map must be a list"),
        ({"type_map": ["O", "H", "O"]}, "different symbols"),
        ({"keys": {"force": "f"}}, "keys must name labels"),
        ({"keys": {"energy": None}}, "keys must give a name for energy"),
        ({"keys": {"virial": "REF_viral"}}, "no frame has the key 'REF_viral'"),
        ({"keys": {"fparam": "T"}}, "no frame has the key 'T'"),
        ({"path": []}, "was empty"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        read_frames(**{"path": labelled(), "type_map": TYPE_MAP} | arguments)
