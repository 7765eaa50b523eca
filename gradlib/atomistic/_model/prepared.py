"""The one place that chooses among a model's variants: narrow tables, whole tables and networks.

Each of these is slower than the one before, and covers shorter distances.
"""

import dataclasses
import functools
import operator
import weakref
from collections.abc import Sequence
from typing import Any, Generic

import jax
import numpy as np

from gradlib.atomistic._engine.protocol import Variant
from gradlib.atomistic._model import narrowing, table_checks, tables
from gradlib.atomistic._model.model import M, Model, require_networks
from gradlib.atomistic._model.network import Networks
from gradlib.atomistic._runtime.tuning import tuning

_MOST_TYPES_WITHOUT_PAIR_TABLE = (
    8  # with more, running the networks of all pairs of types for each block costs too much
)
_WORST_CURVATURE = {"float64": 1e-5, "float32": 1e-4}  # the errors of the value and the slope are far smaller
_WORST_STORED_THIRD_ORDER = 2e-5  # what tables of order 3 reach
_PREPARED: "weakref.WeakKeyDictionary[Model, _Variants[Any]]" = weakref.WeakKeyDictionary()


def prepared(model: M, order: int) -> M:
    """`model` with narrow tables beside its own, or on its networks if its tables do not serve `order`."""
    if not (variants := _variants_of(model)).tables_serve(order):
        return variants.dense
    return dataclasses.replace(model, narrowing=variants.narrowing(order))


def host_variants(model: Model, order: int) -> list[Variant]:
    variants = _variants_of(model)
    return [*variants.on_tables(order), *variants.on_networks] if variants.tables_serve(order) else variants.on_networks


def traced_variants(model: M, order: int) -> Sequence[M]:
    """Compiled code does not fall back on the networks, which would double the time to compile."""
    if model.has_networks and (model.table_order or order) < order:
        return [model.dense()]
    whole = dataclasses.replace(model, narrowing=None)
    return [whole] if model.narrowing is None or model.narrowing.order < order else [narrowing.applied(model), whole]


def _variants_of(model: M) -> "_Variants[M]":
    if (variants := _PREPARED.get(model)) is None or variants.tuning is not tuning():
        variants = _Variants(dataclasses.replace(model, narrowing=None))
        if all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(model)):  # NumPy arrays could still change
            _PREPARED[model] = variants
    return variants


class _Variants(Generic[M]):
    """What has been worked out about one model so far."""

    def __init__(self, model: M) -> None:
        self._model, self.tuning = model, tuning()
        self.narrowing = functools.cache(functools.partial(narrowing.narrowing_of, model))
        self._on_tables: dict[int, list[Variant]] = {}

    def tables_serve(self, order: int) -> bool:
        """Whether the tables match derivatives up to `order`, and are still accurate for the present weights."""
        model = self._model
        if not model.has_networks:  # stored tables are the model, whatever their error
            if order > 2 and self._error > _WORST_STORED_THIRD_ORDER:
                require_networks(model, f"order={order}, which these tables would give to only {self._error:.0e},")
            return True
        if model.table_tolerance is None or (model.table_order or 0) < order:
            return False
        if order > 2:  # higher derivatives magnify any error
            return self._error <= 2 * tables.DEFAULT_TOLERANCE[model.dtype.name]
        return self._error <= self._error_bound

    @functools.cached_property
    def _error_bound(self) -> float:
        """Twice `tol`, because two measurements of one table never quite agree."""
        return max(2 * float(self._model.table_tolerance), _WORST_CURVATURE[self._model.dtype.name])  # type: ignore[arg-type]

    @functools.cached_property
    def _error(self) -> float:
        parts = self._model.parts
        if not self._model.has_networks:
            return max(table_checks.third_order_error(part.table) for part in parts)
        is_up_to_date = table_checks.is_up_to_date(jax.device_get(parts), np)
        return max(map(table_checks.worst_error, parts)) if is_up_to_date else np.inf

    @functools.cached_property
    def dense(self) -> M:
        dense = self._model.dense()
        if len(dense.type_map) <= _MOST_TYPES_WITHOUT_PAIR_TABLE:
            return dense
        return dataclasses.replace(dense, parts=tuple(tables.with_table(part, None) for part in dense.parts))

    def on_tables(self, order: int) -> list[Variant]:
        if order not in self._on_tables:
            found = [_variant(self._model, self._single_nets)]
            if self.narrowing(order) is not None:
                narrow = narrowing.applied(dataclasses.replace(self._model, narrowing=self.narrowing(order)))
                found.insert(0, _variant(narrow, _single_nets(narrow)))
            self._on_tables[order] = found
        return self._on_tables[order]

    @functools.cached_property
    def on_networks(self) -> list[Variant]:
        return [_variant(self.dense, self._single_nets)] if self._model.has_networks else []

    @functools.cached_property
    def _single_nets(self) -> list[Networks]:
        return _single_nets(self._model)


def _single_nets(model: Model) -> list[Networks]:
    """Each fitting net alone. Picking one inside compiled code would copy megabytes for each block."""
    if model.fitting.networks.count == 1:
        return []
    stacked = jax.tree.map(np.asarray, model.fitting.networks)
    return jax.device_put([jax.tree.map(operator.itemgetter(slice(t, t + 1)), stacked) for t in range(stacked.count)])


def _variant(model: Any, single_nets: list[Networks]) -> Variant:
    fittings = (dataclasses.replace(model.fitting, networks=each) for each in single_nets)
    return Variant(model, [dataclasses.replace(model, fitting=fitting) for fitting in fittings])
