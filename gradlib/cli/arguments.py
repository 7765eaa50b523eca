"""Options that several commands have, and the checks of their values."""

import argparse
import math
from collections.abc import Sequence


def add_frames(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--frames",
        metavar="SLICE",
        type=_frame_slice,
        default=slice(None),
        help="the frames to take from each file, as in Python: 0, -1, 10:20 or ::100 (default: all)",
    )


def add_reading(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--format", help="ASE's or dpdata's name for the files' format, if it is not recognised")
    parser.add_argument(
        "--elements", metavar="SYMBOL", nargs="+", help="the elements of types 1, 2, ..., if a file only numbers them"
    )
    parser.add_argument(
        "--types",
        metavar="ELEMENT=TYPE",
        type=_element_and_type,
        nargs="+",
        help="for a model whose types are not elements: O=OW H=HW, or by a LAMMPS file's numbers, 3=D",
    )


def add_keys(parser: argparse.ArgumentParser) -> None:
    """`dict(args.keys)` is the `keys` of `read_frames`."""
    parser.add_argument(
        "--keys",
        metavar="LABEL=NAME",
        nargs="+",
        type=_label_and_name,
        default=[],
        help="labels that go by other names, as in energy=REF_energy forces=REF_forces; stress= leaves the stress out",
    )


def _label_and_name(text: str) -> tuple[str, str | None]:
    label, equals, name = text.partition("=")
    if not (label and equals):
        raise argparse.ArgumentTypeError(f"must be as in energy=REF_energy, but was {text!r}")
    return label, name or None


def _element_and_type(text: str) -> tuple[str, str]:
    element, _, name = text.partition("=")
    if not element or not name:
        raise argparse.ArgumentTypeError(f"must be like H=D, but was {text!r}")
    return element.capitalize(), name


def chosen_types(args: argparse.Namespace, type_maps: Sequence[Sequence[str]]) -> dict[str | int, str] | None:
    """The value of `--types`, checked against each model's type_map."""
    from gradlib.atomistic.formats.structures import type_names

    if args.types is None:
        return None
    if len(choice := dict(args.types)) < len(args.types):
        raise ValueError("--types must name each element once; for two types of one element, see the column type_name")
    for type_map in type_maps:
        type_names.require_known(choice, type_map)
    return choice


def add_parameters(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--fparam", metavar="X", type=float, nargs="+", help="frame parameters (default: each frame's own fparam)"
    )
    parser.add_argument(
        "--aparam",
        metavar="X",
        type=float,
        nargs="+",
        help="atom parameters, the same for every atom (default: each frame's own aparam)",
    )


def positive_number(text: str) -> float:
    """An argparse type."""
    try:
        if 0 < (number := float(text)) < math.inf:
            return number
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a positive number, but was {text!r}")


def positive_integer(text: str) -> int:
    """An argparse type."""
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a positive integer, but was {text!r}")
    return int(text)


def _frame_slice(text: str) -> slice:
    try:
        if ":" not in text:
            return slice(int(text), int(text) + 1 or None)
        chosen = slice(*(int(part) if part else None for part in text.split(":")))
        chosen.indices(1)  # refuses a step of 0
    except (ValueError, TypeError):
        raise argparse.ArgumentTypeError(f"must be a number or START:STOP:STEP, but was {text!r}") from None
    return chosen
