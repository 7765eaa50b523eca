"""A new model from a DeePMD input and its training data."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from gradlib._core.arguments import static
from gradlib.atomistic._api.arguments import checked_type_map
from gradlib.atomistic._api.atomic_model import deepmd
from gradlib.atomistic._api.frame import Frame, checked_frames, structure_for, structure_of
from gradlib.atomistic._api.loading import AnyModel, from_tree, public
from gradlib.atomistic._api.offsets import fitted_offsets
from gradlib.atomistic._api.potential import Potential
from gradlib.atomistic._api.tensor_model import TensorModel
from gradlib.atomistic._model.deep_model import DeepModel
from gradlib.atomistic._model.descriptors.base import Statistics
from gradlib.atomistic._neighbors.pairs import MAX_NEIGHBORS, find_pairs
from gradlib.atomistic._neighbors.structure import blaming
from gradlib.atomistic._runtime.warning import warn
from gradlib.atomistic._training import statistics
from gradlib.atomistic._training.config import (
    DescriptorConfig,
    ModelConfig,
    checked_config,
    given_offsets,
    seeds,
    widest_precision,
)
from gradlib.atomistic._training.initial_tree import DataStatistics, initial_tree
from gradlib.atomistic._training.section import Section
from gradlib.atomistic.formats.dp.tree import Tree
from gradlib.atomistic.formats.dp.typed_nodes import is_integer

_SAMPLED_FRAMES = 64


def create(
    config: dict[str, Any], frames: Iterable[Frame], *, key: Array, dtype: DTypeLike | None = None
) -> Potential | TensorModel:
    """An untrained model: random weights, with the statistics, offsets and `min_nbor_dist` of `frames`.

    It is a `TensorModel` if the fitting net's type is "dipole" or "polar". Warns if `sel` is too small for the frames,
    or if they lack an element of `type_map`.

    Args:
        config: the `model` dict of a DeePMD input. What it leaves out has DeePMD-kit's default, and `type_map` is by
            default that of the frames.
        frames: the training data, from `read_frames`. Their atoms are matched to the model's types by symbol.
        key: a `jax.random` key. It decides the weights, together with any `seed` entries in `config`.
        dtype: float32 or float64. The default is the widest `precision` in `config`, or else JAX's default float.

    Raises:
        ValueError: naming the key that is unknown or not supported, or the frame that does not fit.
    """
    checked = checked_config(config)
    frames = checked_frames(frames, checked.kind)
    seed = np.asarray(jax.random.key_data(static("key", key)))
    if seed.ndim != 1:
        raise ValueError(f"key must be a single random key, but was an array of them, of shape {seed.shape[:-1]}")
    return new_model(checked, frames, [*seed.tolist(), *seeds(Section(config, "model"))], dtype)


def new_model(config: ModelConfig, frames: list[Frame], seed: list[int], dtype: DTypeLike | None = None) -> AnyModel:
    """`create`, with checked arguments."""
    type_map = checked_type_map(config.model.get("type_map", frames[0].type_map))
    if dtype is None:
        precision = widest_precision([config.fitting, *(part.options for part in config.parts)])
        dtype = jax.dtypes.canonicalize_dtype(precision or "float64")
        if precision not in (None, dtype.name):
            warn('the model is float32, since jax_enable_x64 is off; for the precision "float64", turn it on first')
    # Building the draft checks the options, before they are used on the frames.
    data = _from_frames(config, draft_model(config, type_map, dtype), frames)
    model = _loaded(initial_tree(config, list(type_map), data, np.random.default_rng(seed)), dtype)
    structures = (structure_of(frame, type_map) for frame in frames[:: -(-len(frames) // _SAMPLED_FRAMES)])
    sample = functools.partial(statistics.sampled_features, structures=list(structures))
    parts = tuple(part.calibrated(functools.partial(sample, part)) for part in model.parts)
    return public(dataclasses.replace(model, parts=parts))


def draft_model(config: ModelConfig, type_map: Sequence[str], dtype: DTypeLike, rules: str = "") -> DeepModel:
    """A model that depends on `config` alone: it has a fixed seed, and placeholders for the statistics of the data.

    `rules` names the backend of DeePMD-kit that the model follows, as in a model file.
    """
    types = len(type_map)
    mean, deviation = np.tile([1.0, 0, 0, 0], (types, 1)), np.ones((types, 4))
    neighbors = [Statistics(_given_sel(part, types), mean, deviation) for part in config.parts]
    counts = {name: config.fitting.integer(f"numb_{name}") for name in ("fparam", "aparam")}
    scaling = {f"{name}_{key}": np.ones(n) for name, n in counts.items() if n for key in ("avg", "inv_std")}
    data = DataStatistics(neighbors, np.zeros(types), scaling, None)
    return _loaded(initial_tree(config, list(type_map), data, np.random.default_rng(0), rules), dtype)


def _loaded(tree: Tree, dtype: DTypeLike) -> DeepModel:
    """The model in `tree`. Errors name the input's keys."""
    try:
        return deepmd("create", from_tree(tree, "it", dtype))
    except ValueError as error:
        message = str(error).removeprefix("cannot load it: ").replace("model.fitting.", "model.fitting_net.")
        raise ValueError(message) from None


def _given_sel(part: DescriptorConfig, types: int) -> list[int]:
    """The input's `sel`, or a placeholder for "auto"."""
    if part.sel_ratio is not None or not part.schema.is_embedded:
        return [1] * types
    sel = [part.options.get("sel")] if is_integer(part.options.get("sel")) else part.options.items("sel")
    if not all(is_integer(count) and 0 <= count <= MAX_NEIGHBORS for count in sel):
        part.options.fail("sel", f"counts of neighbours, up to {MAX_NEIGHBORS}")
    return [sum(sel)] if part.schema.mixed else sel


def _from_frames(config: ModelConfig, draft: DeepModel, frames: list[Frame]) -> DataStatistics:
    types, least_deviation = len(draft.type_map), config.model.number("data_stat_protect")
    fixed = {t: value for where in config.fixed_offsets for t, value in given_offsets(*where, types).items()}
    rcond = None if config.fitting.get("rcond", None) is None else config.fitting.number("rcond")
    sums = [statistics.EnvironmentSums(part.settings) for part in draft.parts]
    atom_types, parameters, min_distance = [], [], np.inf
    for frame in frames:
        with blaming(frame.origin):
            structure = structure_for(frame, draft)
            parameters.append((structure.fparam, structure.aparam))
            pairs = find_pairs(structure, draft.rcut)
        for each in sums:
            each.add(structure, pairs)
        atom_types.append(structure.types)
        min_distance = pairs.distances.min(initial=min_distance)
    counts = np.bincount(np.concatenate(atom_types), minlength=types)
    if absent := [name for name, count in zip(draft.type_map, counts) if not count]:
        warn(f"the frames hold no {' or '.join(absent)}, so the model cannot learn anything about such atoms")

    neighbors = []
    for part, each in zip(config.parts, sums):
        sel = _chosen_sel(part, each)
        neighbors.append(Statistics(sel, *each.mean_and_deviation(sum(sel))))
    offsets = fitted_offsets(draft.fitting, frames, atom_types, None, fixed, rcond)
    scaling = {}
    for name, values in zip(("fparam", "aparam"), zip(*parameters)):
        if values[0] is not None:
            scaling[f"{name}_avg"], scaling[f"{name}_inv_std"] = statistics.parameter_scaling(values, least_deviation)
    return DataStatistics(neighbors, offsets, scaling, min_distance)


def _chosen_sel(part: DescriptorConfig, sums: statistics.EnvironmentSums) -> list[int]:
    name, needed = part.options.name("sel"), sums.most_neighbors.tolist()
    sel = list(sums.settings.sel) if part.sel_ratio is None else sums.automatic_sel(part.sel_ratio)
    if not sum(sel):
        raise ValueError(f'{name} cannot be "auto": no atom of the frames has a neighbour within rcut')
    if any(most > count for most, count in zip(needed, sel)):
        warn(
            f"{name} is {sel}, but the frames need {needed}. "
            "The farthest neighbours are dropped, which makes the energy discontinuous"
        )
    return sel
