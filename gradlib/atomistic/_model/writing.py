"""From a `Potential` to the tree of a DeePMD model file."""

import copy
import datetime
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from gradlib.atomistic._model.descriptors import Descriptor, network_keys
from gradlib.atomistic._model.environment import Settings
from gradlib.atomistic._model.network import Networks
from gradlib.atomistic._model.source import FORMAT_VERSION

if TYPE_CHECKING:
    from gradlib.atomistic._potential import Potential

Tree = dict[str, Any]

# The entries of a serialised descriptor or fitting net that are also its training input.
_DESCRIPTOR_INPUT = """type rcut rcut_smth sel neuron axis_neuron resnet_dt type_one_side exclude_types env_protection
    set_davg_zero activation_function precision tebd_dim tebd_input_mode attn attn_layer smooth smooth_type_embedding
    concat_output_tebd use_tebd_bias"""
_FITTING_INPUT = "type neuron resnet_dt numb_fparam numb_aparam default_fparam activation_function precision atom_ener"


def to_tree(model: "Potential") -> Tree:
    """DeePMD's top-level tree for `model`, with NumPy arrays in place."""
    model = jax.tree.map(np.asarray, model)
    if not all(np.isfinite(array).all() for array in jax.tree.leaves(model.parameters)):
        raise ValueError("cannot save the model: its weights must be finite, but held NaN or infinity")
    ours: Tree = {"format_version": FORMAT_VERSION}
    if any(part.settings.tensorflow_rules for part in model.parts):
        if any(map(_exclusion_differs, model.parts)):
            raise ValueError(
                "cannot save the model: it follows a frozen TensorFlow graph, whose exclude_types also removes padded "
                "slots, and DeePMD-kit would compute other energies from a .dp file. Keep using the .pb file"
            )
        ours["rules"] = "tensorflow"
    if model.min_distance is not None:
        knots = {f"knots_{i}": part.table.knots for i, part in enumerate(model.parts) if part.table is not None}
        ours |= {"min_distance": float(model.min_distance), "@variables": knots}

    tree = model.source.tree()
    node, types = tree["model"], len(model.type_map)
    for part, part_node in zip(model.parts, _part_nodes(node["descriptor"]), strict=True):
        _fill_descriptor(part_node, part)
    _fill_fitting(node, model)
    # Only DeePMD-kit's TensorFlow backend uses out_std, so any other value than 1 would change a converted graph.
    node["@variables"]["out_std"] = np.ones((1, types, 1))

    script = tree.get("model_def_script")
    if not isinstance(script, dict) or not all(isinstance(script.get(k), dict) for k in ("descriptor", "fitting_net")):
        tree["model_def_script"] = _training_input(node)
    for holder in node, tree["model_def_script"]:
        _set_precision(holder, model.dtype.name)
    if model.fitting.fparam_statistics is not None:
        tree["model_def_script"]["fitting_net"]["default_fparam"] = node["fitting"]["default_fparam"]
    for key in "min_nbor_dist", "@variables":
        tree.pop(key, None)
    if model.min_nbor_dist > 0:
        tree["@variables"] = {"min_nbor_dist": np.array(model.min_nbor_dist, np.float64)}
    return tree | {"backend": "gradlib", "time": str(datetime.datetime.now(datetime.UTC)), "gradlib": ours}


def collection_indices(settings: Settings) -> list[int]:
    """Where each of our embedding networks is in DeePMD's flat list."""
    return [sum(t * settings.type_count**i for i, t in enumerate(key)) for key in network_keys(settings)]


def tensorflow_differences(model: "Potential") -> str:
    """In what DeePMD-kit's TensorFlow backend would evaluate `model` otherwise, whatever the structure."""
    found = []
    for i, layer in enumerate(model.fitting.networks.layers):
        inputs, outputs = layer.w.shape[-2:]
        if (layer.skip or layer.idt is not None) and not (i > 0 and inputs == outputs):
            found.append(f"TensorFlow has no skip connection or idt on layer {i} of the fitting net")
    if any(map(_exclusion_differs, model.parts)):
        found.append("TensorFlow's exclude_types removes the padded slots of the excluded type as well")
    return "; ".join(found)


def _exclusion_differs(part: Descriptor) -> bool:
    """Whether removing an excluded type's whole block of slots differs from zeroing the rows of its neighbours."""
    settings = part.settings
    if settings.kind not in ("se_e2_a", "se_r"):
        return False
    keys = network_keys(settings)
    for centre, neighbor in np.argwhere(settings.pair_matrix(settings.excluded)).tolist():
        index = keys.index((neighbor,) if settings.one_side else (centre, neighbor))
        padding_counts = settings.kind == "se_r" or np.asarray(part.mean)[centre] != 0
        if settings.sel[neighbor] and padding_counts and not _is_zero(part.embedding, index):
            return True
    return False


def _is_zero(networks: Networks, index: int) -> bool:
    """Whether a network gives zero for every input, as one does that DeePMD-kit has cleared."""
    network = jax.tree.map(lambda array: np.asarray(array)[index], networks)
    if any(array.any() for layer in network.layers for array in (layer.w, layer.b) if array is not None):
        return False
    return not all(layer.skip for layer in network.layers) and not np.asarray(network(np.zeros(1, "float32"))).any()


def _part_nodes(node: Tree) -> list[Tree]:
    return [part for child in node["list"] for part in _part_nodes(child)] if node["type"] == "hybrid" else [node]


def _fill_descriptor(node: Tree, part: Descriptor) -> None:
    settings = part.settings
    node["@version"] = min(node.get("@version") or 1, 1 if settings.kind == "se_e3_tebd" else 2)  # not compressed
    shape = settings.type_count, sum(settings.sel), 4
    mean = np.zeros(shape, part.mean.dtype)
    mean[..., 0] = part.mean[:, None]
    deviation = np.broadcast_to(part.deviation[:, None], shape)
    columns = 1 if settings.kind == "se_r" else 4
    node["@variables"] |= {"davg": mean[..., :columns].copy(), "dstd": deviation[..., :columns].copy()}
    _fill_collection(node["embeddings"], part.embedding, collection_indices(settings), settings.type_count)
    if part.gate is not None and part.type_embedding is not None:
        _fill_collection(node["embeddings_strip"], part.gate, [0], settings.type_count)
        node["type_embedding"]["embedding"] = _network(node["type_embedding"]["embedding"], part.type_embedding, 0)


def _fill_fitting(node: Tree, model: "Potential") -> None:
    fitting, variables = model.fitting, node["fitting"]["@variables"]
    _fill_collection(
        node["fitting"]["nets"], fitting.networks, list(range(fitting.networks.count)), len(model.type_map)
    )
    own, shared = np.asarray(fitting.biases, np.float64).sum(1)
    variables["bias_atom_e"], node["@variables"]["out_bias"] = own[:, None], shared[None, :, None]
    for name, statistics in ("fparam", fitting.fparam_statistics), ("aparam", fitting.aparam_statistics):
        if statistics is not None:
            variables[f"{name}_avg"], variables[f"{name}_inv_std"] = statistics
    node["fitting"]["default_fparam"] = None if fitting.default_fparam is None else fitting.default_fparam.tolist()


def _fill_collection(node: Tree, networks: Networks, indices: list[int], types: int) -> None:
    members = {index: member for member, index in enumerate(indices)}
    node["networks"] = [_network(node["networks"][0], networks, members.get(i)) for i in range(types ** node["ndim"])]


def _network(template: Tree, networks: Networks, member: int | None) -> Tree:
    """One member of `networks`, or for None an unused entry, whose weights are zero."""
    node = copy.deepcopy(template)
    for layer, weights in zip(node["layers"], networks.weights, strict=True):
        arrays = {key: np.zeros_like(stack[0]) if member is None else stack[member] for key, stack in weights.items()}
        layer["@variables"] = {"w": None, "b": None, "idt": None} | arrays
    return node


def _set_precision(node: Any, precision: str) -> None:
    if isinstance(node, dict):
        is_part = "neuron" in node and precision != "float64"  # the training input may have left it at the default
        if is_part or node.get("precision", precision) not in (precision, "default" * (precision == "float64")):
            node["precision"] = precision
        node = list(node.values())
    for child in node if isinstance(node, list) else ():
        _set_precision(child, precision)


def _training_input(model: Tree) -> Tree:
    """A `model_def_script` for a file that came without one."""

    def descriptor(node: Tree) -> Tree:
        if node["type"] == "hybrid":
            return {"type": "hybrid", "list": [descriptor(part) for part in node["list"]]}
        return {key: node[key] for key in _DESCRIPTOR_INPUT.split() if key in node}

    fitting = {key: model["fitting"][key] for key in _FITTING_INPUT.split() if key in model["fitting"]}
    shared = {key: model[key] for key in ("type_map", "atom_exclude_types", "pair_exclude_types") if key in model}
    return copy.deepcopy({**shared, "descriptor": descriptor(model["descriptor"]), "fitting_net": fitting})
