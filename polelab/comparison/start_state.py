"""The working directory, arguments and environment that each run of a comparison starts with."""

import os
import sys
from pathlib import Path
from typing import NamedTuple

lazy import psutil

from polelab import startup
from polelab.bootstrap.signals import is_notebook

HEADLESS_ENVIRONMENT = frozendict(MPLBACKEND="Agg", SDL_VIDEODRIVER="dummy", PYTHONIOENCODING="utf-8:replace")


class StartState(NamedTuple):
    """The process state at the first line of a script."""

    working_directory: str
    arguments: list[str]  # sys.argv[1:]
    # The original value of each variable that the script changed, or None if the script added it.
    # Workers inherit the changed values, which libraries read when they are imported.
    original_variables: dict[str, str | None]


def find_start_state(script_path: Path) -> StartState:
    """Return the state that `script_path` started with, if it is on Python's command line, or else the current state.

    Each run executes the lines above the compare() call again, so it must not inherit their effects.
    """
    main_file = getattr(sys.modules["__main__"], "__file__", "")
    script_index = _find_script_index(main_file) if Path(main_file).resolve() == script_path else None
    if script_index is None:
        # In a notebook, sys.argv may hold the kernel's arguments instead of the script's.
        is_kernel_argv = is_notebook() and Path(sys.argv[0]).resolve() != script_path
        return StartState(os.getcwd(), [] if is_kernel_argv else sys.argv[1:], {})
    working_directory = _find_start_directory(main_file, sys.orig_argv[script_index])
    return StartState(working_directory, sys.orig_argv[script_index + 1 :], _find_original_variables())


def _find_script_index(main_file: str) -> int | None:
    """Return the index of the script `main_file` in sys.orig_argv, or None if it is absent."""
    names = [Path(argument).name for argument in sys.orig_argv]
    return names.index(Path(main_file).name, 1) if Path(main_file).name in names[1:] else None


def _find_start_directory(main_file: str, script_argument: str) -> str:
    """Return the working directory at Python's start.

    Python joined it with a relative `script_argument` to form `main_file`. That is exact even if the script
    called os.chdir() before it imported polelab.
    """
    argument_parts = Path(script_argument).parts
    file_parts = Path(main_file).parts
    if len(file_parts) > len(argument_parts) and file_parts[-len(argument_parts) :] == argument_parts:
        return str(Path(*file_parts[: -len(argument_parts)]))
    return startup.WORKING_DIRECTORY


def _find_original_variables() -> dict[str, str | None]:
    """Return the original value of each environment variable that has changed in this process."""
    # POSIX keeps the initial environment of a process. Windows keeps only the current one.
    original = psutil.Process().environ() if os.name == "posix" else startup.ENVIRONMENT
    names = (original.keys() | os.environ.keys()) - HEADLESS_ENVIRONMENT.keys()
    return {name: original.get(name) for name in names if original.get(name) != os.environ.get(name)}
