"""Third derivatives in the positions, on the host: how the Hessians of the centres around an atom change as it moves.

In a crystal most of these are rotated copies of each other. So one of each kind is computed, and then copied.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradlib._core.memory import require_room
from gradlib.atomistic._engine.hessian_blocks import directions, hessian_blocks, signs
from gradlib.atomistic._engine.protocol import LocalModel
from gradlib.atomistic._engine.runner import Progress, Runner, block_jit, require_finite
from gradlib.atomistic._engine.sites import Inputs, gather
from gradlib.atomistic._neighbors import symmetry
from gradlib.atomistic._neighbors.layout import Blocks, Layout
from gradlib.atomistic._neighbors.structure import Structure
from gradlib.atomistic._neighbors.symmetry import Motions, SiteSymmetry, Symmetry
from gradlib.atomistic._runtime.tuning import tuning

_MOST_IN_TASK = 48
_COPIED_TOGETHER = 64  # second atoms of a row


class _Plan(NamedTuple):
    """The work for one atom: an entry for each centre, or several if it has more second atoms than a task takes."""

    site: SiteSymmetry
    centres: np.ndarray
    second: np.ndarray
    """[entries, _MOST_IN_TASK], padded with -1."""


def force_constants(
    model: LocalModel, structure: Structure, wanted: np.ndarray, progress: Progress | None
) -> np.ndarray:
    """The third-order force constants of the `wanted` atoms: [len(wanted), n, n, 3, 3, 3]."""
    n, aparam = len(structure.types), structure.aparam
    shape = len(wanted), n, n, 3, 3, 3
    advice = "ask for the rows of fewer atoms with atoms=, such as phono3py's primitive.p2s_map, or take a smaller cell"
    require_room("the third-order force constants", shape, 1 + 0.25 / max(len(wanted), 1), advice)
    constants = np.zeros(shape)
    if not len(wanted):
        return constants
    run, diagnostics = Runner(model, 3).for_structure(structure)
    coupled = run.source.coupled_atoms(np.arange(n))

    # An atom that exceeds `sel` drops some neighbours at one distance and keeps others, which breaks the symmetry.
    is_symmetric = all(structure.pbc) and not diagnostics.exceeds_sel.any() and model.is_isotropic
    labels = structure.types[:, None] if aparam is None else np.column_stack([structure.types, aparam])
    crystal = Symmetry(structure, labels) if is_symmetric else None
    computed, copied = _originals_and_copies(wanted, crystal, n)
    plans = {row: _plan(wanted[row], coupled, crystal) for row in computed}
    done, total = 0, sum(len(plan.centres) for plan in plans.values())
    size = max(1, tuning().hessian_block // 2)  # a centre takes twice the scratch of a whole block of Hessians
    for row, plan in plans.items():
        first = np.full((len(plan.centres), 1), wanted[row])
        third = coupled[plan.centres]
        for entries, _, found in run.map(_kernel, plan.centres, first, plan.second, third, size=size):
            for entry, own in zip(entries, found):
                _add_site(constants[row], plan.site, plan.centres[entry], plan.second[entry], third[entry], own)
            done += len(entries)
            if progress is not None:
                progress(done, total)
        _add_images(constants[row], plan.site.group, coupled[(coupled == wanted[row]).any(1)])
        require_finite(model, constants[row])
    for row, (original, rotation, images) in copied.items():
        for start in range(0, n, _COPIED_TOGETHER):
            some = slice(start, start + _COPIED_TOGETHER)
            constants[row, images[some, None], images] = _rotated(constants[original, some], rotation)
    return constants


def _originals_and_copies(
    wanted: np.ndarray, crystal: Symmetry | None, n: int
) -> tuple[list[int], dict[int, tuple[int, np.ndarray, np.ndarray]]]:
    """The rows to compute; and for each other one, the row that it is an image of, with the motion."""
    computed: list[int] = []
    copied = {}

    def motions(original: int, atom: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        if original == atom:
            yield from zip(*symmetry.identity(n))
        elif crystal is not None:
            yield from zip(*crystal.between(original, atom))

    for row, atom in enumerate(wanted):
        found = ((original, *motion) for original in computed for motion in motions(wanted[original], atom))
        if (copy := next(found, None)) is None:
            computed.append(row)
        else:
            copied[row] = copy
    return computed, copied


def _plan(atom: int, coupled: np.ndarray, crystal: Symmetry | None) -> _Plan:
    """One pair of a centre and a second atom from each orbit of the symmetries, the busiest centres first."""
    site = symmetry.lone_site(atom, len(coupled)) if crystal is None else crystal.around(atom)
    entries: list[tuple[int, np.ndarray]] = []
    is_first = site.group.images.min(0) == np.arange(len(coupled))
    for centre in np.flatnonzero((coupled == atom).any(1) & is_first).tolist():
        second = coupled[centre][coupled[centre] >= 0]
        second = second[_weights(site, centre, second) > 0]
        entries += [(centre, second[start : start + _MOST_IN_TASK]) for start in range(0, len(second), _MOST_IN_TASK)]
    centres, lists = zip(*sorted(entries, key=lambda entry: -len(entry[1])))
    padded = [np.pad(second, (0, _MOST_IN_TASK - len(second)), constant_values=-1) for second in lists]
    return _Plan(site, np.array(centres), np.array(padded))


def _weights(site: SiteSymmetry, centre: int, second: np.ndarray) -> np.ndarray:
    """For each pair: 0 unless it is the first of its orbit, and then one over the number of symmetries that fix it.

    If the second atom is a copy of the first, the two may also change places, by the translation between them.
    """
    is_copy, shifts = _shifts_of(site, second)
    own = _images(site.group, np.array([centre]), second)
    swapped = np.full(own.shape, np.inf)
    swapped[:, is_copy] = _images(site.group, shifts[:, centre], shifts[:, site.atom])
    pairs, every = centre * site.shifts.shape[1] + second, np.vstack([own, swapped])
    return (every.min(0) == pairs) / (every == pairs).sum(0)


def _shifts_of(site: SiteSymmetry, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which atoms are copies of the site's own, and the images [those, n] of the translations that take them to it."""
    is_copy = np.isin(second, site.copies)
    return is_copy, site.shifts[np.searchsorted(site.copies, second[is_copy])]


def _images(group: Motions, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """[motions, pairs]: those of pairs of atoms, each as one number."""
    return group.images[:, first] * group.images.shape[1] + group.images[:, second]


@block_jit
def _kernel(
    layout: Layout, model: LocalModel, inputs: Inputs, block: Blocks, first: Array, second: Array, third: Array
) -> Array:
    """Each centre's third derivatives in its own `first` atom and lists of others: [size, second, third, 3, 3, 3]."""
    sites = gather(inputs, block, model.dtype)

    def second_order(vectors: Array) -> Array:
        return hessian_blocks(layout, model, sites._replace(vectors=vectors[None]), block, second)

    def along(direction: Array) -> Array:
        return jax.jvp(second_order, (sites.vectors[0],), (direction,))[1]

    changes = jax.vmap(along)(directions(block, first, model.dtype)[0])
    return jnp.einsum("xjyasz,kas->ajkxyz", changes, signs(block, third, model.dtype), precision="highest")


def _add_site(row: np.ndarray, site: SiteSymmetry, centre: int, second: Any, third: Any, found: np.ndarray) -> None:
    """Adds one centre's terms to `row`, with weights such that the sum over the site's group counts each term once."""
    j, k = second[second >= 0], third[third >= 0]
    terms = found[: len(j), : len(k)] * _weights(site, centre, j).reshape(-1, 1, 1, 1, 1)
    row[j[:, None], k] += terms
    is_copy, shifts = _shifts_of(site, j)
    row[shifts[:, site.atom, None], shifts[:, k]] += terms[is_copy].swapaxes(2, 3)


def _add_images(row: np.ndarray, group: Motions, coupled: np.ndarray) -> None:
    """Replaces `row`, which is zero but for the atoms `coupled`, by the sum of its images under `group`."""
    if len(group.images) == 1:
        return
    near = np.unique(group.images[:, np.unique(coupled[coupled >= 0])])
    j, k = (grid.ravel() for grid in np.meshgrid(np.unique(group.images[:, near].min(0)), near, indexing="ij"))
    is_first = _images(group, j, k).min(0) == j * len(row) + k
    images = list(zip(group.rotations, group.images[:, j[is_first]], group.images[:, k[is_first]]))
    total = sum(_rotated(row[j, k], rotation.T) for rotation, j, k in images)
    for rotation, j, k in images:
        row[j, k] = _rotated(total, rotation)


def _rotated(tensors: Any, rotation: np.ndarray) -> np.ndarray:
    """For [..., 3, 3, 3]."""
    on_all_axes = np.einsum("ad,be,cf->abcdef", rotation, rotation, rotation).reshape(27, 27)
    return (tensors.reshape(-1, 27) @ on_all_axes).reshape(tensors.shape)
