"""The fitting net of a dipole or a polarisability. Its outputs weigh the directions that the descriptor has."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradlib.atomistic._model.fitting_net import Fitting
from gradlib.atomistic._runtime.tracing import STATIC, pytree


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class TensorFitting(Fitting):
    """Take an atom's directions V [M, 3] and the net's outputs f. Its dipole is `f V`.

    Its polarisability is `scale * (Vᵀ S V + shift * I)`, where S is `diag(f)` or the symmetric part of f [M, M].
    The shift of each type is the sum of `biases`. For a dipole it is zero.
    """

    output_bias: Array
    """[types, outputs], DeePMD-kit's `bias_atom_e`, which is added to f."""
    scale: Array
    """[types]"""
    kind: str = dataclasses.field(metadata=STATIC)
    fit_diag: bool = dataclasses.field(metadata=STATIC)
    shift_diag: bool = dataclasses.field(metadata=STATIC)

    def tensors(self, outputs: Array, directions: Array, centres: Array) -> Array:
        """[..., 3] or [..., 3, 3], without the shifts. `directions` are the transposes of V: [..., 3, M]."""
        bias, scale = jax.lax.stop_gradient((self.output_bias, self.scale))
        scale = jnp.where(np.array(self.atom_exclude_types), 0, scale)
        f = (outputs + bias[centres]) * scale[centres][..., None]
        if self.kind == "dipole":
            return (directions * f[..., None, :]).sum(-1)
        if self.fit_diag:
            weighted = directions * f[..., None, :]
        else:
            weighted = jnp.matmul(directions, f.reshape(*centres.shape, -1, directions.shape[-1]), precision="highest")
        products = (weighted[..., :, None, :] * directions[..., None, :, :]).sum(-1)
        return (products + products.swapaxes(-1, -2)) / 2

    @property
    def has_last_bias(self) -> bool:
        return False

    def offset_terms(self, xp: Any = jnp) -> Any:
        """[terms, types, 3] or [terms, types, 3, 3]"""
        scale = jax.lax.stop_gradient(self.scale) if xp is jnp else np.asarray(self.scale)
        shifts = (super().offset_terms(xp) * scale[None])[..., None]
        if self.kind == "dipole":
            return xp.zeros((*shifts.shape[:2], 3), shifts.dtype)
        return xp.where(np.eye(3, dtype=bool)[None, None], shifts[..., None], 0)
