"""Runs Python with the command-line arguments, and prints its peak memory in kB.

A child inherits its parent's peak, so this small process is placed between the benchmark and the child.
"""

import resource
import subprocess
import sys

status = subprocess.call([sys.executable, *sys.argv[1:]])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)
sys.exit(status)
