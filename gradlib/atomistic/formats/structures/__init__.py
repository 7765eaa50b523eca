"""Structure files. ASE reads most formats. A format has a module here if ASE would guess wrongly in it."""
