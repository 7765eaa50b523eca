"""A table of pair energies that takes over from the networks at short range, as for ZBL's repulsion."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradlib.atomistic._model.environment import Settings, taken_slots
from gradlib.atomistic._model.fitting_net import Fitting
from gradlib.atomistic._neighbors.slots import Slots, squared_lengths
from gradlib.atomistic._runtime.tracing import STATIC, pytree
from gradlib.atomistic.formats.dp import nodes
from gradlib.atomistic.formats.dp.tree import Tree
from gradlib.atomistic.formats.dp.typed_nodes import Node


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class ShortRange:
    rows: Array
    """[types, types, rows, 4]: cubics in the fraction of a step, the highest power first."""
    start: float = dataclasses.field(metadata=STATIC)
    """The first distance. Below it there is no energy."""
    step: float = dataclasses.field(metadata=STATIC)
    sw_rmin: float = dataclasses.field(metadata=STATIC)
    sw_rmax: float = dataclasses.field(metadata=STATIC)
    smin_alpha: float = dataclasses.field(metadata=STATIC)

    def blended(self, energies: Array, fitting: Fitting, settings: Settings, slots: Slots, centres: Array) -> Array:
        """Blends a block's `energies` from `fitting` into the pair energies, as the nearest neighbours come close."""
        if not slots.filled.shape[-1]:
            return energies
        taken = taken_slots(settings, slots, centres)
        r = jnp.sqrt(jnp.where(taken, squared_lengths(slots.vectors), settings.rcut**2))
        r = r * jnp.where(r < self.start, jnp.nan, 1).astype(r.dtype)
        pairs = jnp.where(taken & ~(r >= settings.rcut), self._pair_energies(r, centres[:, None], slots.types()), 0)
        own = energies + fitting.inner_offsets()[centres]
        share = jnp.where(jnp.asarray(fitting.atom_exclude_types)[centres], 0, self._share(r, taken))
        return energies + share * (pairs.sum(-1) / 2 - own)

    def _pair_energies(self, r: Array, centres: Array, neighbors: Array) -> Array:
        steps = (r - self.start) / self.step
        row = jnp.floor(jax.lax.stop_gradient(steps))
        found = self.rows.at[centres, neighbors, row.astype(jnp.int32)].get(mode="fill", fill_value=0)
        (a, b, c, d), t = jnp.unstack(jax.lax.stop_gradient(found), axis=-1), steps - row
        return ((a * t + b) * t + c) * t + d

    def _share(self, r: Array, taken: Array) -> Array:
        """The pair energy's share, from a soft minimum of the distances. Its weights are scaled against underflow."""
        weights = jnp.where(taken, jnp.exp((jax.lax.stop_gradient(r).min(-1, keepdims=True) - r) / self.smin_alpha), 0)
        is_alone = ~taken.any(-1)
        nearest = (weights * r).sum(-1) / jnp.where(is_alone, 1, weights.sum(-1))
        left = ((self.sw_rmax - nearest) / (self.sw_rmax - self.sw_rmin)).clip(0, 1)
        return jnp.where(is_alone, 0, left**3 * (10 + left * (6 * left - 15)))

    def around(self, model: Tree, settings: Settings) -> Tree:
        """The node of the whole model, given the node of its networks."""
        switch = {name: getattr(self, name) for name in nodes.ZBL_OPTIONS}
        return nodes.zbl(model, switch, self.start, self.step, np.asarray(self.rows, np.float64), settings.slot_count)


def inner_model(model: Node) -> Node:
    """The networks of a "zbl" node as a standard model, with the offsets and exclusions of the whole."""
    if len(parts := model.children("models")) != 2 or [part.text("type") for part in parts] != ["standard", "pairtab"]:
        model.fail("models", "a standard model and a pairtab")
    for part in parts:
        part.require_version(2)
        if part.items("type_map") != model.items("type_map"):
            part.fail("type_map", "that of the whole model")
        for key in "atom_exclude_types", "pair_exclude_types":
            if part.items(key, []):
                part.refuse(key, "DeePMD-kit's backends disagree on it; only the whole model's is")
        bias = part.child("@variables", {}).optional_array("out_bias", (-1, -1, -1))
        if bias is not None and bias.any():
            raise ValueError(f"{part.name('@variables.out_bias')} must be zero: DeePMD-kit's backends disagree on it")
    shared = {key: model.entries.get(key) for key in nodes.SHARED_WITH_ZBL}
    return Node(parts[0].entries | shared, parts[0].path)


def read_short_range(model: Node, settings: Settings) -> ShortRange:
    """The short-range table of a "zbl" node, whose descriptor has these `settings`."""
    networks, table = model.children("models")
    if not settings.mixed:
        networks.child("descriptor").refuse("type", "beside a pair table it must be one that mixes types")
    if table.number("rcut") != settings.rcut:
        table.refuse("rcut", f"it must be the descriptor's, {settings.rcut}")
    if "sel" in networks.child("descriptor").entries and np.sum(table.get("sel")) != settings.slot_count:
        table.refuse("sel", f"it must be the descriptor's, {settings.slot_count}")
    variables, types = table.child("tab").child("@variables"), settings.type_count
    start, step, count, stated_types = variables.array("tab_info", (4,)).tolist()
    if step <= 0 or count < 1 or stated_types != types:
        variables.fail("tab_info", f"a start, a positive step, a number of rows, and the model's {types} types")
    rows = variables.array("tab_data", (types, types, int(count), 4), (types * types * int(count) * 4,))
    switch = {name: model.number(name) for name in nodes.ZBL_OPTIONS}
    if switch["smin_alpha"] <= 0:
        model.fail("smin_alpha", "positive")
    if switch["sw_rmax"] <= switch["sw_rmin"]:
        model.fail("sw_rmax", f"above sw_rmin, which is {switch['sw_rmin']}")
    return ShortRange(rows, start, step, **switch)  # type: ignore[arg-type]
