"""From a model and a neighbour list to energies and their derivatives. It knows a model only by `protocol.py`."""
