"""The `gradlib` command."""
