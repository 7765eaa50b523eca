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
from gradlib.tabulate.kernels import cards, self_check
from gradlib.tabulate.kernels.self_check import SLOTS
from gradlib.tabulate.table import Table

_ROUNDINGS = 1000


def kernels_work(part: Descriptor) -> bool:
    """Whether the two forms agree for a descriptor with the shapes of `part`. If not, this warns once."""
    if cards.card_of(device := cards.default_device()) is None:  # they were named, for a card that is elsewhere
        return True
    leaves, structure = jax.tree.flatten(part)

    def check() -> str | None:
        rng = np.random.default_rng(0)
        alike = jax.tree.unflatten(structure, [rng.uniform(-1, 1, leaf.shape).astype(leaf.dtype) for leaf in leaves])
        kernels = f"fused {part.name} kernels"
        return self_check.run(functools.partial(compare, alike), device, part.dtype, part.size, kernels)

    if failure := self_check.remembered((device, structure, part.dtype, *(leaf.shape for leaf in leaves)), check):
        self_check.warn_once(failure)
    return failure is None


def compare(part: Descriptor, atoms: int) -> None:
    """Raises unless the two forms give the same features and gradients. The number of `atoms` must be even."""
    part, slots, centres, cotangent = _sample(part, atoms)

    @broadcasting
    def results(is_fused: bool, part: Descriptor, slots: Any, centres: Any, cotangent: Any) -> list[Any]:
        def of_block(arrays: Any, centres: Any) -> Any:
            block = Slots._make((*arrays, (SLOTS,)))
            return part.fused(block, centres) if is_fused else part(block, centres)[:, part.fused_order]

        def features(vectors: Any) -> Any:
            arrays = (vectors, *slots[1:]), centres
            if is_fused:
                return of_block(*arrays)
            halves = jax.tree.map(lambda array: array.reshape(2, -1, *array.shape[1:]), arrays)  # one type in each
            return jax.lax.collapse(jax.vmap(of_block)(*halves), 0, 2)

        found, pull = jax.vjp(features, slots[0])
        return [found, pull(cotangent)]

    got, expected = (
        jax.jit(functools.partial(results, is_fused))(part, slots[:3], centres, cotangent) for is_fused in (True, False)
    )
    for name, ours, theirs in zip(("a feature", "a slope"), got, expected):
        self_check.require_agreement(name, ours, theirs, _ROUNDINGS)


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

    vectors = rng.normal(size=(atoms, SLOTS, 3))
    vectors *= settings.rcut * rng.uniform(0.3, 1.1, (atoms, SLOTS, 1)) / np.linalg.norm(vectors, axis=-1)[..., None]
    filled = np.arange(SLOTS) >= np.arange(atoms)[:, None] % (SLOTS + 1)
    types = rng.integers(settings.type_count, size=filled.shape, dtype=np.int32)
    slots = Slots(jnp.asarray(vectors, dtype), jnp.asarray(filled), jnp.asarray(types), (SLOTS,))
    centres = np.repeat(np.array([settings.type_count - 1, 0], np.int32), atoms // 2)
    return part, slots, centres, jnp.asarray(rng.normal(size=(atoms, part.size)), dtype)
