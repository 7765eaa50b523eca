"""Frames of any sizes, as batches of a few fixed shapes."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from gradlib._core.arguments import static_int
from gradlib._core.averages import root_mean
from gradlib.atomistic._api.frame import Frame, checked_frames
from gradlib.atomistic._api.potential import Potential
from gradlib.atomistic._api.tensor_model import require_potential
from gradlib.atomistic._training.batch import Batch, Labels, squared_errors
from gradlib.atomistic._training.padding import Padding, Shape


class Batches:
    """Frames in batches of fixed shape, with their neighbour lists, for a compiled training step.

    Frames of similar size share a shape, and each shape costs one compilation. Iterating gives every frame once, in
    an order that is always the same. The batches work with any model, dense or tabulated, that has the cutoffs and
    the `type_map` of `model`. Warns once if frames have more neighbours than `sel`. Also warns if atoms are closer than
    the tables cover, because the predictions for such frames are NaN.

    Args:
        model: it also sets the dtype, and the offsets that are subtracted from the energies.
        frames: from `read_frames`.
        size: the number of frames in a batch.
        max_shapes: the largest number of shapes. With fewer shapes there is more padding.
    """

    def __init__(self, model: Potential, frames: Iterable[Frame], size: int = 1, *, max_shapes: int = 4) -> None:
        require_potential("Batches", model)
        frames = checked_frames(frames)
        self._size, max_shapes = static_int("size", size, minimum=1), static_int("max_shapes", max_shapes, minimum=1)
        if model.core.ensemble_shape:
            raise ValueError("model must be a single model, but was an ensemble; pass any one of its members")
        self._padding = Padding(model, frames, model.core.offset_terms(np), max_shapes)

    def __len__(self) -> int:
        """The number of batches in one pass over the frames."""
        return sum(-(-len(shape.members) // self._size) for shape in self._padding.shapes)

    def __iter__(self) -> Iterator[Batch]:
        return itertools.starmap(self._batch, self._one_pass(None))

    def shuffled(self, steps: int, *, seed: int = 0) -> Iterator[Batch]:
        """`steps` batches, from as many passes over the frames as it takes, each in a new random order."""
        steps, rng = static_int("steps", steps, minimum=0), np.random.default_rng(static_int("seed", seed, minimum=0))
        passes = itertools.chain.from_iterable(self._one_pass(rng) for _ in itertools.count())
        return itertools.starmap(self._batch, itertools.islice(passes, steps))

    def rmse(self, model: Potential) -> Labels:
        """Root mean square errors over all frames: of the energy per atom, the forces, and the virial per atom.

        The virial's is NaN if no frame has a virial. Where the tables do not cover a frame, the networks are used.
        """

        def errors(batch: Batch) -> np.ndarray:
            found = np.array(squared_errors(batch, model), np.float64)
            if np.isnan(found).any():
                return np.array(squared_errors(batch, Potential(model.core.host_variants(1)[-1].model)), np.float64)
            return found

        totals, counts = np.sum([errors(batch) for batch in self], axis=0)
        return Labels(*root_mean(totals, counts).tolist())

    def _one_pass(self, rng: np.random.Generator | None) -> list[tuple[Shape, np.ndarray]]:
        batches = []
        for shape in self._padding.shapes:
            order = shape.members if rng is None else rng.permutation(shape.members)
            batches += [(shape, order[start : start + self._size]) for start in range(0, len(order), self._size)]
        return batches if rng is None else [batches[i] for i in rng.permutation(len(batches))]

    def _batch(self, shape: Shape, members: np.ndarray) -> Batch:
        return self._padding.batch(shape, members, self._size)
