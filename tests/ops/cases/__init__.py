"""One module for each family of ops. Each exports `CASES`: see tests/ops/case.py."""
