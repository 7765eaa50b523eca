"""Reads and checks every frame, evaluates them, writes the files, and only then prints."""

import argparse
import contextlib

from gradlib.cli import console
from gradlib.cli.evaluating import files
from gradlib.cli.evaluating.frames import checked_frames
from gradlib.cli.evaluating.summary import Summary
from gradlib.cli.models import load_model


def run(args: argparse.Namespace) -> None:
    model = load_model(args.model, args)
    summary = Summary()
    with contextlib.ExitStack() as stack:
        count, frames = stack.enter_context(checked_frames([model], args))
        add_frame = None if args.output is None else stack.enter_context(files.extxyz(args.output))
        add_hessian = None if args.hessian is None else stack.enter_context(files.hessians(args.hessian, count))
        report = stack.enter_context(console.progress("frames"))
        for done, frame in enumerate(frames):
            report(done, count)
            with console.working_on(frame.place):
                result = model.evaluate(frame.atoms, **frame.from_options)
                summary.add(frame, result)
                if add_frame:
                    add_frame(frame, result)
                if add_hessian:
                    with console.progress("Hessian") as report_blocks:
                        add_hessian(model.hessian(frame.atoms, **frame.from_options, progress=report_blocks))

    # Printing last means that a closed pipe, as with `| head`, costs no result.
    print(f"{args.model}: {console.describe(model)}\n")
    summary.show()
    if written := [path for path in (args.output, args.hessian) if path is not None]:
        print(f"\nWrote {' and '.join(written)}")
