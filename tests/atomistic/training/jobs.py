"""Tiny training jobs: systems on disk with labels drawn at random, and an input for them."""

import copy
from pathlib import Path

import numpy as np

from tests.atomistic.trees import random_structure

INPUT = {
    "_comment": "Small enough to compile in seconds",
    "model": {
        "type_map": ["O", "H"],
        "descriptor": {"type": "se_e2_a", "rcut": 2.5, "neuron": [4], "axis_neuron": 2, "type_one_side": True},
        "fitting_net": {"neuron": [6], "seed": 3},
    },
    "learning_rate": {"type": "exp", "start_lr": 0.01, "stop_lr": 0.001, "decay_steps": 2},
    "loss": {"start_pref_e": 2, "start_pref_f": 10, "start_pref_v": 0.5, "limit_pref_v": 1},
    "training": {
        "training_data": {"systems": ["data"], "batch_size": 2},
        "numb_steps": 10,
        "disp_freq": 2,
        "save_freq": 3,
    },
}
VERSION_0 = {"use_smooth": True, "sel_a": [8, 9], "rcut": 2.5, "rcut_smth": 0.5, "n_axis_neuron": 2, "seed": 4}
VERSION_0 |= {"filter_neuron": [2, 4], "filter_resnet_dt": False, "n_neuron": [3, 3], "resnet_dt": True}
VERSION_0 |= {"coord_norm": True, "type_fitting_net": False, "systems": ["data"], "set_prefix": "set", "batch_size": 1}
VERSION_0 |= {"stop_batch": 40, "start_lr": 0.004, "decay_steps": 10, "decay_rate": 0.5, "limit_pref_e": 2}
VERSION_0 |= {"disp_freq": 10, "numb_test": 1, "save_freq": 10, "save_ckpt": "model.ckpt", "load_ckpt": "model.ckpt"}
VERSION_0 |= {"disp_training": True, "time_training": True, "profiling": False, "profiling_file": "timeline.json"}


def changed(entries=INPUT, /, **changes):
    """A copy with other values, whose keys are paths as in `training__seed`. None removes a key."""
    entries = copy.deepcopy(entries)
    for path, value in changes.items():
        *parents, key = path.split("__")
        holder = entries
        for parent in parents:
            holder = holder.setdefault(parent, {})
        holder.pop(key, None) if value is None else holder.update({key: value})
    return entries


def write_system(folder, atoms=5, frames=2, *, seed=0, labels=("virial",), shifts=(0, 0), type_map="O H"):
    """Gives the arrays that it wrote, and the types. `shifts` are added to the energy of each type of atom."""
    rng, (positions, types, cell) = np.random.default_rng(seed), random_structure(atoms, seed=seed)
    hessians, virials = rng.normal(size=(frames, 3 * atoms, 3 * atoms)), rng.normal(size=(frames, 3, 3))
    arrays = {
        "coord": positions + rng.normal(0, 0.05, (frames, atoms, 3)),
        "box": np.tile(cell, (frames, 1, 1)),
        "energy": rng.normal(size=frames) + np.add(shifts, [-40, -7])[types].sum(),
        "force": rng.normal(size=(frames, atoms, 3)),
    }
    arrays |= {name: x + x.mT for name, x in [("virial", virials), ("hessian", hessians)] if name in labels}
    (folder := Path(folder)).joinpath("set.000").mkdir(parents=True, exist_ok=True)
    np.savetxt(folder / "type.raw", types, "%d")
    if type_map:
        (folder / "type_map.raw").write_text(type_map)
    for name, array in arrays.items():
        np.save(folder / "set.000" / name, array.reshape(frames, -1))
    return arrays, types
