"""The `gradlib` command."""

from gradlib.cli.program import main

__all__ = ["main"]
