"""Compares a descriptor's fused kernels with its plain form at first use, on made-up numbers of its own shapes."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradlib.atomistic._model.descriptors.base import Descriptor
from gradlib.atomistic._neighbors.slots import Slots
from gradlib.atomistic._runtime.tracing import broadcasting
from gradlib.tabulate import hermite
from gradlib.tabulate.kernels import dispatch, self_check
from gradlib.tabulate.table import Table

_ATOMS, _SLOTS = 150, 37  # more than a card has blocks, and than a warp has lanes
_ROUNDINGS = 1000


def kernels_work(part: Descriptor) -> bool:
    """Whether the two forms agree for a descriptor with the shapes of `part`. If not, this warns once."""
    leaves, structure = jax.tree.flatten(part)
    return _kernels_work(dispatch.default_device(), structure, tuple(leaf.shape for leaf in leaves), part.dtype)


@functools.cache
def _kernels_work(device: Any, structure: Any, shapes: tuple[Any, ...], dtype: np.dtype) -> bool:
    part = jax.tree.unflatten(structure, [np.ones(shape, dtype) for shape in shapes])
    return self_check.passes(functools.partial(compare, part), device, dtype, f"fused {part.name} kernels")


def compare(part: Descriptor, atoms: int = _ATOMS) -> None:
    """Raises unless the two forms give the same features and gradients."""
    part, slots, centres, cotangent = _sample(part, atoms)

    @broadcasting
    def results(is_fused: bool, part: Descriptor, vectors: Any) -> dict[str, Any]:
        def features(vectors: Any) -> Any:
            moved = slots._replace(vectors=vectors)
            return part.fused(moved, centres) if is_fused else part(moved, centres)[:, part.fused_order]

        found, pull = jax.vjp(features, vectors)
        return {"a feature": [found], "a slope": pull(cotangent)}

    got, expected = (jax.jit(results, static_argnums=0)(is_fused, part, slots.vectors) for is_fused in (True, False))
    self_check.require_agreement(got, expected, _ROUNDINGS)


def _sample(part: Any, atoms: int) -> tuple[Descriptor, Slots, Any, Any]:
    """Lists of every length, with vectors on both sides of the cutoff, and inputs on both sides of the tables."""
    assert part.table is not None
    rng, settings, dtype = np.random.default_rng(0), part.settings, part.mean.dtype
    knots = np.linspace(0, 1, 5)
    rows = [
        hermite.interpolate(knots, rng.normal(size=(5, part.table.order + 1, part.width))) for _ in part.table.knots
    ]
    table = Table(jnp.asarray([knots] * len(rows), dtype), jnp.asarray(rows, dtype))
    mean, deviation = (
        jnp.asarray(rng.uniform(0.5, 1, a.shape) / settings.rcut, dtype) for a in (part.mean, part.deviation)
    )
    part = dataclasses.replace(part, table=table, mean=mean, deviation=deviation)

    vectors = rng.normal(size=(atoms, _SLOTS, 3))
    vectors *= settings.rcut * rng.uniform(0.3, 1.1, (atoms, _SLOTS, 1)) / np.linalg.norm(vectors, axis=-1)[..., None]
    filled = np.arange(_SLOTS) >= np.arange(atoms)[:, None] % (_SLOTS + 1)
    types = rng.integers(settings.type_count, size=filled.shape, dtype=np.int32)
    slots = Slots(jnp.asarray(vectors, dtype), jnp.asarray(filled), jnp.asarray(types), (_SLOTS,))
    centres = jnp.full(atoms, settings.type_count - 1, jnp.int32)
    return part, slots, centres, jnp.asarray(rng.normal(size=(atoms, part.size)), dtype)
