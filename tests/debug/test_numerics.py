import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from gradlib.debug import SummaryWriter, check_numerics, scalar_summary
from tests.debug.conftest import read_events
from tests.debug.nestings import NESTINGS

ERRORS = (FloatingPointError, jax.errors.JaxRuntimeError)


@pytest.mark.parametrize(
    ("values", "found"),
    [
        ([1, np.nan], "NaN"),
        ([np.inf], r"\+inf"),
        (np.array([-np.inf], jnp.bfloat16), "-inf"),
        ([-np.inf, np.nan, np.inf], r"NaN and \+inf and -inf"),
        ([complex(1, -np.inf)], "-inf"),
    ],
)
def test_the_error_quotes_the_message_and_names_what_was_found(values, found):
    with pytest.raises(FloatingPointError, match=rf"^\{{0\}} 100%: the tensor holds {found}$"):
        check_numerics(values, "{0} 100%")


@pytest.mark.parametrize(
    "nesting",
    ["jit", "grad", "jit of grad", "forward_mode", "grad of scan of checkpoint", "grad of cond", "while_loop"],
)
def test_an_unused_check_still_runs(nesting):
    def f(x, i):
        check_numerics(jnp.log(x - 1), "logarithm")
        return 2 * x

    run = NESTINGS[nesting][0](f)
    assert np.isfinite(run(2.0))
    with pytest.raises(ERRORS, match="logarithm: the tensor holds NaN"):
        jax.block_until_ready(run(0.5))
    assert np.isfinite(run(2.0))
    jax.effects_barrier()  # the failure must not linger


@pytest.mark.parametrize("nesting", ["grad", "jit of grad", "hessian", "grad of scan", "grad of checkpoint"])
def test_the_gradient_is_checked(nesting):
    run = NESTINGS[nesting][0](lambda x, i: jnp.sqrt(check_numerics(x, "root")))
    assert np.isfinite(run(2.0))
    with pytest.raises(ERRORS, match="root: the gradient holds"):
        jax.block_until_ready(run(0.0))


def test_a_fault_that_first_appears_at_second_order():
    def f(x):
        return check_numerics(x, "power") ** 1.5

    assert jax.grad(f)(0.0) == 0
    with pytest.raises(FloatingPointError, match=r"power: the gradient holds \+inf"):
        jax.grad(jax.grad(f))(0.0)


def test_one_bad_lane_or_shard_is_enough_and_a_writer_still_opens_afterwards(tmp_path):
    x, f = jnp.array([1.0, np.inf]), lambda x: check_numerics(x, "lanes")
    with pytest.raises(FloatingPointError, match=r"\+inf"):
        jax.vmap(f)(x)
    sharded = jax.shard_map(f, mesh=Mesh(jax.devices()[:2], "i"), in_specs=P("i"), out_specs=P("i"))
    with pytest.raises(ERRORS, match=r"lanes: the tensor holds \+inf"):
        jax.block_until_ready(jax.jit(sharded)(x))
    with SummaryWriter(tmp_path):
        scalar_summary("after", 1.0)
    assert read_events(tmp_path).Tags()["scalars"] == ["after"]


def test_integers_pass_and_the_message_must_be_text():
    np.testing.assert_array_equal(
        check_numerics(np.arange(2, dtype="int8"), ""), np.arange(2, dtype="int8"), strict=True
    )
    with pytest.raises(TypeError, match="message must be a string"):
        check_numerics(1.0, 5)
