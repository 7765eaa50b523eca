"""Runs the Python code of the README and of each page of the manual, top to bottom."""

import contextlib
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from tests.jax_md_support import skip_if_jax_md_lags_behind_jax
from tests.quick import compiling_quickly, quick_environment, slow_unless

ROOT = Path(__file__).parent.parent


def code_of(page):
    """The page with everything but its Python blocks blanked, so that tracebacks give the right lines."""
    parts = re.split(r"(?ms)(?<=^```python\n)(.*?)(?=^```$)", page.read_text(encoding="utf-8"))
    return "".join(part if i % 2 else "\n" * part.count("\n") for i, part in enumerate(parts))


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if code_of(page).strip()]


@pytest.fixture
def x64_off():
    """As in a new process: a page that needs float64 must say so."""
    jax.config.update("jax_enable_x64", False)
    yield
    jax.config.update("jax_enable_x64", True)


@pytest.mark.parametrize("page", slow_unless(PAGES[:1], PAGES), ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch, x64_off):
    monkeypatch.chdir(tmp_path)
    try:
        with contextlib.nullcontext() if page.name == "README.md" else compiling_quickly():
            exec(compile(code_of(page), page, "exec"), {"__name__": "__main__"})
    except ImportError as error:
        if error.name == "jax._src.tree_util":
            skip_if_jax_md_lags_behind_jax()
        raise


NEW_DESCRIPTOR_AT_WORK = """
import jax, numpy as np
from ase.build import bulk
from ase.calculators.emt import EMT
from gradlib import atomistic

jax.config.update("jax_enable_x64", True)
atoms = bulk("Cu", cubic=True)
atoms.rattle(0.1)
atoms.calc = EMT()
atoms.get_forces()
config = {"descriptor": {"type": "se_mean", "rcut": 3.0, "neuron": [2]}, "fitting_net": {"neuron": [2]}}
model = atomistic.create(config, atomistic.read_frames([atoms], ["Cu"]), key=jax.random.key(0))
model.tabulated().save("new.yaml")
loaded, want = atomistic.load("new.yaml"), model.evaluate(atoms).forces
assert loaded.is_tabulated and loaded.descriptor_types == ("se_mean",) and abs(want).max() > 1e-5
np.testing.assert_allclose(loaded.evaluate(atoms).forces, want, atol=1e-9)
"""


@pytest.mark.slow
def test_a_new_descriptor_is_one_file_and_one_line(tmp_path):
    folder = shutil.copytree(ROOT / "gradlib", tmp_path / "gradlib") / "atomistic/_model/descriptors"
    [code] = re.findall(r"(?ms)^```py\n(.*?)^```$", (ROOT / "docs/architecture.md").read_text(encoding="utf-8"))
    (folder / "se_mean.py").write_text(code)
    with (folder / "__init__.py").open("a") as file:
        file.write("from gradlib.atomistic._model.descriptors import se_mean\n")
    command = [sys.executable, "-c", NEW_DESCRIPTOR_AT_WORK]
    done = subprocess.run(command, cwd=tmp_path, env=quick_environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
