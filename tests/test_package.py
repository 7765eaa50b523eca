import ast
import subprocess
import sys
from pathlib import Path

import pytest

import gradlib

IMPORT_EVERYTHING = """
import sys, jax
settings = dict(jax.config.values)
from gradlib import *
catalogue()
assert {name: jax.config.values[name] for name in settings} == settings
assert not jax._src.xla_bridge.backends_are_initialized()
heavy = {"ase", "h5py", "yaml", "matplotlib", "tensorboardX", "PIL", "jax_md", "optax", "jax.experimental.pallas"}
assert not heavy & set(sys.modules), heavy & set(sys.modules)
"""

LAYERS = {
    "_core": 0,
    "array": 1,
    "math": 2,
    "debug": 1,
    "sparse": 1,
    "tabulate": 1,
    "atomistic": 3,
    "compat": 3,
    "cli": 4,
}


def test_importing_touches_no_device_changes_no_setting_and_loads_nothing_heavy():
    result = subprocess.run([sys.executable, "-c", IMPORT_EVERYTHING], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("package", LAYERS)
def test_imports_point_one_way(package):
    names = set()
    for path in (Path(gradlib.__file__).parent / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names |= {prefix + alias.name for alias in node.names}
    used = {name.split(".")[1] for name in names if name.startswith("gradlib.")} & set(LAYERS)
    assert all(LAYERS[other] < LAYERS[package] for other in used - {package}), used


def test_an_unknown_name_is_an_attribute_error():
    assert "Table" in dir(gradlib) and not hasattr(gradlib, "tables")
