"""Whole runs. Those that are not slow share one compiled step, on the tests' four devices."""

import contextlib
import functools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import ase.io
import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from gradlib import atomistic
from gradlib.atomistic import formats
from gradlib.atomistic._training.trainer import checkpoints, knots
from gradlib.atomistic._training.trainer.gradients import Gradients
from gradlib.cli import main
from tests.atomistic.training.jobs import changed, write_system
from tests.quick import quick_environment

pytestmark = pytest.mark.usefixtures("quick_compilation")

JOB = changed(loss__start_pref_h=3, training__validation_data={"systems": "data", "batch_size": 2})
LABELS = ["virial", "hessian"]
train = functools.partial(atomistic.train, hessian_atoms=5)  # all of them


def weights(model):
    return np.asarray(ravel_pytree(model.parameters)[0])


def loss_by_hand(model, frames, prefactors, penalty=np.square, power=1):
    """The loss and the root mean square errors, from the networks through the host functions."""
    losses, squares = [], []
    for frame in frames:
        structure, n = (frame.positions, frame.types, frame.cell), len(frame.types)
        found = model.dense().evaluate(*structure)
        errors = [
            (found.energy - frame.energy) / n,
            found.forces - frame.forces,
            np.nan if frame.hessian is None else model.dense().hessian(*structure) - frame.hessian,
            np.nan if frame.virial is None else (found.virial - frame.virial) / n,
        ]
        terms = np.multiply([np.mean(penalty(error)) for error in errors], [n**power, 1, 1, n**power])
        losses.append(np.nansum(terms * prefactors))
        squares.append([np.mean(np.square(error)) for error in errors])
    return np.mean(losses), np.sqrt(np.ma.masked_invalid(squares).mean(0).filled(np.nan))


def assert_first_step_follows(loss):
    """Adam's first moment after one step is a tenth of the gradient."""
    start, after = (checkpoints.read(Path(f"model.ckpt-{step}.dp")) for step in (0, 1))
    flat, unflatten = ravel_pytree(start.model.parameters)
    direction = np.random.default_rng(0).normal(size=flat.shape)
    ahead, behind = (loss(start.model.dense().with_parameters(unflatten(flat + h * direction))) for h in (1e-5, -1e-5))
    assert 10 * ravel_pytree(after.moments[0])[0] @ direction == pytest.approx((ahead - behind) / 2e-5, rel=1e-5)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """The folder of a finished run, and the rows that it reported."""
    rows = []
    with contextlib.chdir(folder := tmp_path_factory.mktemp("unbroken")):
        write_system("data", labels=LABELS)
        train(JOB, "model.dp", report=rows.append)
    return folder, rows


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_system("data", labels=LABELS)


def test_the_curve_has_deepmd_kits_loss_in_its_columns(unbroken):
    folder, rows = unbroken
    frames, start = atomistic.read_frames("data", ["O", "H"], hessians=True), atomistic.load(folder / "model.ckpt-6.dp")
    share = 0.1**0.6
    loss, errors = loss_by_hand(start, frames, [1 + share, 1 + 9 * share, 3 * share, 1 - 0.5 * share])
    want = [6, *np.repeat([loss**0.5, *errors], 2), 0.01 * share]
    assert list(rows[3].values()) == pytest.approx(want, rel=1e-6)
    curve = np.genfromtxt(folder / "lcurve.out", names=True)
    names = ["step", *(f"rmse{term}_{of}" for term in ("", "_e", "_f", "_h", "_v") for of in ("val", "trn")), "lr"]
    assert list(curve.dtype.names) == list(rows[0]) == names and curve["step"].tolist() == [0, 2, 4, 6, 8, 10]
    assert curve[3].tolist() == pytest.approx(want, rel=0.02) and curve["rmse_f_trn"][-1] < curve["rmse_f_trn"][0]
    assert (folder / "lcurve.png").read_bytes().startswith(b"\x89PNG")
    final = atomistic.load(folder / "model.dp")
    assert final.min_distance == 0.1 and "training" not in formats.read_model(folder / "model.dp")["gradlib"]
    np.testing.assert_array_equal(weights(final), weights(atomistic.load(folder / "model.ckpt-10.dp")))


def test_a_broken_run_keeps_the_old_model_and_ends_like_an_unbroken_one(unbroken, capsys):
    def stop(done, _):
        if done == 6:
            raise KeyboardInterrupt

    Path("model.dp").write_text("an older model")
    Path("lcurve.out").write_text("an older curve")
    with pytest.raises(KeyboardInterrupt), pytest.warns(UserWarning, match="moved to earlier-run-1"):
        train(JOB, "model.dp", progress=stop)
    assert Path("model.dp").read_text() == "an older model"
    assert Path("earlier-run-1/lcurve.out").read_text() == "an older curve"
    with Path("lcurve.out").open("a") as file:
        file.write("      6  1.0")
    Path("input.json").write_text(json.dumps(changed(JOB, training__max_ckpt_keep=2)))
    assert main(["train", "input.json", "-o", "model.dp", "--restart", "--hessian-atoms", "5"]) == 0
    assert capsys.readouterr().out.startswith("step 4 ")
    np.testing.assert_array_equal(
        weights(atomistic.load("model.dp")), weights(atomistic.load(unbroken[0] / "model.dp"))
    )
    assert Path("lcurve.out").read_text() == (unbroken[0] / "lcurve.out").read_text()
    assert sorted(path.name for path in Path().glob("*ckpt*")) == ["model.ckpt-10.dp", "model.ckpt-9.dp"]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model__descriptor__rcut": 2.4}, "model.descriptor has changed"),
        ({"model__fitting_net__seed": 4}, "model.fitting_net has changed"),
        ({"training__seed": 1}, "that run had training.seed = 0"),
        ({"training__numb_steps": 8}, "it is past the input's last step"),
        ({"training__training_data__systems": ["data", "data"]}, "the training data has changed"),
        ({"training__training_data__batch_size": 1}, "that run has finished.* training.training_data.batch_size"),
        ({"loss__limit_pref_f": 2}, "that run has finished.* loss.limit_pref_f"),
        ({"learning_rate__start_lr": 0.02}, "that run has finished.* learning_rate.start_lr"),
        ({"optimizer__adam_beta1": 0.8}, "that run has finished.* optimizer.adam_beta1"),
        ({"model__descriptor__trainable": False}, "that run has finished.* trainable"),
    ],
)
def test_a_restart_that_would_not_follow_the_input_is_refused(unbroken, changes, cause):
    shutil.copy(unbroken[0] / "model.ckpt-10.dp", ".")
    with pytest.raises(ValueError, match=f"model.ckpt-10.dp: {cause}.*leave out restart=True"):
        train(changed(JOB, **changes), restart=True)
    assert sorted(os.listdir()) == ["data", "model.ckpt-10.dp"]


def test_what_else_a_restart_refuses(unbroken, capsys):
    shutil.copy(unbroken[0] / "model.ckpt-9.dp", ".")
    with pytest.raises(ValueError, match="did not start from the model to fine-tune"):
        train(JOB, restart=True, finetune=unbroken[0] / "model.dp")
    np.save("data/set.000/force", 1.001 * np.load("data/set.000/force.npy"))
    Path("input.json").write_text(json.dumps(JOB))
    assert main(["train", "input.json", "-o", "model.dp", "--restart"]) == 1
    assert re.search("data has changed.* leave out --restart. .* --finetune start.dp", capsys.readouterr().err)
    tree = formats.read_model("model.ckpt-9.dp")
    tree["gradlib"]["training"]["format_version"] = 3
    formats.write_model("model.ckpt-9.dp", tree)
    with pytest.raises(ValueError, match=r"format_version = 3 .* upgrade it"):
        train(JOB, restart=True)


def test_a_finished_run_goes_on_with_more_steps_another_rate_and_moved_data(unbroken, capsys):
    shutil.copy(unbroken[0] / "model.ckpt-10.dp", ".")
    Path("data").rename("moved")
    entries = changed(JOB, training__training_data__systems="moved", training__validation_data=None)
    entries, rows = changed(entries, training__numb_steps=12, learning_rate__stop_lr=0.005), []
    train(entries, restart=True, report=rows.append)
    assert [row["step"] for row in rows] == [10, 12] and rows[1]["lr"] == pytest.approx(0.005)
    assert rows[0]["rmse_f_trn"] == pytest.approx(unbroken[1][-1]["rmse_f_trn"], rel=1e-12)
    assert "from step 10 on, the run uses the new learning_rate.stop_lr" in capsys.readouterr().err


@pytest.mark.parametrize("version", [1, 2])
def test_a_checkpoint_of_each_format_version_resumes_on_its_own_data_only(unbroken, version):
    """The files are step 6 of JOB."""
    shutil.copy(Path(__file__).parents[2] / "data" / f"checkpoint_v{version}.dp", "model.ckpt-6.dp")
    assert formats.read_model("model.ckpt-6.dp")["gradlib"]["training"]["format_version"] == version
    write_system("other", labels=LABELS, shifts=(0.1, 0))
    with pytest.raises(ValueError, match="the training data has changed"):
        train(changed(JOB, training__training_data__systems="other"), restart=True)
    want = weights(atomistic.load(unbroken[0] / "model.dp"))
    np.testing.assert_allclose(weights(train(JOB, restart=True)), want, rtol=1e-8)


def test_a_run_without_a_seed_draws_one_that_repeats_and_resumes_it(capsys, monkeypatch):
    def first_weights(entries, **options):
        """In place of the first step, a second run starts in the folder and is refused."""

        def start_another(*_):
            with pytest.raises(ValueError, match=r"model\.ckpt is in use by another run"):
                train(changed(entries, training__disp_file="other.out"))
            raise KeyboardInterrupt

        monkeypatch.setattr(Gradients, "__call__", start_another)
        with pytest.raises(KeyboardInterrupt):
            train(entries, **options)
        seeds = re.findall(r"uses the seed (\d+)", capsys.readouterr().err)
        return weights(atomistic.load("model.ckpt-0.dp")).tolist(), *map(int, seeds)

    unseeded = changed(JOB, model__fitting_net__seed=None)
    first, seed = first_weights(unseeded)
    assert first_weights(unseeded, restart=True) == (first, seed)
    with pytest.warns(UserWarning, match="earlier run"):
        assert first_weights(changed(unseeded, training__seed=seed)) == (first,)
        assert first_weights(unseeded)[0] != first
    assert not list(Path().glob("*.lock"))


def test_no_input_is_moved_or_replaced(unbroken):
    shutil.copy(unbroken[0] / "model.dp", "model.ckpt-10.dp")
    Path("link.dp").symlink_to("model.ckpt-10.dp")
    shutil.copy(unbroken[0] / "model.dp", "old.dp")
    Path("input.yaml").write_text(json.dumps(JOB))
    Path("lcurve.out").write_text("a pair table with an unlucky name")
    for arguments, options in [
        ([JOB], {"finetune": "link.dp"}),
        ([JOB, "./old.dp"], {"finetune": "old.dp"}),
        (["input.yaml", "input.yaml"], {}),
        ([changed(JOB, model__use_srtab="lcurve.out")], {}),
        ([changed(JOB, training__validation_data__systems="old.dp#/group"), "old.dp"], {}),
    ]:
        with pytest.raises(ValueError, match="is an input"):
            train(*arguments, **options)


def test_labels_under_other_names(unbroken, capsys):
    structures = []
    for frame in atomistic.read_frames("data", ["O", "H"]):
        structures.append(atoms := ase.Atoms(frame.symbols, frame.positions, cell=frame.cell, pbc=True))
        atoms.info["E"], atoms.arrays["F"] = frame.energy, frame.forces
    ase.io.write("data.extxyz", structures)
    entries = changed(JOB, training__training_data__systems=["data.extxyz", "data"], training__numb_steps=0)
    Path("input.json").write_text(json.dumps(entries))
    command = ["train", "input.json", "-o", "model.dp", "--hessian-atoms", "5"]
    assert main(command) == 1 and "--keys" in capsys.readouterr().err
    assert main([*command, "--keys", "energy=E", "forces=F"]) == 0
    assert np.genfromtxt("lcurve.out", names=True)["rmse_e_trn"] == pytest.approx(
        unbroken[1][0]["rmse_e_trn"], rel=0.05
    )


def test_nan_stops_the_run_and_leaves_the_last_good_checkpoint():
    Path("model.dp").write_text("an older model")
    exploding = changed(JOB, learning_rate={"start_lr": 1e29, "warmup_steps": 2}, training__save_freq=1)
    exploding = changed(exploding, optimizer={"type": "AdamW", "weight_decay": 1e29})
    with pytest.raises(ValueError, match=r"NaN or infinite at step \d, on data/set.000, frame 0; .*frame 1\.") as stop:
        train(exploding, "model.dp")
    last = checkpoints.existing(Path("model.ckpt"))[-1]
    assert str(stop.value).endswith(str(last)) and np.isfinite(weights(atomistic.load(last))).all()
    assert Path("model.dp").read_text() == "an older model"


def test_fine_tuning_does_not_see_the_zero_of_energy_and_spares_frozen_weights(unbroken):
    pretrained, results = atomistic.load(unbroken[0] / "model.dp"), []
    entries = changed(JOB, model={"descriptor": {"trainable": False}}, training__numb_steps=2)
    for name, shifts in ("same", (0, 0)), ("shifted", (35.0, -60.0)):
        write_system(f"{name}/data", labels=LABELS, shifts=shifts)
        with contextlib.chdir(name):
            tuned = train(entries, finetune=pretrained)
            results.append(loss_by_hand(tuned, atomistic.read_frames("data", ["O", "H"]), 0)[1][:2])
    np.testing.assert_allclose(*results, rtol=1e-8)
    same = jax.tree.map(np.array_equal, tuned.parameters, pretrained.parameters)
    assert all(jax.tree.leaves(same["descriptor"])) and not any(jax.tree.leaves(same["fitting"]))


def test_knots_are_placed_anew_once_the_weights_have_outgrown_them(unbroken):
    model = atomistic.load(unbroken[0] / "model.ckpt-0.dp")
    steeper = model.with_parameters(jax.tree.map(lambda array: 8 * np.asarray(array), model.parameters))
    worn, fresh = (
        max(map(max, (t.error for t in m.measured().tables.values()))) for m in (steeper, knots.refreshed(steeper))
    )
    assert knots.refreshed(model) is model and worn > 1e-3 and fresh < 1e-5


def test_the_gradient_is_that_of_the_loss_on_the_networks():
    train(changed(JOB, training__numb_steps=1))
    frames = atomistic.read_frames("data", ["O", "H"], hessians=True)
    assert_first_step_follows(lambda model: loss_by_hand(model, frames, [2, 10, 3, 0.5])[0])


@pytest.mark.slow
def test_every_seed_counts_in_fine_tuning(unbroken):
    write_system("data", frames=8, labels=LABELS)
    entries, results = changed(JOB, training__numb_steps=3), []
    for i, key in enumerate(
        ["training__seed", "model__descriptor__seed", "model__fitting_net__seed", "training__seed"]
    ):
        own = changed(entries, training__save_dir=str(i), training__disp_file=f"{i}/curve", **{key: 9})
        results.append(weights(train(own, finetune=unbroken[0] / "model.dp")).tobytes())
    assert len(set(results)) == 3 and results[0] == results[3]


@pytest.mark.slow
def test_sampled_rows_of_hessians_in_systems_of_several_sizes_on_all_devices():
    Path("data/set.000/hessian.npy").unlink()
    write_system("data/more", 4, 3, seed=1, labels=["hessian"])
    entries = changed(loss__start_pref_h=1, loss__limit_pref_h=1, learning_rate={"start_lr": 1e-30, "stop_lr": 0})
    entries = changed(entries, training__numb_steps=150, training__disp_freq=1, training__save_freq=0)
    rows = []
    model = atomistic.train(changed(entries, training__training_data__batch_size=[2, 3]), report=rows.append)
    sampled = np.array([row["rmse_h_trn"] for row in rows])
    want = loss_by_hand(model, atomistic.read_frames("data/more", ["O", "H"], hessians=True), 0)[1][2]
    assert 50 < np.isnan(sampled).sum() < 100 and np.nanstd(sampled) > 0.01 * want
    assert np.nanmean(sampled**2) == pytest.approx(want**2, rel=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 3])
def test_the_huber_loss_and_its_gradient_on_any_number_of_devices(devices):
    def huber(error):
        return np.where(np.abs(error) < 0.3, np.square(error) / 2, 0.3 * (np.abs(error) - 0.15))

    entries = changed(loss__use_huber=True, loss__huber_delta=0.3, training__numb_steps=1)
    atomistic.train(entries, devices=jax.devices()[:devices])
    frames = atomistic.read_frames("data", ["O", "H"])
    assert_first_step_follows(lambda model: loss_by_hand(model, frames, [2, 10, 0, 0.5], huber, 0)[0])


@pytest.mark.slow
def test_a_network_that_has_no_table_is_trained_as_it_is():
    entries = changed(model__descriptor__activation_function="relu", training__change_bias_after_training=True)
    with pytest.warns(UserWarning, match="runs on its networks.*relu"):
        model = atomistic.train(entries, devices=jax.devices()[:1])
    frames = atomistic.read_frames("data", ["O", "H"])
    errors = [model.evaluate(frame.positions, frame.types, frame.cell).energy - frame.energy for frame in frames]
    assert not model.is_tabulated and abs(sum(errors)) < 1e-9


@pytest.mark.slow
def test_a_float32_run_that_is_killed_again_and_again_ends_like_an_unbroken_one():
    """Its rate is high enough to wear the knots out."""
    write_system("data/more", 4, 7, seed=1)
    entries = changed(model__fitting_net__precision="float32", learning_rate={"start_lr": 0.1, "stop_lr": 0.05})
    entries = changed(entries, training__numb_steps=330, training__save_freq=110, training__disp_freq=1)
    entries["training"]["training_data"]["systems"] = str(Path("data").resolve())
    Path("input.json").write_text(json.dumps(entries))
    command = [sys.executable, "-m", "gradlib", "train", "../input.json", "-o", "model.dp", "--restart"]
    options = {"env": quick_environment(), "stdout": subprocess.DEVNULL}
    for name, signs in ("whole", []), ("killed", ["model.ckpt-110.dp", ".*ckpt-220.dp"]):
        Path(name).mkdir()
        for sign in signs:  # the second is the scratch file of a checkpoint that is being written
            with subprocess.Popen(command, cwd=name, **options) as process:
                while (
                    process.poll() is None
                    and not any(Path(name).glob(sign))
                    and not Path(name, "model.ckpt-220.dp").exists()
                ):
                    time.sleep(0.001)
                process.kill()
            assert process.returncode == -signal.SIGKILL and not Path(name, "model.dp").exists()
        subprocess.run(command, cwd=name, check=True, **options)
    whole, killed, first, last = map(
        atomistic.load, ["whole/model.dp", "killed/model.dp", *checkpoints.existing(Path("whole/model.ckpt"))[::3]]
    )
    assert whole.dtype == np.float32 and not np.array_equal(*(m.tables["se_e2_a O"].knots for m in (first, last)))
    np.testing.assert_array_equal(weights(killed), weights(whole))
    assert Path("killed/lcurve.out").read_text() == Path("whole/lcurve.out").read_text()
