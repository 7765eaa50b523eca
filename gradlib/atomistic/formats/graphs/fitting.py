"""The fitting nets of a graph, and what it does with their outputs to get energies, dipoles or polarisabilities."""

import dataclasses
from typing import NamedTuple

import numpy as np

from gradlib.atomistic.formats.dp import nodes
from gradlib.atomistic.formats.dp.tree import Tree, Unsupported
from gradlib.atomistic.formats.graphs.descriptors import Part
from gradlib.atomistic.formats.graphs.layers import Network
from gradlib.atomistic.formats.graphs.sample_run import SampleRun, agree, mismatch

_STEP = 2.0**60  # so large that the bias rounds away


@dataclasses.dataclass
class FittingNets:
    """An atom's value is linear in the outputs of its net, less those for a descriptor of zero if it is in `vacuum`."""

    sample: SampleRun
    networks: dict[int, Network]
    """For each of the selected types."""
    vacuum: set[int]
    bias: np.ndarray
    """[types, size], the values if all outputs are 0."""
    response: np.ndarray
    """[types, size], their change if all outputs become 1."""

    @classmethod
    def of(cls, networks: list[Network], sample: SampleRun) -> "FittingNets":
        """Finds each type's network: it changes each network's output, and sees which atom's value changes."""
        is_energy = sample.outputs.shape[1] == 1
        unknown = [network for network in networks if network.shape[1] != (1 if is_energy else networks[-1].shape[1])]
        if unknown := unknown or networks[2 * sample.type_count :]:
            raise unknown[0].not_understood()
        zeroed = {network.output: np.zeros_like(sample.values[network.output]) for network in networks}
        bias = sample.outputs_with(zeroed)
        found = cls(sample, {}, set(), bias, np.zeros_like(bias))
        for network in networks:
            response = (sample.outputs_with({**zeroed, network.output: zeroed[network.output] + _STEP}) - bias) / _STEP
            if len(centres := np.flatnonzero(response.any(1)).tolist()) not in (1, len(sample.selected)):
                raise ValueError(f"the network that ends at {network.output.name} serves neither one type nor all")
            for centre in centres:
                if is_energy and response[centre] < 0:
                    found.vacuum.add(centre)
                else:
                    found.networks[centre], found.response[centre] = network, response[centre]
        if len(found.networks) != len(sample.selected):
            raise ValueError("the graph lacks a fitting network for some type of atom")
        return found

    def inputs(self) -> np.ndarray:
        """The input of each type's net in the sample run: [types, columns]. NaN for a type that has no net."""
        found = np.full((len(self.bias), self._any.shape[0]), np.nan)
        for place, centre in enumerate(self.sample.selected):
            rows = self.sample.values[self.networks[centre].input].reshape(-1, found.shape[1])
            found[centre] = rows[place % len(rows)]
        return found

    def outputs(self, features: np.ndarray, type_vectors: np.ndarray) -> np.ndarray:
        """[2, types, outputs]: what the nets give for these `features`, and for features of zero."""
        found = np.zeros((2, len(self.bias), self._any.shape[1]))
        for centre, network in self.networks.items():
            rest = np.concatenate([type_vectors[centre], self.sample.parameters[centre]])
            found[:, centre] = [network(np.concatenate([d, rest])) for d in (features[centre], 0 * features[centre])]
        return found

    def nodes(self, parts: list[Part], type_vectors: np.ndarray, factors: np.ndarray, is_shared: bool) -> Tree:
        """The networks, with all factors multiplied into their weights. Unless `is_shared`, the type vectors too."""
        by_feature, networks = np.concatenate([np.full(part.size, part.scale) for part in parts]), []
        for centre in range(1 if is_shared else len(self.bias)):
            network = self.networks.get(centre, self._any)
            if type_vectors.size and not is_shared:
                span = slice(len(by_feature), len(by_feature) + type_vectors.shape[1])
                network = network.with_fixed_inputs(span, type_vectors[centre])
            layers = list(network.layers)
            if (last := layers[-1]).activation != "none" or last.resnet or layers[0].resnet:
                raise network.not_understood()
            layers[-1] = last.scaled(factors[centre].astype(last.w.dtype))
            layers[0] = dataclasses.replace(layers[0], w=layers[0].w.copy())
            layers[0].w[: len(by_feature)] *= by_feature[:, None]
            networks.append(nodes.fitting_network(Network(tuple(layers)).nodes()))
        return nodes.collection(networks, 0 if is_shared else 1, len(self.bias))

    @property
    def _any(self) -> Network:
        return self.networks[self.sample.selected[0]]


class Head(NamedTuple):
    """The entries of a .dp file that turn the nets' outputs into the graph's values."""

    options: Tree
    factors: np.ndarray
    """[types, outputs], to be multiplied into the last layers."""
    bias_atom_e: np.ndarray
    out_bias: np.ndarray


def energy_head(nets: FittingNets, outputs: np.ndarray, in_vacuum: np.ndarray) -> Head:
    types = range(len(outputs))
    energies = nets.response * (outputs - np.isin(types, list(nets.vacuum))[:, None] * in_vacuum) + nets.bias
    if not all(agree(energies[t], nets.sample.outputs[t], 1 + np.abs([outputs[t], in_vacuum[t]]).max()) for t in types):
        raise mismatch("atomic energy")
    atom_ener = [nets.bias[t].item() if t in nets.vacuum else None for t in types] if nets.vacuum else []
    return Head({"atom_ener": atom_ener}, nets.response, nets.bias, np.zeros_like(nets.bias))


def tensor_head(nets: FittingNets, outputs: np.ndarray, parts: list[Part]) -> Head:
    """Each version of DeePMD-kit applies `scale` and `shift_diag` in its own way, so their effects are measured."""
    if lacking := [part.node["type"] for part in parts if part.directions is None]:
        raise Unsupported(f"the descriptor {lacking[0]} has no directions, which a dipole or a polarisability needs")
    by_part = [np.asarray(part.directions) for part in parts]
    directions = np.concatenate(by_part, axis=-1)
    roots = np.repeat([part.scale**0.5 for part in parts], [each.shape[-1] for each in by_part])
    types, scale, shift = len(outputs), np.ones(len(outputs)), np.zeros_like(nets.bias)
    options: Tree = {"type": "dipole"}
    if nets.bias.shape[1] == 3:
        factors, terms = roots, directions
    else:
        if fit_diag := outputs.shape[1] == len(roots):
            factors, terms = roots**2, directions[:, :, None] * directions[:, None]
        else:  # a graph takes f + fᵀ, which is twice the symmetric part
            products = directions[:, :, None, :, None] * directions[:, None, :, None, :]
            factors, terms = 2 * np.outer(roots, roots).ravel(), (products + products.swapaxes(1, 2)) / 2
        terms = terms.reshape(types, 9, -1)
        for t in nets.networks:
            unscaled = terms[t] @ factors
            scale[t] = float(f"{nets.response[t] @ unscaled / (unscaled @ unscaled):.14g}")
        shift = (nets.bias[:, 0] / scale)[:, None] * np.eye(3).ravel()
        options = {"type": "polar", "fit_diag": fit_diag, "shift_diag": True, "scale": scale.tolist()}
    for t in nets.networks:
        weighted = scale[t] * terms[t] * factors * outputs[t]
        size = np.abs(weighted).sum(-1).max() + 1e-9 * np.abs(nets.bias[t]).max()
        if not agree(weighted.sum(-1) + scale[t] * shift[t], nets.sample.outputs[t], size):
            raise mismatch("atomic tensor")
    return Head(options, np.tile(factors, (types, 1)), np.zeros_like(outputs), shift)
