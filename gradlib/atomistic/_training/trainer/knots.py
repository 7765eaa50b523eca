"""The tables' knots during training. They are placed again when the weights have changed too much."""

import dataclasses

import numpy as np

from gradlib.atomistic._api.atomic_model import deepmd
from gradlib.atomistic._api.loading import AnyModel, public
from gradlib.atomistic._model.tables import DEFAULT_MIN_DISTANCE
from gradlib.atomistic._runtime.warning import warn

STEPS_BETWEEN_CHECKS = 100

# These bound the error of the second derivative. The errors of energies and forces are a hundred times smaller.
_TOLERANCE = {"float64": 1e-5, "float32": 1e-4}
_LARGEST_GROWTH = 30  # of the error, before the knots are placed again
_BELOW_CLOSEST = 0.95


def for_training(model: AnyModel, closest: float) -> AnyModel:
    """The model with coarse tables, for data whose shortest distance is `closest`."""
    return _tabulated(model, _TOLERANCE[model.dtype.name], _BELOW_CLOSEST * min(closest, model.rcut / 4))


def refreshed(model: AnyModel) -> AnyModel:
    """The model with new knots if its tables have become too inaccurate, and else the model itself."""
    if not model.is_tabulated:
        return model
    bound = _LARGEST_GROWTH * (tolerance := _TOLERANCE[model.dtype.name])
    errors = [table.error or [np.inf] * 3 for table in model.measured().tables.values()]
    return model if (np.array(errors) <= bound).all() else _tabulated(model, tolerance, None)


def unchecked(model: AnyModel) -> AnyModel:
    """The model for the steps, which does not check its knots at each one. `refreshed` does that, and can mend them."""
    return public(dataclasses.replace(deepmd("training", model), table_tolerance=None))


def for_use(model: AnyModel) -> AnyModel:
    """The model with tables of the default tolerance and range."""
    return _tabulated(model, None, DEFAULT_MIN_DISTANCE) if model.is_tabulated else model


def _tabulated(model: AnyModel, tolerance: float | None, min_distance: float | None) -> AnyModel:
    try:
        return model.tabulated(tolerance, min_distance)
    except ValueError as error:
        warn(f"the model runs on its networks, which is slower: {error}")
        return model.dense()
