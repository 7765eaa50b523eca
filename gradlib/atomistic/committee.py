"""The check that the calculator and `gradlib deviation` make on a committee of models."""

import itertools
from collections.abc import Sequence

import jax
import numpy as np

from gradlib.atomistic._api.potential import Potential


def require_different_members(models: Sequence[Potential], names: Sequence[str] = ()) -> None:
    """Refuses two members with the same weights, in any precision. They would make the deviations too small."""
    weights = [[np.asarray(array).astype(np.float32) for array in jax.tree.leaves(m.parameters)] for m in models]
    for i, j in itertools.combinations(range(len(models)), 2):
        if models[i].core.functional_form != models[j].core.functional_form:
            continue
        if len(weights[i]) == len(weights[j]) and all(map(np.array_equal, weights[i], weights[j])):
            pair = f"{names[i]} and {names[j]}" if names else f"members {i} and {j}"
            raise ValueError(
                f"the members of a committee or ensemble must differ, but {pair} are identical: they have the same "
                "weights; train each with its own seed"
            )
