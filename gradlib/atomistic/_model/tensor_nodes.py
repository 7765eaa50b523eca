"""A `TensorFitting` to and from DeePMD's tree. Its backends read the same entries in different ways."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradlib.atomistic._model.descriptors.base import Descriptor
from gradlib.atomistic._model.fitting_net import Fitting
from gradlib.atomistic._model.network import Networks
from gradlib.atomistic._model.tensor_fitting import TensorFitting
from gradlib.atomistic.formats.dp.tree import Tree
from gradlib.atomistic.formats.dp.typed_nodes import Node
from gradlib.atomistic.formats.kinds import FITTING_TYPES, KINDS


def output_count(parts: Sequence[Descriptor], node: Node) -> int:
    """The number of outputs of the fitting net in `node`, which may also be a section of a training input."""
    if (name := node.text("type")) == "ener":
        return 1
    if lacking := [part.schemas[0].input_name for part in parts if not part.has_directions]:
        node.refuse("type", f"the descriptor {lacking[0]} has no directions. se_e2_a and se_atten have them")
    width = sum(part.width for part in parts)
    return width if name == "dipole" or node.flag("fit_diag", True) else width**2


def unselected_in_graph(root: Node, model: Node, types: int) -> list[int]:
    """The types outside `sel_type`, in a file that was converted from a graph. No single entry always has them."""
    node, script = model.child("fitting"), root.child("model_def_script", {}).child("fitting_net", {})
    selected = np.ravel(script.get("sel_type", range(types))).tolist()
    without_net = [t for t, net in enumerate(node.child("nets").items("networks")) if net is None]
    return [t for t in range(types) if t not in selected or t in without_net + node.items("exclude_types", [])]


def read(common: Fitting, model: Node, *, is_converted_graph: bool) -> TensorFitting:
    """`common` has what every fitting net has. DeePMD-kit stores an `out_bias` for a dipole, but never adds it."""
    node, types = model.child("fitting"), len(common.atom_exclude_types)
    kind, variables = KINDS[node.text("type")], node.child("@variables")
    fit_diag, shift_diag = kind == "dipole" or node.flag("fit_diag"), kind != "dipole" and node.flag("shift_diag")
    scale = np.ones(types) if kind == "dipole" else variables.array("scale", (types,), (types, 1))
    constant = out_bias = np.zeros(types)
    if shift_diag:
        constant = variables.array("constant_matrix", (types,))
        x, y, z = model.child("@variables").array("out_bias", (types, 9), (1, types, 9))[:, ::4].T
        out_bias = x + ((y - x) + (z - x)) / 3  # the mean, which is exact if the three are equal
    networks, shift = common.networks, constant + out_bias
    if is_converted_graph:  # a graph adds no bias_atom_e, and the conversion may give it the wrong shape
        output_bias = np.zeros((types, networks.outputs))
        networks = networks if fit_diag else _with_doubled_outputs(networks)  # it takes f + fᵀ for S
        # A graph does not scale the shift, and it counts some of these entries among the selected types only.
        place = np.maximum(np.cumsum(~np.array(common.atom_exclude_types)) - 1, 0)
        scale, constant = (scale, constant) if node.flag("mixed_types") else (scale[place], constant[place])
        if not scale.all():
            variables.fail("scale", "other than 0 in a file that was converted from a graph")
        shift = (constant + out_bias[place]) / scale
    else:
        output_bias = variables.array("bias_atom_e", (types, networks.outputs))
    fields: dict[str, Any] = vars(common) | {"networks": networks, "biases": np.stack([np.zeros(types), shift])}
    arrays: dict[str, Any] = {"output_bias": output_bias, "scale": scale}
    return TensorFitting(**fields, **arrays, kind=kind, fit_diag=fit_diag, shift_diag=shift_diag)


def _with_doubled_outputs(networks: Networks) -> Networks:
    *hidden, last = networks.layers
    return Networks((*hidden, dataclasses.replace(last, w=2 * last.w, b=None if last.b is None else 2 * last.b)))


def options(fitting: TensorFitting) -> Tree:
    """What the fitting net's node and its training input both hold."""
    of_polar = {"fit_diag": fitting.fit_diag, "shift_diag": fitting.shift_diag, "scale": fitting.scale.tolist()}
    return {"type": FITTING_TYPES[fitting.kind], **({} if fitting.kind == "dipole" else of_polar)}


def out_bias(kind: str, shifts: np.ndarray) -> np.ndarray:
    """[1, types, size]. Of the two entries for a shift, this is the one that every backend adds."""
    return shifts[None, :, None] * (np.zeros(3) if kind == "dipole" else np.eye(3).ravel())


def differences_from_graph(fitting: TensorFitting) -> list[str]:
    """The reasons why a graph converted from a file with this fitting net would give other numbers."""
    is_selected = ~np.array(fitting.atom_exclude_types)
    is_shifted = np.asarray(fitting.biases).any()
    causes = {
        "TensorFlow does not halve the matrix without fit_diag": not fitting.fit_diag,
        "the conversion drops scale": (np.asarray(fitting.scale)[is_selected] != 1).any(),
        "the conversion drops bias_atom_e": np.asarray(fitting.output_bias).any(),
        "TensorFlow takes each shift from another type": is_shifted and not is_selected[: is_selected.sum()].all(),
    }
    return [cause for cause, applies in causes.items() if applies]
