"""The `learning_rate` section: the rate at each step."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import optax

from gradlib.atomistic._training.section import Section


class Schedule(NamedTuple):
    start: float
    """The rate after the warm-up, before it decays."""
    rate: Callable[[int], float]


def checked_schedule(section: Section, steps: int) -> Schedule:
    """The schedule for a run of so many `steps`."""
    kind, start = section.choice("type", "exp", "cosine", "wsd"), section.positive("start_lr", 1e-3)
    section.pass_over("scale_by_worker")  # all devices share one batch, so there is nothing to scale
    if section.has("stop_lr_ratio", instead_of="stop_lr"):
        stop = start * section.positive("stop_lr_ratio", or_zero=kind != "wsd")
    else:
        stop = section.positive("stop_lr", 0 if section.has("decay_rate") else 1e-8, or_zero=kind != "wsd")
    warmup = section.integer("warmup_steps", 0)
    if section.has("warmup_ratio", instead_of="warmup_steps" if warmup else ""):
        warmup = int(section.positive("warmup_ratio", or_zero=True, most=1) * steps)
    if warmup and warmup >= steps:
        raise ValueError(f"{section.name('warmup_steps')} must be below the run's {steps} steps, but was {warmup}")
    rise = optax.linear_schedule(start * section.positive("warmup_start_factor", 0, or_zero=True), start, warmup or 1)

    length, plateau = max(1, steps - warmup), 0
    if kind == "wsd":
        plateau = max(0, length - max(1, int(section.positive("decay_phase_ratio", 0.1, most=1) * steps)))
        kind, length = section.choice("decay_type", "inverse_linear", "cosine", "linear"), length - plateau
    decays = {
        "cosine": optax.cosine_decay_schedule(start, length, stop / start),
        "linear": optax.linear_schedule(start, stop, length),
        "inverse_linear": lambda step: 1 / optax.linear_schedule(1 / start, 1 / stop, length)(step),
    }
    decay = _exponential(section, start, stop, length) if kind == "exp" else decays[kind]
    whole = jax.jit(optax.join_schedules([rise, optax.constant_schedule(start), decay], [warmup, warmup + plateau]))
    return Schedule(start, lambda step: float(whole(step)))


def _exponential(section: Section, start: float, stop: float, length: int) -> optax.Schedule:
    stair = section.integer("decay_steps", 5000, minimum=1)
    if section.has("decay_rate"):
        factor = section.positive("decay_rate", most=1)
    else:
        if stair >= length:  # the rate would never fall, so DeePMD-kit shortens the stairs like this
            stair = 100 if length >= 1010 else length // 100 + 1
        factor = (max(stop, 1e-10) / start) ** (stair / length)
    decay = optax.exponential_decay(start, stair, factor, staircase=not section.flag("smooth", False))
    return lambda step: jax.numpy.maximum(decay(step), stop)
