"""What `implementation=None` means: the choice of a `with` block, or else that of the environment."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeVar, get_args

import jax

from gradlib._core.arguments import one_of

T = TypeVar("T")
Implementation = Literal["xla", "pallas_gpu", "pallas_tpu"]
_NAMES = (None, *get_args(Implementation))

# This value is part of the key of JAX's caches. It is `(name,)` inside a block, as the name may be None.
_of_block = jax.make_user_context(None)


def use_implementation(implementation: Implementation | None) -> contextlib.AbstractContextManager[None]:
    """Sets, for a `with` block, which backend evaluates tables wherever no `implementation` is named.

    That covers the ops, potentials and the trainer. A jitted function that was called before is compiled again for the
    new choice. Blocks nest, and apply to their own thread only, like JAX's settings. Outside all blocks, the
    environment variable `GRADLIB_IMPLEMENTATION` decides.

    Args:
        implementation: `"xla"`, `"pallas_gpu"` or `"pallas_tpu"`, which runs or raises. None leaves the choice to
            gradlib, whatever the environment says.

    Examples:
        >>> import gradlib
        >>> with gradlib.use_implementation("xla"):
        ...     print(gradlib.tabulate.default_implementation())
        xla
    """
    return _block(one_of("implementation", implementation, _NAMES))


def chosen_implementation(named: Any = None) -> Implementation | None:
    """The backend that is `named`, or else the one that the user has set. None leaves the choice to gradlib."""
    if one_of("implementation", named, _NAMES) is not None:
        return named
    if _of_block.value is not None:
        return _of_block.value[0]
    value: Any = os.environ.get("GRADLIB_IMPLEMENTATION")
    return one_of("GRADLIB_IMPLEMENTATION", value, _NAMES[1:]) if value else None


@contextlib.contextmanager
def _block(implementation: Implementation | None) -> Iterator[None]:
    is_in_force = implementation == chosen_implementation()  # then nothing needs to be compiled again
    with contextlib.nullcontext() if is_in_force else _of_block((implementation,)):
        yield


def keeping_implementation(rule: Callable[..., T]) -> Callable[..., T]:
    """`rule` under the present choice. JAX may trace a derivative's rule after the user's block has ended."""
    implementation = chosen_implementation()

    def kept(*arguments: Any) -> T:
        with use_implementation(implementation):
            return rule(*arguments)

    return kept
