"""Reads and writes the arrays of dpa4c, whose node in DeePMD's tree is unlike that of any other descriptor."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gradlib.atomistic.formats.dp import nodes
from gradlib.atomistic.formats.dp.schemas import Schema
from gradlib.atomistic.formats.dp.tree import Tree, plain
from gradlib.atomistic.formats.dp.typed_nodes import Node

Arrays = dict[str, Any]

PAIR_SCALE = 0.1
_WIDTHS = {8: (4, 4), 16: (4, 4), 32: (8, 4), 64: (8, 4), 128: (16, 8)}  # channels of degree 0: of degrees 1, 2
_OPTIONS = {"rcut": 6.0, "channels": 32, "lmax": 2, "basis_type": "bessel", "n_radial": 16, "radial_modes": 0}
_OPTIONS |= {"exclude_types": [], "trainable": True}
_UNSET = {"add_chg_spin_ebd": False, "default_chg_spin": None}
_SPIN = ("use_spin", "spin", "spin_channels", "charge_spin_embedding")
_MODULES = ("type_embedding", "radial_basis", "radial_embedding", "radial_mode_head", "pair_film", "readout")
_KEYS = {*_OPTIONS, *_UNSET, *_SPIN, *_MODULES, "@class", "@version", "@variables", "type", "type_map", "ntypes"}
_KEYS |= {"precision", "seed", "use_amp", "compress"}
# Each array's name in a checkpoint, and its path in the tree.
_PLACES = {
    "mean": ("mean", "mean"),
    "stddev": ("stddev", "stddev"),
    "type_vectors": ("type_embedding.adam_type_embedding", "type_embedding/adam_type_embedding"),
    "frequencies": ("radial_basis.adam_freqs", "radial_basis/adam_freqs"),
    "radial_hidden": ("radial_embedding.layers.0.matrix", "radial_embedding/0.matrix"),
    "radial_output": ("radial_embedding.layers.1.matrix", "radial_embedding/1.matrix"),
    "modes": ("radial_mode_head.matrix", "radial_mode_head/w"),
    "pair_hidden": ("pair_film.network.layers.0.matrix", "pair_film/network/0.matrix"),
    "pair_output": ("pair_film.network.layers.1.matrix", "pair_film/network/1.matrix"),
    "alignment_1": ("readout.channel_alignment.0.matrix", "readout/channel_alignment#0/w"),
    "alignment_2": ("readout.channel_alignment.1.matrix", "readout/channel_alignment#1/w"),
    "probes_1": ("readout.probe_projections.0.matrix", "readout/probe_projections#0/w"),
    "probes_2": ("readout.probe_projections.1.matrix", "readout/probe_projections#1/w"),
}
_OPTIONAL = ("modes", "probes_1", "probes_2")


def widths(channels: int, lmax: int) -> list[int]:
    """The number of channels of each degree."""
    return [channels, *_WIDTHS[channels], 1, 1][: lmax + 1]


def probe_counts(channels: int, lmax: int) -> list[int]:
    """For each degree, the number of channels that are coupled to other degrees."""
    return [0, _WIDTHS[channels][1], 2, 1, 1][: lmax + 1]


def checked_options(node: Node) -> Tree:
    """The checked options of a node or a training input."""
    node.refuse_if_set(*_SPIN, *_UNSET, "use_amp")
    if unknown := sorted(node.entries.keys() - _KEYS, key=str):
        node.refuse(unknown[0], "gradlib does not know this option of dpa4c")
    options: Tree = {key: node.integer(key, minimum=1) for key in ("channels", "lmax", "n_radial")}
    options |= {"rcut": node.number("rcut"), "basis_type": node.text("basis_type")}
    for key, is_valid, requirement in [
        ("rcut", options["rcut"] > 0, "positive"),
        ("channels", options["channels"] in _WIDTHS, f"one of {list(_WIDTHS)}"),
        ("lmax", 2 <= options["lmax"] <= 4, "from 2 to 4"),
        ("basis_type", options["basis_type"] in ("bessel", "gaussian"), "'bessel' or 'gaussian'"),
    ]:
        if not is_valid:
            node.fail(key, requirement)
    return options | {"radial_modes": node.integer("radial_modes")}


def _shapes(options: Tree, types: int, size: int, radial: int, pair: int) -> dict[str, Any]:
    """Each array's shape, or None if it is absent. `radial` and `pair` are the widths of the hidden layers."""
    channels, modes = options["channels"], options["radial_modes"]
    own, probes = widths(channels, 2), probe_counts(channels, 2)
    return {
        "mean": (size,),
        "stddev": (size,),
        "type_vectors": (types + 1, channels),
        "frequencies": (1, options["n_radial"]),
        "radial_hidden": (options["n_radial"], 2 * radial),
        "radial_output": (radial, channels),
        "modes": (radial, modes) if modes else None,
        "pair_hidden": (2 * channels, 2 * pair),
        "pair_output": (pair, channels * (2 + modes)),
        **{f"alignment_{n}": (own[n], own[n]) for n in (1, 2)},
        **{f"probes_{n}": None if own[n] == probes[n] else (own[n], probes[n]) for n in (1, 2)},
    }


def read_arrays(root: Node, options: Tree, types: int, size: int) -> Arrays:
    radial, pair = root.child("radial_embedding"), root.child("pair_film").child("network")
    for holder, scale in (radial, 1.0), (pair, PAIR_SCALE):
        if holder.number("output_scale", scale) != scale:
            holder.refuse("output_scale", f"it must be {scale}")
        holder.child("@variables").refuse_if_set("2.matrix")
    root.child("radial_basis").child("config", {}).refuse_if_set("apply_envelope")

    def read(name: str, shape: tuple[int, ...]) -> np.ndarray:
        holder, (*steps, key) = root, _PLACES[name][1].split("/")
        for child, _, index in (step.partition("#") for step in steps):
            holder = holder.children(child, [int(index)])[0] if index else holder.child(child)
        return holder.child("@variables").array(key, shape)

    hidden = [len(read(name, (-1, -1))) for name in ("radial_output", "pair_output")]
    arrays = {name: shape and read(name, shape) for name, shape in _shapes(options, types, size, *hidden).items()}
    if (arrays["stddev"] <= 0).any():
        root.child("@variables").fail("stddev", "positive")
    return arrays


def random_arrays(options: Tree, types: int, size: int, rng: np.random.Generator) -> Arrays:
    channels, rcut, count = options["channels"], options["rcut"], options["n_radial"]
    shapes = _shapes(options, types, size, 8 * math.ceil(channels / 3), 8 * math.ceil(2 * channels / 3))
    arrays = {name: shape and rng.normal(0, sum(shape) ** -0.5, shape) for name, shape in shapes.items()}
    arrays |= {name: np.linalg.qr(arrays[name])[0] for name in ("probes_1", "probes_2") if shapes[name]}
    arrays["type_vectors"][-1] = 0
    is_bessel = options["basis_type"] == "bessel"
    frequencies = np.pi / rcut * np.arange(1, count + 1) if is_bessel else np.linspace(0, rcut, count)
    return arrays | {"mean": np.zeros(size), "stddev": np.ones(size), "frequencies": frequencies[None]}


def node(options: Tree, type_map: list[str], arrays: Arrays) -> Tree:
    options = plain({key: options.get(key, default) for key, default in _OPTIONS.items()})
    types, precision = len(arrays["type_vectors"]) - 1, arrays["frequencies"].dtype.name
    shared = {"precision": precision, "trainable": True}
    basis = {key: options[key] for key in ("rcut", "basis_type", "n_radial")} | {"precision": precision}

    def module(kind: str, variables: Arrays | None, **entries: Any) -> Tree:
        return {"@class": kind, "@version": 1, **entries, **({} if variables is None else {"@variables": variables})}

    def network(name: str, scale: float) -> Tree:
        hidden, output = arrays[f"{name}_hidden"], arrays[f"{name}_output"]
        sizes = {"mlp_layers": [len(hidden), *output.shape], "output_scale": scale}
        return module("SwiGLUMLP", {"0.matrix": hidden, "1.matrix": output}, **sizes, **shared)

    def layer(name: str, skip: bool = False) -> Tree | None:
        return None if arrays.get(name) is None else nodes.layer(arrays[name], None, None, "none", skip)

    return module(
        "Descriptor",
        {key: arrays[key] for key in ("mean", "stddev")},
        type="dpa4c",
        **options,
        **_UNSET,
        **dict.fromkeys((*_SPIN, "seed")),
        ntypes=types,
        type_map=type_map,
        precision=precision,
        type_embedding=module(
            "SeZMTypeEmbedding",
            {"adam_type_embedding": arrays["type_vectors"]},
            config={"ntypes": types, "embed_dim": options["channels"], "padding": True, "seed": None, **shared},
        ),
        radial_basis=module(
            "RadialBasis",
            {"adam_freqs": arrays["frequencies"]},
            config=basis | {"exponent": 5, "apply_envelope": False},
        ),
        radial_embedding=network("radial", 1.0),
        radial_mode_head=layer("modes"),
        pair_film=module(
            "OrderedPairFiLM",
            {},
            **{key: options[key] for key in ("channels", "radial_modes")},
            **shared,
            spin_channels=0,
            network=network("pair", PAIR_SCALE),
        ),
        readout=module(
            "InvariantReadout",
            None,
            **{key: options[key] for key in ("channels", "lmax")},
            **shared,
            channel_alignment=[layer(f"alignment_{n}", True) for n in (1, 2)],
            probe_projections=[layer(f"probes_{n}") for n in range(1, options["lmax"] + 1)],
        ),
    )


def _from_tensors(options: Tree, type_map: list[str], tensor: Callable[[str, bool], Any]) -> Tree:
    return node(options, type_map, {name: tensor(path, name in _OPTIONAL) for name, (path, _) in _PLACES.items()})


SCHEMA = Schema(
    "dpa4c",
    options=_OPTIONS,
    input_options={"type": None, "precision": "float32", "seed": None, "use_amp": False, **_UNSET},
    version=1,
    newest_version=1,
    from_tensors=_from_tensors,
)
