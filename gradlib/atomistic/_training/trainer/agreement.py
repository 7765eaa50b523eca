"""The check that a `model` section describes an existing model, for fine-tuning and for restarts.

A key that the section leaves out has the model's value. A key with another value than the model's is accepted only if
`create` builds the same model from both values. So no key that matters can be dropped.
"""

from collections.abc import Iterator
from typing import Any, NoReturn

import jax
import numpy as np

from gradlib.atomistic._model import writing
from gradlib.atomistic._model.deep_model import DeepModel
from gradlib.atomistic._training.config import checked_config, given_offsets, preset_out_bias
from gradlib.atomistic._training.creating import draft_model
from gradlib.atomistic._training.section import Section
from gradlib.atomistic._training.trainer.input_file import standardised
from gradlib.atomistic.formats.dp import nodes, schemas
from gradlib.atomistic.formats.dp.typed_nodes import Node
from gradlib.atomistic.formats.short_range_table import read_short_range_table

_SE_ATTEN_V2 = {"type": "se_atten", "tebd_input_mode": "strip", "smooth_type_embedding": True}
_PAIR_TABLE = ("use_srtab", *nodes.ZBL_OPTIONS)
_CHECKED_ELSEWHERE = ("type_map", "fitting_net.atom_ener", *_PAIR_TABLE)


def require_agreement(section: Section, model: DeepModel, types: list[int]) -> None:
    """`types` are the model's numbers for the types that the section numbers 0, 1, and so on."""
    tree = writing.to_tree(model.dense())
    own = _renumbered(standardised(nodes.training_input(tree["model"])), "", types)
    _check_pair_table(section, model, types)
    _check_given_offsets(section, model, types)

    def draft() -> Any:
        built = draft_model(checked_config(own), own["type_map"], np.float64, tree["gradlib"].get("rules", ""))
        leaves, structure = jax.tree.flatten((built.parts, built.fitting))
        return structure, [(leaf.shape, np.asarray(leaf).tobytes()) for leaf in leaves]

    original = None
    for given, own_section, key in _other_values(section, own):
        original, own_value = original or draft(), own_section.get(key)
        own_section[key] = given.entries[key]
        checked_config(own)  # its own message is the better one for an unknown key or an invalid value
        try:
            is_same = draft() == original
        except ValueError:
            is_same = False
        if not is_same:
            _refuse(given, key, own_value)


def _refuse(section: Node, key: str, own_value: Any) -> NoReturn:
    found = "has no such option" if own_value in (None, []) else f"has {own_value!r:.80}"
    section.refuse(key, f"the model to fine-tune {found}; leave the key out, or make them agree")


def _renumbered(value: Any, key: str, types: list[int]) -> Any:
    """A part of a model's own input, for `types` in their order. Keys with their own checks are left out."""
    if isinstance(value, dict):
        left_out = *_PAIR_TABLE, "atom_ener", "precision", "trainable", "trainable_ln"
        kept = {name: _renumbered(each, name, types) for name, each in value.items() if name not in left_out}
        return kept | _SE_ATTEN_V2 if kept.get("type") == "se_atten_v2" else kept
    if key == "list":
        return [_renumbered(each, "", types) for each in value]
    if key in ("type_map", "sel", "scale") and isinstance(value, list):
        return [value[t] for t in types]
    if key == "atom_exclude_types":
        return [types.index(t) for t in value if t in types]
    if key in ("exclude_types", "pair_exclude_types"):
        return [list(map(types.index, pair)) for pair in value if set(pair) <= set(types)]
    return value


def _other_values(given: Section, own: dict[str, Any]) -> Iterator[tuple[Section, dict[str, Any], str]]:
    """Each key that has another value in `given` than in `own`, with the two sections that it belongs to."""
    # The two keys that come first change the meaning of others.
    for key in sorted(given.entries, key=lambda key: key not in ("type", "stripped_type_embedding")):
        value, own_value = given.entries[key], own.get(key)
        is_checked_elsewhere = given.name(key).removeprefix("model.") in _CHECKED_ELSEWHERE
        if value is None or is_checked_elsewhere or (key == "sel" and own_value and str(value).startswith("auto")):
            continue
        if isinstance(own_value, dict):
            yield from _other_values(given.child(key), own_value)
        elif key == "list" and len(given.sections(key)) == len(own_value or ()):
            for member, own_member in zip(given.sections(key), own[key]):
                yield from _other_values(member, own_member)
        elif key == "type" and own_value:
            is_same = (schemas.named(value) or value) == (schemas.named(own_value) or own_value)
            if not is_same and not (value == "se_atten_v2" and own.items() >= _SE_ATTEN_V2.items()):
                _refuse(given, key, own_value)
        elif value != own_value and not _is_rounded(value, own_value):
            yield given, own, key


def _is_rounded(value: Any, own_value: Any) -> bool:
    """A TensorFlow graph holds its cutoffs in float32."""
    are_numbers = isinstance(value, int | float) and isinstance(own_value, float)
    return are_numbers and abs(value - own_value) <= 1e-6 * abs(value)


def _check_pair_table(section: Section, model: DeepModel, types: list[int]) -> None:
    if (own := model.short_range) is None:
        if section.has("use_srtab"):
            _refuse(section, "use_srtab", None)
        return
    for key in nodes.ZBL_OPTIONS:
        if section.has(key) and not np.isclose(section.number(key), getattr(own, key)):
            _refuse(section, key, getattr(own, key))
    if not section.flag("srtab_add_bias", True):
        _refuse(section, "srtab_add_bias", True)
    if section.has("use_srtab"):
        start, step, rows = read_short_range_table(section.text("use_srtab"), len(types), model.rcut)
        own_rows = np.asarray(own.rows)[np.ix_(types, types)]
        is_same_grid = np.allclose([start, step], [own.start, own.step]) and rows.shape == own_rows.shape
        if not (is_same_grid and np.allclose(rows[..., -1], own_rows[..., -1], atol=1e-6)):
            section.refuse("use_srtab", "the model has another pair table; leave the key out to keep that table")


def _check_given_offsets(section: Section, model: DeepModel, types: list[int]) -> None:
    """`atom_ener` may have other numbers than the model's, but only for the types that have one in the model."""
    fitting, own = section.child("fitting_net", {}), model.fitting
    own_energies = [float(model.offsets()[t]) if own.has_atom_ener[t] else None for t in types]
    with_energy = {i for i, energy in enumerate(own_energies) if energy is not None}
    if fitting.has("atom_ener") and given_offsets(fitting, "atom_ener", len(types)).keys() != with_energy:
        _refuse(fitting, "atom_ener", own_energies)
    out_bias, preset = np.asarray(own.biases, np.float64)[1].sum(0)[types], preset_out_bias(section)
    if not all(np.isclose(x, out_bias[t]) for t, x in given_offsets(preset, "energy", len(types)).items()):
        _refuse(preset, "energy", out_bias.tolist())
