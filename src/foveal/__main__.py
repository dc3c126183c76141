"""`python -m foveal`, as torchrun starts it."""

import sys

from foveal.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
