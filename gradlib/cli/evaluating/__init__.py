"""The work of `gradlib evaluate`, apart from its arguments, so that `--help` need not import it."""
