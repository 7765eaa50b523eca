"""Ways to run `f(x, i)`, where `i` counts the steps of a loop, and how many times each one runs it."""

import jax
import jax.numpy as jnp
from jax import checkpoint, grad, jit

import gradlib


def once(f):
    return lambda x: f(x, jnp.int32(0))


def scan(f):
    return lambda x: jax.lax.scan(lambda x, i: (f(x, i), None), x, jnp.arange(3))[0]


def while_loop(f):
    return lambda x: jax.lax.while_loop(lambda s: s[1] < 3, lambda s: (f(*s), s[1] + 1), (x, 0))[0]


def cond(f):
    return lambda x: jax.lax.cond(x > 0, once(f), lambda x: x, x)


NESTINGS = {
    "eager": (once, 1),
    "jit": (lambda f: jit(once(f)), 1),
    "grad": (lambda f: grad(once(f)), 1),
    "jit of grad": (lambda f: jit(grad(once(f))), 1),
    "grad of jit": (lambda f: grad(jit(once(f))), 1),
    "grad of grad": (lambda f: jit(grad(grad(once(f)))), 1),
    "hessian": (lambda f: jit(jax.hessian(once(f))), 1),
    "forward_mode": (lambda f: jit(jax.jacfwd(gradlib.forward_mode(once(f)))), 1),
    "hvp": (lambda f: jit(lambda x: gradlib.hvp(once(f), x, 1.0)), 1),
    "grad of checkpoint": (lambda f: grad(checkpoint(once(f))), 1),
    "grad of grad of nested checkpoints": (lambda f: jit(grad(grad(checkpoint(checkpoint(once(f)))))), 1),
    "grad of checkpoint of jit": (lambda f: jit(grad(checkpoint(jit(once(f))))), 1),
    "grad of cond": (lambda f: jit(grad(cond(f))), 1),
    "scan": (scan, 3),
    "grad of scan": (lambda f: jit(grad(scan(f))), 3),
    "grad of grad of scan": (lambda f: jit(grad(grad(scan(f)))), 3),
    "grad of scan of checkpoint": (lambda f: jit(grad(scan(checkpoint(f)))), 3),
    "grad of checkpoint of scan": (lambda f: jit(grad(checkpoint(scan(f)))), 3),
    "scan of grad": (lambda f: scan(grad(f)), 3),
    "while_loop": (while_loop, 3),
}
