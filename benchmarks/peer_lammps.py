"""DeePMD-kit where its users run it: a compressed TensorFlow model in LAMMPS, with one MPI rank on each core.

It lives in an environment of its own, made with `pip install -r benchmarks/lammps-requirements.txt`.
"""

import json
import os
from pathlib import Path

import ase
import numpy as np

from benchmarks.harness import call
from benchmarks.lammps_runs import Lammps
from gradlib.atomistic import Potential, formats

# `dp compress` reads a whole training input from the graph, where `dp convert-backend` stores only the model's part.
_COMPLETE_THE_INPUT = """
import json, pathlib, sys
from tensorflow.core.framework.graph_pb2 import GraphDef
path = pathlib.Path(sys.argv[1])
graph = GraphDef.FromString(path.read_bytes())
[text] = (node.attr["value"].tensor.string_val for node in graph.node if node.name == "train_attr/training_script")
rest = {"learning_rate": {"type": "exp", "start_lr": 1e-3, "stop_lr": 1e-8}, "loss": {"type": "ener"}}
rest["training"] = {"training_data": {"systems": []}, "numb_steps": 1}
text[0] = json.dumps(json.loads(text[0]) | rest).encode()
path.write_bytes(graph.SerializeToString())
"""


def untrained_graph(environment: Path, config: dict, atoms: ase.Atoms, stem: Path) -> Path:
    """A graph after one step of `dp train`, for a model that DeePMD-kit cannot convert to TensorFlow."""
    if not (graph := Path(f"{stem}.pb")).exists():
        (frames := stem / "data" / "set.000").mkdir(parents=True, exist_ok=True)
        labels = {"coord": atoms.positions, "box": atoms.cell.array, "energy": [0.0], "force": 0 * atoms.positions}
        for name, values in labels.items():
            np.save(frames / f"{name}.npy", np.reshape(values, (1, -1)))
        np.savetxt(frames.parent / "type.raw", list(map(config["type_map"].index, atoms.symbols)), "%d")
        (frames.parent / "type_map.raw").write_text("\n".join(config["type_map"]))
        training = {"training_data": {"systems": ["data"], "batch_size": 1}, "numb_steps": 1}
        rate = {"type": "exp", "start_lr": 1e-8, "stop_lr": 1e-8}
        (stem / "input.json").write_text(json.dumps({"model": config, "learning_rate": rate, "training": training}))
        for command in ["train", "input.json"], ["freeze", "-o", str(graph)]:
            call([str(environment.resolve() / "bin" / "dp"), *command], stem, os.environ)
    return graph


class WithDeepmd(Lammps):
    """One model, compressed with `dp compress`'s defaults. `stem` names its files, which a later run reuses."""

    def __init__(self, environment: Path, model: Potential, min_distance: float, stem: Path) -> None:
        threads = "OMP_NUM_THREADS", "DP_INTRA_OP_PARALLELISM_THREADS", "DP_INTER_OP_PARALLELISM_THREADS"
        super().__init__(environment, model.type_map, stem, dict.fromkeys(threads, "1"))
        self.pair = f"pair_style deepmd {stem.name}_compressed.pb\npair_coeff * *"
        if Path(f"{stem}_compressed.pb").exists():
            return
        if not Path(f"{stem}.pb").exists():
            model.dense().save(saved := f"{stem}.dp")
            variables = {"@variables": {"min_nbor_dist": np.array(min_distance)}}
            formats.write_model(saved, formats.read_model(saved) | variables)
            self._call("dp", "convert-backend", saved, f"{stem}.pb")
            self._call("python", "-c", _COMPLETE_THE_INPUT, f"{stem}.pb")
        self._call("dp", "compress", "-i", f"{stem}.pb", "-o", f"{stem}_compressed.pb")
