"""Entry point of `python -m polelab COMMAND`."""

import sys

from polelab.cli import main

sys.exit(main())
