"""Dynamics in LAMMPS, with one MPI rank on each core, and gradlib's way into it."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import ase
import ase.io
import numpy as np

from benchmarks.harness import call
from gradlib import atomistic
from gradlib._core.machine import core_count

_START = """units metal
processors * 1 1
read_data {stem}.data
neighbor {skin} bin
{pair}
"""
_DYNAMICS = """fix 1 all nve
timestep {picoseconds}
run 0
write_dump all custom {stem}.forces id fx fy fz modify sort id format float %.15g
run 2
run {steps}
"""
_MEMORY = '''run 2
write_dump all custom {stem}.ranks proc
python peak here """
import os, pathlib, resource
def peak():
    pathlib.Path("{stem}.peak" + os.environ["OMPI_COMM_WORLD_RANK"]).write_text(str(resource.getrusage(0).ru_maxrss))
"""
python peak invoke
'''


class Lammps:
    """The LAMMPS of one environment, with one model. `stem` names its files."""

    pair = ""
    launcher: Sequence[str] = ("mpiexec",)

    def __init__(self, environment: Path, type_map: Sequence[str], stem: Path, variables: dict[str, str]) -> None:
        self._programs, self._stem, self._type_map = environment.resolve() / "bin", stem, list(type_map)
        self._variables = os.environ | variables | {"PATH": f"{self._programs}:{os.environ['PATH']}"}

    def run(self, atoms: ase.Atoms, skin: float, femtoseconds: float, steps: int) -> tuple[np.ndarray, float]:
        """The forces at the start, and the seconds for a step by LAMMPS's own clock, after two to warm up."""
        script = _DYNAMICS.format(stem=self._stem.name, picoseconds=femtoseconds / 1000, steps=steps)
        seconds = float(re.findall(r"Loop time of (\S+)", self._launch(atoms, skin, script, core_count()))[-1])
        return np.loadtxt(f"{self._stem}.forces", skiprows=9)[:, 1:], seconds / steps

    def _launch(self, atoms: ase.Atoms, skin: float, script: str, ranks: int) -> str:
        stem, options = self._stem, {"specorder": self._type_map, "masses": True, "velocities": True}
        ase.io.write(f"{stem}.data", atoms, format="lammps-data", **options)
        Path(f"{stem}.in").write_text(_START.format(stem=stem.name, skin=skin, pair=self.pair) + script)
        return self._call(*self.launcher, "-n", str(ranks), "lmp", "-in", f"{stem}.in", "-log", "none")

    def _call(self, program: str, *arguments: str) -> str:
        return call([str(self._programs / program), *arguments], self._stem.parent, self._variables)


class WithGradlib(Lammps):
    """conda-forge's build, as in docs/lammps.md. It runs the gradlib of this checkout."""

    launcher = ("mpirun", "--allow-run-as-root", "--oversubscribe")

    def __init__(self, environment: Path, model: atomistic.Potential, stem: Path) -> None:
        variables = {"OMPI_MCA_btl": "self,sm", "PYTHONPATH": str(Path(__file__).resolve().parents[1])}
        super().__init__(environment, model.type_map, stem, variables)
        atomistic.to_lammps(model).pickle(f"{stem}.pkl")
        self.pair = f"pair_style mliap unified {stem.name}.pkl 0\npair_coeff * * {' '.join(model.type_map)}"

    def memory(self, atoms: ase.Atoms, skin: float, cuts: Sequence[float]) -> list[tuple[int, int]]:
        """The atoms and the peak resident bytes of each rank, with the box cut at these fractions."""
        balance = f"balance 0 x {' '.join(map(str, cuts))}\n" if cuts else ""
        self._launch(atoms, skin, balance + _MEMORY.format(stem=self._stem.name), len(cuts) + 1)
        counts = np.bincount(np.loadtxt(f"{self._stem}.ranks", int, skiprows=9), minlength=len(cuts) + 1)
        peaks = (1024 * int(Path(f"{self._stem}.peak{rank}").read_text()) for rank in range(len(counts)))
        return list(zip(counts.tolist(), peaks))
