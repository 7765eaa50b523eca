"""`custom_op`: an op of the user's own, and the checks that gradlib's ops leave to the tests."""

import contextvars
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax

from gradlib._core.arguments import is_traced, static
from gradlib._core.linearity import is_transposable
from gradlib._core.rules import Rule, apply
from gradlib._core.tangents import inexact_leaves


def custom_op(
    body: Callable[..., Any],
    *,
    backward: Rule,
    forward: Rule | None = None,
    static_argnames: str | Sequence[str] = (),
) -> Callable[..., Any]:
    """A function with the value of `body` and the derivatives of `backward`, in both modes and at every order.

    Its tangent is the transposed backward rule. A rule that JAX cannot transpose, because `g` goes through a callback
    or a `while_loop`, serves reverse mode only. All three functions may call other ops. They may close over static
    values, but every traced array must be an argument.

    >>> import gradlib, jax, jax.numpy as jnp
    >>> softplus = gradlib.custom_op(
    ...     lambda x, beta=1: jnp.logaddexp(beta * x, 0) / beta,
    ...     forward=lambda out, x, beta: x,
    ...     backward=lambda x, g, beta: (g * jax.nn.sigmoid(beta * x),),
    ...     static_argnames="beta",
    ... )
    >>> jax.jacfwd(jax.grad(softplus))(0.0, beta=2).item()
    0.5

    Args:
        body: takes and returns arrays, or pytrees of them. It may be a `jax.custom_vjp` with no rules yet.
        backward: `backward(saved, g)` returns a tuple with a gradient for each argument that is not static. One may be
            None for zero, and may be left broadcast. The rule must be linear in `g`.
        forward: `forward(out, *args)` returns what `backward` needs. Without it, `saved` is None.
        static_argnames: the parameters of `body` that are Python values, such as an axis or a mode. All three functions
            receive them by keyword, with the defaults of `body`.

    Raises:
        TypeError: when the op is called, if a static argument is traced, or a function closes over a traced array.
        ValueError: when the op is differentiated, if `backward` is not linear in `g`, or its gradients do not fit. In
            forward mode, also if it cannot be transposed.
    """
    for role, function in {"body": body, "backward": backward, "forward": forward or body}.items():
        if not callable(function):
            raise TypeError(f"{role} must be a function, but was a {type(function).__name__}")
    plain = body.fun if isinstance(body, jax.custom_vjp) else body
    name, statics = getattr(plain, "__name__", "the op"), _StaticArguments(plain, static_argnames)

    @functools.wraps(plain, updated=())
    def op(*args: Any, **kwargs: Any) -> Any:
        arrays, fixed = statics.split(args, kwargs)
        own_body = functools.partial(statics.call, plain, fixed)
        own_forward = None if forward is None else functools.partial(forward, **fixed)
        own_backward = functools.partial(backward, **fixed)
        if not is_traced(arrays) and not is_traced(out := own_body(*arrays)):
            return out
        _refuse_traced_closures(name, own_body, own_forward, own_backward, arrays)
        return apply(
            jax.custom_vjp(lambda *arrays: own_body(*arrays)),  # its rules depend on the arguments' types
            *arrays,
            forward=own_forward,
            backward=own_backward,
            check=functools.partial(is_transposable, name),
            overrules_body=True,
        )

    return op


class _StaticArguments:
    """The static parameters of a body. A caller may pass them by keyword or by position, as with `jax.jit`."""

    def __init__(self, body: Callable[..., Any], names: str | Sequence[str]) -> None:
        self.names = (names,) if isinstance(names, str) else tuple(names)
        parameters = list(inspect.signature(body).parameters.values()) if self.names else []
        by_keyword = [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        for name in self.names:
            if name not in by_keyword and not (takes_any and isinstance(name, str)):
                raise ValueError(
                    f"static_argnames must be among the parameters of body, {by_keyword}, but held {name!r}"
                )
        own = {i: p for i, p in enumerate(parameters) if p.name in self.names}
        self.positions = {i: p.name for i, p in own.items() if p.kind is p.POSITIONAL_OR_KEYWORD}
        self.defaults = {p.name: p.default for p in own.values() if p.default is not p.empty}

    def split(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The arrays of a call, and its static arguments by name."""
        by_position = {name: args[i] for i, name in self.positions.items() if i < len(args)}
        for name in kwargs:
            if name not in self.names:
                raise TypeError(f"{name} must be passed by position if it is an array, or else be in static_argnames")
            if name in by_position:
                raise TypeError(f"{name} must be passed once, but came by position and by keyword")
        fixed = {name: static(name, value) for name, value in (self.defaults | by_position | kwargs).items()}
        return [arg for i, arg in enumerate(args) if i not in self.positions], fixed

    def call(self, body: Callable[..., Any], fixed: dict[str, Any], *arrays: Any) -> Any:
        """Calls `body`. A static parameter that stands before an array can only be passed by position."""
        args, kwargs = list(arrays), dict(fixed)
        for position, name in self.positions.items():
            if position < len(args):
                args.insert(position, kwargs.pop(name))
        return body(*args, **kwargs)


_IS_LOOKING = contextvars.ContextVar("is looking for closures", default=False)


def _refuse_traced_closures(name: str, body: Rule, forward: Rule | None, backward: Rule, arrays: list[Any]) -> None:
    """An array that is no argument would get no gradient from `backward`, or JAX would report a leaked tracer."""
    if _IS_LOOKING.get():  # a rule may call its own op, so only the outermost op looks
        return
    culprits = []

    def result_types(role: str, function: Rule, *args: Any) -> Any:
        traced, types = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*args)
        if is_traced(traced.consts):
            culprits.append(role)
        return types

    token = _IS_LOOKING.set(True)
    try:
        out = result_types("body", body, *arrays)
        saved = None if forward is None else result_types("forward rule", forward, out, *arrays)
        results, complete = inexact_leaves(out)
        result_types("backward rule", lambda saved, g: backward(saved, complete(g)), saved, results)
    except Exception:  # it needs concrete values, or it is faulty, which shows where it is really used
        pass
    finally:
        _IS_LOOKING.reset(token)
    if culprits:
        raise TypeError(
            f"the {culprits[0]} of {name} must not close over a traced array, but did. Pass that array as an argument "
            "of the op, save it in forward if backward needs it, and return its gradient or None from backward"
        )
