import ast
import graphlib
import re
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
heavy = {"ase", "h5py", "dpdata", "yaml", "matplotlib", "tensorboardX", "PIL", "jax_md", "optax"}
heavy |= {"jax.experimental.pallas", "spglib", "scipy.linalg"}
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
ATOMISTIC_LAYERS = {"_runtime": 0, "formats": 0, "_neighbors": 1, "_engine": 2, "_model": 3, "_api": 4}
ATOMISTIC_LAYERS |= {"_training": 5, "_adaptors": 5, "_function_model": 3}


def test_importing_touches_no_device_changes_no_setting_and_loads_nothing_heavy():
    result = subprocess.run([sys.executable, "-c", IMPORT_EVERYTHING], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def imports():
    """For each module, those of gradlib that it imports anywhere: in a function or under TYPE_CHECKING too."""
    root = Path(gradlib.__file__).parent
    paths = {
        ".".join(p.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__"): p
        for p in root.rglob("*.py")
    }
    found = {module: set() for module in paths}
    for module, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                found[module] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{module} has a relative import"
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                found[module] |= {name if name in paths else node.module for name in names}
    return {module: used & set(paths) - {module} for module, used in found.items()}


@pytest.mark.parametrize(("parent", "layers"), [("gradlib", LAYERS), ("gradlib.atomistic", ATOMISTIC_LAYERS)])
def test_imports_point_one_way(parent, layers):
    def member(module):
        return module.removeprefix(f"{parent}.").partition(".")[0]

    pairs = {(member(module), member(other)) for module, used in imports().items() for other in used}
    pairs = {(user, used) for user, used in pairs if user != used and {user, used} <= set(layers)}
    assert pairs and not {(user, used) for user, used in pairs if layers[used] >= layers[user]}


def test_no_imports_form_a_circle():
    graph = imports()
    assert "gradlib.atomistic._adaptors.calculator" in graph["gradlib.atomistic"]
    graphlib.TopologicalSorter(graph).prepare()


def test_the_command_line_uses_no_private_part_of_atomistic():
    used = set().union(*(used for module, used in imports().items() if module.startswith("gradlib.cli")))
    assert "gradlib.atomistic" in used and not {module for module in used if ".atomistic._" in module}
    source = "".join(path.read_text("utf-8") for path in (Path(gradlib.__file__).parent / "cli").rglob("*.py"))
    assert not re.findall(r"model\.(?:_\w+|parts|fitting|source)\b", source)


def test_an_unknown_name_is_an_attribute_error():
    assert "Table" in dir(gradlib) and not hasattr(gradlib, "tables")
