"""The kinds of descriptor, a class in a file for each. Importing the file here registers it."""

from gradlib.atomistic._model.descriptors import dpa4c, se_atten, se_e2_a, se_e3, se_e3_tebd, se_r  # noqa: F401
