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
from gradlib.atomistic._engine import by_block, responses
from gradlib.atomistic._engine.forms import forms
from gradlib.atomistic._engine.responses import Centres, Progress
from gradlib.atomistic._engine.sites import Inputs, gather
from gradlib.atomistic._model import tables
from gradlib.atomistic._model.model import Model, require_networks
from gradlib.atomistic._neighbors import symmetry
from gradlib.atomistic._neighbors.layout import Blocks, Layout
from gradlib.atomistic._neighbors.structure import Structure
from gradlib.atomistic._neighbors.symmetry import Motions, Site, Symmetry
from gradlib.atomistic._runtime.threads import in_parallel
from gradlib.atomistic._runtime.tuning import tuning

_TOGETHER = 16  # second atoms for each centre, whose directions fill the matrix products
_MOST_IN_TASK = 48
_ROUGHEST = 2e-5  # of stored tables: what those of order 3 reach
_COPIED_TOGETHER = 64  # second atoms of a row


class _Plan(NamedTuple):
    """The work for one atom: an entry for each centre, or several if it has more second atoms than a task takes."""

    site: Site
    centres: np.ndarray
    second: np.ndarray
    """[entries, _MOST_IN_TASK], padded with -1."""


def force_constants(
    model: Model, structure: Structure, atoms: Any, fparam: Any, aparam: Any, progress: Progress | None
) -> np.ndarray:
    """Those of `atoms`, or of all if None: [len(atoms), n, n, 3, 3, 3]."""
    n = len(structure.types)
    wanted = responses.checked_atoms(atoms, n)
    shape = len(wanted), n, n, 3, 3, 3
    advice = "ask for the rows of fewer atoms with atoms=, such as phono3py's primitive.p2s_map, or take a smaller cell"
    require_room("the third-order force constants", shape, 1 + 0.25 / max(len(wanted), 1), advice)
    constants = np.zeros(shape)
    if not len(wanted):
        return constants
    with jax.enable_x64(True):
        form, neighbors, crowded = responses.surveyed(_smooth_forms(model), structure)
        inputs = by_block.inputs_on_device(structure, neighbors, fparam, aparam)
    centres, every = Centres(neighbors), np.arange(n)
    felt = centres.felt(every, every)

    # Of neighbours at one distance, a crowded atom drops some and keeps others.
    is_symmetric = all(structure.pbc) and not crowded and all(part.is_isotropic for part in form.parts)
    labels = structure.types[:, None] if aparam is None else np.column_stack([structure.types, aparam])
    crystal = Symmetry(structure, labels) if is_symmetric else None
    computed, copied = _originals_and_copies(wanted, crystal, n)
    plans = {row: _plan(wanted[row], felt, crystal) for row in computed}
    done, total = 0, sum(len(plan.centres) for plan in plans.values())
    size = max(1, tuning().hessian_block // 2)  # a centre takes twice the scratch of a whole block of Hessians
    for row, plan in plans.items():
        first = np.full((len(plan.centres), 1), wanted[row])
        tasks = centres.tasks(size, plan.centres, first, plan.second, felt[plan.centres])
        with jax.enable_x64(True):
            differentiate = by_block.Compiled(_local_constants, neighbors.layout, form, inputs, *tasks[0])
        for task, found in zip(tasks, in_parallel(lambda task, run=differentiate: run(*task), tasks)):  # type: ignore[misc]
            done += _accumulate(constants[row], plan.site, task, np.asarray(found))
            if progress is not None:
                progress(done, total)
        _add_images(constants[row], plan.site.group, felt[(felt == wanted[row]).any(1)])
        by_block.require_finite(model, constants[row])
    for row, (original, rotation, images) in copied.items():
        for start in range(0, n, _COPIED_TOGETHER):
            some = slice(start, start + _COPIED_TOGETHER)
            constants[row, images[some, None], images] = _rotated(constants[original, some], rotation)
    return constants


def _smooth_forms(model: Model) -> list[Model]:
    """`forms`, less tables that are coarse, or were made for other weights: third derivatives suffer most."""
    if not model.has_networks:
        if (error := max(tables.third_order_error(part.table) for part in model.parts)) > _ROUGHEST:
            require_networks(model, f"order=3, which these tables would give to only {error:.0e},")
        return forms(model, 3)
    *faster, fallback = forms(model, 3)
    bound = 2 * tables.DEFAULT_TOLERANCE[model.dtype.name]
    is_fine = faster and all(tables.worst_error(part) <= bound for part in model.parts)
    return [*faster, fallback] if is_fine else [fallback]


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


def _plan(atom: int, felt: np.ndarray, crystal: Symmetry | None) -> _Plan:
    """One pair of a centre and a second atom from each orbit of the symmetries, the busiest centres first."""
    site = symmetry.lone_site(atom, len(felt)) if crystal is None else crystal.around(atom)
    entries: list[tuple[int, np.ndarray]] = []
    is_first = site.group.images.min(0) == np.arange(len(felt))
    for centre in np.flatnonzero((felt == atom).any(1) & is_first).tolist():
        second = felt[centre][felt[centre] >= 0]
        second = second[_weights(site, centre, second) > 0]
        entries += [(centre, second[start : start + _MOST_IN_TASK]) for start in range(0, len(second), _MOST_IN_TASK)]
    centres, lists = zip(*sorted(entries, key=lambda entry: -len(entry[1])))
    padded = [np.pad(second, (0, _MOST_IN_TASK - len(second)), constant_values=-1) for second in lists]
    return _Plan(site, np.array(centres), np.array(padded))


def _weights(site: Site, centre: int, second: np.ndarray) -> np.ndarray:
    """For each pair: 0 unless it is the first of its orbit, and then one over the number of symmetries that fix it.

    If the second atom is a copy of the first, the two may also change places, by the translation between them.
    """
    is_copy, shifts = _shifts_of(site, second)
    own = _images(site.group, np.array([centre]), second)
    swapped = np.full(own.shape, np.inf)
    swapped[:, is_copy] = _images(site.group, shifts[:, centre], shifts[:, site.atom])
    pairs, every = centre * site.shifts.shape[1] + second, np.vstack([own, swapped])
    return (every.min(0) == pairs) / (every == pairs).sum(0)


def _shifts_of(site: Site, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which atoms are copies of the site's own, and the images [those, n] of the translations that take them to it."""
    is_copy = np.isin(second, site.copies)
    return is_copy, site.shifts[np.searchsorted(site.copies, second[is_copy])]


def _images(group: Motions, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """[motions, pairs]: those of pairs of atoms, each as one number."""
    return group.images[:, first] * group.images.shape[1] + group.images[:, second]


@by_block.block_jit
def _local_constants(
    layout: Layout, model: Model, inputs: Inputs, block: Blocks, first: Array, second: Array, third: Array
) -> Array:
    """Each centre's third derivatives in its own `first` atom and lists of others: [size, second, third, 3, 3, 3]."""
    sites = gather(inputs, block, model.dtype)

    def respond(vectors: Array) -> Array:
        return responses.responses(layout, model, sites._replace(vectors=vectors[None]), block, second, _TOGETHER)

    def along(direction: Array) -> Array:
        return jax.jvp(respond, (sites.vectors[0],), (direction,))[1]

    changes = jax.vmap(along)(responses.directions(block, first, model.dtype)[0])
    return jnp.einsum("xjyasz,kas->ajkxyz", changes, responses.signs(block, third, model.dtype), precision="highest")


def _accumulate(row: np.ndarray, site: Site, task: tuple[Any, ...], found: np.ndarray) -> int:
    """Adds a task's result to `row`, so that the sum over the site's group is the whole. Returns its entries."""
    block, first, second, third = task
    entries = np.flatnonzero(first[0] >= 0)
    for entry in entries:
        j, k = (atoms[:, entry][atoms[:, entry] >= 0] for atoms in (second, third))
        terms = found[entry, : len(j), : len(k)] * _weights(site, block.atoms[0, entry], j).reshape(-1, 1, 1, 1, 1)
        row[j[:, None], k] += terms
        is_copy, shifts = _shifts_of(site, j)
        row[shifts[:, site.atom, None], shifts[:, k]] += terms[is_copy].swapaxes(2, 3)
    return len(entries)


def _add_images(row: np.ndarray, group: Motions, felt: np.ndarray) -> None:
    """Replaces `row`, which is zero but for the atoms `felt`, by the sum of its images under `group`."""
    if len(group.images) == 1:
        return
    near = np.unique(group.images[:, np.unique(felt[felt >= 0])])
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
