"""`python -m attnres_train`, which is what torchrun starts."""

import sys

from attnres_train.commands.main import main

if __name__ == "__main__":
    sys.exit(main())
