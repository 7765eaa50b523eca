"""`pair_gradients` as a primitive, which runs fused descriptors on a GPU. Those compute only forces.

The primitive's rules for derivatives and for `vmap` use the plain `pair_gradients`, so higher orders are right too.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import mlir

from gradlib._core.implementations import Implementation, chosen_implementation, use_implementation
from gradlib._core.rules import vary_alike
from gradlib._core.tangents import stand_for
from gradlib.atomistic._engine.protocol import Sites
from gradlib.atomistic._model.fused_check import kernels_work
from gradlib.atomistic._model.model import Model
from gradlib.atomistic._model.network import Networks
from gradlib.atomistic._model.reduced_layer import ReducedLayer
from gradlib.atomistic._model.site_energy import pair_gradients
from gradlib.atomistic._neighbors.layout import Layout
from gradlib.atomistic._neighbors.slots import spans
from gradlib.atomistic._runtime.tracing import broadcasting
from gradlib.atomistic._runtime.tuning import tuning
from gradlib.tabulate.kernels import dispatch


def on_best_kernels(model: Model, layout: Layout, sites: Sites) -> Sequence[Array]:
    """`pair_gradients`, by the fastest way that the device has."""
    if not tuning().fuses_descriptors or not fusable(model, layout):
        return pair_gradients(model, layout, sites)
    leaves, structure = jax.tree.flatten(vary_alike((model, sites)))
    return _gradients_p.bind(*leaves, structure=structure, layout=layout, implementation=chosen_implementation())


def fusable(model: Model, layout: Layout) -> list[int]:
    """The numbers of the parts that have fused kernels."""
    first = model.fitting.networks.layers[0]
    if first.skip or isinstance(first, ReducedLayer):  # these need the features in their usual order
        return []
    return [i for i, part in enumerate(model.parts) if part.fused_order is not None and any(layout.widths[i])]


@broadcasting
def fused_gradients(model: Model, layout: Layout, sites: Sites, fused: Sequence[int]) -> Sequence[Array]:
    """`pair_gradients`, with the parts numbered in `fused` on their kernels."""
    first, *others = model.fitting.networks.layers
    order = np.arange(first.w.shape[1], dtype=np.int32)
    for i, span in enumerate(spans([part.size for part in model.parts])):
        if i in fused:
            order[span] = order[span][model.parts[i].fused_order]
    first = dataclasses.replace(first, w=first.w[:, order]) if fused else first
    fitting = dataclasses.replace(model.fitting, networks=Networks((first, *others)))
    return pair_gradients(dataclasses.replace(model, fitting=fitting), layout, sites, fused)


def _of_leaves(
    *leaves: Any, structure: Any, layout: Layout, implementation: Implementation | None, fused: Sequence[int] = ()
) -> list[Array]:
    model, sites = jax.tree.unflatten(structure, leaves)
    with use_implementation(chosen_implementation(implementation)):  # rules are traced after the user's block has ended
        return list(fused_gradients(model, layout, sites, fused))


def _types(*leaves: Any, structure: Any, **_: Any) -> list[Any]:
    sites = jax.tree.unflatten(structure, leaves)[1]
    return [sites.types.update(dtype=sites.vectors.dtype), sites.vectors]


def _lower(platform: str, ctx: Any, *values: Any, **params: Any) -> Any:
    model = jax.tree.unflatten(params["structure"], ctx.avals_in)[0]
    may_fuse = dispatch.may_use_gpu_kernels(chosen_implementation(params["implementation"]), platform, ctx)
    fused = [i for i in fusable(model, params["layout"]) if may_fuse and kernels_work(model.parts[i])]
    return dispatch.lower_plainly(functools.partial(_of_leaves, **params, fused=fused), ctx, values)


_gradients_p = Primitive("pair_gradients")
stand_for(_gradients_p, _of_leaves)
_gradients_p.def_abstract_eval(_types)
mlir.register_lowering(_gradients_p, functools.partial(_lower, "other"))
mlir.register_lowering(_gradients_p, functools.partial(_lower, "cuda"), platform="cuda")
