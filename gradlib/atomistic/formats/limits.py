"""Limits on the size of a model file. Real models are far below them. They are checked before memory is taken."""

MAX_UNPACKED_BYTES = 2**31
"""The size of an unpacked file, and the total size of a model's arrays. Real models take 1 to 100 MB."""

MAX_TEXT_BYTES = 2**27
"""A YAML model, or the JSON or pickle within another format. Parsing takes many times their size in memory."""

MAX_YAML_VALUES = 2**22
"""Numbers and other nodes in a YAML model. The standard water model has 200,000."""

MAX_NESTING = 64
"""Levels of dicts and lists within each other. A hybrid model in YAML has 15."""

MAX_NODES = 2**20
"""Dicts, lists, arrays and other values in a model's tree. A model of 20 elements has 25,000."""

MAX_YAML_ALIASED_NODES = 2**20
"""Nodes that a YAML file repeats through aliases. DeePMD-kit repeats only short lists such as `sel`."""

MAX_PICKLE_OPCODES = 2**23
"""Steps in the pickle of a PyTorch file. A model of two elements has about 5,000."""

MAX_GRAPH_NODES = 2**20
"""Operations in a frozen graph. A model of two elements has about 1,200."""


def check_size(size: int, what: str, limit: int | None = None) -> None:
    """Raises ValueError if `what`, of `size` bytes, is past `limit` (by default `MAX_UNPACKED_BYTES`)."""
    limit = MAX_UNPACKED_BYTES if limit is None else limit
    if size > limit:
        raise ValueError(f"{what} is past the size limit of {limit / 2**20:g} MiB")


def check_count(count: int, what: str, limit: int) -> None:
    if count > limit:
        raise ValueError(f"its number of {what} is past the limit of {limit}")


class Budget:
    """Adds up the sizes of one file's arrays, and raises when the total passes `MAX_UNPACKED_BYTES`."""

    def __init__(self) -> None:
        self._spent = 0

    def spend(self, size: int) -> None:
        self._spent += size
        check_size(self._spent, "the sum of its arrays")
