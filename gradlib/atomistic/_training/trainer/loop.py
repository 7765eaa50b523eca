"""The loop over the training steps, which also writes the learning curve and the checkpoints."""

import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from gradlib.atomistic._api.loading import AnyModel
from gradlib.atomistic._training.padding import Padding
from gradlib.atomistic._training.trainer import checkpoints, knots
from gradlib.atomistic._training.trainer.checkpoints import Checkpoint
from gradlib.atomistic._training.trainer.curve import LearningCurve
from gradlib.atomistic._training.trainer.gradients import Gradients
from gradlib.atomistic._training.trainer.loss import LossSums
from gradlib.atomistic._training.trainer.schedule import Schedule
from gradlib.atomistic._training.trainer.systems import Systems
from gradlib.atomistic._training.trainer.training_input import TrainingInput

_BATCHES, _VALIDATION, _ROWS = range(3)  # each of these gets its own stream of random numbers


class TrainingLoop:
    """Each step depends only on the input and on the last checkpoint, so a restart repeats it exactly."""

    def __init__(
        self,
        options: TrainingInput,
        start: Checkpoint,
        trainable: Any,
        data: tuple[Systems, Systems | None],
        padding: Padding,
        gradients: Gradients,
    ) -> None:
        self._options, self._start, self._padding, self._gradients = options, start, padding, gradients
        (self._training, self._validation), self._seed = data, start.provenance["batch_seed"]
        self._model, self._last_checkpoint = start.model, Path()
        state = options.optimizer.init(start.model.parameters)
        mu, nu = start.moments
        state = optax.tree_utils.tree_set(state, count=np.int32(start.step), mu=mu, nu=nu)
        # These must be copies, because each step overwrites its arguments.
        self._parameters, self._state = gradients.placed(jax.tree.map(np.array, (start.model.parameters, state)))
        self._placed_model = gradients.placed(knots.unchecked(start.model))
        self._update = jax.jit(functools.partial(_update, options.optimizer, trainable), donate_argnums=(0, 1))

    def until(
        self, last: int, schedule: Schedule, progress: Callable[[int, int], None], report: Callable[[Any], None]
    ) -> AnyModel:
        """The model after `last` steps."""
        first, disp_freq, save_freq = self._start.step, self._options.disp_freq, self._options.save_freq or last + 1
        curve = LearningCurve(self._options.curve_path, self._options.loss, self._validation is not None, first)
        batches = itertools.islice(self._training.batches(self._seed, _BATCHES), first, None)
        for step, frames in zip(range(first, last + 1), batches):
            progress(step, last)
            rate = schedule.rate(step)
            prefactors = self._options.loss.prefactors(rate / schedule.start)
            if step > first and step % knots.STEPS_BETWEEN_CHECKS == 0:
                self._model = knots.refreshed(self._present_model())
                self._placed_model = self._gradients.placed(knots.unchecked(self._model))
            if step == first:
                self._save(step)
            sums, gradient = self._loss_and_gradient(step, prefactors, frames)
            if step % disp_freq == 0 or step == last:
                row = curve.add(step, rate, [*self._validation_sums(step, prefactors), sums])
                if self._options.disp_training:
                    report(row)
            self._require_finite("loss", np.isfinite(sums.loss), step, frames)
            if step > first and (step % save_freq == 0 or step == last):  # the loss was finite
                self._save(step)
                curve.draw(unless_recent=True)
            if step < last:
                factors = np.array([rate, 1 / len(frames)], self._model.dtype)
                updated = self._update(self._parameters, self._state, gradient, factors)
                self._parameters, self._state, is_finite = updated
                self._require_finite("loss's gradient", is_finite, step, frames)
        curve.draw()
        return self._present_model()

    def _loss_and_gradient(self, step: int, prefactors: np.ndarray, frames: Sequence[int]) -> tuple[LossSums, Any]:
        seed = self._seed, _ROWS, step
        sums, gradient = self._gradients(self._parameters, self._placed_model, prefactors, frames, seed)
        return jax.device_get(sums), gradient

    def _validation_sums(self, step: int, prefactors: np.ndarray) -> list[LossSums]:
        if self._validation is None:
            return []
        batches = itertools.islice(self._validation.batches(self._seed, _VALIDATION, step), self._options.numb_btch)
        frames = [len(self._training.frames) + number for batch in batches for number in batch]
        return [self._loss_and_gradient(step, prefactors, frames)[0]]

    def _present_model(self) -> AnyModel:
        return self._model.with_parameters(jax.tree.map(np.array, self._parameters))

    def _save(self, step: int) -> None:
        moments = optax.tree_utils.tree_get(self._state, "mu"), optax.tree_utils.tree_get(self._state, "nu")
        present = self._start._replace(step=step, model=self._present_model(), moments=jax.tree.map(np.array, moments))
        self._last_checkpoint = checkpoints.write(self._options.checkpoint_prefix, present, self._options.max_ckpt_keep)

    def _require_finite(self, what: str, is_finite: Any, step: int, frames: Sequence[int]) -> None:
        if not is_finite:
            origins = "; ".join(self._padding.frames[number].origin for number in sorted(set(frames)))
            raise ValueError(
                f"the {what} is NaN or infinite at step {step}, on {origins}. Check those frames, or lower "
                f"learning_rate.start_lr. The last good checkpoint is {self._last_checkpoint}"
            )


def _update(optimizer: Any, trainable: Any, parameters: Any, state: Any, gradient: Any, factors: Array) -> Any:
    """The new parameters and state, and whether they are finite. `factors` are the rate and 1 / the batch size."""

    def times(factor: Array, tree: Any) -> Any:
        return jax.tree.map(lambda array, is_trainable: factor * is_trainable * array, tree, trainable)

    changes, state = optimizer.update(times(factors[1], gradient), state, parameters)
    squares = optax.tree_utils.tree_sum(optax.tree_utils.tree_get(state, "nu"))
    return optax.apply_updates(parameters, times(-factors[0], changes)), state, jnp.isfinite(squares)
