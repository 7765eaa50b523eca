"""dpa4c: one radial function, modulated for each pair of types, whose moments up to `lmax` give invariants.

Every neighbour within the cutoff counts. There are no padded slots, and no environment matrix.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradlib.atomistic._model.descriptors.base import Context, Descriptor, Statistics, register
from gradlib.atomistic._model.environment import Environment, Segment, Settings, in_segments, occupancy
from gradlib.atomistic._model.harmonics import coupling, solid_harmonics
from gradlib.atomistic._model.network import Trainable
from gradlib.atomistic._neighbors.pairs import MAX_NEIGHBORS
from gradlib.atomistic._neighbors.slots import Slots, spans, squared_lengths
from gradlib.atomistic._runtime.fusion_barrier import fusion_barrier
from gradlib.atomistic._runtime.tracing import STATIC, pytree
from gradlib.atomistic.formats.dp import dpa4c_nodes
from gradlib.atomistic.formats.dp.schemas import Schema
from gradlib.atomistic.formats.dp.tree import Tree
from gradlib.atomistic.formats.dp.typed_nodes import Node

_NEGATED = (1, 1, 2), (2, 2, 2), (2, 3, 3), (2, 4, 4)  # the couplings that DeePMD-kit negates
_LEAST_SPREAD = 1e-12
_MOST_TYPES_IN_SEGMENTS = 3


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Radial(Trainable):
    """From a distance to the channels and then the modes. Like `Networks` it is a stack, with one member."""

    frequencies: Array
    """[1, n_radial]; for Gaussians, their centres."""
    hidden: Array
    output: Array
    gaussian_width: float | None = dataclasses.field(metadata=STATIC)
    count = 1

    def __getitem__(self, index: Any) -> "Radial":
        return jax.tree.map(lambda weights: weights[0], self)

    def __call__(self, r: Array) -> Array:
        k = jnp.expand_dims(self.frequencies, range(r.ndim - 1))
        basis = (
            k * _sinc(k * r) if self.gaussian_width is None else jnp.exp(-(((r - k) / self.gaussian_width) ** 2) / 2)
        )
        return _gated_layers(basis, self.hidden, self.output)

    @property
    def outputs(self) -> int:
        return self.output.shape[-1]


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class TypePairNetwork(Trainable):
    """From two types to the scale, the shift and the weights of the modes, for each channel."""

    type_vectors: Array
    hidden: Array
    output: Array


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Readout(Trainable):
    """The matrices that mix the channels of degrees 1 and 2, and pick the coupled ones. None is the identity."""

    alignment_1: Array
    alignment_2: Array
    probes_1: Array | None
    probes_2: Array | None


@register
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Dpa4c(Descriptor):
    name = "dpa4c"
    schemas = (dpa4c_nodes.SCHEMA,)

    pairs: TypePairNetwork
    readout: Readout
    mean: Array
    """[size], the mean of each feature."""
    deviation: Array
    channels: int = dataclasses.field(metadata=STATIC)
    lmax: int = dataclasses.field(metadata=STATIC)

    def environment(self, slots: Slots, centres: Array) -> Environment:
        """Its `rows` are the weights of degree 1 and above, and its `switch` is that of degree 0."""
        taken, live, padded = occupancy(self.settings, slots, centres)
        rcut = self.settings.rcut
        r = jnp.sqrt(jnp.where(live, fusion_barrier(squared_lengths(slots.vectors))[0] + 1e-14, rcut**2))
        x = jnp.minimum(r / rcut, 1)
        switch = jnp.where(live, (1 - x) ** 4 * (1 + x * (4 + x * (10 + x * (20 + 35 * x)))), 0)
        axes = (jnp.where(live, axis, 0) / r for axis in jnp.unstack(slots.vectors, axis=-1))
        columns = [switch**2 * column for degree in solid_harmonics(axes, self.lmax) for column in degree]
        whole = Segment(None, r, jnp.stack(columns, axis=-1), switch, taken, live, r, slots.vectors)
        return Environment(in_segments(self.settings, slots, whole), padded)

    def moments(self, slots: Environment, centres: Array) -> Array:
        """[atoms, 1, M]: the moments of each degree, row by row, and then the two sums that normalise them."""
        by_pair, widths = self.by_pair(), self._widths
        total = jnp.zeros((len(centres), sum(self._lengths)), self.dtype)
        for segment in slots.segments:
            modes = self.lookup(0, segment.s, slice(self.channels, None)) if self.width > self.channels else None
            lowest = self._sum(segment, centres, segment.switch[..., None], by_pair, modes)
            higher = self._sum(segment, centres, segment.rows, by_pair[..., : widths[1]], modes)
            found = [lowest, *(higher[:, n * n - 1 : n * n + 2 * n, : widths[n]] for n in range(1, self.lmax + 1))]
            found += [(segment.switch**power).sum(-1) for power in (2, 4)]
            total += jnp.concatenate([each.reshape(len(centres), -1) for each in found], axis=-1)
        return total[:, None]

    def _sum(self, segment: Segment, centres: Array, weights: Array, by_pair: Array, modes: Array | None) -> Array:
        """Sums `weights` times the first channels. Factors that are equal for all slots are taken out of the sum."""
        scale, shift, by_mode = (by_pair[centres[:, None], segment.type, each] for each in (0, 1, slice(2, None)))
        outputs = slice(scale.shape[-1])
        if jnp.ndim(segment.type):
            shift = shift if modes is None else shift + (modes[..., None] * by_mode).sum(2)
            return self.contract(0, segment.s, weights, scale, outputs) + _product("akw,akc->awc", weights, shift)
        total = self.contract(0, segment.s, weights, outputs=outputs) * scale + weights.sum(1)[..., None] * shift
        return (
            total if modes is None else total + (_product("akw,akq->awq", weights, modes)[..., None] * by_mode).sum(2)
        )

    def invariants(self, moments: Array) -> Array:
        lowest, *higher, sums = (moments[:, 0, span] for span in spans(self._lengths))
        divisors = jnp.sqrt(sums + 0.25)
        x = {n: (each / divisors[:, 1:]).reshape(len(each), 2 * n + 1, -1) for n, each in enumerate(higher, 1)}
        z = dict(x)
        for n in 1, 2:
            alignment, probes = (getattr(self.readout, f"{name}_{n}") for name in ("alignment", "probes"))
            x[n] = x[n] + _product("amc,cd->amd", x[n], alignment)
            z[n] = x[n] if probes is None else _product("amc,cd->amd", x[n], probes)
        raw = [lowest / divisors[:, :1]]
        raw += [_distinct((x[n][..., None] * x[n][:, :, None]).sum(1), (n, n)) for n in x]
        halves = {triple: _coupled_pair(triple, z) for triple in _triples(self.lmax)}
        raw += [_distinct((z[t[0]][..., None, None] * half[:, :, None]).sum(1), t) for t, half in halves.items()]
        raw += [5 * (halves[1, 1, 2] ** 2).sum(1).swapaxes(1, 2).reshape(len(lowest), -1), divisors]
        return self._standardised(jnp.concatenate(raw, axis=-1), slice(-self.channels))

    def features(self, slots: Environment, centres: Array) -> Array:
        own = self._standardised(self.pairs.type_vectors[centres], slice(-self.channels, None))
        return jnp.concatenate([super().features(slots, centres), own], axis=-1)

    def _standardised(self, values: Array, span: slice) -> Array:
        mean, deviation = jax.lax.stop_gradient((self.mean[span], self.deviation[span]))
        return (values - mean) / deviation

    def computed_by_pair(self) -> Array:
        """[types, types, 2 + modes, channels]"""
        centre, neighbor = jnp.broadcast_arrays(self.pairs.type_vectors[:, None], self.pairs.type_vectors[None])
        both = jnp.concatenate([centre, neighbor], axis=-1)
        found = jnp.tanh(dpa4c_nodes.PAIR_SCALE * _gated_layers(both, self.pairs.hidden, self.pairs.output))
        scale, shift, by_mode = jnp.split(found, [self.channels, 2 * self.channels], axis=-1)
        by_mode = by_mode.reshape(*scale.shape, self.embedding.outputs - self.channels).swapaxes(2, 3)
        return jnp.concatenate([jnp.stack([1 + scale, centre + neighbor + shift], axis=2), by_mode], axis=2)

    def table_ranges(self, min_distance: Any, xp: Any) -> tuple[Any, Any]:
        return xp.full(1, min_distance), xp.full(1, self.settings.rcut)

    @property
    def _widths(self) -> list[int]:
        return dpa4c_nodes.widths(self.channels, self.lmax)

    @property
    def _lengths(self) -> list[int]:
        return [*((2 * n + 1) * width for n, width in enumerate(self._widths)), 2]

    @property
    def size(self) -> int:
        return self.mean.shape[-1]

    @property
    def is_sum_over_slots(self) -> bool:
        return True

    @property
    def takes_pooled_slots(self) -> bool:
        return self.settings.type_count > _MOST_TYPES_IN_SEGMENTS

    @classmethod
    def read(cls, node: Node, schema: Schema, context: Context) -> Self:
        options = dpa4c_nodes.checked_options(node)
        arrays: Any = dpa4c_nodes.read_arrays(node, options, context.types, _size(options["channels"], options["lmax"]))
        rcut, excluded = options["rcut"], node.type_pairs("exclude_types", context.types)
        spacing = rcut / max(options["n_radial"] - 1, 1) if options["basis_type"] == "gaussian" else None
        output: Any = np.hstack([arrays[name] for name in ("radial_output", "modes") if arrays[name] is not None])
        return cls(
            embedding=Radial(arrays["frequencies"], arrays["radial_hidden"][None], output[None], spacing),
            pairs=TypePairNetwork(arrays["type_vectors"][:-1], arrays["pair_hidden"], arrays["pair_output"]),
            readout=Readout(*(arrays[field.name] for field in dataclasses.fields(Readout))),
            mean=arrays["mean"],
            deviation=arrays["stddev"],
            channels=options["channels"],
            lmax=options["lmax"],
            settings=Settings(context.types, rcut, 0.0, (MAX_NEIGHBORS,), 0, 0.0, excluded, context.pair_exclude_types),
        )

    @classmethod
    def random_node(
        cls, schema: Schema, options: Node, type_map: list[str], data: Statistics, rng: np.random.Generator
    ) -> Tree:
        checked: Tree = dpa4c_nodes.checked_options(options) | {"exclude_types": options.items("exclude_types")}
        size = _size(checked["channels"], checked["lmax"])
        return dpa4c_nodes.node(checked, type_map, dpa4c_nodes.random_arrays(checked, len(type_map), size, rng))

    def calibrated(self, sample: Callable[[], np.ndarray]) -> Self:
        """Scales each feature to the size of the types' vectors, and subtracts the mean from the two divisors."""
        features, mean, deviation = sample()[:, : -self.channels], np.zeros(self.size), np.ones(self.size)
        count = features.shape[1]
        mean[count - 2 : count] = features[:, -2:].mean(0)
        spread = np.sqrt(((features - mean[:count]) ** 2).mean(0))
        target = np.sqrt((np.asarray(self.pairs.type_vectors) ** 2).mean())
        deviation[:count] = np.where(spread > _LEAST_SPREAD, spread / target, 1)
        return dataclasses.replace(
            self, mean=jnp.asarray(mean, self.dtype), deviation=jnp.asarray(deviation, self.dtype)
        )

    def new_node(self, type_map: list[str]) -> Tree:
        radial, modes = self.embedding[0], self.embedding.outputs - self.channels
        options = self.options | {"rcut": self.settings.rcut, "exclude_types": self.settings.exclude_types}
        options["basis_type"] = "bessel" if radial.gaussian_width is None else "gaussian"
        arrays = vars(self.readout) | {
            "mean": self.mean,
            "stddev": self.deviation,
            "frequencies": self.embedding.frequencies,
            "radial_hidden": radial.hidden,
            "radial_output": radial.output[:, : self.channels],
            "modes": radial.output[:, self.channels :] if modes else None,
            "type_vectors": np.pad(self.pairs.type_vectors, ((0, 1), (0, 0))),
            "pair_hidden": self.pairs.hidden,
            "pair_output": self.pairs.output,
        }
        return dpa4c_nodes.node(options | {"n_radial": len(radial.hidden), "radial_modes": modes}, type_map, arrays)

    def write(self, node: Tree) -> None:
        node |= self.new_node(node.get("type_map"))  # type: ignore[arg-type]


def _product(formula: str, *arrays: Any) -> Array:
    return jnp.einsum(formula, *arrays, precision="highest")


def _gated_layers(x: Array, hidden: Array, output: Array) -> Array:
    gate, values = jnp.split(jnp.matmul(x, hidden, precision="highest"), 2, axis=-1)
    return jnp.matmul(jax.nn.silu(gate) * values, output, precision="highest")


def _sinc(x: Array) -> Array:
    """sin(x) / x, by its series near 0, where the derivatives of the quotient would cancel."""
    is_small = jnp.abs(x) < 0.5
    small, large, series = jnp.where(is_small, x, 0), jnp.where(is_small, 1, x), jnp.ones_like(x)
    for n in range(16, 0, -2):
        series = 1 - series * small**2 / (n * (n + 1))
    return jnp.where(is_small, series, jnp.sin(large) / large)


def _triples(lmax: int) -> list[Any]:
    every = itertools.combinations_with_replacement(range(1, lmax + 1), 3)
    return [triple for triple in every if triple[2] <= triple[0] + triple[1] and sum(triple) % 2 == 0]


def _coupled_pair(triple: tuple[int, int, int], z: dict[int, Array]) -> Array:
    """[atoms, 2 l1 + 1, probes, probes]: the last two degrees of a triple, coupled to its first."""
    second, third = z[triple[1]], z[triple[2]]
    weights = (-1 if triple in _NEGATED else 1) * coupling(triple).astype(second.dtype)
    return _product("ijk,ajkbc->aibc", weights, second[:, :, None, :, None] * third[:, None, :, None])


@functools.cache
def _orbits(shape: tuple[int, ...], degrees: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """One flat index for each set of entries that swapping axes of equal degree makes alike, and the set's size."""
    sets = [tuple(sorted(zip(degrees, index))) for index in np.ndindex(shape)]
    _, first, counts = np.unique(np.reshape(sets, (len(sets), -1)), axis=0, return_index=True, return_counts=True)
    return first, counts


def _distinct(products: Array, degrees: tuple[int, ...]) -> Array:
    first, counts = _orbits(products.shape[1:], degrees)
    chosen = products.reshape(len(products), -1).at[:, first].get(unique_indices=True, indices_are_sorted=True)
    return chosen * np.sqrt(counts).astype(products.dtype)


def _size(channels: int, lmax: int) -> int:
    widths, probes = dpa4c_nodes.widths(channels, lmax), dpa4c_nodes.probe_counts(channels, lmax)
    coupled = sum(len(_orbits(tuple(probes[n] for n in triple), triple)[0]) for triple in _triples(lmax))
    return 2 * channels + sum(math.comb(width + 1, 2) for width in widths[1:]) + coupled + probes[1] * probes[2] + 2
