"""The checks that every op must pass. Nearly all of a case's go into one program, as compiling is what costs."""

import contextlib
import functools
import sys
from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import gradlib
from gradlib._core import compiling, linearity, rules, tangents, versions
from gradlib._core.tangents import is_inexact
from tests.ops.case import Diff, Held
from tests.quick import quick_jit

# Of the largest entry. The narrow types get a few roundings' worth: their epsilons are 1e-7 and 8e-3.
TOLERANCE = {"float64": 1e-10, "complex128": 1e-10, "float32": 1e-5, "bfloat16": 4e-2}


class Subject:
    """One call of an op, and its oracle, as functions of the call's arrays."""

    def __init__(self, case, function, call):
        self.case = case
        self.leaves, self.structure = jax.tree.flatten((call.args, call.kwargs))
        self.specs = [leaf for leaf in self.leaves if isinstance(leaf, Diff | Held)]
        self.function = functools.partial(case.adapter, function) if case.adapter else function
        self.floats = [i for i, s in enumerate(self.specs) if isinstance(s, Diff) or s.values.dtype.kind == "f"]
        self.moves = any(isinstance(spec, Diff) for spec in self.specs) and not case.backward_raises

    def draw(self, seed, dtype="float64"):
        rng, used = np.random.default_rng(seed), set()
        return [_draw(spec, rng, used, jnp.dtype(dtype)) for spec in self.specs]

    def ours(self, arrays):
        return self._call(self.function, arrays)

    def oracle(self, arrays):
        arrays = [jax.lax.stop_gradient(x) if isinstance(s, Held) else x for s, x in zip(self.specs, arrays)]
        if self.case.reference or not self.moves:
            return self._call(self.case.reference or self.function, arrays)
        with _bodies_only():
            return self.ours(arrays)

    def require_independent_oracle(self, arrays):
        """Comparing an op with itself would pass whatever its rule."""
        if not self.moves or self.case.reference:
            return
        # Ours goes first, so that a `jit` inside the op keeps the trace that has the rule.
        with_rule = jax.make_jaxpr(lambda arrays: self.ours(arrays))(arrays).jaxpr
        with _bodies_only() as plain_call:
            without = jax.make_jaxpr(lambda arrays: self.ours(arrays))(arrays).jaxpr
        advice = "so its case needs a `reference`"
        assert plain_call.called, f"the op does not go through `apply`, {advice}"
        assert _holds(with_rule, versions.is_custom_vjp) or _holds(with_rule, versions.is_custom_jvp), "no rule ran"
        assert not _holds(without, versions.is_custom_vjp), f"the op keeps a custom_vjp without `apply`, {advice}"

    def of_floats(self, f, arrays):
        """`f` as a function of the float arrays alone, and those arrays."""

        def partial(floats):
            given = dict(zip(self.floats, floats))
            return f([given.get(i, x) for i, x in enumerate(arrays)])

        return partial, [arrays[i] for i in self.floats]

    def first_order(self, f, arrays):
        if not self.floats or self.case.backward_raises:
            return {"value": f(arrays), "gradient": []}
        partial, floats = self.of_floats(f, arrays)
        value, pull = jax.vjp(partial, floats)
        return {"value": value, "gradient": pull([_cotangent(y) for y in value])[0]}

    def loss(self, f, arrays):
        """A scalar whose cotangent depends on the result, so that even a linear op has three derivatives."""
        partial, floats = self.of_floats(f, arrays)
        return lambda xs: sum(jnp.sum(jax.lax.sin(y)) for y in partial(xs) if is_inexact(y)), floats

    def _call(self, function, arrays):
        given = iter(arrays)
        leaves = [next(given) if isinstance(leaf, Diff | Held) else leaf for leaf in self.leaves]
        args, kwargs = self.structure.unflatten(leaves)
        return jax.tree.leaves(function(*args, **kwargs))


def check_case(case, function):
    """Runs every check that applies to `case`, and reports all that fail."""
    main, *variants = (Subject(case, function, call) for call in case.calls)
    x, other = main.draw(0), main.draw(1)
    main.require_independent_oracle(x)
    narrow = {dtype: main.draw(0, dtype) for dtype in case.dtypes if main.floats}
    rest = narrow, [variant.draw(0) for variant in variants]

    program = quick_jit(functools.partial(_program, main, variants))
    plain, pairs, lanes, in_dtype = jax.device_get(program(x, _stacked(x, other), *rest))
    plain_other = jax.device_get(program(other, _stacked(x, other), *rest)[0])

    failures = []
    for name, (got, want) in pairs.items():
        failures += _compare(name, got, want)
    failures += _compare("vmap", lanes, _stacked(plain, plain_other))
    with jax.debug_nans(True):
        eager = main.ours(x)
    assert all(isinstance(y, jax.Array) for y in eager), "an eager call on NumPy arrays must return JAX arrays"
    failures += _compare("eager against jit", eager, plain["value"])

    for dtype, (got, want) in in_dtype.items():
        # The draws are exact in every real dtype, so float64 is the truth for those.
        want = want or jax.tree.map(lambda y, like: y.astype(like.dtype), plain, got)
        failures += _compare(dtype, got, want, max(TOLERANCE[dtype], _tolerance(plain)))
        kept = {str(y.dtype) for y in got["value"] if is_inexact(y)} <= {dtype}
        if case.keeps_dtype and not kept:
            failures.append(f"{dtype}: the result has dtypes {[str(y.dtype) for y in got['value']]}")

    if x:
        mixed = [*x[:-1], other[-1]]
        plain_mixed = jax.device_get(program(mixed, _stacked(x, other), *rest)[0])
        failures += _check_shard_map(main, x, mixed, plain, plain_mixed)

    if case.backward_raises:
        loss, floats = main.loss(main.ours, x)
        with pytest.raises(case.backward_raises):
            jax.block_until_ready(jax.grad(loss)(floats))
    assert not failures, "\n".join([f"{case.op} fails:", *failures])


def check_strictly(case, function):
    """Traces every call under JAX's strict settings, with each rule checked for linearity. It compiles nothing."""
    # With JAX_CUSTOM_JVP3, JAX reports tracers that it holds itself for any tangent that has an effect.
    trips_over_itself = case.op == "debug.check_numerics" and jax.config.values.get("jax_custom_jvp3")
    for call in case.calls:
        subject = Subject(case, function, call)
        ours, floats = subject.of_floats(subject.ours, subject.draw(0))

        def in_every_mode(floats, ours=ours):
            if case.backward_raises or not floats:
                return ours(floats)
            value, pull = jax.vjp(ours, floats)
            gradient = pull([_pattern(y) for y in value])
            return gradient if case.is_hook else (gradient, jax.linearize(ours, floats)[1](floats))

        def with_check(body, _):
            return tangents.in_both_modes(body, functools.partial(linearity.is_transposable, case.op))

        with (
            jax.check_tracer_leaks(not trips_over_itself),
            jax.numpy_rank_promotion("raise"),
            mock.patch.object(rules, "in_both_modes", with_check),
            _traced_anew(),
        ):
            jax.make_jaxpr(in_every_mode)(floats)


def trace_with_a_sharded_batch(case, function):
    """JAX refuses a step that it cannot type under explicit mesh axes, and it does so while tracing."""
    main = Subject(case, function, case.calls[0])
    x = main.draw(0)
    for batch in _batches(x)[:1]:
        mesh, shardings = _sharded(x, batch)
        types = [jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding) for a, sharding in zip(x, shardings)]
        with jax.set_mesh(mesh):
            found = jax.eval_shape(functools.partial(main.first_order, main.ours), types)
        for i, gradient in zip(main.floats, found["gradient"]):
            assert gradient.sharding.spec == shardings[i].spec, f"the gradient of array {i} is not sharded as it is"


def check_with_a_sharded_batch(case, function):
    """Value and gradient are those on one device, with a batch or the lanes of a `vmap` along an explicit axis."""
    main = Subject(case, function, case.calls[0])
    x, other, failures = main.draw(0), main.draw(1), []
    first_order = functools.partial(main.first_order, main.ours)
    on_one_device = quick_jit(first_order)
    for batch in _batches(x):
        mesh, shardings = _sharded(x, batch)
        with jax.set_mesh(mesh):
            got = quick_jit(first_order)(jax.device_put(x, shardings))
        failures += _compare(f"arrays {batch} sharded", got, on_one_device(x))
    if x:
        mesh, shardings = _sharded(lanes := _stacked(x, other), range(len(x)))
        with jax.set_mesh(mesh):
            got = quick_jit(jax.vmap(first_order))(jax.device_put(lanes, shardings))
        failures += _compare("lanes sharded", got, _stacked(on_one_device(x), on_one_device(other)))
    assert not failures, "\n".join([f"{case.op} fails:", *failures])


def _batches(arrays):
    """Which arrays to shard: all that are as long as the last one, and then the first of those alone."""
    lengths = {i: len(a) for i, a in enumerate(arrays) if a.ndim and a.size}
    alike = [i for i in lengths if lengths[i] == lengths[max(lengths)]]
    return [alike, alike[:1]][: len(alike)]


def _sharded(arrays, batch):
    """A mesh of one explicit axis, and the shardings that lay the first axis of the arrays `batch` along it."""
    count = next(n for n in (2, 3, 1) if len(arrays[batch[0]]) % n == 0)
    mesh = Mesh(jax.devices()[:count], ["batch"], axis_types=(AxisType.Explicit,))
    specs = [["batch" if i in batch and axis == 0 else None for axis in range(a.ndim)] for i, a in enumerate(arrays)]
    return mesh, [NamedSharding(mesh, PartitionSpec(*spec)) for spec in specs]


def check_for_nan_on_the_way(case, function):
    """Runs both modes step by step, since `jax_debug_nans` sees only the results of compiled code."""
    main = Subject(case, function, case.calls[0])
    if main.moves:
        loss, floats = main.loss(main.ours, main.draw(0))
        with jax.debug_nans(True):
            _along(jax.grad(loss))(floats)


def _program(main, variants, x, lanes, narrow, variant_arrays):
    case = main.case
    plain = main.first_order(main.ours, x)
    pairs = {"order 1": (plain, main.first_order(main.oracle, x))}
    if main.moves and case.order > 1:
        pairs |= _higher_orders(main, x)
    if main.floats and not case.backward_raises:
        ours, floats = main.of_floats(main.ours, x)
        oracle, _ = main.of_floats(main.oracle, x)
        pairs["forward_mode"] = (
            _along(gradlib.forward_mode(ours) if case.is_hook else ours)(floats),
            _along(oracle)(floats),
        )
    for i, (variant, arrays) in enumerate(zip(variants, variant_arrays), 1):
        pairs[f"call {i}"] = variant.first_order(variant.ours, arrays), variant.first_order(variant.oracle, arrays)
    in_dtype = {
        dtype: (main.first_order(main.ours, xs), main.first_order(main.oracle, xs) if "complex" in dtype else None)
        for dtype, xs in narrow.items()
    }
    return plain, pairs, jax.vmap(lambda xs: main.first_order(main.ours, xs), axis_size=2)(lanes), in_dtype


def _higher_orders(main, x):
    """Derivatives of the gradient along one direction: ours in mixed modes, the oracle's in forward mode."""
    ours, floats = main.loss(main.ours, x)
    oracle, _ = main.loss(main.oracle, x)

    def reverse_over_reverse(xs):
        gradient, pull = jax.vjp(jax.grad(ours), xs)
        return gradient, pull([_pattern(g) for g in gradient])[0]

    (_, by_reverse), (by_forward, third) = _along(reverse_over_reverse)(floats)
    (_, want_second), (_, want_third) = _along(_along(jax.grad(oracle)))(floats)
    pairs = {"order 2, grad of grad": (by_reverse, want_second), "order 2, jvp of grad": (by_forward, want_second)}
    return pairs | ({"order 3": (third, want_third)} if main.case.order > 2 else {})


def _check_shard_map(main, x, mixed, plain, plain_mixed):
    """Two shards that differ in their last array. The others are replicated, so their gradients must add up."""
    last = len(x) - 1

    def shard(arrays):
        return [y[None] for y in main.ours([*arrays[:last], arrays[last][0]])]

    def sharded(arrays):
        mesh, specs = Mesh(jax.devices()[:2], "i"), [*[PartitionSpec()] * last, PartitionSpec("i")]
        results = jax.shard_map(shard, mesh=mesh, in_specs=(specs,), out_specs=PartitionSpec("i"))(arrays)
        return [y[lane] for lane in (0, 1) for y in results]

    got = quick_jit(functools.partial(main.first_order, sharded))([*x[:last], _stacked(x[last], mixed[last])])
    gradients = zip(main.floats, plain["gradient"], plain_mixed["gradient"])
    want = [_stacked(a, b) if i == last else a + b for i, a, b in gradients]
    return _compare("shard_map", got, {"value": plain["value"] + plain_mixed["value"], "gradient": want})


def _along(f):
    return lambda xs: jax.jvp(f, (xs,), ([_pattern(x) for x in xs],))


def _stacked(*trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def _cotangent(y):
    """Under explicit mesh axes it must be sharded as `y` is, so there it is made to depend on `y`."""
    on_a_mesh = is_inexact(y) and jax.sharding.get_abstract_mesh().explicit_axes
    return (y == y).astype(y.dtype) * _pattern(y) if on_a_mesh else _pattern(y)


def _pattern(like):
    """A fixed, uneven cotangent or direction, the same in every real dtype."""
    if not is_inexact(like):
        return np.zeros(like.shape, jax.dtypes.float0)
    real, imaginary = np.random.default_rng(like.size).choice(np.r_[-64:-15, 16:65] / 32, (2, *like.shape))
    return np.asarray(real + 1j * imaginary if jnp.iscomplexobj(like) else real).astype(like.dtype)


def _draw(spec, rng, used, dtype):
    if isinstance(spec, Held):
        return spec.values.astype(jnp.finfo(dtype).dtype) if spec.values.dtype.kind == "f" else spec.values
    values = spec.values
    if values is None:
        grid = np.unique(np.linspace(spec.low, spec.high, 257).astype(jnp.bfloat16).astype(np.float64))
        grid = grid[(grid > spec.low) & (grid < spec.high) & (grid != 0)]
        unused, size = np.setdiff1d(grid, list(used)), int(np.prod(spec.shape))
        values = rng.choice(unused, spec.shape, replace=False) if size <= len(unused) else rng.choice(grid, spec.shape)
        used.update(np.ravel(values))
    if dtype.kind == "c":
        values = values + 1j * rng.uniform(0.1, 0.9, spec.shape)
    return np.asarray(values).astype(dtype)


def _tolerance(tree):
    return max((TOLERANCE.get(str(leaf.dtype), 0) for leaf in jax.tree.leaves(tree)), default=0)


def _compare(name, got, want, tolerance=None):
    """What differs between two pytrees. NaN never agrees in a derivative, or two broken sides would pass."""
    if jax.tree.structure(got) != jax.tree.structure(want):
        return [f"{name}: got {jax.tree.structure(got)}, expected {jax.tree.structure(want)}"]
    failures = []
    for (path, a), b in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want)):
        a, b, where = np.asarray(a), np.asarray(b), name + jax.tree_util.keystr(path)
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            failures.append(f"{where}: got {a.dtype}{list(a.shape)}, expected {b.dtype}{list(b.shape)}")
        elif a.dtype != jax.dtypes.float0:
            relative = _tolerance(b) if tolerance is None or not is_inexact(b) else tolerance
            a, b = a.astype(np.complex128), b.astype(np.complex128)
            scale = np.abs(b[np.isfinite(b)]).max(initial=1.0)
            try:
                chex.assert_trees_all_close(a, b, rtol=0, atol=relative * scale)
                assert not np.isnan(b).any(), "both sides hold NaN"
            except AssertionError as error:
                failures.append(f"{where}: {error}")
    return failures


@contextlib.contextmanager
def _bodies_only():
    """Makes every op run its body with no rule attached, so that JAX differentiates it by itself."""
    plain_call = mock.Mock(side_effect=lambda body, *args, **rules: body.fun(*args))
    users = [m for name, m in list(sys.modules.items()) if name.startswith(("gradlib.", "tests.ops."))]
    users = [m for m in users if m is not rules and vars(m).get("apply") is rules.apply]
    try:
        for module in users:
            module.apply = plain_call
        with _traced_anew():
            yield plain_call
    finally:
        for module in users:
            module.apply = rules.apply


def _traced_anew():
    """Keeps the ops from reusing a trace, and from storing one that a test has tampered with."""
    return mock.patch.object(compiling, "_is_literal", lambda statics: False)


def _holds(jaxpr, wanted):
    return any(
        wanted(equation) or any(_holds(inner, wanted) for inner in jaxprs_in_params(equation.params))
        for equation in jaxpr.eqns
    )
