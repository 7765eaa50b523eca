"""Settings for the tests and the doctests: float64 on, four CPU devices, seeded Hypothesis."""

import gc
import os
from pathlib import Path

import hypothesis
import jax
import pytest

from tests.quick import compiling_quickly

os.environ["GRADLIB_NO_CACHE"] = "1"  # the commands that tests start must not write to the user's cache folder

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 4)

# Tracing and lowering are much of the suite's time. These two take about a sixth off it.
jax.config.update("jax_include_full_tracebacks_in_locations", False)
gc.set_threshold(50_000, 20, 100)

hypothesis.settings.register_profile(
    "gradlib",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("gradlib")

collect_ignore = ["tests/data"]


@pytest.fixture(scope="session")
def shared():
    """The folder of reference data beside the checkout. Part of it is third-party, so it is not in the repository."""
    folder = Path(__file__).resolve().parent.parent / "shared"
    if not (folder / "deepmd").is_dir():
        pytest.skip("the reference data in ../shared is absent")
    return folder


@pytest.fixture(scope="module")
def quick_compilation():
    """Cuts the time to compile, which is nearly all the time that tests on a few atoms take.

    The modules that do not ask for this run with XLA's own settings, as users do.
    """
    with compiling_quickly():
        yield


@pytest.fixture
def pretend_card(monkeypatch):
    """Makes the CPU pass for a card with one multiprocessor. Unless `is_checked`, the self-checks are taken to pass."""
    from gradlib.tabulate.kernels import cards, self_check

    def pretend(capability=(9, 0), is_checked=False):
        monkeypatch.setattr(cards, "card_of", lambda device: cards.Card(capability, 1, 99 * 1024))
        if not is_checked:
            monkeypatch.setattr(self_check, "run", lambda *arguments: None)

    monkeypatch.setattr(self_check, "_verdicts", {})
    with jax.default_device(jax.devices("cpu")[0]):
        yield pretend


@pytest.fixture(autouse=True, scope="module")
def _drop_compiled_programs():
    """Thousands of live executables exhaust the process's memory maps."""
    yield
    jax.clear_caches()


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    """The whole suite runs on up to four cores, unless `-n` says otherwise. Chosen files run in this process."""
    option = config.option
    is_whole_suite = not option.file_or_dir and not hasattr(config, "workerinput")
    if is_whole_suite and getattr(option, "numprocesses", 0) is None:
        option.numprocesses, option.maxprocesses, option.dist = "auto", 4, "loadfile"


def pytest_configure(config):
    """Compiled programs are kept on disk, for other modules and for later runs. `pytest --cache-clear` drops them."""
    if hasattr(config, "cache"):
        jax.config.update("jax_compilation_cache_dir", str(config.cache.mkdir("jax")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def pytest_make_parametrize_id(val, argname):
    """File contents make unreadable names, and those of archives hold a time on which workers would disagree."""
    return argname if isinstance(val, bytes) or (isinstance(val, str) and len(val) > 80) else None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a CUDA card")
