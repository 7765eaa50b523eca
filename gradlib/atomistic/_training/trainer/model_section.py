"""The `model` section of the input, and the model that a run starts from."""

from typing import Any

import jax
import numpy as np

from gradlib.atomistic._api import offsets
from gradlib.atomistic._api.arguments import checked_type_map
from gradlib.atomistic._api.atomic_model import deepmd
from gradlib.atomistic._api.frame import Frame, spelled_like
from gradlib.atomistic._api.loading import AnyModel, from_tree, public, to_tree
from gradlib.atomistic._neighbors.structure import blaming
from gradlib.atomistic._training import config
from gradlib.atomistic._training.creating import new_model
from gradlib.atomistic._training.section import Section
from gradlib.atomistic._training.trainer.agreement import require_agreement
from gradlib.atomistic._training.trainer.systems import stored_type_map
from gradlib.atomistic._training.trainer.training_input import TrainingInput
from gradlib.atomistic.formats.structures.elements import SYMBOLS

_LARGEST_ERROR_OF_ATOM_ENER = 1.0  # eV per atom. Beyond this, the labels have another zero of energy than the model.


class ModelSection:
    """The checked section. Beside an `existing` model it may be empty, but it may not describe another model."""

    def __init__(self, options: TrainingInput, existing: AnyModel | None) -> None:
        self._section, self._existing = Section(options.model.entries, "model"), existing
        self._fitting, self._descriptor = (self._section.child(key, {}) for key in ("fitting_net", "descriptor"))
        self._entries = all_trainable(self._section.entries)
        checked = config.checked_config(self._entries) if existing is None else None
        names = self._section.get("type_map", existing and existing.type_map)
        if names is None and (names := stored_type_map(options.training_data)) is None:
            raise ValueError("model.type_map is missing, and no type_map.raw names the types of all training systems")
        self.input_types = checked_type_map(names)
        """As in DeePMD-kit, the input's lists and the systems without a type_map.raw number their types like this."""
        self._types = list(range(len(self.input_types)))
        """The model's number for each of the `input_types`."""
        if existing is None:
            assert checked is not None
            self.readable_types = tuple(dict.fromkeys(self.input_types + self._as_elements()))
            """The names that atoms in the data may have."""
            self.kind, excluded = checked.kind, checked.excluded_types(len(self.input_types))
            spellings = enumerate(zip(self.input_types, self._as_elements()))
            self.selected_types = [name for t, both in spellings if t not in excluded for name in both]
            """Those of the `readable_types` whose atoms have a value."""
        else:
            with blaming("model.type_map does not fit the model to fine-tune"):
                names = spelled_like(existing.type_map, list(self.input_types))
            self.readable_types, self._types = existing.type_map, list(map(existing.type_map.index, names))
            self.kind, self.selected_types = existing.kind, list(getattr(existing, "selected_types", existing.type_map))
            require_agreement(Section(self._entries, "model"), deepmd("fine-tuning", existing), self._types)

    def first_model(self, frames: list[Frame], seed: int) -> AnyModel:
        """The model that the run starts from, without tables."""
        if self._existing is None:
            checked = config.checked_config(self._entries | {"type_map": self._type_map(frames)})
            return new_model(checked, frames, [0, seed])
        model = self._existing.dense()
        precision = config.widest_precision([self._fitting, *config.descriptor_sections(self._descriptor)])
        if precision not in (None, model.dtype.name):
            model = from_tree(to_tree(model), dtype=precision)
        refitted = self.with_refitted_offsets(model, frames)
        if any((core := deepmd("fine-tuning", model)).fitting.has_atom_ener) and not self._fitting.has("atom_ener"):
            change = offsets.refitted(core, frames).offsets() - refitted.core.offsets()
            if max(abs(change[frame.types].mean()) for frame in frames) > _LARGEST_ERROR_OF_ATOM_ENER:
                raise ValueError(
                    "the model to fine-tune fixes the energies of isolated atoms with atom_ener, but the labels have "
                    "another zero of energy; give the energies that go with the labels in model.fitting_net.atom_ener"
                )
        return refitted

    def with_refitted_offsets(self, model: AnyModel, frames: list[Frame]) -> AnyModel:
        """Fits the offsets to `frames`, except those that `atom_ener` or `preset_out_bias` fixes."""
        types, core, present = self._types, deepmd("training", model), model.core.offsets()
        atom_ener = config.given_offsets(self._fitting, "atom_ener", len(types))
        preset = config.given_offsets(config.preset_out_bias(self._section), "energy", len(types))
        changes = dict.fromkeys(np.flatnonzero(core.fitting.has_atom_ener).tolist(), 0.0)
        changes |= {types[t]: value - present[types[t]] for t, value in atom_ener.items()}
        changes |= {types[t]: 0.0 for t in preset}
        rcond = self._fitting.number("rcond") if self._fitting.has("rcond") else None
        return public(offsets.refitted(core, frames, changes, rcond))

    def trainable(self, model: AnyModel) -> Any:
        """True or false for each array in `model.parameters`."""
        flags = jax.tree.map(lambda _: True, model.parameters)
        parts, layers = flags["descriptor"], flags["fitting"]
        for i, is_trainable in enumerate(np.broadcast_to(_flags(self._descriptor, "trainable_ln"), len(parts))):
            if not is_trainable and "attention" in parts[i]:
                parts[i]["attention"] |= {"norm_w": False, "norm_b": False}
        for i, is_trainable in enumerate(np.broadcast_to(_flags(self._descriptor, "trainable"), len(parts))):
            parts[i] = parts[i] if is_trainable else jax.tree.map(lambda _: False, parts[i])
        by_layer = given if isinstance(given := self._fitting.get("trainable", True), list) else [given] * len(layers)
        if len(by_layer) != len(layers) or not all(isinstance(flag, bool) for flag in by_layer):
            self._fitting.fail("trainable", f"true or false, or a list of these for the {len(layers)} layers")
        for layer, flag in zip(layers, by_layer):
            layer.update(dict.fromkeys(layer, flag))
        if not any(jax.tree.leaves(flags)):
            raise ValueError("model.descriptor and model.fitting_net cannot both have trainable = false")
        return flags

    def _as_elements(self) -> tuple[str, ...]:
        """The input's types as chemical symbols, if all of them can be read so."""
        symbols = tuple(name.capitalize() for name in self.input_types)
        return symbols if len(SYMBOLS.intersection(symbols)) == len(symbols) else self.input_types

    def _type_map(self, frames: list[Frame]) -> list[str]:
        """CU in the input becomes Cu only if the data has Cu. So a force field's OS never becomes osmium."""
        used = {frame.type_map[t] for frame in frames for t in np.unique(frame.types)}
        type_map = self._as_elements() if used - set(self.input_types) else self.input_types
        spelled_like(type_map, sorted(used))  # refuses data that has both CA and Ca
        return list(type_map)


def _flags(descriptor: Section, key: str) -> list[bool]:
    """A flag for each part of a hybrid. It is false if the part, or a hybrid around it, sets `key` to false."""
    parts = [f for each in descriptor.sections("list") for f in _flags(each, key)] if descriptor.has("list") else [True]
    return [flag and descriptor.flag(key, True) for flag in parts]


def all_trainable(entries: dict[str, Any]) -> dict[str, Any]:
    """A copy of a `model` section in which no weights are frozen. The trainer freezes them, and not the model."""

    def without_flags(value: Any) -> Any:
        if not isinstance(value, dict):
            return list(map(without_flags, value)) if isinstance(value, list) else value
        return {key: key == "trainable_ln" or without_flags(each) for key, each in value.items() if key != "trainable"}

    return {
        key: without_flags(value) if key in ("descriptor", "fitting_net") else value for key, value in entries.items()
    }
