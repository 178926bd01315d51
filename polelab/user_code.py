"""Distinguishes user code from library code, to identify it in messages and reports."""

import functools
import inspect
import linecache
import os
import sys
import traceback
from pathlib import Path
from typing import Any

_LIBRARIES = {"polelab", "gymnasium", "stable_baselines3", *sys.stdlib_module_names}


def is_user_module(module_name: str | None) -> bool:
    """Return True if the module is user code, which may have been edited."""
    package = str(module_name).partition(".")[0]
    modules = map(sys.modules.get, (package, str(module_name)))  # the first may be a namespace package
    file = next(filter(None, (getattr(module, "__file__", None) for module in modules)), "")
    return package == "__main__" or is_user_file(package, file)


@functools.cache
def is_user_file(package: str, file: str) -> bool:
    """Return True if `file`, of the top-level `package`, is neither in the standard library nor installed.

    An installed package has a dist-info directory beside it.
    """
    if package in _LIBRARIES or "site-packages" in file or "dist-packages" in file:
        return False
    if not file:
        return True
    path = Path(file)
    directory = path.parent.parent if path.stem == "__init__" else path.parent
    return directory != Path(os.__file__).parent and not any(directory.glob("*.dist-info"))


def find_user_line(error: BaseException) -> str:
    """Return the file, number and source of the innermost user line in the traceback of `error`, or ""."""
    location = ""
    for frame, line_number in traceback.walk_tb(error.__traceback__):
        if is_user_module(frame.f_globals.get("__name__")):
            file = frame.f_code.co_filename
            location = f"{Path(file).name}, line {line_number}: {linecache.getline(file, line_number).strip()}"
    return location


def get_source(code: Any) -> str:
    """Return the source of a function or class, or of an instance's class. Return "" if it is unavailable."""
    try:
        return inspect.getsource(code if hasattr(code, "__name__") else type(code))
    except OSError, TypeError:
        return ""
