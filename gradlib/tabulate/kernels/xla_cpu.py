from gradlib.tabulate.kernels.xla_flat import contract, deposit, expand  # noqa: F401
