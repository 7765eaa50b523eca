import jax
import jax.numpy as jnp
import numpy as np

from gradlib import Table
from tests.ops.case import Call, Case, Diff, Held
from tests.tabulate.oracle import plain_deepmd

RADIAL_INFO, RADIAL_KNOTS = [-1, 1, 3, 1, 2, -1], np.array([-1, 0, 1, 3])
ANGULAR_INFO, ANGULAR_KNOTS = [-1, 1, 3, 2, 2, -1], np.array([-3, -1, 1, 3])


def radial(rows, x):
    return plain_deepmd(rows, RADIAL_KNOTS, x)


def angular(rows, x):
    return plain_deepmd(rows, ANGULAR_KNOTS, x)


def summed(weights, values):
    return jnp.einsum("...kc,...km->...cm", weights, values)


def tabulated(name, info, shapes, reference, **options):
    calls = [Call(Diff(3, 6), *info, *(Diff(n, *shape) for shape in shapes)) for n in (1, 0)]
    # Higher orders are slow to compile, and tests/tabulate checks them.
    return Case(f"tabulate.{name}", calls, dtypes=("float32",), order=1, reference=reference, **options)


def on_a_table(name, shapes, reference):
    return tabulated(name, [], shapes, reference, adapter=lambda op, t, *a: op(Table.from_deepmd(t, RADIAL_INFO), *a))


def fusion(name, info, shapes, reference):
    return tabulated(f"tabulate_fusion_{name}", [Held(info)], shapes, lambda rows, _, *args: reference(rows, *args))


def by_segment(t, x, weights):
    return jax.ops.segment_sum(weights[..., None] * radial(t, x)[:, None], np.arange(len(x)) * 2 % 3, 2)


CASES = [
    Case(
        "tabulate.segment_contract",
        [Call(Diff(3, 6), Diff(n), Diff(n, 2)) for n in (4, 0)],
        dtypes=("float32",),
        order=1,
        reference=by_segment,
        adapter=lambda op, t, x, w: op(Table.from_deepmd(t, RADIAL_INFO), x, w, jnp.arange(x.shape[0]) * 2 % 3, 2),
    ),
    on_a_table("lookup", [(2,)], radial),
    on_a_table("contract", [(2,), (2, 2)], lambda t, x, weights: summed(weights, radial(t, x))),
    fusion("se_a", RADIAL_INFO, [(2,), (2, 2)], lambda t, x, em: summed(em, radial(t, x))),
    fusion("se_atten", RADIAL_INFO, [(2,), (2, 2), (2, 1)], lambda t, x, em, z: summed(em, radial(t, x) * (1 + z))),
    fusion("se_t", ANGULAR_INFO, [(2,), (2, 1)], lambda t, x, em: summed(em, angular(t, x))[:, 0]),
    fusion("se_t_tebd", ANGULAR_INFO, [(2, 1), (2, 1)], lambda t, x, em: angular(t, x)),
    fusion("se_r", RADIAL_INFO, [(2,)], radial),
]
