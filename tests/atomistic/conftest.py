import jax
import pytest


@pytest.fixture(scope="module")
def quick_compilation():
    """Halves the time to compile, which is nearly all the time that tests on a few atoms take."""
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
