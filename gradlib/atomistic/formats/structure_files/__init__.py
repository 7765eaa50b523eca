"""The formats in which ASE, left alone, may guess an element, a unit or a symmetry, or drop atoms."""
