"""The `learning_rate` section: the rate at each step."""

import dataclasses
import math

from gradlib.atomistic._training.trainer.sections import choice, is_given, number, section
from gradlib.atomistic.formats.dp.typed_nodes import Node

_COMMON = {"type": "exp", "start_lr": 1e-3, "warmup_start_factor": 0}
_COMMON |= dict.fromkeys(("stop_lr", "stop_lr_ratio", "warmup_steps", "warmup_ratio"))
_BY_TYPE: dict[str, dict[str, object]] = {
    "exp": {"decay_steps": 5000, "decay_rate": None, "smooth": False},
    "cosine": {},
    "wsd": {"decay_phase_ratio": 0.1, "decay_type": "inverse_linear"},
}


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A linear rise to `start`, a plateau, and a decay to `stop`."""

    start: float
    stop: float
    warmup_steps: int
    warmup_factor: float
    plateau_steps: int
    decay_steps: int
    shape: str
    stair: int = 1
    """The steps for which an exponential decay keeps one rate."""
    factor: float = 1.0
    """What each step of such a decay multiplies the rate by, on average."""

    def __call__(self, step: int) -> float:
        if step < self.warmup_steps:
            return self.start * (self.warmup_factor + (1 - self.warmup_factor) * step / self.warmup_steps)
        step = max(0, step - self.warmup_steps - self.plateau_steps)
        if self.shape == "exp":
            return max(self.stop, self.start * self.factor ** (step - step % self.stair))
        done = min(1, step / max(1, self.decay_steps))
        if self.shape == "inverse_linear":
            return 1 / (done / self.stop + (1 - done) / self.start)
        left = 1 - done if self.shape == "linear" else (1 + math.cos(math.pi * done)) / 2
        return self.stop + (self.start - self.stop) * left


def checked_schedule(node: Node, steps: int) -> Schedule:
    """For a run of so many `steps`. Devices share one batch, so `scale_by_worker` has nothing to scale."""
    kind = choice(node, "type", *_BY_TYPE)
    node = section(node, _COMMON | _BY_TYPE[kind], ignored="scale_by_worker")
    start, has_rate = number(node, "start_lr"), is_given(node, "decay_rate")
    if is_given(node, "stop_lr_ratio", instead_of="stop_lr"):
        stop = start * number(node, "stop_lr_ratio", zero=kind != "wsd")
    else:
        stop = number(node, "stop_lr", zero=kind != "wsd") if is_given(node, "stop_lr") else 1e-8 * (not has_rate)
    if is_given(node, "warmup_ratio", instead_of="warmup_steps" if node.get("warmup_steps", 0) else None):
        warmup = int(number(node, "warmup_ratio", zero=True, most=1) * steps)
    else:
        warmup = node.integer("warmup_steps", 0)
    if warmup and warmup >= steps:
        raise ValueError(f"{node.name('warmup_steps')} must be below the run's {steps} steps, but was {warmup}")
    left = steps - warmup
    plain = Schedule(start, stop, warmup, number(node, "warmup_start_factor", zero=True), 0, left, kind)
    if kind == "wsd":
        decay = max(1, min(int(number(node, "decay_phase_ratio", most=1) * steps), left))
        shape = choice(node, "decay_type", "inverse_linear", "cosine", "linear")
        return dataclasses.replace(plain, plateau_steps=left - decay, decay_steps=decay, shape=shape)
    if kind == "cosine":
        return plain
    stair = node.integer("decay_steps", minimum=1)
    if has_rate:
        factor = number(node, "decay_rate", most=1) ** (1 / stair)
    else:
        factor = (max(stop, 1e-10) / start) ** (1 / max(1, left))
        if stair >= left:  # the rate would never fall, so DeePMD-kit shortens the stairs like this
            stair = 100 if left >= 1010 else left // 100 + 1
    return dataclasses.replace(plain, stair=1 if node.flag("smooth") else stair, factor=factor)
