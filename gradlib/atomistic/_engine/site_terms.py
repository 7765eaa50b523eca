"""Each centre's term of the Hessian, as 3 x 3 blocks. All second derivatives on the host are sums of these.

The energy is a sum over centres, and a centre's energy depends only on its neighbours. So each centre is differentiated
only along their displacements. The cost is linear in atoms, where 3n Hessian-vector products would be quadratic.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from gradlib.atomistic._engine.hessian_blocks import MOVED_TOGETHER, hessian_blocks
from gradlib.atomistic._engine.protocol import HessianFactors, LocalModel
from gradlib.atomistic._engine.runner import Progress, Run, block_jit
from gradlib.atomistic._engine.sites import Inputs, gather
from gradlib.atomistic._engine.sources import ListSource
from gradlib.atomistic._neighbors.layout import Blocks, Layout
from gradlib.atomistic._runtime.tuning import tuning

_MANY_CENTRES = 512
_FEW_MOVED = 8  # up to so many moved atoms around a centre, plain derivatives are faster
_BLOCK_FOR_FEW = 8  # those need less memory, so their blocks are larger by this factor
_FACTOR_STEP = 8  # the number of places is rounded up to this, so that similar structures share a compilation
_LEAST_SHARE_FOR_FACTORS = 0.5  # of the neighbours. If fewer atoms have to move, moving them is faster


class Term(NamedTuple):
    """One centre's second derivatives. An atom is listed more than once if several of its images are neighbours."""

    rows: np.ndarray
    columns: np.ndarray
    blocks: np.ndarray
    """[len(rows), len(columns), 3, 3]"""


def by_atoms(run: Run[ListSource], wanted: np.ndarray, progress: Progress | None) -> Iterator[Term]:
    """The terms that add up to the rows of the atoms `wanted`, numbered by atoms."""
    atoms, coupled = run.source.site_atoms(), run.source.coupled_atoms(wanted)
    counts = (coupled >= 0).sum(1)
    centres = np.flatnonzero(counts)
    is_most = counts.sum() > max(_LEAST_SHARE_FOR_FACTORS * (atoms[centres] >= 0).sum(), MOVED_TOGETHER * len(centres))
    if is_most and run.model.has_hessian_factors:
        is_wanted = np.isin(np.arange(len(atoms)), wanted)
        for centre, (places, _, blocks) in by_images(run, centres, progress):
            own = atoms[centre, places]
            rows = slice(None) if len(wanted) == len(atoms) else is_wanted[own]
            yield Term(own[rows], own, blocks[rows])
        return
    centres = centres[np.argsort(-counts[centres], kind="stable")]  # so that a block's atoms need equally many steps
    size = run.model.list_spec.scaled(_BLOCK_FOR_FEW * tuning().hessian_block)
    if counts.max() <= _FEW_MOVED and len(centres) >= 2 * size:
        kernel, moved = _moving_few_atoms, _in_whole_steps(coupled[centres, :_FEW_MOVED], _FEW_MOVED)
    else:
        kernel, moved, size = (
            _moving_atoms,
            _in_whole_steps(coupled[centres], MOVED_TOGETHER),
            _block_size(run, centres),
        )
    for done in run.map(kernel, centres, moved, size=size, progress=progress):
        for place, centre in enumerate(centres[done.entries]):
            count, columns = counts[centre], np.flatnonzero(atoms[centre] >= 0)
            filled = slice(len(columns)) if columns[-1] < len(columns) else columns
            yield Term(coupled[centre, :count], atoms[centre, filled], done.result[:count, place][:, filled])


def by_images(run: Run[ListSource], centres: np.ndarray, progress: Progress | None) -> Iterator[tuple[int, Term]]:
    """Each of `centres` with its term, numbered by the places in `site_atoms`, so that periodic images stay apart."""
    is_filled = run.source.site_atoms()[centres] >= 0
    counts = is_filled.sum(1)
    places = np.argsort(~is_filled, axis=1, kind="stable")[:, : counts.max()].astype(np.int32)
    places = np.where(np.arange(counts.max()) < counts[:, None], places, -1)
    places = _in_whole_steps(places, _FACTOR_STEP if run.model.has_hessian_factors else MOVED_TOGETHER)
    for done in run.map(_moving_images, centres, places, size=_block_size(run, centres), progress=progress):
        for entry, blocks in zip(done.entries, done.result):
            own = places[entry, : counts[entry]]
            yield centres[entry], Term(own, own, blocks[: len(own), : len(own)])


def add_blocks(total: np.ndarray, places: np.ndarray, blocks: np.ndarray, *, may_repeat: bool) -> None:
    """Adds `blocks` [..., 3, 3] to `total` [count, 3, 3] at `places` [...]."""
    if may_repeat:
        entries = 9 * places.reshape(-1, 1) + np.arange(9)
        np.add.at(total.reshape(-1), entries.ravel(), blocks.astype(total.dtype, copy=False).ravel())
        return
    records = total.reshape(-1, 9).view(f"V{9 * total.itemsize}")[:, 0]  # NumPy moves a block fastest as one item
    present = records.take(places)
    present.view(total.dtype).reshape(blocks.shape)[...] += blocks
    records.put(places, present)


def _in_whole_steps(lists: np.ndarray, step: int) -> np.ndarray:
    return np.pad(lists, [(0, 0), (0, -lists.shape[1] % step)], constant_values=-1)


def _block_size(run: Run[ListSource], centres: np.ndarray) -> int:
    """Larger blocks spread the cost of a call, but waste work on a few centres and memory on a heavy descriptor."""
    return tuning().hessian_block * (run.model.list_spec.scaled(2) if len(centres) > _MANY_CENTRES else 1)


@block_jit
def _moving_atoms(layout: Layout, model: LocalModel, inputs: Inputs, block: Blocks, moved: Array) -> Array:
    """[len(moved), size, 1 + slots, 3, 3], for the atoms `moved` [count, size], whose images move with them."""
    return hessian_blocks(layout, model, gather(inputs, block, model.dtype), block, moved, _as_blocks)


@block_jit
def _moving_few_atoms(layout: Layout, model: LocalModel, inputs: Inputs, block: Blocks, moved: Array) -> Array:
    return hessian_blocks(layout, model, gather(inputs, block, model.dtype), block, moved, _as_blocks, one_by_one=True)


@block_jit
def _moving_images(layout: Layout, model: LocalModel, inputs: Inputs, block: Blocks, places: Array) -> Array:
    """[size, count, count, 3, 3], among the `places` [count, size]. Place 0 is the centre, and must come first."""
    sites = gather(inputs, block, model.dtype)
    if model.has_hessian_factors:
        return _multiplied(model.hessian_factors(layout, sites), places.T)
    numbers = jnp.broadcast_to(jnp.arange(1, 1 + block.index.shape[2]), block.index.shape)
    apart = block._replace(atoms=jnp.zeros_like(block.atoms), index=numbers)
    found = hessian_blocks(layout, model, sites, apart, places, _as_blocks).swapaxes(0, 1)
    return jnp.take_along_axis(found, places.T[:, None, :, None, None], axis=2, mode="clip")


def _as_blocks(changes: Array) -> Array:
    """From [count, 3, size, slots, 3] to [count, size, 1 + slots, 3, 3], with the centre first."""
    return jnp.concatenate([-changes.sum(3, keepdims=True), changes], axis=3).transpose(0, 2, 3, 1, 4)


def _multiplied(factors: HessianFactors, places: Array) -> Array:
    """The blocks among `places` [size, count]. A move of the centre is the opposite move of all its neighbours."""
    atoms, diagonal = jnp.arange(len(places))[:, None], jnp.arange(places.shape[1])
    left, right, own = (
        jnp.concatenate([-each.sum(1, keepdims=True), each], axis=1).at[atoms, places].get(mode="clip")
        for each in factors
    )
    product = functools.cache(lambda x, y: jnp.matmul(left[:, :, x], right[:, :, y].mT, precision="highest"))
    entries = [product(x, y) if x >= y else product(y, x).mT for x in range(3) for y in range(3)]  # it is symmetric
    blocks = jnp.stack(entries, axis=-1).reshape(*entries[0].shape, 3, 3)
    blocks = blocks.at[:, diagonal[1:], diagonal[1:]].add(own[:, 1:])
    return blocks.at[:, 0].add(-own).at[:, 1:, 0].add(-own[:, 1:])
