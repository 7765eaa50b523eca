"""DeePMD-kit where its users run it: a compressed TensorFlow model in LAMMPS, with one MPI rank on each core.

It lives in an environment of its own, made with `pip install -r benchmarks/lammps-requirements.txt`.
"""

import os
import re
import subprocess
from pathlib import Path

import ase
import ase.io
import numpy as np

from gradlib._core.machine import core_count
from gradlib.atomistic import Potential, formats

_SCRIPT = """units metal
read_data {stem}.data
neighbor {skin} bin
pair_style deepmd {stem}_compressed.pb
pair_coeff * *
fix 1 all nve
timestep {picoseconds}
run 0
write_dump all custom {stem}.forces id fx fy fz modify sort id format float %.15g
run 2
run {steps}
"""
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


class Lammps:
    """One model, compressed with `dp compress`'s defaults. `stem` names its files, which a later run reuses."""

    def __init__(self, environment: Path, model: Potential, min_distance: float, stem: Path) -> None:
        self._programs, self._stem, self._type_map = environment.resolve() / "bin", stem, list(model.type_map)
        if Path(f"{stem}_compressed.pb").exists():
            return
        model.dense().save(saved := f"{stem}.dp")
        formats.write_model(
            saved, formats.read_model(saved) | {"@variables": {"min_nbor_dist": np.array(min_distance)}}
        )
        self._call("dp", "convert-backend", saved, f"{stem}.pb")
        self._call("python", "-c", _COMPLETE_THE_INPUT, f"{stem}.pb")
        self._call("dp", "compress", "-i", f"{stem}.pb", "-o", f"{stem}_compressed.pb")

    def run(self, atoms: ase.Atoms, skin: float, femtoseconds: float, steps: int) -> tuple[np.ndarray, float]:
        """The forces at the start, and the seconds for a step by LAMMPS's own clock, after two to warm up."""
        stem = self._stem
        ase.io.write(
            f"{stem}.data", atoms, format="lammps-data", specorder=self._type_map, masses=True, velocities=True
        )
        script = _SCRIPT.format(stem=stem.name, skin=skin, picoseconds=femtoseconds / 1000, steps=steps)
        Path(f"{stem}.in").write_text(script)
        output = self._call("mpiexec", "-n", str(core_count()), "lmp", "-in", f"{stem}.in", "-log", "none")
        seconds = float(re.findall(r"Loop time of (\S+)", output)[-1])
        return np.loadtxt(f"{stem}.forces", skiprows=9)[:, 1:], seconds / steps

    def _call(self, program: str, *arguments: str) -> str:
        threads = "OMP_NUM_THREADS", "DP_INTRA_OP_PARALLELISM_THREADS", "DP_INTER_OP_PARALLELISM_THREADS"
        variables = os.environ | dict.fromkeys(threads, "1") | {"PATH": f"{self._programs}:{os.environ['PATH']}"}
        command = [str(self._programs / program), *arguments]
        done = subprocess.run(
            command, env=variables, cwd=self._stem.parent, capture_output=True, text=True, check=False
        )
        if done.returncode:
            raise SystemExit(f"{program} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
        return done.stdout
