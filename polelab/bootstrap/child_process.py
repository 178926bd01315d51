"""Runs a child process, and forwards its output to `sys.stdout`."""

import _thread
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from polelab.bootstrap.signals import is_notebook

_STOP_FILE_VARIABLE = "POLELAB_STOP_FILE"


def is_terminal() -> bool:
    """Return False in IDLE and in notebooks, which display only the output of this process."""
    return sys.stdout is sys.__stdout__ and not is_notebook()


def run_process(command: list[str], environment: dict[str, str], wait_on_interrupt: bool = False) -> int:
    """Run `command` with the variables in `environment`, and return its exit status.

    Ctrl-C kills the child, unless `wait_on_interrupt` is True: then the child is given time to save and exit.
    """
    sys.stdout.flush()
    with tempfile.TemporaryDirectory() as directory:
        stop_file = Path(directory, "stop")
        stdout = None
        if not is_terminal():
            environment = {**environment, "PYTHONIOENCODING": "utf-8", _STOP_FILE_VARIABLE: str(stop_file)}
            stdout = subprocess.PIPE
        stderr = subprocess.STDOUT if stdout else None
        child = subprocess.Popen(command, env=environment, stdout=stdout, stderr=stderr, errors="replace")
        while True:
            try:
                for line in child.stdout or ():
                    print(line, end="")
                return child.wait()
            except KeyboardInterrupt:
                if not wait_on_interrupt:
                    child.kill()
                    raise
                stop_file.touch()  # in a terminal, the child has already received the Ctrl-C


def watch_stop_file() -> None:
    """Start a thread that raises KeyboardInterrupt in the main thread when the parent creates the stop file.

    On Windows, a signal from IDLE could only kill this process.
    """
    stop_file = os.environ.pop(_STOP_FILE_VARIABLE, "")

    def poll_stop_file() -> None:
        while not os.path.exists(stop_file):
            time.sleep(0.1)
        _thread.interrupt_main()

    if stop_file:
        threading.Thread(target=poll_stop_file, daemon=True).start()
