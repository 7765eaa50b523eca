"""`create` for attention, dpa4c and pair tables."""

import jax
import numpy as np
import pytest
from ase import Atoms

from gradlib import atomistic
from gradlib.atomistic import formats
from gradlib.atomistic._api.loading import to_tree
from gradlib.atomistic.formats.short_range_table import read_short_range_table
from tests.atomistic.formats.model_files import MODELS, references

pytestmark = [pytest.mark.usefixtures("quick_compilation"), pytest.mark.filterwarnings("error")]

INPUTS = references("zbl")["roomy"][0]
DISTANCES = np.linspace(0, 4.1, 42)
TABLE = np.column_stack([DISTANCES, *[np.maximum(3 - DISTANCES, 0) ** 3] * 3])  # that of zbl.pth


@pytest.fixture(scope="module")
def frames():
    atoms = Atoms(np.array(["O", "H"])[INPUTS["types"]], INPUTS["positions"], cell=INPUTS["cell"], pbc=True)
    atoms.info["energy"], atoms.arrays["forces"] = -40.0, np.zeros((12, 3))
    return atomistic.read_frames([atoms], ["O", "H"])


def config_of(name):
    return formats.read_model(MODELS / name)["model_def_script"]


@pytest.mark.parametrize("name", ["attention.pth", "attention_concat.pth", "expt_dpa4c.pt"])
def test_a_new_model_has_the_weights_that_deepmd_makes_of_the_same_input(frames, name):
    theirs, ours = atomistic.load(MODELS / name), atomistic.create(config_of(name), frames, key=jax.random.key(0))
    assert jax.tree.map(np.shape, ours.parameters["descriptor"]) == jax.tree.map(
        np.shape, theirs.parameters["descriptor"]
    )
    assert [part.options for part in ours.core.parts] == [part.options for part in theirs.core.parts]
    assert to_tree(ours)["model_def_script"]["descriptor"] == config_of(name)["descriptor"]


@pytest.mark.slow
def test_the_features_of_a_new_dpa4c_have_the_size_of_its_type_vectors(frames):
    config = {
        "descriptor": {"type": "dpa4c", "rcut": 4.1, "channels": 8, "n_radial": 3},
        "fitting_net": {"neuron": [2]},
    }
    model = atomistic.create(config, frames, key=jax.random.key(0))
    assert model.dtype == np.float32
    features = np.asarray(model.descriptor(INPUTS["positions"], INPUTS["cell"], model.neighbors(**INPUTS)))
    size = np.sqrt(np.mean(model.parameters["descriptor"][0]["pairs"]["type_vectors"] ** 2))
    np.testing.assert_allclose(np.sqrt(np.mean(features[:, :-8] ** 2, axis=0)), size, rtol=1e-3)
    np.testing.assert_allclose(features[:, -10:-8].mean(0), 0, atol=1e-4)


def test_a_pair_table_becomes_deepmds_spline(frames, tmp_path):
    np.savetxt(
        path := tmp_path / "table.txt", TABLE, newline="\r\n", delimiter="\t", encoding="utf-8-sig", header="ZBL"
    )
    model = atomistic.create(config_of("zbl.pth") | {"use_srtab": str(path)}, frames, key=jax.random.key(0))
    ours, theirs = model.core.short_range, atomistic.load(MODELS / "zbl.pth").core.short_range
    np.testing.assert_allclose(ours.rows, theirs.rows, atol=1e-13)
    assert vars(ours) | {"rows": 0} == pytest.approx(vars(theirs) | {"rows": 0})


def test_a_pair_table_that_stops_short_falls_to_zero_before_the_cutoff(tmp_path):
    np.savetxt(path := tmp_path / "table.txt", TABLE[:21] * [1, 1, 2, 3])
    start, step, rows = read_short_range_table(str(path), 2, 4.0)
    assert (start, step, rows.shape) == (0, pytest.approx(0.1), (2, 2, 39, 4))
    np.testing.assert_allclose(rows[:, :, 20, 3], [[1, 2], [2, 3]])
    assert (np.diff(rows[..., 3]) < 0).all()
    np.testing.assert_allclose(rows[:, :, -1].sum(-1), 0, atol=1e-15)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("0 1 1 1\n1 1 1 1\n3 0 0 0", "even steps"), ("0 1\n1 0", "3 pairs of types"), ("0 1,5 1 1\n1 0 0 0", "numbers")],
)
def test_a_bad_pair_table_is_refused_by_its_cause(tmp_path, text, cause):
    (path := tmp_path / "table.txt").write_text(text)
    with pytest.raises(ValueError, match=f"table.txt.*{cause}"):
        read_short_range_table(str(path), 2, 4.0)
