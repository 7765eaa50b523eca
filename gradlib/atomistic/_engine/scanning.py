"""Goes through all blocks of a list in traced code, a group at a time, so that memory is that of one group."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from gradlib._core.rules import vary_alike
from gradlib.atomistic._engine.protocol import LocalModel
from gradlib.atomistic._engine.sites import Inputs
from gradlib.atomistic._neighbors.layout import Blocks
from gradlib.atomistic._runtime.tracing import if_needed
from gradlib.atomistic._runtime.tuning import tuning

T = TypeVar("T")


def steps(model: LocalModel, count: int, size: int) -> int:
    """The number of steps for `count` blocks. A step should fit a CPU's cache, or fill an accelerator."""
    load = size * model.list_spec.scratch_factor
    if count * load <= tuning().one_step:
        return 1
    atoms = tuning().step_on_tables if model.runs_on_tables else tuning().step_on_networks
    return -(-count // max(1, int(atoms // load)))


def fold_blocks(
    add: Callable[[T, Blocks], T],
    total: T,
    model: LocalModel,
    inputs: Inputs,
    blocks: Blocks,
    *,
    one_by_one: bool = False,
) -> T:
    """`total`, with each group of blocks added. Under `grad`, a large system keeps no intermediate values."""
    blocks = blocks if model.runs_on_tables else blocks.halved_until(tuning().largest_block)
    count, size = blocks.atoms.shape
    if (step_count := count if one_by_one else steps(model, count, size)) == 1:
        return add(total, blocks)
    together, n = -(-count // step_count), len(inputs.positions)

    # Padding would copy the whole list. So the last group starts early, and the blocks that it repeats are emptied.
    def group_from(first: Array) -> Blocks:
        start = jnp.minimum(first, count - together)
        group = jax.tree.map(lambda array: jax.lax.dynamic_slice_in_dim(array, start, together), blocks)
        is_new = (start + jnp.arange(together) >= first)[:, None]
        atoms, index = jnp.where(is_new, group.atoms, n), jnp.where(is_new[..., None], group.index, n)
        return group._replace(atoms=atoms, index=index)

    def visit(total: T, step: Any) -> tuple[T, None]:
        group = group_from(step) if count % together else step
        if together > 1:
            return add(total, group), None
        # A list has enough blocks for any mix of types, so its last blocks are often empty.
        return if_needed((group.atoms < n).any(), lambda total: add(total, group), total), None

    if count % together:
        each: Any = jnp.arange(0, count, together)
    else:
        each = jax.tree.map(lambda array: array.reshape(step_count, together, *array.shape[1:]), blocks)
    total = vary_alike((total, model, inputs, blocks))[0]
    return jax.lax.scan(jax.checkpoint(visit, prevent_cse=False), total, each)[0]
