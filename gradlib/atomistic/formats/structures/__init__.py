"""Structure files. A format has a module here if ASE would guess an element, a unit or a symmetry in it."""
