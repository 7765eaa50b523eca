"""The work of `evaluate`, `test` and `deviation`. It is apart from their arguments, so that `--help` stays quick."""
