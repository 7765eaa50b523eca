"""A .dp file that `dp convert-backend` made from a TensorFlow graph gives the graph's numbers, or is refused."""

import numpy as np
import pytest

from gradlib import atomistic
from gradlib.atomistic._api.loading import from_tree, to_tree
from tests.atomistic import oracle
from tests.atomistic.formats.model_files import MODELS, assert_model_gives_reference, assert_tree_gives_reference
from tests.atomistic.trees import model_tree

pytestmark = [pytest.mark.usefixtures("quick_compilation"), pytest.mark.filterwarnings("error")]


def converted(*args, out_std=1, **options):
    tree = model_tree(*args, **options)
    tree["model"]["@variables"]["out_std"][:] = out_std
    return tree | {"backend": "TensorFlow"}


@pytest.mark.slow
def test_exclusions_skips_cutoffs_and_too_small_a_sel_are_the_graphs():
    assert_model_gives_reference(atomistic.load(MODELS / "v3_exclude_one_side.dp.gz"), "v3_exclude_one_side", 1e-11)


def test_saving_keeps_the_graphs_numbers():
    assert_tree_gives_reference(to_tree(atomistic.load(MODELS / "v3_atom_ener.dp.gz")), "v3_atom_ener", 1e-11)


def test_an_atom_ener_that_the_conversion_left_out_of_the_offsets_comes_back():
    tree = converted(set_davg_zero=True, fitting={"atom_ener": [-3.5, -1.25]})
    tree["model"]["fitting"]["@variables"]["bias_atom_e"][:] = tree["model"]["@variables"]["out_bias"][:] = 0
    lone_atoms = oracle.atomic_energies(to_tree(from_tree(tree)), 50 * np.eye(2, 3), np.arange(2))
    np.testing.assert_allclose(lone_atoms, [-3.5, -1.25], rtol=1e-14)


def test_what_gradlib_cannot_follow_is_refused():
    with pytest.raises(ValueError, match=r"out_std.*TensorFlow graph"):
        from_tree(tree := converted(out_std=2))
    assert from_tree(tree | {"backend": "PyTorch"}).rcut == 3


def test_a_modifier_that_the_conversion_dropped_is_refused():
    with pytest.raises(ValueError, match=r"modifier.*dipole_charge"):
        atomistic.load(MODELS / "v3_refuse_modifier.dp.gz")
