"""The work of `gradlib evaluate`: it checks every frame, evaluates them, writes the files, and then prints."""

import argparse
import contextlib

from gradlib.atomistic import Potential, TensorModel
from gradlib.cli import console
from gradlib.cli.evaluating import files
from gradlib.cli.evaluating.batches import evaluated
from gradlib.cli.evaluating.frames import checked_frames, given_parameters
from gradlib.cli.evaluating.summary import Summary
from gradlib.cli.models import load_model


def run(args: argparse.Namespace) -> None:
    model = load_model(args.model, args)
    derivative, other = ("Hessian", "jacobian") if model.kind == "energy" else ("Jacobian", "hessian")
    if getattr(args, other) is not None:
        raise ValueError(
            f"--{other} does not apply to {args.model}, which gives the {model.kind}; use --{derivative.lower()}"
        )
    summary, parameters, path = Summary(model.kind), given_parameters(args), args.hessian or args.jacobian
    with contextlib.ExitStack() as stack:
        count, frames = stack.enter_context(checked_frames([model], args))
        add_frame = (
            None if args.output is None else stack.enter_context(files.extxyz(args.output, model.kind, parameters))
        )
        add_derivative = None if path is None else stack.enter_context(files.derivatives(path, derivative, count))
        for frame, (result,) in evaluated([model], frames, count):
            with console.working_on(frame.place):
                summary.add(frame, result)
                if add_frame:
                    add_frame(frame.atoms, result)
                if add_derivative and isinstance(model, TensorModel):
                    add_derivative(model.jacobian(frame.structure))
                elif add_derivative and isinstance(model, Potential):
                    with console.progress("Hessian") as report:
                        add_derivative(model.hessian(frame.structure, progress=report))

    # This comes last, so that no result is lost if the pipe is closed, as by `| head`.
    print(f"{args.model}: {console.describe(model)}\n")
    summary.show()
    if written := [each for each in (args.output, path) if each is not None]:
        print(f"\nWrote {' and '.join(written)}")
