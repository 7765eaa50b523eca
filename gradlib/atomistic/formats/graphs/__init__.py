"""Frozen graphs (.pb) of DeePMD-kit's TensorFlow backend."""
