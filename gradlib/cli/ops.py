"""List the ops, or look one up by its name here or in another library.

NAME may be gradlib's, or an op of TensorFlow, tensor_stream, MindSpore or DeePMD-kit, in any case.
"""

import argparse
import difflib
import inspect
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gradlib._core.catalogue import CatalogueEntry


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", nargs="?", help="such as GatherV2, mindspore:DSDGrad or array.gather")


def run(args: argparse.Namespace) -> None:
    import gradlib

    entries = list(gradlib.catalogue().values())
    if args.name is None:
        print("\n".join(_description(entry) for entry in entries))
        return
    found = _look_up(args.name, entries)
    if not found:
        near = _near_misses(args.name, entries)
        advice = f"did you mean {', '.join(near)}?" if near else "`gradlib ops` lists them all"
        raise ValueError(f"no op is called {args.name!r}; {advice}")
    for entry, is_gradient in found:
        print(_description(entry, _parameters(entry)))
        if is_gradient:
            print(f"    {args.name} comes from this op's backward rule: use jax.grad or jax.vjp, at any order.")


def _look_up(name: str, entries: Sequence["CatalogueEntry"]) -> list[tuple["CatalogueEntry", bool]]:
    """The ops of that name, and for each whether the name means its gradient rather than the op itself."""
    asked = _plain(name).removeprefix("gradlib.")
    # A prefix that is none of ours, as in tf.raw_ops.GatherV2, is dropped.
    for key in (asked, asked.rpartition(".")[2]):
        for stem in (key, key.removesuffix("grad"), key.removesuffix("gradgrad")):
            if found := [entry for entry in entries if stem in map(_plain, _names(entry))]:
                return [(entry, stem != key or _names_gradient(key, entry)) for entry in found]
    return []


def _names_gradient(key: str, entry: "CatalogueEntry") -> bool:
    return key.endswith("grad") and not entry.name.endswith("grad")  # MirrorPadGrad is an op in its own right


def _near_misses(name: str, entries: Sequence["CatalogueEntry"]) -> list[str]:
    key = _plain(re.split("[:.]", name)[-1])
    known = {_plain(other): other for entry in entries for other in _names(entry) if not re.search("[:.]", other)}
    containing = sorted((other for other in known if len(key) > 2 and key in other), key=len)
    similar = difflib.get_close_matches(key, known, cutoff=0.75)
    return [known[other] for other in dict.fromkeys(containing[:3] + similar)]


def _names(entry: "CatalogueEntry") -> Iterator[str]:
    """Every name of an op, with and without its family or library."""
    for name in (entry.name, *entry.covers):
        yield name
        yield re.split("[:.]", name)[-1]


def _plain(name: str) -> str:
    return name.strip().casefold().replace("_", "")


def _description(entry: "CatalogueEntry", parameters: str = "") -> str:
    lines = [f"gradlib.{entry.name}{parameters}", entry.summary]
    for library, names in itertools.groupby(entry.covers, lambda name: name.partition(":")[0]):
        lines.append(f"{library}: {', '.join(name.partition(':')[2] for name in names)}")
    return "\n    ".join(lines)


def _parameters(entry: "CatalogueEntry") -> str:
    parameters = inspect.signature(entry.function).parameters.values()
    return str(inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters]))
