"""Structures and their neighbour lists. It is told cutoffs and slot counts, and knows no model."""
