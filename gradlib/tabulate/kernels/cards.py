"""What the GPU kernels must know about the card that they are compiled for."""

import contextlib
import contextvars
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from gradlib._core.versions import first_jax_with_mosaic

# None picks the kernels only on these. Add a capability once such a card has passed `pytest -m gpu`.
_DEFAULT_CAPABILITIES = {(9, 0)}


class Card(NamedTuple):
    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int
    """The most shared memory that one block may have."""
    registers: int = 65536
    """Of one block. JAX does not report this number, which is the same on every card since capability 6.0."""

    @property
    def is_default(self) -> bool:
        """Whether the kernels run here without being named."""
        return self.capability in _DEFAULT_CAPABILITIES and self.obstacle is None

    @property
    def obstacle(self) -> str | None:
        """Why the kernels cannot be compiled for this card, if they cannot."""
        name, first = "{}.{}".format(*self.capability), first_jax_with_mosaic(self.capability)
        if first is None:
            return f"needs a card of compute capability 8.0 or more, but this one has {name}"
        if jax.__version_info__ < first:
            needed = ".".join(map(str, first))
            return f"needs JAX {needed} or newer for a card of compute capability {name}, but JAX is {jax.__version__}"
        return None


_WITHOUT_A_CARD = Card((9, 0), 132, 227 * 1024)  # an H100, which Mosaic GPU also assumes when it sees no card
_assumed: contextvars.ContextVar[Card | None] = contextvars.ContextVar("assumed_card", default=None)


def default_device() -> Any:
    device = jax.default_device.value
    return jax.local_devices(backend=device)[0] if device is None or isinstance(device, str) else device


def card_of(device: Any) -> Card | None:
    """None unless `device` is a CUDA card. An AMD card has a capability such as gfx942."""
    if found := re.fullmatch(r"(\d+)\.(\d+)", getattr(device, "compute_capability", "")):
        return Card((int(found[1]), int(found[2])), device.core_count, device.shared_memory_per_block_optin)
    return None


def target_card() -> Card:
    """The card that kernels are now planned for."""
    return _assumed.get() or card_of(default_device()) or _WITHOUT_A_CARD


@contextlib.contextmanager
def assuming(card: Card) -> Iterator[None]:
    """Plans the kernels for `card`, in this thread."""
    token = _assumed.set(card)
    try:
        yield
    finally:
        _assumed.reset(token)
