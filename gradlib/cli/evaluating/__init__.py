"""The work of the commands that evaluate frames, apart from their arguments, so that `--help` need not import it."""
