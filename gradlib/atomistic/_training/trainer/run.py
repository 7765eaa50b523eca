"""One run: its loop over the steps, and the files that it keeps."""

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

from gradlib.atomistic._api.potential import Potential
from gradlib.atomistic._training.padding import Padding
from gradlib.atomistic._training.trainer import checkpoints, knots
from gradlib.atomistic._training.trainer.checkpoints import Checkpoint
from gradlib.atomistic._training.trainer.curve import Curve
from gradlib.atomistic._training.trainer.gradients import Gradients
from gradlib.atomistic._training.trainer.loss import Tally
from gradlib.atomistic._training.trainer.recipe import Recipe
from gradlib.atomistic._training.trainer.schedule import Schedule
from gradlib.atomistic._training.trainer.systems import Systems

_BATCHES, _VALIDATION, _ROWS = range(3)  # the streams of random numbers


class Run:
    """Each step depends only on the input and on the checkpoint before it, so a restart repeats it to the last bit."""

    def __init__(
        self,
        recipe: Recipe,
        start: Checkpoint,
        trainable: Any,
        data: tuple[Systems, Systems | None],
        padding: Padding,
        gradients: Gradients,
    ) -> None:
        self._recipe, self._start, self._padding, self._gradients = recipe, start, padding, gradients
        (self._training, self._validation), self._seed = data, start.origin["batch_seed"]
        self._model, self._saved = start.model, Path()
        state = recipe.optimizer.init(start.model.parameters)
        mu, nu = start.moments
        state = optax.tree_utils.tree_set(state, count=np.int32(start.step), mu=mu, nu=nu)
        # Copies, since each step writes over them.
        self._parameters, self._state = gradients.placed(jax.tree.map(np.array, (start.model.parameters, state)))
        self._placed_model = gradients.placed(knots.unchecked(start.model))
        self._update = jax.jit(functools.partial(_update, recipe.optimizer, trainable), donate_argnums=(0, 1))

    def until(
        self, last: int, schedule: Schedule, progress: Callable[[int, int], None], report: Callable[[Any], None]
    ) -> Potential:
        """The model after `last` steps."""
        first, shown, saved = self._start.step, self._recipe.disp_freq, self._recipe.save_freq or last + 1
        curve = Curve(self._recipe.curve_path, self._recipe.loss, self._validation is not None, first)
        batches = itertools.islice(self._training.batches(self._seed, _BATCHES), first, None)
        for step, frames in zip(range(first, last + 1), batches):
            progress(step, last)
            rate = schedule.rate(step)
            prefactors = self._recipe.loss.prefactors(rate / schedule.start)
            if step > first and step % knots.STEPS_BETWEEN_CHECKS == 0:
                self._model = knots.refreshed(self._present_model())
                self._placed_model = self._gradients.placed(knots.unchecked(self._model))
            if step == first:
                self._save(step)
            tally, gradient = self._tally(step, prefactors, frames)
            if step % shown == 0 or step == last:
                row = curve.add(step, rate, [*self._validated(step, prefactors), tally])
                if self._recipe.disp_training:
                    report(row)
            self._require_finite("loss", np.isfinite(tally.loss), step, frames)
            if step > first and (step % saved == 0 or step == last):  # now the weights are known to be good
                self._save(step)
                curve.draw(unless_recent=True)
            if step < last:
                numbers = np.array([rate, 1 / len(frames)], self._model.dtype)
                self._parameters, self._state, is_finite = self._update(
                    self._parameters, self._state, gradient, numbers
                )
                self._require_finite("loss's gradient", is_finite, step, frames)
        curve.draw()
        return self._present_model()

    def _tally(self, step: int, prefactors: np.ndarray, frames: Sequence[int]) -> tuple[Tally, Any]:
        seed = self._seed, _ROWS, step
        tally, gradient = self._gradients(self._parameters, self._placed_model, prefactors, frames, seed)
        return jax.device_get(tally), gradient

    def _validated(self, step: int, prefactors: np.ndarray) -> list[Tally]:
        if self._validation is None:
            return []
        batches = itertools.islice(self._validation.batches(self._seed, _VALIDATION, step), self._recipe.numb_btch)
        frames = [len(self._training.frames) + number for batch in batches for number in batch]
        return [self._tally(step, prefactors, frames)[0]]

    def _present_model(self) -> Potential:
        return self._model.with_parameters(jax.tree.map(np.array, self._parameters))

    def _save(self, step: int) -> None:
        moments = optax.tree_utils.tree_get(self._state, "mu"), optax.tree_utils.tree_get(self._state, "nu")
        present = self._start._replace(step=step, model=self._present_model(), moments=jax.tree.map(np.array, moments))
        self._saved = checkpoints.write(self._recipe.checkpoint_prefix, present, self._recipe.max_ckpt_keep)

    def _require_finite(self, what: str, is_finite: Any, step: int, frames: Sequence[int]) -> None:
        if not is_finite:
            origins = "; ".join(self._padding.frames[number].origin for number in sorted(set(frames)))
            raise ValueError(
                f"the {what} is NaN or infinite at step {step}, on {origins}. Check those frames, or lower "
                f"learning_rate.start_lr. The last good checkpoint is {self._saved}"
            )


def _update(
    optimizer: optax.GradientTransformation,
    trainable: Any,
    parameters: Any,
    state: Any,
    gradient: Any,
    numbers: Array,
) -> tuple[Any, Any, Array]:
    """`numbers` are the learning rate, and the factor that makes `gradient` a mean over frames."""

    def times(factor: Array, tree: Any) -> Any:
        return jax.tree.map(lambda array, is_trainable: factor * is_trainable * array, tree, trainable)

    changes, state = optimizer.update(times(numbers[1], gradient), state, parameters)
    squares = optax.tree_utils.tree_sum(optax.tree_utils.tree_get(state, "nu"))
    return optax.apply_updates(parameters, times(-numbers[0], changes)), state, jnp.isfinite(squares)
