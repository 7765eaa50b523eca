"""Reading structure files in the tests."""

from pathlib import Path

from gradlib.atomistic.formats.structures.reading import read_structures


def frames_of(name, **options):
    return [atoms for _, atoms in read_structures(name, **options)]


def read(name, content, **options):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return frames_of(name, **options)
