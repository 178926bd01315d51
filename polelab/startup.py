"""The working directory and environment at the first import of polelab, before most scripts change them.

`polelab/__init__.py` imports this module. A comparison starts its runs from these values.
"""

import os

try:
    WORKING_DIRECTORY = os.getcwd()
except FileNotFoundError:  # the directory was deleted
    WORKING_DIRECTORY = os.curdir
ENVIRONMENT = dict(os.environ)
