"""From a model and a neighbour list to energies and their derivatives."""
