"""From the tree of a DeePMD model file to a `Model`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from gradlib.atomistic._model import graph_rules, network_nodes, short_range, table_checks, tables, tensor_nodes
from gradlib.atomistic._model.descriptors.base import Context, Descriptor, read_descriptor
from gradlib.atomistic._model.fitting_net import Fitting, split_exactly
from gradlib.atomistic._model.model import Model
from gradlib.atomistic._model.source import FORMAT_VERSION
from gradlib.atomistic._runtime.warning import warn
from gradlib.atomistic.formats.dp import nodes
from gradlib.atomistic.formats.dp.tree import Tree
from gradlib.atomistic.formats.dp.typed_nodes import Node, is_integer
from gradlib.atomistic.formats.kinds import KINDS
from gradlib.tabulate import hermite

MAX_TABLE_ROWS = 2**16
MAX_TABLE_BYTES = 2**31


def from_tree(tree: Tree, name: str, dtype: np.dtype | None) -> tuple[Model, Model | None]:
    """The model in DeePMD's top-level `tree`, and its `Source.float64_model`. Errors and warnings call it `name`."""
    try:
        root = Node(tree)
        exact = _model(root)
        stored = _stored_dtype(exact)
        model = jax.device_put(cast(exact, dtype or jax.dtypes.canonicalize_dtype(stored)))
        model = _with_saved_tables(model, root.child("gradlib", {}))
    except ValueError as error:
        raise ValueError(f"cannot load {name}: {error}") from None
    if is_rounded := dtype is None and model.dtype != stored:
        warn(
            f"{name} holds float64 weights, which are read as float32 because jax_enable_x64 is off; call "
            'jax.config.update("jax_enable_x64", True) first, or pass dtype="float32"'
        )
    return model, jax.tree.map(np.array, exact) if is_rounded else None


def checked_dtype(dtype: DTypeLike | None) -> np.dtype | None:
    if dtype is None:
        return None
    if (checked := np.dtype(dtype)) not in (np.float32, np.float64):
        raise TypeError(f"dtype must be float32 or float64, but was {checked}")
    if jax.dtypes.canonicalize_dtype(checked) != checked:
        raise ValueError('dtype float64 needs jax_enable_x64: call jax.config.update("jax_enable_x64", True) first')
    return checked


def _model(root: Node) -> Model:
    """The model on the host, each array in the dtype that the file gave it."""
    ours = root.child("gradlib", {})
    if ours.entries and ours.integer("format_version", minimum=1) > FORMAT_VERSION:
        ours.refuse("format_version", f"the newest that this gradlib reads is {FORMAT_VERSION}, so upgrade it")
    if ours.text("rules", "") not in ("", "tensorflow", "pt-expt"):
        ours.refuse("rules", "only 'tensorflow' and 'pt-expt' are known")
    whole = root.child("model")
    if (kind := whole.text("type").removesuffix(nodes.ONLY_GRADLIB)) not in ("standard", "zbl"):
        whole.refuse("type", "gradlib evaluates standard models, with or without a pair table (zbl)")
    whole.require_version(2)
    model = short_range.inner_model(whole) if kind == "zbl" else whole
    model.refuse_if_set("spin")
    if isinstance(root.get("model_def_script", None), dict) and not ours.entries:
        root.child("model_def_script").refuse_if_set("modifier")  # `dp convert-backend` drops its energy
    type_map = tuple(model.items("type_map"))
    if not type_map or not all(isinstance(symbol, str) for symbol in type_map):
        model.fail("type_map", "a list of names")
    if len(set(type_map)) < len(type_map) or len(type_map) > 1024:
        model.fail("type_map", "a list of up to 1024 different names")
    if (output := model.child("fitting").text("type")) not in (known := ["ener"] if kind == "zbl" else KINDS):
        model.child("fitting").refuse("type", f"those that are: {', '.join(known)}")

    types, backend = len(type_map), root.text("backend", "")
    is_converted_graph = backend == "TensorFlow" and not ours.entries
    rules = "tensorflow" if is_converted_graph else ours.text("rules", "")
    context = Context(types, model.type_pairs("pair_exclude_types", types), rules)
    parts = tuple(read_descriptor(node, context) for node in _part_nodes(model.child("descriptor")))
    if kind == "zbl" and len(parts) > 1:
        model.child("descriptor").refuse("type", "beside a pair table it must be a single descriptor")
    pairs = short_range.read_short_range(whole, parts[0].settings) if kind == "zbl" else None
    excluded = model.items("atom_exclude_types", [])
    if not all(is_integer(t) and 0 <= t < types for t in excluded):
        model.fail("atom_exclude_types", f"types from 0 to {types - 1}")
    without_net = (
        tensor_nodes.unselected_in_graph(root, model, types) if is_converted_graph and output != "ener" else []
    )
    fitting = _fitting(model.child("fitting"), parts, excluded + without_net, without_net)
    if output == "ener":
        fitting = _with_energy_offsets(fitting, model, backend)
        fitting = graph_rules.with_graph_offsets(fitting, model) if is_converted_graph else fitting
    else:
        fitting = tensor_nodes.read(fitting, model, is_converted_graph=is_converted_graph)
    if is_converted_graph:
        parts, fitting = tuple(map(graph_rules.with_graph_cutoffs, parts)), graph_rules.with_graph_layers(fitting)

    holder = next((n for n in (root.child("@variables", {}), root) if n.get("min_nbor_dist", None) is not None), None)
    closest: Any = np.float64(0 if holder is None else holder.number("min_nbor_dist"))
    if len(stored := [part for part in parts if part.embedding is None]) not in (0, len(parts)):
        raise ValueError("a hybrid with some parts compressed and others not is not supported")
    covered: Any = np.float64(max(map(tables.min_covered_distance, stored))) if stored else None
    return Model(parts, fitting, closest, covered, None, None, type_map, pairs)


def _part_nodes(node: Node) -> list[Node]:
    if node.text("type") != "hybrid":
        return [node]
    node.require_version(1)
    return [part for child in node.children("list") for part in _part_nodes(child)]


def _fitting(node: Node, parts: Sequence[Descriptor], excluded: list[int], without_net: list[int]) -> Fitting:
    """What every kind of fitting net has. Its offsets are zero."""
    types, outputs = parts[0].settings.type_count, tensor_nodes.output_count(parts, node)
    node.require_version(5 if node.text("type") == "polar" else 4)
    node.refuse_if_set("spin", "use_aparam_as_mask", "tot_ener_zero", "dim_case_embd")
    variables = node.child("@variables")
    counts = {name: node.integer(f"numb_{name}", 0) for name in ("fparam", "aparam")}
    statistics: list[Any] = [
        np.stack([variables.array(f"{name}_{key}", (count,)) for key in ("avg", "inv_std")]) if count else None
        for name, count in counts.items()
    ]
    default: Any = None
    if counts["fparam"] and node.get("default_fparam", None) is not None:
        default = _default_fparam(node, counts["fparam"])

    stand_in = min(set(range(types)) - set(without_net), default=0)
    by_type = [(stand_in if t in without_net else t,) for t in range(types)]
    keys: network_nodes.Keys = [()] if node.flag("mixed_types") else by_type
    inputs = sum(part.size for part in parts) + sum(counts.values())
    networks = network_nodes.read_collection(node.child("nets"), keys, types, inputs)
    if networks.outputs != outputs:
        wanted = "one output" if outputs == 1 else f"{outputs} outputs"
        raise ValueError(f"{node.name('nets')} must have {wanted}, but had {networks.outputs}")
    zeros: Any = np.zeros((2, types))
    flags = (False,) * types, (False,) * types, tuple(t in excluded for t in range(types))
    return Fitting(networks, zeros, statistics[0], statistics[1], default, zeros[0], *flags)


def _with_energy_offsets(fitting: Fitting, model: Node, backend: str) -> Fitting:
    node, types = model.child("fitting"), len(fitting.atom_exclude_types)
    biases: Any = np.stack(
        [
            node.child("@variables").array("bias_atom_e", (types,), (types, 1)),
            model.child("@variables").array("out_bias", (types,), (1, types, 1)),
        ]
    )
    stated = node.optional_numbers("atom_ener")[:types]
    # In DeePMD-kit's other backends, a type beyond the end of the list counts as having an entry.
    is_open_ended = any(entry is not None for entry in stated) and backend not in ("TensorFlow", "gradlib")
    stated += [biases[:, t].sum() if is_open_ended else None for t in range(len(stated), types)]
    atom_ener: Any = np.array([entry or 0.0 for entry in stated])
    given = tuple(entry is not None for entry in stated)
    vacuum = (any(given),) * types if node.flag("mixed_types") else given
    return dataclasses.replace(
        fitting, biases=biases, atom_ener=atom_ener, has_atom_ener=given, relative_to_vacuum=vacuum
    )


def _default_fparam(node: Node, count: int) -> np.ndarray:
    values = node.get("default_fparam")
    values = values.ravel().tolist() if isinstance(values, np.ndarray) else node.items("default_fparam")
    if len(values) != count:
        node.fail("default_fparam", f"{count} numbers")
    return np.array([Node({"default_fparam": value}, node.path).number("default_fparam") for value in values])


def _stored_dtype(model: Model) -> np.dtype:
    fitting = (layer.w.dtype for layer in model.fitting.networks.layers)
    return np.result_type(np.float32, *fitting, *(part.dtype for part in model.parts))


def cast(model: Model, dtype: np.dtype) -> Model:
    """A model as its file gave it, in `dtype`. What rounding takes from the last layer's `b` goes to the offsets."""
    fitting = model.fitting
    biases = np.array(fitting.biases, np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        if fitting.has_last_bias:
            last = np.asarray(fitting.networks.layers[-1].b)[:, 0]
            biases[0] += np.where(fitting.relative_to_vacuum, 0, last - last.astype(dtype).astype(np.float64))
        terms: dict[str, Any] = {
            "biases": split_exactly(biases, dtype).swapaxes(0, 1),
            "atom_ener": split_exactly(np.asarray(fitting.atom_ener), dtype),
        }
        model = dataclasses.replace(model, fitting=dataclasses.replace(fitting, **terms))
        model = jax.tree.map(lambda array: np.array(array, dtype, order="C"), model)
    if not all(np.isfinite(array).all() for array in jax.tree.leaves(model)):
        raise ValueError(f"some of its numbers are too large for {dtype}")
    return model


def _with_saved_tables(model: Model, ours: Node) -> Model:
    variables = ours.child("@variables", {})
    if not model.has_networks or (not variables.entries and ours.get("min_distance", None) is None):
        return model
    if not 0 < (min_distance := ours.number("min_distance")) < min(part.settings.rcut for part in model.parts):
        ours.fail("min_distance", "between 0 and rcut")
    if (order := ours.integer("order", 2)) not in hermite.ORDERS:
        ours.fail("order", "from 1 to 4")
    parts, row_bytes = [], 8 * hermite.terms_for(order)
    for i, part in enumerate(model.parts):
        if not tables.takes_tables(part):
            parts.append(part)
            continue
        key = f"knots_{i}"
        knots = variables.array(key, (len(part.curve_keys), -1)).astype(model.dtype)
        if knots.shape[1] > MAX_TABLE_ROWS or knots.size * part.width * row_bytes > MAX_TABLE_BYTES:
            variables.fail(key, f"within the limits of {MAX_TABLE_ROWS} rows and {MAX_TABLE_BYTES >> 30} GiB of tables")
        if not ((np.diff(knots) > 0) | (knots[:, 1:] == knots[:, :1])).all() or (knots[:, 0] == knots[:, -1]).any():
            variables.fail(key, f"increasing in {model.dtype}")
        placed_for = None if ours.get("tol", None) is None else np.array(ours.number("tol"), model.dtype)
        with jax.enable_x64(True):
            part = tables.on_knots(part, knots, order, placed_for)
        if not tables.covers(part, np.array(min_distance, model.dtype)):
            variables.fail(key, f"knots that cover distances from {min_distance}")
        parts.append(table_checks.measured(part))
    tolerance = ours.number("tol", max(map(table_checks.worst_error, parts)))
    return tables.with_tables(model, parts, min_distance, tolerance)
