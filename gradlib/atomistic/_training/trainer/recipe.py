"""A whole training input, checked."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import optax

from gradlib.atomistic._training.trainer.loss import Loss, checked_loss
from gradlib.atomistic._training.trainer.schedule import checked_schedule
from gradlib.atomistic._training.trainer.sections import choice, is_given, number, section
from gradlib.atomistic._training.trainer.systems import Systems, checked_data
from gradlib.atomistic.formats.dp.typed_nodes import Node

_SECTIONS = ("model", "learning_rate", "loss", "optimizer", "training", "validating", "nvnmd")
_TRAINING: dict[str, Any] = {"seed": 0, "disp_file": "lcurve.out", "disp_freq": 1000, "disp_training": True}
_TRAINING |= {"save_ckpt": "model.ckpt", "save_dir": ".", "save_freq": 1000, "max_ckpt_keep": 5}
_TRAINING |= {"gradient_max_norm": 0, "change_bias_after_training": False}
_TRAINING |= dict.fromkeys(("training_data", "validation_data", "numb_steps", "numb_epoch"))
_TRAINING_ONLY: dict[str, Any] = {"mixed_precision": None, "ckpt_keep_ratio": None, "acc_freq": 1}
_TRAINING_ONLY |= dict.fromkeys(("enable_ema", "disp_avg", "profiling", "enable_profiler", "tensorboard"), False)
_TRAINING_ONLY |= dict.fromkeys(("data_dict", "model_prob", "num_epoch_dict"))
# These tune DeePMD-kit's own backends, or only matter beside an unsupported key.
_TRAINING_IGNORED = """stat_file stat_file_mode time_training zero_stage neighbor_graph_method enable_compile
    enable_tf32 numb_test ema_decay ema_ckpt_keep profiling_file tensorboard_log_dir tensorboard_freq"""
_VALIDATING_IGNORED = """validation_freq save_best save_best_dir max_best_ckpt validation_metric full_val_file
    full_val_start compiled_infer tf32_infer amp_infer"""
# Earlier versions of DeePMD-kit had these in `training` itself.
_MOVED = {
    "training_data": "systems set_prefix batch_size sys_probs sys_weights auto_prob auto_prob_style",
    "learning_rate": "warmup_steps warmup_ratio warmup_start_factor",
    "optimizer": "opt_type adam_beta1 adam_beta2 weight_decay",
}


@dataclasses.dataclass(frozen=True)
class Recipe:
    model: Node
    """Checked when the model is built."""
    learning_rate: Node
    loss: Loss
    directions: optax.GradientTransformation
    """From a gradient to the change of the weights at a learning rate of -1."""
    training: Node
    training_data: Node
    validation_data: Node | None

    @property
    def curve_path(self) -> Path:
        return Path(self.training.text("disp_file"))

    @property
    def checkpoint_prefix(self) -> Path:
        return Path(self.training.text("save_dir"), self.training.text("save_ckpt"))

    def steps(self, systems: Systems) -> int:
        if is_given(self.training, "numb_epoch"):
            return math.ceil(self.training.number("numb_epoch") * systems.steps_per_epoch)
        return self.training.integer("numb_steps")


def checked_recipe(entries: dict[str, Any]) -> Recipe:
    root = section(Node(entries), dict.fromkeys(_SECTIONS))
    training = root.child("training")
    for name, keys in _MOVED.items():
        holder = training if name == "training_data" else root
        for key in sorted(training.entries.keys() & keys.split()):
            if key in (target := holder.child(name, {})).entries:
                raise ValueError(f"{training.name(key)} and {target.name(key)} are both given; remove one")
            holder.entries[name] = target.entries | {key: training.entries.pop(key)}
    if root.child("nvnmd", {}).flag("enable", False):
        root.child("nvnmd").refuse("enable", "gradlib does not implement it")
    switches = dict.fromkeys(("full_validation", "ema_full_validation"), False)
    section(root.child("validating", {}), {}, only=switches, ignored=_VALIDATING_IGNORED)

    training = section(training, _TRAINING, only=_TRAINING_ONLY, ignored=_TRAINING_IGNORED)
    if has_epochs := is_given(training, "numb_epoch", instead_of="numb_steps"):
        number(training, "numb_epoch")
    checked_schedule(root.child("learning_rate", {}), 2**62 if has_epochs else training.integer("numb_steps"))
    for key, least in ("seed", 0), ("disp_freq", 1), ("save_freq", 0), ("max_ckpt_keep", 1):
        training.integer(key, minimum=least)
    for key in "disp_training", "change_bias_after_training":
        training.flag(key)
    for key in "disp_file", "save_ckpt":
        if not Path(training.text(key)).name:
            training.fail(key, "the name of a file")
    loss = checked_loss(root.child("loss", {}))
    directions = _directions(root.child("optimizer", {}), number(training, "gradient_max_norm", zero=True))
    data, validation = checked_data(training.child("training_data")), None
    if is_given(training, "validation_data"):
        validation = checked_data(training.child("validation_data"), numb_btch=1)
        validation.integer("numb_btch", minimum=1)
    return Recipe(
        root.child("model", {}), root.child("learning_rate", {}), loss, directions, training, data, validation
    )


def _directions(node: Node, largest_norm: float) -> optax.GradientTransformation:
    """Its state is that of Adam whatever the options, so a restart may change them."""
    node = Node({"type" if key == "opt_type" else key: value for key, value in node.entries.items()}, node.path)
    is_decoupled = choice(node, "type", "adam", "adamw") == "adamw"
    node = section(node, {"type": None, "adam_beta1": 0.9, "adam_beta2": 0.999, "weight_decay": 1e-3 * is_decoupled})
    adam = optax.scale_by_adam(*(number(node, f"adam_beta{i}", zero=True, most=1 - 1e-6) for i in (1, 2)))
    decay = optax.add_decayed_weights(rate) if (rate := number(node, "weight_decay", zero=True)) else optax.identity()
    clipping = optax.clip_by_global_norm(largest_norm) if largest_norm else optax.identity()
    return optax.chain(clipping, adam, decay) if is_decoupled else optax.chain(clipping, decay, adam)
