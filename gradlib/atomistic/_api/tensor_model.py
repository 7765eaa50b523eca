"""The public `TensorModel`. It checks its arguments, and calls what is below."""

import dataclasses
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from gradlib.atomistic._api import arguments
from gradlib.atomistic._api.arguments import Pbc, Positions, Types
from gradlib.atomistic._api.atomic_model import AtomicModel, traceable
from gradlib.atomistic._api.potential import Potential, needs_energy
from gradlib.atomistic._engine import packing, traced
from gradlib.atomistic._engine.forces import Evaluator
from gradlib.atomistic._neighbors.completing import completed
from gradlib.atomistic._neighbors.neighbor_list import Neighbors
from gradlib.atomistic._runtime.tracing import pytree

if TYPE_CHECKING:
    import ase


class TensorEvaluation(NamedTuple):
    """The result of `TensorModel.evaluate`, in float64 NumPy values.

    Attributes:
        total: [3] or [3, 3], the sum over the atoms.
        atomic: [n, 3] or [n, 3, 3]. It is zero for an atom whose type is not among the `selected_types`.
    """

    total: np.ndarray
    atomic: np.ndarray


@pytree
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class TensorModel(AtomicModel):
    """A model of dipoles or polarisabilities, from `load`, `create` or `train`. Its unit is that of its labels.

    Like a `Potential` it is a pytree. `evaluate` and `jacobian` take a structure and return NumPy values, while
    `atomic_values` takes a list from `neighbors`, and works under all of JAX's transformations.
    """

    @property
    def selected_types(self) -> tuple[str, ...]:
        """The types of atom that have a value. The others count only as neighbours."""
        return tuple(name for name, has_none in zip(self.type_map, self.core.valueless_types) if not has_none)

    def evaluate(
        self,
        positions: Positions,
        types: Types | None = None,
        cell: ArrayLike | None = None,
        *,
        pbc: Pbc = None,
        fparam: ArrayLike | None = None,
        aparam: ArrayLike | None = None,
    ) -> TensorEvaluation:
        """The value of a structure, and that of each atom. It takes, warns and raises like `Potential.evaluate`."""
        structure = arguments.for_host(self.core, positions, types, cell, pbc, fparam, aparam)
        return _evaluation(Evaluator(self.core, order=0).totals(structure, None)[0])

    def evaluate_many(self, structures: "Iterable[ase.Atoms | tuple[Any, ...]]") -> list[TensorEvaluation]:
        """`evaluate` of each structure, in order. They are packed together, as by `Potential.evaluate_many`."""
        return list(map(_evaluation, packing.values_of_many(self.core, arguments.many_for_host(self.core, structures))))

    def jacobian(
        self,
        positions: Positions,
        types: Types | None = None,
        cell: ArrayLike | None = None,
        *,
        pbc: Pbc = None,
        fparam: ArrayLike | None = None,
        aparam: ArrayLike | None = None,
    ) -> np.ndarray:
        """The derivatives of the total in the positions: [3, n, 3] or [3, 3, n, 3], in the model's unit per Å.

        Periodic images move with their atom. The arguments are those of `evaluate`.
        """
        structure = arguments.for_host(self.core, positions, types, cell, pbc, fparam, aparam)
        by_position = Evaluator(self.core).totals(structure, None)[1]
        return np.ascontiguousarray(np.moveaxis(by_position, (0, 1), (-2, -1)))

    def atomic_values(
        self,
        positions: ArrayLike,
        cell: ArrayLike | None,
        neighbors: Neighbors,
        *,
        fparam: ArrayLike | None = None,
        aparam: ArrayLike | None = None,
    ) -> Array:
        """[n, 3] or [n, 3, 3], differentiable to any order in the arguments and in the model.

        The values and their derivatives are NaN for the same reasons as `Potential.energy`. `check` says which.
        """
        inputs = arguments.for_traced(self.core, positions, cell, neighbors, fparam, aparam)
        return traced.atomic_values(traceable(self), inputs, completed(neighbors, *inputs[:2]))

    if not TYPE_CHECKING:  # a type checker would take any name for an attribute

        def __getattr__(self, name: str) -> Any:
            if not name.startswith("_") and name in vars(Potential):
                raise AttributeError(needs_energy(name, self))
            return object.__getattribute__(self, name)


def require_potential(action: str, model: Any, requirement: str = "model must be a Potential") -> Potential:
    """`model`, for an `action` that needs an energy. The `requirement` starts the error for any other argument."""
    if isinstance(model, TensorModel):
        raise ValueError(needs_energy(action, model))
    if not isinstance(model, Potential):
        raise TypeError(f"{requirement}, but was a {type(model).__name__}")
    return model


def _evaluation(atomic: np.ndarray) -> TensorEvaluation:
    return TensorEvaluation(atomic.sum(0), atomic)
