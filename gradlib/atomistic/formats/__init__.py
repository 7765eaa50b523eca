"""Reads and writes model files, and reads structures and training data."""

from gradlib.atomistic.formats.models import read_model, write_model

__all__ = ["read_model", "write_model"]
