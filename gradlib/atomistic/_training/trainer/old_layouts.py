"""Inputs for versions 0 to 3.1 of DeePMD-kit, which had some keys in other places than version 3.2 has."""

from typing import Any

from gradlib.atomistic._training.section import Section
from gradlib.atomistic.formats.dp.typed_nodes import Node

# Version 0 had no sections. Its other keys belong to `training`. NEW=OLD marks a key that was renamed.
_FROM_VERSION_0 = {
    "model": "type_map",
    "model.descriptor": "sel=sel_a rcut rcut_smth neuron=filter_neuron axis_neuron resnet_dt=filter_resnet_dt",
    "model.fitting_net": "neuron neuron=fitting_neuron resnet_dt resnet_dt=fitting_resnet_dt "
    "coord_norm type_fitting_net",
    "learning_rate": "start_lr decay_steps decay_rate",
    "loss": " ".join(f"{end}_pref_{term}" for end in ("start", "limit") for term in ("e", "f", "v", "ae")),
}
_FROM_TRAINING = {
    "training.training_data": "systems set_prefix batch_size sys_probs auto_prob",
    "learning_rate": "warmup_steps warmup_ratio warmup_start_factor",
    "optimizer": "type adam_beta1 adam_beta2 weight_decay",  # `type` is the alias of opt_type
}


def in_present_layout(root: Section) -> Section:
    if "use_smooth" in root.entries and "model" not in root.entries:
        root = _from_version_0(root)
    training = root.child("training")
    is_before_version_2 = "systems" in training.entries
    root.entries["training"] = training.entries
    _move(training, root.entries, _FROM_TRAINING)
    rate = root.child("learning_rate", {})
    if is_before_version_2 and rate.has("decay_rate") and not rate.has("stop_lr") and training.has("numb_steps"):
        decays = training.integer("numb_steps") / rate.integer("decay_steps", 5000, minimum=1)
        stop = rate.positive("start_lr", 1e-3) * rate.positive("decay_rate", most=1) ** decays
        root.entries["learning_rate"] = rate.entries | {"stop_lr": stop, "decay_rate": None}  # as DeePMD-kit does
    return Section(root.entries)


def _from_version_0(flat: Section) -> Section:
    if not flat.flag("use_smooth"):
        flat.refuse("use_smooth", "that is the descriptor loc_frame, which gradlib does not have")
    seed = {"seed": flat.get("seed", None)}
    entries = {"model": {"descriptor": {"type": "se_e2_a", **seed}, "fitting_net": seed}, "training": flat.entries}
    for key in "use_smooth", "sel_r", "axis_rule":  # the last two only belong to loc_frame
        flat.entries.pop(key, None)
    entries["with_distrib"] = flat.entries.pop("with_distrib", None)
    _move(flat, entries, _FROM_VERSION_0)
    return Section(entries)


def _move(source: Section, entries: dict[str, Any], keys_by_section: dict[str, str]) -> None:
    for path, keys in keys_by_section.items():
        for new, *old in (names.split("=") for names in keys.split()):
            if (key := [new, *old][-1]) not in source.entries:
                continue
            target = entries
            for name in path.split("."):
                target[name] = Node(target).child(name, {}).entries
                target = target[name]
            if new in Section(target).entries:
                raise ValueError(f"{source.name(key)} and {path}.{new} are both given; remove one")
            target[new] = source.entries.pop(key)
