"""The structure, shapes and dtypes of a pytree, which decide whether compiled code takes it."""

from typing import Any, NamedTuple

import jax


class Signature(NamedTuple):
    structure: Any
    leaves: tuple[tuple[Any, Any, Any], ...]

    @classmethod
    def of(cls, tree: Any) -> "Signature":
        leaves, structure = jax.tree.flatten(tree)
        return cls(structure, tuple((leaf.shape, leaf.dtype, getattr(leaf, "sharding", None)) for leaf in leaves))

    def placeholders(self) -> Any:
        """The pytree, with a `ShapeDtypeStruct` for each array."""
        leaves = (jax.ShapeDtypeStruct(shape, dtype, sharding=sharding) for shape, dtype, sharding in self.leaves)
        return self.structure.unflatten(leaves)
