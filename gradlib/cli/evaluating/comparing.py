"""The work of `gradlib test`."""

import argparse
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gradlib import atomistic
from gradlib._core.files import atomic_write
from gradlib.atomistic import Frame, Potential
from gradlib.cli import console
from gradlib.cli.arguments import chosen_types
from gradlib.cli.models import load_model

_UNITS = {"energy": "eV/atom", "force": "eV/Å", "virial": "eV/atom", "Hessian": "eV/Å²"}
_MOST_POINTS = 100_000

Pairs = dict[str, np.ndarray]
"""By quantity: [2, numbers], the labels and the model's values."""


def run(args: argparse.Namespace) -> None:
    model = load_model(args.model, args)
    options = {"elements": args.elements, "format": args.format, "keys": dict(args.keys), "hessians": args.hessians}
    frames = atomistic.read_frames(list(dict.fromkeys(args.data)), _names_in_data(model, args), **options)
    if args.hessians and all(frame.hessian is None for frame in frames):
        raise ValueError("--hessians was given, but no frame has a hessian.npy or a key hessian")
    for frame in frames:
        with console.working_on(frame.origin):
            model.validate(frame.positions, frame.types, frame.cell, **_inputs(model, frame))
    systems: dict[str, list[Pairs]] = {}
    with console.progress("frames") as report:
        for done, frame in enumerate(frames):
            report(done, len(frames))
            with console.working_on(frame.origin):
                systems.setdefault(frame.system, []).append(_compared(model, frame))
    every = list(itertools.chain(*systems.values()))
    whole = _joined(every)
    _plot(whole, args.plot)

    print(f"{args.model}: {console.describe(model)}\n")
    header = ["system", "frames", *(f"{name} {kind}" for name in whole for kind in ("RMSE", "MAE"))]
    rows = [[name, len(own), *_errors(_joined(own), list(whole))] for name, own in [*systems.items(), ("all", every)]]
    console.print_table(header, [["", "", *(f"({_UNITS[name]})" for name in whole for _ in range(2))], *rows])
    print(f"\nWrote {args.plot}")


def _names_in_data(model: Potential, args: argparse.Namespace) -> list[str]:
    """What the data calls each of the model's types."""
    choice = chosen_types(args, [model.type_map]) or {}
    elements = {name: str(element) for element, name in choice.items()}
    if len(elements) < len(choice) or any(element.isdecimal() for element in elements.values()):
        raise ValueError("for labelled data, --types must give each of some elements a type of its own")
    return [elements.get(name, f"{name} (unused)" if name in choice else name) for name in model.type_map]


def _inputs(model: Potential, frame: Frame) -> dict:
    """The data may hold parameters that are for another model."""
    taken = {name: getattr(frame, name) for name in ("fparam", "aparam") if getattr(model, f"numb_{name}")}
    return {"pbc": frame.pbc, **taken}


def _compared(model: Potential, frame: Frame) -> Pairs:
    structure, inputs, n = (frame.positions, frame.types, frame.cell), _inputs(model, frame), len(frame.types)
    found = model.evaluate(*structure, **inputs)
    pairs: dict[str, tuple] = {"energy": (frame.energy / n, found.energy / n), "force": (frame.forces, found.forces)}
    if frame.virial is not None and any(frame.pbc):  # `dp test` leaves out those of open systems too
        pairs["virial"] = frame.virial / n, found.virial / n
    if frame.hessian is not None:
        pairs["Hessian"] = frame.hessian, model.hessian(*structure, **inputs)
    return {name: np.reshape(pair, (2, -1)) for name, pair in pairs.items()}


def _joined(frames: Sequence[Pairs]) -> Pairs:
    listed = {name: [pairs[name] for pairs in frames if name in pairs] for name in _UNITS}
    return {name: np.concatenate(arrays, axis=1) for name, arrays in listed.items() if arrays}


def _errors(pairs: Pairs, names: Sequence[str]) -> list[str]:
    cells = []
    for name in names:
        sizes = np.abs(np.diff(pairs[name], axis=0)) if name in pairs else None
        cells += ["-", "-"] if sizes is None else [f"{np.sqrt(np.mean(sizes**2)):.4e}", f"{sizes.mean():.4e}"]
    return cells


def _plot(pairs: Pairs, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure((3.8 * len(pairs), 3.8), layout="constrained")
    for axes, (name, (labels, found)) in zip(figure.subplots(1, len(pairs)), pairs.items()):
        errors = np.abs(found - labels)
        stride = -(-len(errors) // _MOST_POINTS)
        outliers = np.argsort(errors)[-_MOST_POINTS // 10 :]
        shown = np.union1d(np.arange(0, len(errors), stride), outliers)
        axes.axline((labels[0], labels[0]), slope=1, color="grey", linewidth=0.8)
        axes.plot(labels[shown], found[shown], ".", markersize=5 if len(shown) < 1000 else 1.5, rasterized=True)
        title = f"{name} ({_UNITS[name]}), RMSE {np.sqrt(np.mean(errors**2)):.3g}"
        axes.set(xlabel="label", ylabel="model", title=title, aspect="equal", adjustable="datalim")
        axes.locator_params(nbins=4)
    with atomic_write(path) as scratch:
        figure.savefig(scratch, format=Path(path).suffix[1:].lower(), dpi=150)
