"""`python -m gradlib`."""

import sys

from gradlib.cli import main

if __name__ == "__main__":
    sys.exit(main())
