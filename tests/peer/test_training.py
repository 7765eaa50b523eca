"""Schedules, probabilities, the loss, Adam's steps and deviations, beside DeePMD-kit's own."""

import copy
import shutil

import jax
import numpy as np
import pytest

from gradlib import atomistic
from gradlib.atomistic import formats
from gradlib.atomistic._training.section import Section
from gradlib.atomistic._training.trainer.input_file import standardised
from gradlib.atomistic._training.trainer.schedule import checked_schedule
from gradlib.atomistic._training.trainer.systems import checked_data, read_systems
from gradlib.atomistic._training.trainer.training_input import TrainingInput
from gradlib.cli import main
from tests.atomistic.training.jobs import VERSION_0, changed, write_system

pytest.importorskip("deepmd", reason="DeePMD-kit is not installed; these tests run in an environment of their own")
pytestmark = [
    pytest.mark.usefixtures("quick_compilation"),
    pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning"),
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("steps", [7, 1005, 1010, 12000])
@pytest.mark.parametrize(
    "options",
    [
        {"type": "exp"},
        {"type": "exp", "decay_steps": 3, "warmup_ratio": 0.3, "warmup_start_factor": 0.1},
        {"type": "exp", "decay_steps": 30, "decay_rate": 0.9, "smooth": True},
        {"type": "cosine", "warmup_steps": 2},
        {"type": "wsd", "warmup_steps": 2},
        {"type": "wsd", "decay_type": "cosine", "decay_phase_ratio": 1},
    ],
    ids=str,
)
def test_learning_rates(options, steps):
    from deepmd.dpmodel.utils.learning_rate import BaseLR

    options = options | {"start_lr": 2e-3, "stop_lr": 3e-8}
    ours, theirs = checked_schedule(Section(options), steps), BaseLR(num_steps=steps, **options)
    np.testing.assert_allclose(list(map(ours.rate, range(steps + 1))), theirs.value(np.arange(steps + 1)), rtol=1e-9)


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": "auto:7"},
        {"batch_size": "mixed:4"},
        {"batch_size": "max:7", "auto_prob": "prob_sys_size;0:1:0.2;1:3:0.9"},
        {"batch_size": 2, "sys_probs": [-1, 0.3, -1]},
    ],
    ids=str,
)
def test_batch_sizes_and_probabilities(options):
    from deepmd.utils.data_system import DeepmdDataSystem

    for name, atoms, frames in ("a", 3, 11), ("b", 5, 8), ("c", 2, 9):
        write_system(name, atoms, frames)
    shutil.copytree("a/set.000", "a/set.001")
    ours = read_systems(
        checked_data(Section({"systems": list("abc"), **options})), lambda path: atomistic.read_frames(path, ["O", "H"])
    )
    chances = {"sys_probs": options.get("sys_probs"), "auto_prob_style": options.get("auto_prob", "prob_sys_size")}
    theirs = DeepmdDataSystem(list("abc"), options["batch_size"], 1, type_map=["O", "H"], **chances)
    assert [ours.mixed_size or size for size in ours.batch_sizes] == list(theirs.batch_size)
    np.testing.assert_allclose(ours.probabilities, theirs.sys_probs)


@pytest.mark.parametrize("decay_steps", [10, 5000])
def test_an_input_for_version_0_means_what_deepmd_kit_converts_it_to(decay_steps):
    from deepmd.utils.compat import update_deepmd_input

    write_system("data")
    flat = VERSION_0 | {"decay_steps": decay_steps}
    ours, theirs = (
        TrainingInput(standardised(each)) for each in (flat, update_deepmd_input(copy.deepcopy(flat), False))
    )
    assert ours.model.entries["descriptor"] == theirs.model.entries["descriptor"] | {"type": "se_e2_a"}
    assert ours.model.entries["fitting_net"].items() >= theirs.model.entries["fitting_net"].items()
    assert ours.settings == pytest.approx(theirs.settings) and ours.seed == theirs.seed


@pytest.mark.parametrize(
    ("loss", "optimizer"),
    [
        ({"start_pref_h": 2, "limit_pref_h": 1}, {"type": "Adam", "weight_decay": 0.1}),
        ({"use_huber": True, "huber_delta": [0.1, 0.7, 0.3]}, {"type": "AdamW", "weight_decay": 0.1}),
        ({"intensive_ener_virial": True}, {"type": "Adam"}),
    ],
    ids=["Hessians", "Huber", "intensive"],
)
def test_ten_steps_end_where_deepmd_kits_do(loss, optimizer):
    import torch
    from deepmd.pt.loss import EnergyStdLoss
    from deepmd.pt.model.model import BaseModel

    arrays, types = write_system("data", labels=["virial", "hessian"])
    entries, rows = changed(optimizer=optimizer, training__disp_freq=1, training__save_freq=0), []
    entries["loss"] |= {"limit_pref_e": 1, "limit_pref_f": 1, **loss}
    atomistic.train(entries, hessian_atoms=5, report=rows.append)

    peer = BaseModel.deserialize(formats.read_model("model.ckpt-0.dp")["model"])
    if "start_pref_h" in loss:
        peer.enable_hessian()
    trained = [value for name, value in peer.named_parameters() if "compress" not in name]
    stepper = getattr(torch.optim, optimizer.pop("type"))(trained, **optimizer)
    labels = {name: torch.tensor(array.reshape(2, -1)) for name, array in arrays.items()}
    inputs = {"coord": labels["coord"], "box": labels["box"], "atype": torch.tensor(np.tile(types, (2, 1)))}
    labels |= {f"find_{name}": 1.0 for name in arrays} | {"force": torch.tensor(arrays["force"])}
    measure = EnergyStdLoss(starter_learning_rate=0.01, **entries["loss"])
    for row in rows:
        stepper.param_groups[0]["lr"] = row.pop("lr")
        _, value, shown = measure(inputs, peer, labels, 5, stepper.param_groups[0]["lr"])
        theirs = {f"{name}_trn": float(error) for name, error in shown.items() if name.startswith("rmse")}
        assert row == pytest.approx({"step": row["step"], **theirs}, rel=1e-4)
        stepper.zero_grad()
        value.backward()
        stepper.step()
    assert len(rows) == 11 and rows[-1]["rmse_trn"] < 0.8 * rows[0]["rmse_trn"]


def test_deviations():
    from deepmd.infer import calc_model_devi

    class Evaluated:
        """DeePMD-kit computes no forces from a .dp file."""

        def __init__(self, path):
            self.found = atomistic.load(path).evaluate(arrays["coord"][0], types, arrays["box"][0])

        def eval(self, *_, **__):
            return np.reshape(self.found.energy, (1, 1)), self.found.forces[None], self.found.virial.reshape(1, 9)

    (arrays, types), paths = write_system("data", frames=1), [f"{seed}.dp" for seed in range(3)]
    frames = atomistic.read_frames("data", ["O", "H"])
    for seed, path in enumerate(paths):
        atomistic.create(changed()["model"], frames, key=jax.random.key(seed)).save(path)
    words = ["--atomic", "--relative", "0.1", "--relative-v", "0.2"]
    assert main(["deviation", "data", "--models", *paths, "-o", "ours", *words]) == 0
    options = {"atomic": True, "relative": 0.1, "relative_v": 0.2}  # the last fails there on several frames
    want = calc_model_devi(arrays["coord"], arrays["box"], types, list(map(Evaluated, paths)), **options)
    np.testing.assert_allclose(np.loadtxt("ours", ndmin=2), want, rtol=1e-5)
