"""The kinds of value that a model gives each atom, and DeePMD-kit's names for them."""

KINDS = {"ener": "energy", "dipole": "dipole", "polar": "polarizability"}
"""By the `type` of the fitting net."""
FITTING_TYPES = {kind: name for name, kind in KINDS.items()}
SHAPES: dict[str, tuple[int, ...]] = {"energy": (), "dipole": (3,), "polarizability": (3, 3)}
