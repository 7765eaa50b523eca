"""Runs the GPU kernels' bodies on the CPU, one warp at a time. A thread's scalar becomes an array over the 32 lanes.

It catches wrong sums, unwritten outputs, accesses that are misaligned or out of bounds, loops on which lanes disagree,
shared memory used without a barrier, and two threads writing one output. It does not run `per_thread.py` itself.
"""

import contextlib
import functools
from unittest import mock

import jax
import numpy as np

from gradlib.tabulate.kernels import cards
from gradlib.tabulate.kernels.gpu import contracting, expanding, single_slot, spreading, warps

LANES = np.arange(32, dtype="int32")
POISON = -12345
SMALL_CARD = cards.Card((9, 0), 2, 99 * 1024)


class EmulatedWarp:
    """Stands in for `per_thread`."""

    select, minimum, maximum, constant = map(staticmethod, (np.where, np.minimum, np.maximum, np.asarray))
    sqrt, reciprocal = map(staticmethod, (np.sqrt, np.reciprocal))

    def launch(self, body, inputs, outputs, *, grid, warpgroups, shared=()):
        assert 1 <= warpgroups <= 8
        assert sum(s.size * s.dtype.itemsize for s in shared) <= cards.target_card().shared_bytes
        run = functools.partial(self._run, body, outputs, grid, warpgroups, shared)
        is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(inputs))
        return jax.pure_callback(run, outputs, inputs) if is_traced else run(inputs)

    def _run(self, body, outputs, grid, warpgroups, shared, inputs):
        inputs = jax.tree.map(np.array, inputs)
        outputs = [np.full(o.shape, POISON, o.dtype) for o in outputs]
        self.writers = {id(output): np.full(output.shape, -1) for output in outputs}
        for self.serial, (*self.block, self.warp) in enumerate(np.ndindex(*grid, 4 * warpgroups)):
            self.shared_use = None
            with np.errstate(all="ignore"):
                body(*inputs, outputs, *[np.full(s.shape, POISON, s.dtype) for s in shared])
        assert all((writers >= 0).all() for writers in self.writers.values()), "an output was left unwritten"
        return outputs

    def block_index(self):
        return [np.int32(index) for index in self.block]

    def thread_index(self):
        return 32 * self.warp + LANES

    def loop(self, count, body, carry=None):
        [count] = np.unique(count)
        return functools.reduce(lambda carry, i: body(np.int32(i), carry), range(count), carry)

    def update_if(self, condition, compute, old):
        [condition] = np.unique(condition)
        return compute() if condition else old

    def load(self, ref, item, index=0, count=1, *, skip=0, space="global.nc"):
        self._use(space, "load")
        assert not (space.startswith("global.nc") and id(ref) in self.writers), "that cache may be stale"
        return list(ref.reshape(-1)[self._elements(ref, item, index + skip, count, True)])

    def store(self, ref, item, index, values, *, skip=0, space="global", where=True):
        self._use(space, "store")
        assert all(value.dtype == ref.dtype for value in values)
        where = np.broadcast_to(where, 32)
        elements = self._elements(ref, item, index + skip, len(values), where)
        ref.reshape(-1)[elements] = np.array([np.broadcast_to(value, 32) for value in values])[:, where]
        if space == "global":
            writers, thread = self.writers[id(ref)].reshape(-1), (32 * self.serial + LANES)[where]
            assert ((writers[elements] < 0) | (writers[elements] == thread)).all(), "two threads wrote one element"
            assert np.unique(elements).size == elements.size, "two lanes wrote one element"
            writers[elements] = thread

    def shuffle(self, value, lane):
        assert np.all((lane >= 0) & (lane < 32))
        return np.broadcast_to(value, 32)[np.broadcast_to(lane, 32)]

    def shuffle_xor(self, value, mask):
        return self.shuffle(value, LANES ^ mask)

    def ballot(self, flag):
        return (np.broadcast_to(flag, 32).astype("int64") << LANES).sum().astype("int32")

    def lanes_before(self):
        return (2 ** np.arange(32) - 1).astype("int32")

    def popcount(self, word):
        return np.bitwise_count(word.astype("uint32")).astype("int32")

    def sync_warp(self):
        self.shared_use = None

    def _use(self, space, kind):
        if space == "shared":
            assert self.shared_use in (None, kind), "loads and stores of shared memory need a barrier between them"
            self.shared_use = kind

    def _elements(self, ref, item, index, count, where):
        item, index = (np.broadcast_to(a, 32)[np.broadcast_to(where, 32)] for a in (item, index))
        size = ref.size // len(ref)
        assert ((item >= 0) & (item < len(ref)) & (index >= 0) & (index + count <= size)).all(), "out of bounds"
        first = item * size + index
        assert count in (1, 2, 4) and count * ref.itemsize <= 16 and not (first % count).any(), "misaligned"
        return first + np.arange(count)[:, None]


@contextlib.contextmanager
def emulated(*more_modules, card=SMALL_CARD):
    """With few multiprocessors, few atoms are enough to fill a block and to make a warp take several."""
    warp = EmulatedWarp()
    with contextlib.ExitStack() as stack:
        stack.enter_context(cards.assuming(card))
        for module in contracting, expanding, single_slot, spreading, warps, *more_modules:
            stack.enter_context(mock.patch.object(module, "pt", warp))
        yield warp
