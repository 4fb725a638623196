"""`python -m kvflow`."""

import sys

from kvflow.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
