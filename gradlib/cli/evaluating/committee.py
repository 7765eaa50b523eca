"""The work of `gradlib deviation`."""

import argparse
from collections.abc import Sequence

import numpy as np

from gradlib._core.averages import root_mean
from gradlib._core.files import atomic_write
from gradlib.atomistic import Evaluation
from gradlib.atomistic.committee import require_different_members
from gradlib.cli.evaluating.batches import evaluated
from gradlib.cli.evaluating.frames import checked_frames
from gradlib.cli.models import load_potential

_COLUMNS = [*(f"{kind}_devi_{of}" for of in "vf" for kind in ("max", "min", "avg")), "devi_e"]


def run(args: argparse.Namespace) -> None:
    models = [load_potential(path, args) for path in args.models]
    require_different_members(models, args.models)
    largest, place, start, end = -1.0, "", 0, 0
    with (
        checked_frames(models, args) as (count, frames),
        atomic_write(args.output) as scratch,
        scratch.open("w", encoding="utf-8") as file,
    ):
        names = _COLUMNS + ["atm_devi_f(N)"] * args.atomic
        file.write(f"#{'step':>11}{''.join(f'{name:>19}' for name in names)}\n")
        path = None
        for frame, results in evaluated(models, frames, count):
            path, start = frame.path, start if frame.path == path else end  # frames are counted across files
            end = max(end, start + frame.number + 1)
            step = (start + frame.number) * (args.frequency or 1)
            step = step if args.frequency else int(frame.atoms.info.get("timestep", step))
            if not len(frame.atoms):
                raise ValueError(f"{frame.place}: it has no atoms")
            row = _deviations(results, args)[: None if args.atomic else len(_COLUMNS)]
            file.write(f"{step:12}{''.join(f'{value:19.6e}' for value in row)}\n")
            if (value := row[_COLUMNS.index("max_devi_f")]) > largest:
                largest, place = value, frame.place
    print(f"Frames: {count}. Models: {len(models)}. The largest max_devi_f is {largest:.4g}, in {place}")
    print(f"Wrote {args.output}")


def _deviations(results: Sequence[Evaluation], args: argparse.Namespace) -> np.ndarray:
    """The values of `_COLUMNS`, and then each atom's force deviation. Energy and virial are per atom."""
    energies, _, forces, virials = (np.array(values) for values in zip(*results))
    n = forces.shape[1]
    of_forces, of_virial = np.linalg.norm(forces.std(0), axis=1), virials.std(0) / n
    if args.relative:
        of_forces /= np.linalg.norm(forces.mean(0), axis=1) + args.relative
    if args.relative_v:
        of_virial /= np.linalg.norm(virials.mean(0)) / n + args.relative_v
    virial = of_virial.max(), of_virial.min(), root_mean(np.sum(of_virial**2), 9)
    return np.array([*virial, of_forces.max(), of_forces.min(), of_forces.mean(), energies.std() / n, *of_forces])
