"""Frozen models (.pth) and checkpoints (.pt) of DeePMD-kit's PyTorch backends."""
