"""The tensors and attributes of a PyTorch model by dotted name, whichever of DeePMD-kit's trainers named them."""

import re
from typing import Any

from gradlib.atomistic.formats import limits
from gradlib.atomistic.formats.dp.tree import plain, too_deep
from gradlib.atomistic.formats.pytorch.archive import Archive, Module, Tensor

# Aliases, and the names of `dp --pt-expt train`, are translated to the names of `dp --pt train`.
_SPELLINGS = {
    "w": "matrix",
    "b": "bias",
    "davg": "mean",
    "dstd": "stddev",
    "nets": "filter_layers",
    "embeddings": "filter_layers",
    "embeddings_strip": "filter_layers_strip",
    "_networks": "networks",
    "_module_networks": "networks",
    "_min_nbor_dist": "min_nbor_dist",
}
# Tensors that add nothing: tables made from the networks, and copies of options.
_REDUNDANT = re.compile(
    r"(^|\.)((compress_(info|data)|mapping_list|nlist_cut_idx)\.\d+|compress_\w+|type_embd_data|out_std|sec"
    r"|default_fparam_tensor|buffer_\w+|rcuts|nsels|zbl_weight|models\.1\.bias_atom_e|angular_\w+_index"
    r"|readout\.(gram_index|gram_scale|bispectrum_coupling|probe_index|probe_scale))$"
)


class State:
    """A model's tensors and attributes by dotted name. It records which tensors have been read."""

    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        self._read: set[str] = set()
        self.values: dict[str, Any] = {}

    def add(self, values: dict[str, Any], prefix: str = "", depth: int = 0) -> None:
        if depth > limits.MAX_NESTING or len(prefix) > 8 * limits.MAX_NESTING:  # every name repeats its prefix
            raise too_deep()
        for key, value in values.items():
            name = ".".join(_SPELLINGS.get(word, word) for word in f"{prefix}{key:.200}".split("."))
            if name in self.values:
                continue
            self.values[name] = value
            limits.check_count(len(self.values), "entries", limits.MAX_NODES)
            if isinstance(value, Module):
                self.add(value.attributes, f"{name}.", depth + 1)

    def array(self, name: str, optional: bool = False) -> Any:
        if optional and self.values.get(name) is None:
            return None
        if not isinstance(self.values.get(name), Tensor):
            raise ValueError(f"it lacks the tensor {name}")
        self._read.add(name)
        return self._archive.array(self.values[name])

    def attribute(self, name: str, default: Any) -> Any:
        return plain(self.values.get(name, default))

    def class_of(self, prefix: str) -> str | None:
        module = self.values.get(prefix.removesuffix("."))
        return module.kind if isinstance(module, Module) else None

    def check_all_read(self) -> None:
        for name, value in self.values.items():
            if isinstance(value, Tensor) and name not in self._read and not _REDUNDANT.search(name):
                raise ValueError(f"it has the tensor {name}, whose part in the model gradlib does not know")
