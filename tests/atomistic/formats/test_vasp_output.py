"""Which of VASP's steps are read, and with which labels."""

import gzip
from pathlib import Path

import numpy as np
import pytest

from gradlib.atomistic import read_frames
from tests.atomistic.formats.structure_files import read
from tests.atomistic.formats.vasp_output import CELL, FORCES, FRACTIONS, KBAR, outcar, vasprun

pytestmark = [pytest.mark.usefixtures("in_scratch_folder"), pytest.mark.filterwarnings("error::UserWarning")]
both_files = pytest.mark.parametrize(("name", "write"), [("OUTCAR", outcar), ("vasprun.xml", vasprun)])


def training_data(name, text):
    Path(name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    return read_frames(name, ["O", "Cu"])


def energies(name, text):
    return [frame.energy for frame in training_data(name, text)]


@both_files
def test_the_labels_are_the_free_energy_and_its_derivatives(name, write):
    (frame,) = training_data(name + ".gz", write((-7, 2)))
    assert (frame.symbols, frame.energy) == (["Cu", "O"], -7)
    np.testing.assert_allclose([*frame.positions, *frame.cell, *frame.forces], [*FRACTIONS @ CELL, *CELL, *FORCES])
    np.testing.assert_allclose(frame.virial, KBAR * 120 / 1602.176634, 1e-7)


@both_files
def test_unconverged_steps_are_left_out_and_counted_once(name, write):
    text = write((-3, 4), (-7, 3), (-8, 1), (-4, 4))
    with pytest.warns(UserWarning, match="left out: 2 unconverged") as caught:
        assert energies(name, text) == [-7, -8]
    assert len(caught) == 1
    with pytest.warns(UserWarning, match="left out: 2 unconverged"):
        assert read(name, text, chosen=slice(-1, None))[0].get_potential_energy() == pytest.approx(-8, abs=0.11)
    with pytest.raises(ValueError, match="holds no structure; its steps are 1 unconverged"):
        energies(name, write((-3, 4)))


@both_files
@pytest.mark.parametrize("lost", [86, 150, 300, 600])
def test_a_run_that_was_stopped_gives_its_finished_steps(name, write, lost):
    text = write((-7, 2), (-8, 2))[:-lost]
    with pytest.warns(UserWarning, match="left out: 1 unfinished"):
        assert energies(name, text) == [-7]
    assert len(read(name, text, chosen=slice(1))) == 1


def test_a_vasprun_that_is_damaged_in_the_middle_is_refused():
    with pytest.raises(ValueError, match=r"vasprun\.xml, frame 0.*mismatched tag"):
        energies("vasprun.xml", vasprun((-7, 2)).replace("</scstep>", "", 1))


def test_the_work_against_pstress_is_no_part_of_the_energy():
    assert energies("vasprun.xml", vasprun((-7, 2), pressure=50.0)) == pytest.approx([-7], abs=1e-6)


def test_columns_without_van_der_waals_terms_are_passed_over():
    assert energies("OUTCAR", outcar((-7, 2), vdw="    w/o vdW = -6.5 eV")) == [-7]


def test_the_steps_of_a_force_field_are_no_labels():
    assert energies("OUTCAR", outcar((0, 0), (-7, 2), (-7.4, 0), (-8, 2), (-8.4, 0))) == [-7, -8]
