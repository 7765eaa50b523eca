"""Several models as one, for `jax.vmap`."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradlib.atomistic._api.arguments import is_table, own_precision
from gradlib.atomistic._api.potential import Potential
from gradlib.atomistic._api.tensor_model import TensorModel, require_potential
from gradlib.atomistic._function_model.model import FunctionModel
from gradlib.atomistic._model import narrowing
from gradlib.atomistic._model.deep_model import DeepModel
from gradlib.atomistic._model.model import without_tables
from gradlib.tabulate.table import Table

Facts = dict[str, tuple[object, object]]
"""By name, what two models must agree in."""


def stack(models: Sequence[Potential]) -> Potential:
    """An ensemble: `models` with a leading axis on every array. Tables of different lengths are padded.

    Map over it with `jax.vmap(lambda model: model.energy(positions, cell, neighbors))(ensemble)`. One neighbour list,
    from the ensemble or from any member, serves all.

    Raises:
        ValueError: if the models differ in anything but their numbers, or only some are tabulated.
    """
    models = [require_potential("stack", model) if isinstance(model, TensorModel) else model for model in models]
    if not models or not all(isinstance(model, Potential) for model in models):
        raise ValueError(f"models must be one or more Potentials, but was {models!r}")
    for i, model in enumerate(models):
        if difference := _difference(models[0], model):
            raise ValueError(f"models must have one architecture, but model {i} differs from model 0 in {difference}")
    if any(model.core.ensemble_shape for model in models):
        raise ValueError("models must be single models, but held an ensemble")
    with own_precision(models[0].core):
        cores: Any = [model.core for model in models]
        cores = narrowing.of_equal_widths(cores) if isinstance(cores[0], DeepModel) else cores
        stacked = jax.tree.map(_stacked, *cores, is_leaf=is_table)
    return dataclasses.replace(models[0], core=stacked)


def _stacked(*leaves: Any) -> Any:
    return Table.stack(leaves) if isinstance(leaves[0], Table) else jnp.stack(leaves)


def members(model: Potential) -> list[Potential]:
    """The models of an ensemble, or a single one alone."""
    if not model.core.ensemble_shape:
        return [model]
    on_host = jax.device_get(model)
    with jax.enable_x64(True):
        return jax.device_put(
            [jax.tree.map(operator.itemgetter(i), on_host) for i in range(model.core.ensemble_shape[0])]
        )


def _difference(one: Potential, other: Potential) -> str:
    a, b = one.core, other.core
    facts: Facts = {
        "being from a function": (isinstance(a, FunctionModel), isinstance(b, FunctionModel)),
        "type_map": (a.type_map, b.type_map),
        "dtype": (a.dtype.name, b.dtype.name),
        "being tabulated": (one.is_tabulated, other.is_tabulated),
        "being prepared": (one.is_prepared, other.is_prepared),
    }
    of_their_kind: Any = _function_difference if isinstance(a, FunctionModel) else _deepmd_difference
    return _first_difference(facts) or of_their_kind(a, b)


def _first_difference(facts: Facts) -> str:
    return next((f"{name}: {second} against {first}" for name, (first, second) in facts.items() if first != second), "")


def _function_difference(a: FunctionModel, b: FunctionModel) -> str:
    def outline(leaf: Any) -> str:
        if is_table(leaf):
            return f"a table of order {leaf.order} and shape {(*leaf.knots.shape[:-1], leaf.width)}"
        return f"{leaf.dtype}{list(leaf.shape)}"

    def facts(model: FunctionModel) -> dict[str, object]:
        return {
            "its function": model.function.function,
            "rcut": model.function.rcut,
            "the setting of jax_enable_x64 when it was made": model.function.had_x64,
            "the structure of its parameters": jax.tree.structure(model.weights),
            "the shapes of its parameters": list(map(outline, jax.tree.leaves(model.weights, is_leaf=is_table))),
        }

    return _first_difference(dict(zip(facts(a), zip(facts(a).values(), facts(b).values()))))


def _deepmd_difference(a: DeepModel, b: DeepModel) -> str:
    facts: Facts = {
        "having networks": (a.has_networks, b.has_networks),
        "its descriptors": ([part.name for part in a.parts], [part.name for part in b.parts]),
    }
    for first, second in zip(a.parts, b.parts):
        ours, theirs = (part.options | vars(part.settings) for part in (first, second))
        facts |= {key: (value, theirs.get(key)) for key, value in ours.items() if value != theirs.get(key)}
    if difference := _first_difference(facts):
        return difference
    shapes = [jax.tree.flatten(jax.tree.map(lambda array: str(array.shape), without_tables(model))) for model in (a, b)]
    return "" if shapes[0] == shapes[1] else "the layers of its networks, or the options of its fitting net"
