"""How DeePMD-kit's TensorFlow backend differs from its other backends, for files converted from or to it."""

import dataclasses
from typing import Any

import numpy as np

from gradlib.atomistic._model import tensor_nodes
from gradlib.atomistic._model.descriptors.base import Descriptor
from gradlib.atomistic._model.fitting_net import Fitting
from gradlib.atomistic._model.model import Model
from gradlib.atomistic._model.network import Networks
from gradlib.atomistic._model.tensor_fitting import TensorFitting
from gradlib.atomistic.formats.dp.typed_nodes import Node

_NOT_IN_TENSORFLOW = "dpa4c", "se_e3_tebd"


def with_graph_cutoffs(part: Descriptor) -> Descriptor:
    """A graph stores `rcut` and `rcut_smth` as float32, and subtracts them in float32."""
    start, end = np.float32(part.settings.rcut_smth), np.float32(part.settings.rcut)
    rcut = float(start) + float(end - start)
    return dataclasses.replace(part, settings=dataclasses.replace(part.settings, rcut=rcut, rcut_smth=float(start)))


def with_graph_offsets(fitting: Fitting, model: Node) -> Fitting:
    """The energy offsets of the graph that `dp convert-backend` made the node `model` from."""
    scale = model.child("@variables").optional_array("out_std", (-1,), (1, -1, 1))
    if scale is not None and (scale != 1).any():
        raise ValueError(
            f"{model.name('@variables.out_std')} is not 1. The TensorFlow graph that the file was converted from "
            "multiplies its energies by that, bias_atom_e and atom_ener included, so load the graph itself"
        )
    # An old graph adds atom_ener as a constant of its own, which the conversion leaves out.
    biases: Any = np.array(fitting.biases, np.float64)
    biases[0] += np.where(biases.any(0), 0, fitting.atom_ener)
    return dataclasses.replace(fitting, biases=biases)


def with_graph_layers(fitting: Fitting) -> Fitting:
    unlike = _layers_unlike_graph(fitting.networks)
    layers = (
        dataclasses.replace(layer, skip=False, idt=None) if i in unlike else layer
        for i, layer in enumerate(fitting.networks.layers)
    )
    return dataclasses.replace(fitting, networks=Networks(tuple(layers)))


def differences(model: Model) -> str:
    """The reasons why a graph converted from `model` would give other numbers, or an empty text."""
    if model.short_range is not None or any(
        part.beyond_deepmd() or part.name in _NOT_IN_TENSORFLOW for part in model.parts
    ):
        return ""  # DeePMD-kit converts no such file to a graph
    found = [
        f"TensorFlow has no skip connection or idt on layer {i} of the fitting net"
        for i in _layers_unlike_graph(model.fitting.networks)
    ]
    if any(part.excludes_unlike_graph() for part in model.parts):
        found.append("TensorFlow's exclude_types removes the padded slots of the excluded type as well")
    if isinstance(model.fitting, TensorFitting):
        found += tensor_nodes.differences_from_graph(model.fitting)
    return "; ".join(found)


def _layers_unlike_graph(networks: Networks) -> list[int]:
    """A graph's fitting net has a skip connection and `idt` only between hidden layers of equal width."""
    return [
        i
        for i, layer in enumerate(networks.layers)
        if (layer.skip or layer.idt is not None) and not (i > 0 and layer.w.shape[-2] == layer.w.shape[-1])
    ]
