"""Makes the files in tests/data/models with DeePMD-kit: tiny models trained for two steps on random labels.

Run it in an environment that has DeePMD-kit, once per backend and version:

    python make_models.py torch models          DeePMD-kit 3 with PyTorch
    python make_models.py exportable models     the same, with `dp --pt-expt train`
    python make_models.py tensorflow models     DeePMD-kit 1, 2 or 3 with TensorFlow

Names after the folder pick cases; otherwise those that the tests use are made. Beside each model goes NAME.json, with
what DeePMD-kit computes from that very file. The files here are from DeePMD-kit 3.2.0, and those named v30_, v2_, v20_
and v1_ from 3.0.0, 2.2.11, 2.0.3 and 1.3.3. The last two need Python 3.7, so this script keeps to its syntax.
Models of dipoles and polarisabilities go to the folder `tensors` within the given one.
"""

import copy
import gzip
import json
import multiprocessing
import os
import runpy
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

import deepmd
import numpy as np

MAJOR = int(deepmd.__version__.split(".")[0])
VERSION = "v20" if deepmd.__version__.startswith("2.0") else f"v{MAJOR}"
CUTOFFS = {"rcut": 4.1, "rcut_smth": 0.7}  # neither is a float32 number
SE_A = {"type": "se_e2_a", "sel": [12, 18], "neuron": [2, 4, 4], "axis_neuron": 2, "seed": 1, **CUTOFFS}
SE_R = {"type": "se_e2_r", "sel": [12, 18], "neuron": [3, 6], "type_one_side": True, "seed": 2, **CUTOFFS}
SE_E3 = {"type": "se_e3", "sel": [7, 10], "neuron": [2, 4], "rcut": 3.2, "rcut_smth": 0.5, "seed": 3}
MIXED = {"sel": 28, "neuron": [3, 6], "tebd_dim": 4, "seed": 4, **CUTOFFS}
ATTEN_V2 = {"type": "se_atten_v2", "attn_layer": 0, "axis_neuron": 2, **MIXED}
ATTEN = {**ATTEN_V2, "type": "se_atten", "tebd_input_mode": "strip", "type_one_side": True}
TEBD = {"type": "se_e3_tebd", "tebd_input_mode": "strip", **MIXED}
ATTENTION = {"attn_layer": 2, "attn": 3}
CONCAT = {**ATTEN_V2, "type": "se_atten"}
DPA4C = {"type": "dpa4c", "rcut": 4.1, "channels": 8, "n_radial": 4, "precision": "float64", "seed": 6}
FITTING = {"neuron": [3, 6, 6], "seed": 5}  # a doubling layer, which has a skip everywhere but in TensorFlow
PARAMETERS = {"numb_fparam": 2, "numb_aparam": 1}
ZBL = {"use_srtab": "table.txt", "smin_alpha": 0.1, "sw_rmin": 1.5, "sw_rmax": 2.2}
DIPOLE = {"type": "dipole"}
POLAR = {"type": "polar", "scale": [1.5, 0.7]}
REPINIT = {"nsel": 28, "neuron": [2], "axis_neuron": 2, **CUTOFFS}
REPFORMER = {"nsel": 10, "nlayers": 1, "g1_dim": 2, "g2_dim": 2, "axis_neuron": 2, "rcut": 3.0, "rcut_smth": 0.5}


def case(descriptor=None, fitting=None, base=SE_A, **model):
    parts = {"descriptor": {**base, **(descriptor or {})}, "fitting_net": {**FITTING, **(fitting or {})}}
    return {"type_map": ["O", "H"], **parts, **model}


def activations(descriptor, fitting):
    return case({"activation_function": descriptor, "resnet_dt": True}, {"activation_function": fitting})


TORCH = {
    "se_a": case({"resnet_dt": True, "activation_function": "gelu", "env_protection": 0.1}, {"neuron": [3, 3, 6]}),
    "se_a_options": case(
        {"type_one_side": True, "exclude_types": [[0, 0]], "set_davg_zero": True, "sel": [12, 18, 4]},
        {**PARAMETERS, "default_fparam": [0.3, 0.6], "atom_ener": [-1.5, None, None], "resnet_dt": False},
        type_map=["O", "H", "D"],
        pair_exclude_types=[[1, 2]],
        atom_exclude_types=[2],
    ),
    "se_a_float32": case({"precision": "float32"}, {"precision": "float32", "activation_function": "softplus"}),
    "compressed": case({"neuron": [2], "type_one_side": True}),
    "se_r": case({"exclude_types": [[0, 1]]}, base=SE_R),
    "se_e3": case(base=SE_E3),
    "se_e3_tebd": case(base=TEBD),
    "se_atten": case({"use_tebd_bias": True, "concat_output_tebd": False}, base=ATTEN),
    "se_atten_v2": case({"exclude_types": [[0, 0]], "set_davg_zero": True}, PARAMETERS, base=ATTEN_V2),
    "hybrid": case(base={"type": "hybrid", "list": [SE_A, SE_E3]}),
    "attention": case({**ATTENTION, "temperature": 0.8, "exclude_types": [[0, 0]]}, base=ATTEN_V2),
    "attention_concat": case({**ATTENTION, "attn_layer": 1, "lmax": 3, "scaling_factor": 2.0}, base=CONCAT),
    "zbl": case(base=ATTEN_V2, **ZBL),
    "tensor_dipole": case(None, {**DIPOLE, **PARAMETERS}, atom_exclude_types=[1]),
    "tensor_polar": case(
        None, {**POLAR, "fit_diag": False}, {"type": "hybrid", "list": [SE_A, ATTEN_V2]}, atom_exclude_types=[0]
    ),
    "tensor_polar_float32": case(
        {**ATTENTION, "attn_layer": 1, "lmax": 2, "smooth_type_embedding": True, "precision": "float32"},
        {**POLAR, "shift_diag": False, "precision": "float32"},
        base=CONCAT,
    ),
    "refuse_dpa2": case(base={"type": "dpa2", "repinit": REPINIT, "repformer": REPFORMER}),
}
EXPORTABLE = {
    "expt_hybrid": case(base={"type": "hybrid", "list": [SE_A, SE_R, SE_E3, TEBD]}),
    "expt_dpa4c": case({"lmax": 4, "radial_modes": 1}, {"activation_function": "silu"}, base=DPA4C),
    "expt_attention": case({**ATTENTION, "attn_layer": 1}, base=ATTEN_V2),
    "expt_zbl": case(base=ATTEN_V2, **ZBL),
    "expt_tensor_dipole": case(None, DIPOLE),
}
OLDER_TORCH = {
    "v30_se_atten_v2": case({"exclude_types": [[0, 0]], "set_davg_zero": True}, PARAMETERS, base=ATTEN_V2),
    "v30_hybrid": case(
        None, {"atom_ener": [-1.5, None]}, {"type": "hybrid", "list": [SE_A, SE_R, SE_E3]}, pair_exclude_types=[[0, 0]]
    ),
}

DIPOLE_CHARGE = {"model_name": "dipole.pb", "model_charge_map": [-8], "sys_charge_map": [6, 1], "ewald_h": 1.0}
TENSORFLOW = {
    "two_side": case(),
    "one_side": case({"type_one_side": True, "resnet_dt": True, "neuron": [1, 2, 3]}, {"resnet_dt": False}),
    "exclude_two_side": case({"exclude_types": [[0, 1]]}),
    "exclude_one_side": case({"exclude_types": [[0, 1]], "type_one_side": True}),
    "exclude_all": case({"exclude_types": [[0, 0], [0, 1]]}),
    "parameters": case(None, PARAMETERS),
    "atom_ener": case({"set_davg_zero": True}, {"atom_ener": [-1.5, None], **PARAMETERS}),
    "float32": case({"precision": "float32"}, {"precision": "float32"}),
    "float32_fitting": case(None, {"precision": "float32"}),
    "gelu": activations("gelu", "gelu_tf"),
    "relu": activations("relu6", "relu"),
    "softplus": activations("softplus", "sigmoid"),
    "silu": activations("silu", "none"),
    "three_types": case(
        {"sel": [12, 18, 4], "exclude_types": [[1, 2]], "type_one_side": True, "neuron": [3, 6]},
        type_map=["O", "H", "D"],
    ),
    "shared_layers": case(None, {"layer_name": ["first", "second", "third", "last"]}),
    "empty_block": case({"sel": [12, 18, 0]}, type_map=["O", "H", "D"]),
    "se_r": case({"exclude_types": [[0, 1]]}, base=SE_R),
    "se_r_two_side": case({"exclude_types": [[0, 0]], "type_one_side": False}, base=SE_R),
    "se_e3": case({"resnet_dt": True}, base=SE_E3),
    "hybrid": case(
        None,
        {"atom_ener": [-1.5, None], "activation_function": "softplus"},
        {"type": "hybrid", "list": [SE_E3, SE_A, SE_R, SE_A]},
    ),
    "hybrid_atten": case(base={"type": "hybrid", "list": [SE_A, CONCAT]}),
    "type_embedding": case(
        {"sel": [12, 18, 4], "exclude_types": [[0, 1]]},
        {"atom_ener": [-1.5, None, 2.0], **PARAMETERS},
        type_map=["O", "H", "D"],
        type_embedding={"neuron": [3, 6], "resnet_dt": True, "seed": 1},
    ),
    "type_embedding_one_side": case({"type_one_side": True}, type_embedding={"neuron": [2], "seed": 1}),
    "atten_concat": case({**ATTENTION, "exclude_types": [[0, 0]], "set_davg_zero": False}, PARAMETERS, base=CONCAT),
    "atten_smooth": case(
        {**ATTENTION, "exclude_types": [[0, 0]], "set_davg_zero": False, "smooth_type_embedding": True},
        base={**CONCAT, "attn_mask": True, "type_one_side": True},
    ),
    "atten_strip": case({**ATTENTION, "attn_layer": 1, "attn_dotr": False, "set_davg_zero": False}, base=ATTEN),
    "atten_v2": case({**ATTENTION, "attn_layer": 1, "ln_eps": 0.01}, base=ATTEN_V2),
    "atten_float32": case(
        {**ATTENTION, "attn_layer": 1, "precision": "float32"}, {"precision": "float32"}, base=CONCAT
    ),
    "compressed_one_side": case({"neuron": [2, 4], "type_one_side": True}),
    "compressed_se_a": case({"neuron": [1, 2], "exclude_types": [[0, 0]]}),
    "compressed_float32": case(
        {"neuron": [1, 2], "type_one_side": True, "precision": "float32"}, {"precision": "float32"}
    ),
    "compressed_hybrid": case(
        fitting={"activation_function": "softplus"},
        base={"type": "hybrid", "list": [{**SE_R, "neuron": [1, 2]}, {**SE_E3, "neuron": [1, 2]}]},
    ),
    "compressed_atten": case({"type_one_side": False, "set_davg_zero": False}, base=ATTEN),
    "compressed_atten_v2": case({"exclude_types": [[0, 0]]}, base=ATTEN_V2),
    "tensor_dipole": case(None, {**DIPOLE, "sel_type": [0]}),
    "tensor_dipole_float32": case({"precision": "float32"}, {**DIPOLE, "precision": "float32"}),
    "tensor_dipole_type_embedding": case(None, {**DIPOLE, "sel_type": [1]}, type_embedding={"neuron": [2], "seed": 1}),
    "tensor_polar": case(
        {"sel": [12, 18, 4], "type_one_side": True},
        {**POLAR, "sel_type": [1, 2], "fit_diag": False, "scale": [1.5, 0.7, 0.3]},
        type_map=["O", "H", "D"],
    ),
    "tensor_polar_atten": case(None, {**POLAR, "sel_type": [1]}, base=CONCAT),
    "tensor_polar_hybrid": case(None, POLAR, {"type": "hybrid", "list": [SE_A, ATTEN_V2]}),
    "compressed_tensor_dipole": case({"neuron": [2, 4]}, {**DIPOLE, "sel_type": [1]}),
    "refuse_stripped_se_a": case({"type": "se_a_ebd_v2"}, type_embedding={"neuron": [2]}),
    "refuse_zbl": case(**ZBL),
    "refuse_silut": activations("silut:3.0", "tanh"),
    "refuse_modifier": case(modifier={"type": "dipole_charge", "ewald_beta": 0.4, **DIPOLE_CHARGE}),
}
CONVERTED = ["v3_atom_ener", "v3_exclude_one_side", "v3_refuse_modifier"]
CONVERTED += ["v3_tensor_dipole", "v3_tensor_polar"]
OLDER_TENSORFLOW = {
    "v1": ["two_side", "exclude_two_side", "atom_ener", "se_r_two_side"],
    "v20": ["compressed_one_side", "type_embedding_one_side", "hybrid"],
    "v2": [
        "exclude_one_side",
        "atom_ener",
        "gelu",
        "atten_smooth",
        "atten_strip",
        "atten_float32",
        "compressed_atten_v2",
    ],
}


def structure(seed, edge, model):
    """Twelve atoms near the points of a sheared grid, their types in no order."""
    rng = np.random.RandomState(seed)
    cell = edge * np.array([[1.0, 0.0, 0.0], [0.1, 1.0, 0.0], [-0.1, 0.2, 1.1]])
    grid = np.array(list(np.ndindex(2, 2, 3))) + rng.uniform(-0.2, 0.2, (12, 3))
    types = [1, 0, 1, 1, 0, 1, 0, 1, 1, 0, 1, len(model["type_map"]) - 1]
    result = {"positions": (grid / [2, 2, 3]) @ cell, "types": np.array(types), "cell": cell}
    if model["fitting_net"].get("numb_fparam"):
        result.update(fparam=rng.uniform(size=2), aparam=rng.uniform(size=(12, 1)))
    return result


def write_training_data(model):
    frames = [structure(seed, 5.8, model) for seed in range(4)]
    rng = np.random.RandomState(0)
    os.makedirs("data/set.000")
    np.savetxt("data/type.raw", frames[0]["types"], fmt="%d")
    Path("data/type_map.raw").write_text("\n".join(model["type_map"]))
    for name, key in [("coord", "positions"), ("box", "cell"), ("fparam", "fparam"), ("aparam", "aparam")]:
        if key in frames[0]:
            np.save(f"data/set.000/{name}.npy", [frame[key].ravel() for frame in frames])
    for name, width in [("energy", 1), ("force", 36), ("atomic_dipole", 36), ("atomic_polarizability", 108)]:
        np.save(f"data/set.000/{name}.npy", rng.normal(-40 * (name == "energy"), 1, (4, width)))
    distances = np.linspace(0, 4.1, 42)
    np.savetxt("table.txt", np.column_stack([distances, *[np.maximum(3 - distances, 0) ** 3] * 3]))


def training_input(model):
    model = copy.deepcopy(model)
    rate = {"type": "exp", "start_lr": 0.02, "stop_lr": 0.01, "decay_steps": 1}
    loss = {"start_pref_e": 1, "limit_pref_e": 1, "start_pref_f": 1, "limit_pref_f": 1}
    if model["fitting_net"].get("type") in ("dipole", "polar"):
        loss = {"type": "tensor", "pref": 0.0, "pref_atomic": 1.0}
    data = {"systems": ["data"], "batch_size": 1}
    training = {"seed": 1, "save_freq": 2, "disp_freq": 2}
    if MAJOR < 3:
        descriptor = model["descriptor"]
        if "tebd_dim" in descriptor:
            model["type_embedding"] = {"neuron": [descriptor.pop("tebd_dim")], "seed": 1}
        if descriptor.pop("tebd_input_mode", None):
            descriptor["stripped_type_embedding"] = True
        if descriptor.pop("smooth_type_embedding", None):
            descriptor["smooth_type_embdding"] = True
    if MAJOR == 1:
        model["descriptor"]["type"] = model["descriptor"]["type"].replace("e2_", "")
        training.update(data, stop_batch=2, numb_test=1, set_prefix="set")
    else:
        training.update(training_data=data, numb_steps=2)
    return {"model": model, "learning_rate": rate, "loss": loss, "training": training}


def forked(function, *arguments):
    """The TensorFlow backend keeps global state, and takes seconds to import."""
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    process.join()
    if process.exitcode:
        raise RuntimeError(f"{function.__name__}{arguments} ended with status {process.exitcode}")


def dp(*arguments):
    sys.argv = [str(Path(sys.executable).with_name("dp")), *arguments]
    runpy.run_path(sys.argv[0])["main"]()


def record_values(path, model, target, crowded_edge):
    """In "crowded" there are more neighbours of one type than `sel`, and at an edge of 4.4 more than its sum."""
    if "type" in model["fitting_net"]:
        return record_tensors(path, model, target)
    potential = deepmd.DeepPot(path) if MAJOR == 1 else deepmd.infer.DeepPot(path)
    records = {}
    for name, edge in [("roomy", 5.8), ("crowded", crowded_edge)]:
        atoms = structure(10, edge, model)
        if MAJOR < 3:  # these sort the atoms by type, but not always their aparam
            order = np.argsort(atoms["types"], kind="stable")
            atoms.update({key: atoms[key][order] for key in ("positions", "types", "aparam") if key in atoms})
        parameters = {key: atoms[key].reshape(1, -1) for key in ("fparam", "aparam") if key in atoms}
        arguments = atoms["positions"].reshape(1, -1), atoms["cell"].reshape(1, 9), atoms["types"]
        energy, forces, virial, atomic = potential.eval(*arguments, atomic=True, **parameters)[:4]
        atoms.update(
            energy=energy.ravel()[0], forces=forces[0], virial=virial.reshape(3, 3), atomic_energy=atomic.ravel()
        )
        records[name] = {key: value.tolist() for key, value in atoms.items()}
    target.write_text(json.dumps(records) + "\n")


def record_tensors(path, model, target):
    tensors, atoms = deepmd.infer.DeepEval(path), structure(10, 5.8, model)
    parameters = {key: atoms[key].reshape(1, -1) for key in ("fparam", "aparam") if key in atoms}
    arguments = atoms["positions"].reshape(1, -1), atoms["cell"].reshape(1, 9), atoms["types"]
    atoms["atomic"] = tensors.eval(*arguments, atomic=True, **parameters)[0]
    target.write_text(json.dumps({key: value.tolist() for key, value in atoms.items()}) + "\n")


def repack(source, target):
    """Leaves out the archive's code/ folder, which is DeePMD-kit's source."""
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            if "/code/" not in name:
                new.writestr(zipfile.ZipInfo(name), old.read(name), zipfile.ZIP_DEFLATED)


def make_torch(name, model, folder):
    import torch

    dp("--pt", "train", "input.json")
    dp("--pt", "freeze", "-o", "model.pth")
    if name == "compressed":
        dp("--pt", "compress", "-i", "model.pth", "-o", "small.pth", "--step", "0.1")
        os.replace("small.pth", "model.pth")
    elif name != "refuse_dpa2":
        repack("model.ckpt.pt", folder / f"{name}.pt")
    repack("model.pth", folder / f"{name}.pth")
    if not name.startswith("refuse"):
        with torch.jit.optimized_execution(False):
            record_values("model.pth", model, folder / f"{name}.json", 4.9)


def make_exportable(name, model, folder):
    dp("--pt-expt", "train", "input.json")
    repack("model.ckpt.pt", folder / f"{name}.pt")
    record_values("model.ckpt.pt", model, folder / f"{name}.json", 4.9)


def make_tensorflow(name, model, folder):
    stem = f"{VERSION}_{name}"
    if name == "refuse_modifier":
        Path("dipole.pb").write_bytes(gzip.decompress((folder / "tensors/v3_tensor_dipole.pb.gz").read_bytes()))
    forked(dp, "train", "input.json")
    forked(dp, "freeze", "-o", "model.pb")
    if name.startswith("compressed"):
        step, factor = ("0.2", "21") if "hybrid" in name else ("0.1", "2")  # coarse steps that divide the ranges
        forked(dp, "compress", "-i", "model.pb", "-o", "small.pb", "--step", step, "--extrapolate", factor)
        os.replace("small.pb", "model.pb")
    with gzip.GzipFile(folder / f"{stem}.pb.gz", "wb", mtime=0) as packed, open("model.pb", "rb") as graph:
        shutil.copyfileobj(graph, packed)
    if stem in CONVERTED:
        forked(dp, "convert-backend", "model.pb", "model.dp")
        (folder / f"{stem}.dp.gz").write_bytes(gzip.compress(Path("model.dp").read_bytes()))
    if not name.startswith("refuse"):
        forked(record_values, "model.pb", model, folder / f"{stem}.json", 4.4)


def main(backend, folder, *names):
    folder = Path(folder).resolve()
    torch_cases = OLDER_TORCH if deepmd.__version__.startswith("3.0") else TORCH
    cases, make = {
        "torch": (torch_cases, make_torch),
        "exportable": (EXPORTABLE, make_exportable),
        "tensorflow": (TENSORFLOW, make_tensorflow),
    }[backend]
    if MAJOR > 1:
        __import__("deepmd.infer")
    if MAJOR > 2 and backend == "tensorflow":
        __import__("deepmd.tf")
    for name in names or OLDER_TENSORFLOW.get(VERSION, cases):
        with tempfile.TemporaryDirectory() as scratch:
            os.chdir(scratch)
            write_training_data(cases[name])
            Path("input.json").write_text(json.dumps(training_input(cases[name])))
            make(name, cases[name], folder / "tensors" if "tensor" in name else folder)
            os.chdir(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
