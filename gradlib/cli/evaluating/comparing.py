"""The work of `gradlib test`."""

import argparse
import collections
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ase
import numpy as np

from gradlib import atomistic
from gradlib._core.files import atomic_write
from gradlib.atomistic import Frame, Potential, TensorModel
from gradlib.atomistic.formats.structures import type_names
from gradlib.cli import console
from gradlib.cli.arguments import chosen_types
from gradlib.cli.evaluating.batches import evaluated
from gradlib.cli.evaluating.errors import Errors
from gradlib.cli.models import load_model

_UNITS = {"energy": "eV/atom", "force": "eV/Å", "virial": "eV/atom", "Hessian": "eV/Å²"}
_UNITS |= {f"{part}{kind}": "labels' unit" for kind in ("dipole", "polarizability") for part in ("", "atomic ")}
_MOST_POINTS = 100_000


class _Sample(NamedTuple):
    frame: Frame
    structure: ase.Atoms
    place: str


def run(args: argparse.Namespace) -> None:
    model = load_model(args.model, args)
    options = {"elements": args.elements, "format": args.format, "keys": dict(args.keys), "hessians": args.hessians}
    type_map = _names_in_data(model, args)
    if isinstance(model, TensorModel):
        if args.hessians:
            raise ValueError(f"--hessians needs an energy model, but {args.model} is a {model.kind} model")
        options["selected_types"] = [type_map[model.type_map.index(name)] for name in model.selected_types]
    frames = atomistic.read_frames(list(dict.fromkeys(args.data)), type_map, kind=model.kind, **options)
    if args.hessians and all(frame.hessian is None for frame in frames):
        raise ValueError("--hessians was given, but no frame has a hessian.npy or a key hessian")
    for frame in frames:
        with console.working_on(frame.origin):
            model.validate(_sample(model, frame).structure)
    overall: dict[str, Errors] = collections.defaultdict(Errors)
    by_system: dict[str, dict[str, Errors]] = {frame.system: collections.defaultdict(Errors) for frame in frames}
    points = collections.defaultdict(list)
    for sample, (result,) in evaluated([model], (_sample(model, frame) for frame in frames), len(frames)):
        for name, pair in _compared(model, sample, result).items():
            overall[name].add(*pair)
            by_system[sample.frame.system][name].add(*pair)
            points[name].append(np.reshape(pair, (2, -1)))
    if not (names := [name for name in _UNITS if name in overall]):
        raise ValueError("the data has only atomic labels, and no atom of a type that the model gives a value")
    _plot({name: np.hstack(points[name]) for name in names}, overall, args.plot)

    print(f"{args.model}: {console.describe(model)}\n")
    header = ["system", "frames", *(f"{name} {kind}" for name in names for kind in ("RMSE", "MAE"))]
    counts = collections.Counter(frame.system for frame in frames)
    rows = [
        [system, count, *(cell for name in names for cell in _cells(errors[name]))]
        for system, count, errors in [*((s, counts[s], e) for s, e in by_system.items()), ("all", len(frames), overall)]
    ]
    console.print_table(header, [["", "", *(f"({_UNITS[name]})" for name in names for _ in range(2))], *rows])
    print(f"\nWrote {args.plot}")


def _names_in_data(model: Potential | TensorModel, args: argparse.Namespace) -> list[str]:
    """For each of the model's types, its name in the data: the element that `--types` maps to it, or its own name."""
    choice = chosen_types(args, [model.type_map]) or {}
    elements = {name: str(element) for element, name in choice.items()}
    if len(elements) < len(choice) or any(element.isdecimal() for element in elements.values()):
        raise ValueError("for labelled data, --types must give each of some elements a type of its own")
    return [elements.get(name, f"{name} (unused)" if name in choice else name) for name in model.type_map]


def _sample(model: Potential | TensorModel, frame: Frame) -> _Sample:
    """The frame as an `ase.Atoms`, from which the model takes those parameters that it needs."""
    parameters = {"fparam": frame.fparam, "aparam": frame.aparam}
    atoms = ase.Atoms(positions=frame.positions, cell=frame.cell, pbc=frame.pbc, info=parameters)
    atoms.arrays[type_names.COLUMN] = np.take(model.type_map, frame.types)
    return _Sample(frame, atoms, frame.origin)


def _compared(model: Potential | TensorModel, sample: _Sample, found: Any) -> dict[str, tuple]:
    """For each quantity that has a label, the label and the model's value."""
    frame, n = sample.frame, len(sample.structure)
    pairs: dict[str, tuple] = {}
    if isinstance(model, TensorModel):
        is_selected = np.isin(np.take(model.type_map, frame.types), model.selected_types)
        if frame.total is not None:
            pairs[model.kind] = frame.total, found.total
        if frame.atomic is not None and is_selected.any():
            pairs[f"atomic {model.kind}"] = frame.atomic[is_selected], found.atomic[is_selected]
        return pairs
    pairs |= {"energy": (frame.energy / n, found.energy / n), "force": (frame.forces, found.forces)}
    if frame.virial is not None and any(frame.pbc):  # `dp test` leaves out those of open systems too
        pairs["virial"] = frame.virial / n, found.virial / n
    if frame.hessian is not None:
        with console.working_on(sample.place):
            pairs["Hessian"] = frame.hessian, model.hessian(sample.structure)
    return pairs


def _cells(errors: Errors) -> list[str]:
    return [f"{errors.rmse:.4e}", f"{errors.mae:.4e}"] if errors.frames else ["-", "-"]


def _plot(pairs: Mapping[str, np.ndarray], overall: Mapping[str, Errors], path: str) -> None:
    """Each of `pairs` is [2, numbers]: the labels, and the model's values."""
    from matplotlib.figure import Figure

    figure = Figure((3.8 * len(pairs), 3.8), layout="constrained")
    for axes, (name, (labels, found)) in zip(figure.subplots(1, len(pairs)), pairs.items()):
        errors = np.abs(found - labels)
        stride = -(-len(errors) // _MOST_POINTS)
        outliers = np.argsort(errors)[-_MOST_POINTS // 10 :]
        shown = np.union1d(np.arange(0, len(errors), stride), outliers)
        axes.axline((labels[0], labels[0]), slope=1, color="grey", linewidth=0.8)
        axes.plot(labels[shown], found[shown], ".", markersize=5 if len(shown) < 1000 else 1.5, rasterized=True)
        title = f"{name} ({_UNITS[name]}), RMSE {overall[name].rmse:.3g}"
        axes.set(xlabel="label", ylabel="model", title=title, aspect="equal", adjustable="datalim")
        axes.locator_params(nbins=4)
    with atomic_write(path) as scratch:
        figure.savefig(scratch, format=Path(path).suffix[1:].lower(), dpi=150)
