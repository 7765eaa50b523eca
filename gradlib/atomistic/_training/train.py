"""The public `train`. It imports the trainer only when it is called, because that loads optax, ASE and PyYAML."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from gradlib._core.advice import offering
from gradlib._core.arguments import static_int
from gradlib._core.files import FilePath
from gradlib.atomistic._api.potential import Potential
from gradlib.atomistic._api.tensor_model import TensorModel


@offering("keys", "finetune", "restart")
def train(
    input: FilePath | Mapping[str, Any],
    output: FilePath | None = None,
    *,
    finetune: Potential | TensorModel | FilePath | None = None,
    restart: bool = False,
    keys: Mapping[str, str | None] | None = None,
    hessian_atoms: int = 2,
    devices: Sequence[Any] | None = None,
    progress: Callable[[int, int], None] | None = None,
    report: Callable[[dict[str, float]], None] | None = None,
) -> Potential | TensorModel:
    """Trains a model as a DeePMD input says, and returns it tabulated. `gradlib train` calls this function.

    It writes the learning curve, its picture and checkpoints where the input says, by default in the working folder.
    The model has the input's precision, whatever `jax_enable_x64` is. It is a `TensorModel` if the fitting net's type
    is "dipole" or "polar".

    Args:
        input: a JSON or YAML file, or its entries.
        output: where to save the model, once it is trained: a .dp or .yaml file.
        finetune: a model to start from. Its offsets are first refitted to the training data.
        restart: continue from the last checkpoint, if there is one. The result is that of an uninterrupted run.
        keys: the names of labels that have unusual ones, as for `read_frames`.
        hessian_atoms: the number of randomly chosen atoms whose rows of a frame's Hessian each step uses.
        devices: the devices that share each batch. The default is all devices of this process.
        progress: called with the number of steps done and their total.
        report: called with each row of the learning curve, as a dict by the names of the columns.

    Raises:
        ValueError: before any work, if a key is unknown or not supported, if another run uses the same files, or if
            the checkpoint is from another input or other data. Later, if the loss is NaN.
    """
    from gradlib.atomistic._training.trainer import job

    rows = static_int("hessian_atoms", hessian_atoms, minimum=1)
    if not (devices := jax.local_devices() if devices is None else list(devices)):
        raise ValueError("devices must hold at least one device, but was empty")
    with jax.enable_x64(True):
        return job.run(input, output, finetune, restart, keys, rows, devices, progress or _ignore, report or _ignore)


def _ignore(*_: Any) -> None:
    pass
