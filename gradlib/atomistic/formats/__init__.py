"""Model files and training data, in and out."""

from gradlib.atomistic.formats.models import read_model, write_model

__all__ = ["read_model", "write_model"]
