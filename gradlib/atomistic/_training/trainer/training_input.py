"""A whole training input, checked."""

import math
from pathlib import Path
from typing import Any

import optax

from gradlib.atomistic._training.config import require_supported_kind, seeds
from gradlib.atomistic._training.section import Section
from gradlib.atomistic._training.trainer.loss import checked_loss
from gradlib.atomistic._training.trainer.old_layouts import in_present_layout
from gradlib.atomistic._training.trainer.schedule import checked_schedule
from gradlib.atomistic._training.trainer.systems import Systems, checked_data
from gradlib.atomistic.formats.dp.typed_nodes import Node

_UNSUPPORTED = """mixed_precision ckpt_keep_ratio enable_ema disp_avg profiling enable_profiler tensorboard data_dict
    model_prob num_epoch_dict restart"""
# These keys tune DeePMD-kit's own backends, belong to an unsupported feature, or no longer do anything there.
_PASSED_OVER = """stat_file stat_file_mode time_training zero_stage neighbor_graph_method enable_compile enable_tf32
    ema_decay ema_ckpt_keep profiling_file tensorboard_log_dir tensorboard_freq numb_test load_ckpt"""
_PASSED_OVER_IN_VALIDATING = """validation_freq save_best save_best_dir max_best_ckpt validation_metric full_val_file
    full_val_start compiled_infer tf32_infer amp_infer"""


class TrainingInput:
    """Reads every key of the input except those in `model`, and refuses the keys that it has not read.

    Attributes that have the name of a key in `training` hold that key's value.
    """

    def __init__(self, entries: dict[str, Any]) -> None:
        root = in_present_layout(Section(entries))
        self.model = Node(root.entries).child("model", {})
        """`ModelSection` checks it, together with the model that the run starts from."""
        require_supported_kind(Section(self.model.entries, "model"))
        training, self.learning_rate = root.child("training"), root.child("learning_rate", {})
        root.require_off("with_distrib")
        root.pass_over("model nvnmd")
        Node(root.entries).child("nvnmd", {}).refuse_if_set("enable")
        root.child("validating", {}).require_off("full_validation ema_full_validation")
        root.child("validating", {}).pass_over(_PASSED_OVER_IN_VALIDATING)
        training.require_off(_UNSUPPORTED, acc_freq=1)
        training.pass_over(_PASSED_OVER)

        has_epochs = training.has("numb_epoch", instead_of="numb_steps")
        self._numb_epoch = training.positive("numb_epoch") if has_epochs else None
        self._numb_steps = 2**62 if has_epochs else training.integer("numb_steps")  # the data will tell the number
        checked_schedule(self.learning_rate, self._numb_steps)
        self.seed = training.integer("seed") if training.has("seed") else None
        self.model_seeds = list(seeds(self.model))
        self.has_seed = self.seed is not None or bool(self.model_seeds)
        self.disp_freq = training.integer("disp_freq", 1000, minimum=1)
        self.disp_training = training.flag("disp_training", True)
        self.save_freq = training.integer("save_freq", 1000)
        self.max_ckpt_keep = training.integer("max_ckpt_keep", 5, minimum=1)
        self.change_bias_after_training = training.flag("change_bias_after_training", False)
        self.curve_path = _file(training, "disp_file", "lcurve.out")
        self.save_dir = Path(training.text("save_dir", "."))
        self.checkpoint_prefix = self.save_dir / _file(training, "save_ckpt", "model.ckpt")

        self.loss = checked_loss(root.child("loss", {}), Section(self.model.entries, "model").child("fitting_net", {}))
        largest_norm = training.positive("gradient_max_norm", 0, or_zero=True)
        self.optimizer = _optimizer(root.child("optimizer", {}), largest_norm)
        self.training_data = checked_data(data := training.child("training_data"))
        self.validation_data, self.numb_btch = None, 0
        if training.has("validation_data"):
            self.validation_data = checked_data(training.child("validation_data"))
            self.numb_btch = training.child("validation_data").integer("numb_btch", 1, minimum=1)
        root.refuse_unread()

        sections = self.learning_rate, root.child("loss", {}), root.child("optimizer", {}), data
        self.settings = {each.name(key): value for each in sections for key, value in each.values_read.items()}
        """The keys that decide how each step changes the weights, with their values."""
        self.settings |= {"training.gradient_max_norm": largest_norm, "training.training_data.systems": None}

    def steps(self, systems: Systems) -> int:
        return self._numb_steps if self._numb_epoch is None else math.ceil(self._numb_epoch * systems.steps_per_epoch)


def _file(section: Section, key: str, default: str) -> Path:
    if not (path := Path(section.text(key, default))).name:
        section.fail(key, "the name of a file")
    return path


def _optimizer(section: Section, largest_norm: float) -> optax.GradientTransformation:
    """It has no learning rate: the run multiplies its updates by minus the rate.

    Its state is Adam's for all options, so a restart may change the options.
    """
    is_adamw = section.choice("type", "adam", "adamw") == "adamw"
    defaults = {"adam_beta1": 0.9, "adam_beta2": 0.999}
    adam = optax.scale_by_adam(*(section.positive(*each, or_zero=True, most=1 - 1e-6) for each in defaults.items()))
    rate = section.positive("weight_decay", 0, or_zero=True)
    decay = optax.add_decayed_weights(rate) if rate else optax.identity()
    clipping = optax.clip_by_global_norm(largest_norm) if largest_norm else optax.identity()
    return optax.chain(clipping, adam, decay) if is_adamw else optax.chain(clipping, decay, adam)
