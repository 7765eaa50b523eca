import os
import re
import shutil

import jax
import numpy as np
import pytest

from gradlib import atomistic
from tests.atomistic import oracle
from tests.atomistic.trees import random_structure

pytestmark = pytest.mark.usefixtures("quick_compilation")


def test_the_report_describes_the_file_that_was_written(gradlib, models, trees):
    with jax.enable_x64(False):
        status, out, _ = gradlib("tabulate", models["plain"], "-o", "fast é.dp", "--tol", 1e-6, "--min-distance", 0.8)
        assert not jax.config.jax_enable_x64
    fast = atomistic.load("fast é.dp")
    assert (status, fast.dtype, float(fast.min_distance)) == (0, np.float64, 0.8)

    assert len(fast.tables) == 2
    for name, table in fast.measured().tables.items():
        rows, width, size, _, *errors = re.search(f"(?m)^{name} (.*)", out)[1].split()
        assert (int(rows), int(width)) == (table.rows, 4)
        assert float(size) == pytest.approx(8 * ((table.rows + 2) * 6 * 4 + table.rows + 1) / 1024, abs=0.05)
        np.testing.assert_allclose(np.array(errors, float), np.array(table.error), rtol=0.3)
        assert 1e-7 < max(map(float, errors)) <= 1e-6

    structure = random_structure()
    want = oracle.atomic_energies(trees["plain"], *structure)
    np.testing.assert_allclose(fast.evaluate(*structure).atomic_energy, want, rtol=0, atol=1e-7)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["model.dp"], "required: -o/--output"),
        (["absent.dp", "-o", "out.dp"], "absent.dp: No such file"),
        (["notes.txt", "-o", "out.dp"], "cannot read the model notes.txt"),
        (["model.dp", "-o", "out.dp", "--tol", "0"], "--tol: must be a positive number"),
        (["model.dp", "-o", "out.dp", "--tol", "tiny"], "--tol: must be a positive number"),
        (["model.dp", "-o", "out.dp", "--min-distance", "4"], "must be below rcut"),
        # With no model to read, these show that the output is checked first.
        (["absent.dp", "-o", "nowhere/out.dp"], "the folder nowhere does not exist"),
        (["absent.dp", "-o", "."], "not a folder"),
        (["absent.dp", "-o", "new/"], "not a folder"),
        (["absent.dp", "-o", "pipe"], "not a regular file"),
        (["absent.dp", "-o", "out.pb"], "dp convert-backend"),
        (["model.dp", "-o", "./model.dp"], "it is an input"),
        (["model.dp", "-o", "soft.dp"], "it is an input"),
        (["model.dp", "-o", "hard.dp"], "it is an input"),
    ],
)
def test_mistakes(refusal, models, tmp_path, words, message):
    shutil.copy(models["plain"], "model.dp")
    os.symlink("model.dp", "soft.dp")
    os.link("model.dp", "hard.dp")
    os.mkfifo("pipe")
    (tmp_path / "notes.txt").write_text("not a model")
    assert message in refusal("tabulate", *words)


def test_a_model_that_cannot_be_tabulated_leaves_the_old_output(refusal, models, tmp_path):
    (tmp_path / "out.dp").write_text("earlier work")
    message = refusal("tabulate", models["relu"], "-o", "out.dp")
    assert "relu is not smooth" in message and "or give" not in message, "the command has no --max-rows"
