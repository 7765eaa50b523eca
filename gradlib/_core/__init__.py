"""What every op shares."""

from gradlib._core.catalogue import op
from gradlib._core.rules import apply

__all__ = ["apply", "op"]
