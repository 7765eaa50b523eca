"""Every difference between the supported versions of JAX."""

from jax.extend.core import JaxprEqn


def is_custom_vjp(equation: JaxprEqn) -> bool:
    """Whether `equation` calls a `jax.custom_vjp` function."""
    return _calls(equation, "custom_vjp", "CustomVJP")


def is_custom_jvp(equation: JaxprEqn) -> bool:
    """Whether `equation` calls a `jax.custom_jvp` function."""
    return _calls(equation, "custom_jvp", "CustomJVP")


def _calls(equation: JaxprEqn, primitive: str, hijax_class: str) -> bool:
    # With JAX_CUSTOM_VJP3 or JAX_CUSTOM_JVP3 the primitive is a generic one, and a parameter says what it does.
    parameters = (type(value).__name__ for value in equation.params.values())
    return equation.primitive.name.startswith(primitive) or any(name.startswith(hijax_class) for name in parameters)
