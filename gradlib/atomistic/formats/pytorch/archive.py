"""Reads PyTorch's zip archives without running anything in them.

A pickle is a program. This one is never run: its opcodes are followed on a stack that holds only plain containers and
the records below. No name in the file is imported or called, and the archive's code/ folder is not opened.
"""

import dataclasses
import io
import math
import pickletools
import zipfile
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from gradlib.atomistic.formats import limits

_STORAGES = {
    "torch.DoubleStorage": "f8",
    "torch.FloatStorage": "f4",
    "torch.HalfStorage": "f2",
    "torch.LongStorage": "i8",
    "torch.IntStorage": "i4",
    "torch.BoolStorage": "?",
}


@dataclasses.dataclass(eq=False, repr=False)
class Module:
    """An instance of a TorchScript class, with the name of that class."""

    kind: str
    attributes: dict[str, Any]


@dataclasses.dataclass(eq=False, repr=False)
class Tensor:
    """Where a tensor's values are in the archive. They are read only on demand, since most are the optimiser's."""

    storage: tuple[Any, ...]
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclasses.dataclass(eq=False)
class _Name:
    text: str


def _first(value: Any, *_: Any) -> Any:
    return value


_BUILDERS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": lambda: {},
    "torch._utils._rebuild_tensor_v2": lambda *arguments: Tensor(*arguments[:4]),
    "torch._utils._rebuild_parameter": _first,
    "torch.jit._pickle.restore_type_tag": _first,
    **{f"torch.jit._pickle.build_{kind}list": _first for kind in ("int", "double", "bool", "tensor")},
    # Some checkpoints note the learning rate as a NumPy scalar. These stay unread.
    **dict.fromkeys(
        ("numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar", "numpy.dtype", "_codecs.encode"),
        lambda *_: Module("NumPy scalar", {}),
    ),
}
_LITERALS = {"INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "FLOAT", "BINFLOAT"}
_LITERALS |= {"UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINBYTES", "SHORT_BINBYTES"}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


def _known_name(module: str, name: str) -> _Name:
    text = f"{module}.{name}"
    if text not in _BUILDERS and text not in _STORAGES and not text.startswith("__torch__."):
        raise ValueError(f"its pickle asks for {text:.200}, which is not among the classes that gradlib reads")
    return _Name(text)


def _set_items(target: dict[Any, Any], items: list[Any]) -> dict[Any, Any]:
    if not isinstance(target, dict) or not all(isinstance(key, str | int) for key in items[::2]):
        raise ValueError("its pickle has a key that is neither text nor an integer")  # hashing a tuple recurses in C
    target.update(zip(items[::2], items[1::2], strict=True))
    return target


def _unpickle(data: bytes) -> Any:
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}

    def pop_from(start: int) -> list[Any]:
        items, stack[start:] = stack[start:], []
        return items

    argument: Any
    for count, (opcode, argument, _) in enumerate(pickletools.genops(data)):
        limits.check_count(count, "pickle opcodes", limits.MAX_PICKLE_OPCODES)
        match opcode.name:
            case "PROTO" | "FRAME" | "STOP" | "BINPERSID":  # the record of a storage stands for the storage itself
                pass
            case name if name in _LITERALS:
                stack.append(argument)
            case name if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case "PUT" | "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "MARK":
                marks.append(len(stack))
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3" as name:
                stack.append(tuple(pop_from(marks.pop() if name == "TUPLE" else -int(name[-1]))))
            case "EMPTY_LIST" | "LIST" as name:
                stack.append(pop_from(marks.pop()) if name == "LIST" else [])
            case "EMPTY_DICT" | "DICT" as name:
                stack.append(_set_items({}, pop_from(marks.pop()) if name == "DICT" else []))
            case "APPEND" | "APPENDS" as name:
                items = pop_from(-1 if name == "APPEND" else marks.pop())
                stack[-1].extend(items)
            case "SETITEM" | "SETITEMS" as name:
                items = pop_from(-2 if name == "SETITEM" else marks.pop())
                _set_items(stack[-1], items)
            case "GLOBAL":
                stack.append(_known_name(*argument.split(" ", 1)))
            case "STACK_GLOBAL":
                stack.append(_known_name(*map(str.strip, pop_from(-2))))
            case "REDUCE":
                function, arguments = pop_from(-2)
                stack.append(_BUILDERS[function.text](*arguments))
            case "NEWOBJ":
                stack.append(Module(pop_from(-2)[0].text.rpartition(".")[2], {}))
            case "BUILD":
                state = stack.pop()  # a dict's state is PyTorch's version notes
                if isinstance(stack[-1], Module) and isinstance(state, dict):
                    stack[-1].attributes = state
            case name:
                raise ValueError(f"its pickle has the opcode {name} {argument or ''!s:.200}, which no model needs")
    return stack.pop()


class Archive:
    """An archive's pickle, as `root`, and the tensors that it points to."""

    def __init__(self, data: bytes) -> None:
        self._budget = limits.Budget()
        self._storages: dict[str, bytes] = {}
        try:
            self._zip = zipfile.ZipFile(io.BytesIO(data))
        except (zipfile.BadZipFile, NotImplementedError) as error:
            raise ValueError(f"it is a damaged zip archive ({error})") from error
        limits.check_size(sum(member.file_size for member in self._zip.infolist()), "the unpacked archive")
        names = self._zip.namelist()
        pickles = [name for name in names if name.endswith("/data.pkl") and name.count("/") == 1]
        if len(pickles) != 1:
            raise ValueError("it is a zip archive, but neither a frozen .pth model nor a .pt checkpoint")
        self._folder = pickles[0].removesuffix("data.pkl")
        big_endian = f"{self._folder}byteorder" in names and self._member("byteorder") == b"big"
        self._byte_order = ">" if big_endian else "<"
        self.root = _unpickle(self._member("data.pkl", limits.MAX_TEXT_BYTES))

    def _member(self, name: str, limit: int | None = None) -> bytes:
        try:
            member = self._zip.getinfo(self._folder + name)
            limits.check_size(member.file_size, f"its {name}", limit)
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # others have no size limit
                raise NotImplementedError("PyTorch does not use this compression")
            with self._zip.open(member) as stream:
                return stream.read(member.file_size + 1)  # reaching the end verifies the checksum
        except (KeyError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
            raise ValueError(f"it is a damaged zip archive ({name}: {error})") from error

    def array(self, tensor: Tensor) -> np.ndarray:
        _, kind, key = tensor.storage[:3]
        numbers = (tensor.offset, *tensor.shape, *tensor.strides)
        if not isinstance(key, str) or len(numbers) > 17 or not all(isinstance(n, int) and n >= 0 for n in numbers):
            raise ValueError("it is damaged: a tensor has an impossible shape")
        dtype = np.dtype(self._byte_order + _STORAGES[kind.text])
        self._budget.spend(math.prod(tensor.shape) * dtype.itemsize)  # with a stride of 0, this exceeds the storage
        if key not in self._storages:
            self._storages[key] = self._member(f"data/{key}")
        last = tensor.offset + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.strides, strict=True))
        if all(tensor.shape) and (last + 1) * dtype.itemsize > len(self._storages[key]):
            raise ValueError(f"it is damaged: a tensor reaches past the end of data/{key}")
        strides = [step * dtype.itemsize for step in tensor.strides]
        view: Any = np.ndarray(tensor.shape, dtype, self._storages[key], tensor.offset * dtype.itemsize, strides)
        return view.astype(dtype.newbyteorder("="), order="C")
