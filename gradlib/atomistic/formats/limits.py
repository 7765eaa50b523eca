"""Bounds on what a file may ask of us. Each is far above real use, and is checked before the memory is allocated."""

MAX_UNPACKED_BYTES = 2**31
"""A file after gunzipping, and the sum of a model's arrays. Real models take 1 to 100 MB."""

MAX_YAML_BYTES = 2**28
"""A YAML model. Parsing one takes many times its size in memory."""

MAX_NESTING = 64
"""Levels of dicts and lists within each other. A hybrid model has 14."""

MAX_NODES = 2**20
"""Dicts, lists and plain values in a model's tree, arrays counting as one. A model of 100 elements has 600,000."""

MAX_YAML_ALIASED_NODES = 2**20
"""Nodes that a YAML file repeats through aliases. DeePMD-kit repeats only short lists such as `sel`."""


def check_size(size: int, what: str, limit: int | None = None) -> None:
    """Raises ValueError if `what`, of `size` bytes, is past `limit` (by default `MAX_UNPACKED_BYTES`)."""
    limit = MAX_UNPACKED_BYTES if limit is None else limit
    if size > limit:
        raise ValueError(f"{what} is past the size limit of {limit / 2**20:g} MiB")
