"""The work of `gradlib evaluate`: it checks every frame, evaluates them, writes the files, and then prints."""

import argparse
import contextlib

from gradlib.cli import console
from gradlib.cli.evaluating import files
from gradlib.cli.evaluating.batches import evaluated
from gradlib.cli.evaluating.frames import checked_frames, given_parameters
from gradlib.cli.evaluating.summary import Summary
from gradlib.cli.models import load_model


def run(args: argparse.Namespace) -> None:
    model = load_model(args.model, args)
    summary, parameters = Summary(), given_parameters(args)
    with contextlib.ExitStack() as stack:
        count, frames = stack.enter_context(checked_frames([model], args))
        add_frame = None if args.output is None else stack.enter_context(files.extxyz(args.output, parameters))
        add_hessian = None if args.hessian is None else stack.enter_context(files.hessians(args.hessian, count))
        for frame, (result,) in evaluated([model], frames, count):
            with console.working_on(frame.place):
                summary.add(frame, result)
                if add_frame:
                    add_frame(frame.atoms, result)
                if add_hessian:
                    with console.progress("Hessian") as report:
                        add_hessian(model.hessian(frame.structure, progress=report))

    # This comes last, so that no result is lost if the pipe is closed, as by `| head`.
    print(f"{args.model}: {console.describe(model)}\n")
    summary.show()
    if written := [path for path in (args.output, args.hessian) if path is not None]:
        print(f"\nWrote {' and '.join(written)}")
