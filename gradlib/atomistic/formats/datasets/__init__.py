"""Labelled data: DeePMD's systems, and the labels of an `ase.Atoms`."""
