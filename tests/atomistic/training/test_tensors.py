"""The labels of dipoles and polarisabilities, and training on them."""

import shutil
from pathlib import Path

import ase.units
import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from gradlib import atomistic
from gradlib.atomistic._training.trainer import checkpoints
from tests.atomistic.tensors import POLAR_JOB, TENSORS, assert_close, write_tensor_system
from tests.atomistic.training.jobs import changed

pytestmark = [
    pytest.mark.usefixtures("quick_compilation"),
    pytest.mark.filterwarnings("ignore:a TensorFlow graph converted"),
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(path="data", kind="dipole", **options):
    return atomistic.read_frames(path, ["H", "O"], kind=kind, **options)


@pytest.mark.parametrize("name", ["atomic_{}.npy", "atom_{}.npy", "atomic_{}.raw", "{}.npy"])
@pytest.mark.parametrize(("kind", "shape"), [("dipole", (3,)), ("polarizability", (3, 3))])
@pytest.mark.parametrize("selected", [None, ["O"]])
@pytest.mark.parametrize("is_flat", [True, False])
def test_atomic_labels_under_each_name_and_for_all_or_some_atoms(name, kind, shape, selected, is_flat):
    types = write_tensor_system("data", 7)[1]
    has_row = (types == 0) | (selected is None)
    labels = np.random.default_rng(0).normal(size=(2, has_row.sum(), *shape))
    path = f"data/set.000/{name.format(kind)}"
    if name.endswith(".raw"):
        np.savetxt(path, labels.reshape(2 if is_flat else 1, -1))
    else:
        np.save(path, labels.reshape(2, -1) if is_flat else labels.reshape(-1, *shape) if "atom_" in name else labels)
    for frame, own in zip(read(kind=kind, selected_types=selected), labels, strict=True):
        np.testing.assert_array_equal(frame.atomic[has_row], own)
        assert not frame.atomic[~has_row].any() and frame.total is None and frame.energy is None


def test_a_system_of_mixed_types_loses_the_rows_of_its_virtual_atoms():
    arrays, _ = write_tensor_system("data", 3, dipole=(3,), atom_dipole=(3, 3), atomic_weight=(3,))
    np.save("data/set.000/real_atom_types", [[0, -1, 1], [1, 1, 0]])
    first, second = read()
    np.testing.assert_array_equal(first.atomic, arrays["atom_dipole"][0, [0, 2]])
    np.testing.assert_array_equal(first.atom_weight, arrays["atomic_weight"][0, [0, 2]])
    np.testing.assert_array_equal(second.total, arrays["dipole"][1])


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [
        ({"polarizability": (9,)}, "has no dipole.npy or atomic_dipole.npy"),
        ({"atom_dipole": (6, 3)}, "frame 0: atomic_dipole must have a row for each of the 7 atoms or for the . of"),
        ({"dipole": (4,)}, "dipole.npy, frame 0: a frame must have rows of 3 numbers"),
        ({"atom_dipole": (7, 3), "atomic_dipole": (7, 3)}, "both atom_dipole.npy and atomic_dipole.npy"),
        ({"atom_dipole": (7, 3), "dipole": (7, 3)}, r"dipole must have shape \(3,\)"),
    ],
)
def test_labels_that_do_not_fit_are_refused(shapes, cause):
    write_tensor_system("data", 7, **shapes)
    with pytest.raises(ValueError, match=cause):
        read(selected_types=["O"])


def test_labels_of_ase_with_other_names_and_units():
    info = {"REF_dipole": np.array([1.0, 2, 3]), "REF_dipole_unit": "Debye", "dipole": np.zeros(3)}
    atoms = ase.Atoms("OH", [[0, 0, 0], [1, 0, 0]], info=info)
    atoms.arrays["atomic_dipole"] = np.ones((2, 3))  # it belongs to the other dipole
    [frame] = read(atoms, keys={"dipole": "REF_dipole"})
    np.testing.assert_allclose(frame.total, np.array([1, 2, 3]) * 0.2081943, rtol=1e-6)
    assert frame.atomic is None and read(atoms)[0].atomic.all()
    del atoms.info["dipole"], atoms.arrays["atomic_dipole"]
    with pytest.raises(ValueError, match=r"no dipole and no atomic_dipole.*'dipole': 'REF_dipole'"):
        read(atoms)
    with pytest.raises(ValueError, match=r"must have energy labels.*was read for its dipole"):
        atomistic.demo_model().with_offsets([frame])


@pytest.mark.parametrize("label", ["polarizability", "atom_polarizability"])
def test_a_new_models_shifts_are_the_means_of_the_labels_diagonals(label):
    for name, atoms in ("a", 3), ("b", 8):
        types = write_tensor_system(f"data/{name}", atoms, seed=atoms)[1]
        atomic = np.array([4.0, -1.5])[types, None, None] * np.array([[0.5, 7, 7], [7, 1, 7], [7, 7, 1.5]])
        np.save(f"data/{name}/set.000/{label}", [atomic.sum(0) if label == "polarizability" else atomic] * 2)
    model = atomistic.create(POLAR_JOB["model"], read(kind="polarizability"), key=jax.random.key(0))
    assert_close(model.core.offsets(), np.array([4.0, -1.5])[:, None, None] * np.eye(3), 1e-12)


def loss_by_hand(model, frames, power):
    """The loss of `POLAR_JOB`, and its two errors. The total's term is divided by this `power` of the atoms."""
    local, total, loss = [], [], 0
    for frame in frames:
        found = model.dense().evaluate(frame.positions, frame.symbols, frame.cell)
        own = np.isin(frame.symbols, model.selected_types)
        if frame.atomic is not None:
            local.append(np.mean((frame.atom_weight[:, None, None] * (found.atomic - frame.atomic))[own] ** 2))
            loss += 2 * local[-1]
        total.append(np.mean((found.total - frame.total) ** 2) / own.sum() ** 2)
        loss += 0.5 * total[-1] * own.sum() ** (2 - power)
    return loss / len(frames), np.mean(local), np.mean(total)


@pytest.mark.parametrize("selection", ["model__fitting_net__sel_type", pytest.param("", marks=pytest.mark.slow)])
def test_the_steps_follow_the_loss_and_a_restart_repeats_them(selection):
    """The tests' four devices share two frames, so two of them split the atoms of each frame."""
    write_tensor_system("data", 7, 1, polarizability=(9,), atom_polarizability=(7, 9), atom_weight=(7,))
    write_tensor_system("other", 7, 1, polarizability=(9,))
    shutil.move("other/set.000", "data/set.001")
    job = changed(POLAR_JOB, training__save_freq=1, training__max_ckpt_keep=20, training__numb_steps=4)
    job, rows = changed(job, **{selection: [1]} if selection else {"model__atom_exclude_types": [0]}), []
    model = atomistic.train(job, "model.dp", report=rows.append)
    assert model.selected_types == ("H",) and model.is_tabulated and atomistic.load("model.dp").kind == model.kind

    start, after = (checkpoints.read(Path(f"model.ckpt-{step}.dp")) for step in (0, 1))
    frames, (weights, unravel) = read(kind="polarizability"), ravel_pytree(start.model.parameters)
    errors = [rows[0][f"rmse{term}_trn"] for term in ("", "_lc", "_gl")]
    np.testing.assert_allclose(errors, np.sqrt(loss_by_hand(start.model, frames, bool(selection))), rtol=1e-6)
    step = np.random.default_rng(0).normal(0, 1e-6, len(weights))
    moved = (start.model.dense().with_parameters(unravel(weights + each)) for each in (step, -step))
    plus, minus = (loss_by_hand(each, frames, bool(selection))[0] for each in moved)
    gradient = 10 * ravel_pytree(after.moments[0])[0]  # Adam's first moment after one step is a tenth of it
    assert gradient @ step == pytest.approx((plus - minus) / 2, rel=1e-4)

    for step in 3, 4:
        Path(f"model.ckpt-{step}.dp").unlink()
    again = atomistic.train(job, restart=True)
    np.testing.assert_array_equal(ravel_pytree(again.parameters)[0], ravel_pytree(model.parameters)[0])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:more neighbours")
def test_fine_tuning_a_graph_refits_its_shifts_and_checks_the_input():
    types = write_tensor_system("data", 7)[1]
    graph, job = TENSORS / "v3_tensor_polar.pb.gz", changed(POLAR_JOB, model={}, training__numb_steps=0)
    np.save("data/set.000/atomic_polarizability", np.tile(40 * np.eye(3).ravel(), (2, (types == 1).sum())))
    job["loss"]["pref"], fitting = 0, {"type": "polar", "sel_type": [1, 2], "fit_diag": False}
    model = atomistic.train(changed(job, model__fitting_net=fitting), finetune=graph)
    frames = read(kind="polarizability", selected_types=["H"])
    values = [model.evaluate(each.positions, each.symbols, each.cell).atomic[types == 1] for each in frames]
    assert np.trace(np.mean(values, (0, 1))) / 3 == pytest.approx(40)
    for key, value in {"sel_type": [1], "fit_diag": True, "scale": 2.0, "type": "dipole"}.items():
        with pytest.raises(ValueError, match=f"fitting_net.{key} = "):
            atomistic.train(changed(job, model__fitting_net=fitting | {key: value}), finetune=graph)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"loss": {"type": "ener"}}, "loss.type must be 'tensor'"),
        ({"model__fitting_net": {"neuron": [2]}}, "loss.type must be 'ener'"),
        ({"loss__pref": None}, "loss.pref is missing"),
        ({"loss__pref": 0, "loss__pref_atomic": 0}, "must have a prefactor above 0"),
        ({"loss__start_pref_e": 1}, "start_pref_e is an unknown key"),
        ({"loss__pref": 0}, "no training frame has the label atomic_polarizability"),
        ({"loss": None}, "no training frame has the label atomic_polarizability"),
        ({"model__fitting_net__pol_type": [2]}, "sel_type must be a list of types from 0 to 1"),
        ({"model__fitting_net__sel_type": 0, "model__atom_exclude_types": [0]}, "remove one of the two"),
        ({"model__atom_exclude_types": [0, 1]}, "leaves no type with a value"),
        ({"model__fitting_net__scale": [1, 2, 3]}, "scale must be a number other than 0"),
        ({"model__fitting_net__fit_diag": "no"}, "fit_diag must be true or false"),
        ({"model__fitting_net__atom_ener": [1, 2]}, "atom_ener is an unknown key"),
        ({"model__use_srtab": "table.txt"}, "use_srtab = 'table.txt' is not supported"),
        ({"model__descriptor": {"type": "se_e3", "rcut": 2.5}}, "the descriptor se_e3 has no directions"),
    ],
)
@pytest.mark.filterwarnings("ignore:no training frame has the label")
def test_an_input_is_honoured_or_refused(changes, cause):
    write_tensor_system("data", polarizability=(9,))
    with pytest.raises(ValueError, match=cause):
        atomistic.train(changed(POLAR_JOB, **changes))
