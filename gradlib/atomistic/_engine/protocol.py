"""All that the engine asks of a model."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradlib.atomistic._neighbors.layout import Layout, ListSpec
from gradlib.atomistic._neighbors.slots import Slots
from gradlib.atomistic._runtime.forks import jax_can_run
from gradlib.atomistic._runtime.signature import Signature
from gradlib.atomistic.formats.kinds import SHAPES

# For each entry of a value, the number of its independent component. A polarisability is symmetric.
_COMPONENTS = {(): np.array(0), (3,): np.arange(3), (3, 3): np.array([[0, 5, 4], [5, 1, 3], [4, 3, 2]])}


class Sites(NamedTuple):
    """Some blocks of atoms with their neighbours. An atom's value depends on nothing else, apart from the model."""

    vectors: Array
    """[blocks, size, slots, 3], from each atom to its neighbours, in the model's dtype. Some are beyond the cutoff."""
    filled: Array
    """[blocks, size, slots], false for an empty slot."""
    pooled_types: Array | None
    types: Array
    fparam: Array | None
    aparam: Array | None
    is_atom: Array | None = None
    """[blocks, size], false for the empty places of a block."""

    def slots(self, layout: Layout) -> Slots:
        return Slots(*self[:3], layout.segments)


class HessianFactors(NamedTuple):
    """Each atom's Hessian in its neighbour vectors, as `left @ right.T` plus a 3 x 3 block for each slot."""

    left: Array
    """[size, slots, 3, rank]"""
    right: Array
    own: Array
    """[size, slots, 3, 3]"""


@dataclasses.dataclass(frozen=True, eq=False)
class Variant:
    """One way to evaluate a model on the host."""

    model: "LocalModel"
    by_type: Sequence["LocalModel"] = ()
    """Optional: for each type, a faster model that is right for blocks of that type."""

    def for_type(self, centre_type: int) -> "LocalModel":
        return self.by_type[centre_type] if self.by_type else self.model

    @functools.cached_property
    def signature(self) -> Signature:
        return Signature.of(self.for_type(0))


class LocalModel:
    """A pytree that gives each atom a value from the vectors to its neighbours.

    A subclass must define `type_map`, `dtype`, `list_spec` and `atomic_values`. The other members have defaults.
    """

    type_map: tuple[str, ...]

    @property
    def dtype(self) -> np.dtype:
        raise NotImplementedError

    @property
    def list_spec(self) -> ListSpec:
        raise NotImplementedError

    def atomic_values(self, layout: Layout, sites: Sites) -> Array:
        """[blocks, size, *value_shape], without the offsets."""
        raise NotImplementedError

    @property
    def kind(self) -> str:
        """What an atom's value is: "energy", "dipole" or "polarizability". Virials and Hessians need an energy."""
        return "energy"

    @property
    def value_shape(self) -> tuple[int, ...]:
        return SHAPES[self.kind]

    @property
    def valueless_types(self) -> tuple[bool, ...]:
        """By type: whether the value is always zero. The engine then skips such atoms. It may be empty."""
        return ()

    @property
    def causes_of_nan(self) -> str:
        """What the host functions say if a result is not finite."""
        return f"the model's weights hold NaN, or its values overflow {self.dtype}"

    def offset_terms(self, xp: Any = jnp) -> Any:
        """[terms, types, *value_shape]. Their sum is added to each atom's value, in float64 where that is possible."""
        return xp.zeros((1, len(self.type_map), *self.value_shape), self.dtype)

    def offsets(self, dtype: Any = np.float64, xp: Any = np) -> Any:
        return self.offset_terms(xp).astype(dtype).sum(0)

    def features(self, layout: Layout, sites: Sites) -> Array:
        """The descriptor: [blocks, size, features]."""
        raise NotImplementedError

    @property
    def feature_count(self) -> int:
        """Zero if the model has no descriptor."""
        return 0

    # Derivatives. A model overrides these only for speed.

    def pair_gradients(self, layout: Layout, sites: Sites) -> Sequence[Array]:
        """`atomic_values`, and the gradient of each in its atom's vectors: [blocks, size, slots, 3, *value_shape]."""
        values, backward = jax.vjp(lambda d: self.atomic_values(layout, sites._replace(vectors=d)), sites.vectors)
        number = _COMPONENTS[self.value_shape]
        units = ((number == i) / (number == i).sum() for i in range(number.max() + 1))
        gradients = [backward(jnp.zeros_like(values) + unit.astype(values.dtype))[0] for unit in units]
        return values, jnp.stack([gradients[i] for i in number.flat], -1).reshape(*sites.vectors.shape, *number.shape)

    def site_hessian(self, layout: Layout, sites: Sites) -> Callable[[Array], Array]:
        """For one block: the linear map from a change of its vectors [size, slots, 3] to that of `pair_gradients`."""
        return jax.linearize(
            lambda d: self.pair_gradients(layout, sites._replace(vectors=d[None]))[1][0], sites.vectors[0]
        )[1]

    @property
    def has_quick_site_hessian(self) -> bool:
        """Whether `site_hessian` beats JAX's own derivative along many directions. Its map must then be symmetric."""
        return False

    def hessian_factors(self, layout: Layout, sites: Sites) -> HessianFactors:
        """The matrix of `site_hessian`, for a model that `has_hessian_factors`."""
        raise NotImplementedError

    @property
    def has_hessian_factors(self) -> bool:
        return False

    # Variants: other ways to compute the same values, each for a range of distances.

    min_distance: Array | None = None
    """The shortest distance that the model covers, or None if it covers all."""
    extrapolation_warning = ""
    """If this is set, the model is also used below `min_distance`, and the host functions give this warning."""

    @property
    def has_noise(self) -> bool:
        """Whether some terms are rounded to a narrower type, which makes the values rough on a small scale."""
        return False

    def host_variants(self, order: int) -> Sequence[Variant]:
        """The variants for derivatives up to `order`, fastest first. The last one must take any structure."""
        return [Variant(self)]

    def traced_variants(self, order: int) -> Sequence[Self]:
        """The same for compiled code, where the result is NaN if the last one does not cover the atoms."""
        return [self]

    def prepared(self, order: int) -> Self:
        """The model with whatever its `traced_variants` need and only the host can compute."""
        return self

    def is_consistent(self) -> Any:
        """False if arrays that the model has derived from its weights no longer match those weights."""
        return True

    @property
    def runs_on_tables(self) -> bool:
        """If not, an atom takes much more memory, and blocks are smaller."""
        return False

    @property
    def takes_pooled_slots(self) -> bool:
        """Whether neighbours of all types may share one segment of slots."""
        return False

    @property
    def is_isotropic(self) -> bool:
        """Whether rotations and reflections leave the values unchanged. If so, symmetry saves work at third order."""
        return False

    # What the public `Potential` passes on.

    @property
    def ensemble_shape(self) -> tuple[int, ...]:
        """The leading axes that `stack` has added to every array."""
        return ()

    @property
    def parameters(self) -> Any:
        return None

    @property
    def functional_form(self) -> Hashable:
        """What tells two models apart if their parameters are equal."""
        return None

    def with_parameters(self, parameters: Any) -> Self:
        return self

    @property
    def input_counts(self) -> dict[str, int]:
        """The number of "fparam" and of "aparam" that the model takes."""
        return {"fparam": 0, "aparam": 0}

    @property
    def default_fparam(self) -> Array | None:
        return None

    def __getstate__(self) -> dict[str, Any]:
        """In NumPy arrays, since JAX's own would be unpickled as float32 wherever `jax_enable_x64` is off."""
        return vars(jax.device_get(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if jax_can_run():  # a forked worker that raised here would leave its caller waiting
            with jax.enable_x64(True):
                vars(self).update(vars(jax.device_put(self)))
