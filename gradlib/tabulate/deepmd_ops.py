"""DeePMD-kit's fused ops, in its argument order and table layout, as thin wrappers of `lookup` and `contract`."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from gradlib._core import op
from gradlib._core.arguments import static_int
from gradlib._core.implementations import Implementation
from gradlib._core.meshes import is_sharded, with_result_split
from gradlib.tabulate import deepmd_layout
from gradlib.tabulate.ops import as_operand, contract, lifted_contract, lookup
from gradlib.tabulate.record import table_dtype
from gradlib.tabulate.table import Table


def _with_gradients(*names: str) -> list[str]:
    return [f"deepmd:{name}{suffix}" for name in names for suffix in ("", "Grad", "GradGrad")]


@op(*_with_gradients("TabulateFusion", "TabulateFusionSeA"))
def tabulate_fusion_se_a(
    table: ArrayLike,
    table_info: ArrayLike,
    em_x: ArrayLike,
    em: ArrayLike,
    last_layer_size: int | None = None,
    *,
    implementation: Implementation | None = None,
) -> Float[Array, "n C M"]:
    """The se_e2_a contraction: `out[n, c, m] = sum_k em[n, k, c] * G(em_x[n, k])[m]`.

    Derivatives are complete at every order, in `table`, `em_x` and `em`. DeePMD-kit's second-order rule gives nothing
    for any of them, and its first-order rule moves the gradients of all padded slots onto one.

    >>> import gradlib, jax.numpy as jnp
    >>> table, info = gradlib.Table.from_function(lambda x: x[None] ** 2, jnp.linspace(0, 4, 5)).to_deepmd()
    >>> gradlib.tabulate.tabulate_fusion_se_a(table, info, jnp.array([1.0, 2.0]), jnp.ones((1, 2, 4))).tolist()
    [[[5.0], [5.0], [5.0], [5.0]]]

    Args:
        table: shape `(rows, 6 M)`, perhaps with spare rows at the end.
        table_info: `[lower, upper, max, stride0, stride1, check_frequency]`. It may be traced, and if it then
            does not fit the table, the result is NaN. Its gradient is that of moving the knots under the same rows.
        em_x: `n * K` values in any shape.
        em: shape `(n, K, C)`, for any `C`.
        last_layer_size: `M`, if given.
        implementation: as for `lookup`.
    """
    net = _read(table, table_info, last_layer_size, angular=False)
    em = _with_rank("em", em, 3, net)
    return contract(net, _shaped("em_x", em_x, em.shape[:2], em), em, implementation=implementation)


@op(*_with_gradients("TabulateFusionSeAtten"))
def tabulate_fusion_se_atten(
    table: ArrayLike,
    table_info: ArrayLike,
    em_x: ArrayLike,
    em: ArrayLike,
    two_embed: ArrayLike,
    last_layer_size: int | None = None,
    is_sorted: bool = True,
    *,
    implementation: Implementation | None = None,
) -> Float[Array, "n C M"]:
    """The se_atten contraction: that of se_e2_a, with `G` times `1 + two_embed[n, k, m]`.

    `two_embed` holds `n * K * M` values in any shape, and has complete derivatives too. `is_sorted` changes nothing:
    every slot counts, whatever their order. The other arguments are those of `tabulate_fusion_se_a`.

    >>> import gradlib, jax.numpy as jnp
    >>> table, info = gradlib.Table.from_function(lambda x: x[None] ** 2, jnp.linspace(0, 4, 5)).to_deepmd()
    >>> em_x, two_embed = jnp.array([1.0, 2.0]), jnp.array([0.0, 1.0])
    >>> gradlib.tabulate.tabulate_fusion_se_atten(table, info, em_x, jnp.ones((1, 2, 1)), two_embed).tolist()
    [[[9.0]]]
    """
    net = _read(table, table_info, last_layer_size, angular=False)
    em = _with_rank("em", em, 3, net)
    gate = _shaped("two_embed", two_embed, (*em.shape[:2], net.width), em)
    return lifted_contract(net, _shaped("em_x", em_x, em.shape[:2], em), em, gate, None, implementation, lift=1)


@op(*_with_gradients("TabulateFusionSeT"))
def tabulate_fusion_se_t(
    table: ArrayLike,
    table_info: ArrayLike,
    em_x: ArrayLike,
    em: ArrayLike,
    last_layer_size: int | None = None,
    *,
    implementation: Implementation | None = None,
) -> Float[Array, "n M"]:
    """The se_e3 contraction: `out[n, m] = sum_jk em[n, j, k] * G(em_x[n, j, k])[m]`.

    The table is angular, so its rows start at `-max`. Otherwise it is like `tabulate_fusion_se_a`.

    >>> import gradlib, jax.numpy as jnp
    >>> knots = jnp.array([-3, -1, -0.5, 0, 0.5, 1, 3])
    >>> table, info = gradlib.Table.from_function(lambda x: x[None] ** 2, knots).to_deepmd()
    >>> q = jnp.array([[[1.0, -2.0]]])
    >>> gradlib.tabulate.tabulate_fusion_se_t(table, info, q, q).tolist()
    [[-7.0]]
    """
    net = _read(table, table_info, last_layer_size, angular=True)
    em = _with_rank("em", em, 3, net)
    slots = em.shape[0], em.shape[1] * em.shape[2]
    weights = _shaped("em", em, (*slots, 1), em)
    return contract(net, _shaped("em_x", em_x, slots, em), weights, implementation=implementation)[:, 0]


@op(*_with_gradients("TabulateFusionSeTTebd"))
def tabulate_fusion_se_t_tebd(
    table: ArrayLike,
    table_info: ArrayLike,
    em_x: ArrayLike,
    em: ArrayLike,
    last_layer_size: int | None = None,
    *,
    implementation: Implementation | None = None,
) -> Float[Array, "n J K M"]:
    """The se_e3_tebd lookup: `G(em_x)` in an angular table, with no sum.

    `em`, of shape `(n, J, K)`, gives only the shape, so its gradient is zero. Otherwise it is like
    `tabulate_fusion_se_t`.

    >>> import gradlib, jax.numpy as jnp
    >>> knots = jnp.array([-3, -1, -0.5, 0, 0.5, 1, 3])
    >>> table, info = gradlib.Table.from_function(lambda x: x[None] ** 2, knots).to_deepmd()
    >>> q = jnp.array([[[1.0, -2.0]]])
    >>> gradlib.tabulate.tabulate_fusion_se_t_tebd(table, info, q, q).tolist()
    [[[[1.0], [4.0]]]]
    """
    net = _read(table, table_info, last_layer_size, angular=True)
    em = _with_rank("em", em, 3, net)
    return lookup(net, _shaped("em_x", em_x, em.shape, em), implementation=implementation)


@op(*_with_gradients("TabulateFusionSeR"))
def tabulate_fusion_se_r(
    table: ArrayLike,
    table_info: ArrayLike,
    em: ArrayLike,
    last_layer_size: int | None = None,
    *,
    implementation: Implementation | None = None,
) -> Float[Array, "n K M"]:
    """The se_r lookup: `G(em)` for `em` of shape `(n, K)`, with no sum.

    Derivatives are complete at every order. The other arguments are those of `tabulate_fusion_se_a`.

    >>> import gradlib, jax.numpy as jnp
    >>> table, info = gradlib.Table.from_function(lambda x: x[None] ** 2, jnp.linspace(0, 4, 5)).to_deepmd()
    >>> gradlib.tabulate.tabulate_fusion_se_r(table, info, jnp.array([[1.0, 2.0]])).tolist()
    [[[1.0], [4.0]]]
    """
    net = _read(table, table_info, last_layer_size, angular=False)
    return lookup(net, _with_rank("em", em, 2, net), implementation=implementation)


def _read(table: ArrayLike, table_info: Any, last_layer_size: int | None, *, angular: bool) -> Table:
    table = jnp.asarray(table)
    table_dtype(table.dtype)
    net = Table(*deepmd_layout.read(table, table_info, angular))
    if last_layer_size is not None and static_int("last_layer_size", last_layer_size) != net.width:
        raise ValueError(f"last_layer_size must be the table's width, {net.width}, but was {last_layer_size}")
    return net


def _with_rank(name: str, value: ArrayLike, rank: int, net: Table) -> Array:
    array = as_operand(name, value, net.dtype)
    if array.ndim != rank:
        raise ValueError(f"{name} must have {rank} axes, but had shape {array.shape}")
    return array


def _shaped(name: str, value: ArrayLike, shape: tuple[int, ...], em: Array) -> Array:
    """`value` in that shape. If it is sharded over explicit mesh axes, its atoms are then split like those of `em`."""
    array = as_operand(name, value, em.dtype)
    if array.size != math.prod(shape):
        raise ValueError(
            f"{name} must hold as many values as shape {shape}, to go with em, but had shape {array.shape}"
        )
    if is_sharded(array):
        return with_result_split(lambda array: array.reshape(shape), jax.typeof(em).sharding.spec[:1], array)
    return array.reshape(shape)
