"""Selects the interpreter that runs the lab, and re-executes the script in it."""

import importlib
import os
import sys
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NoReturn

from polelab.bootstrap import child_process, vendored
from polelab.bootstrap.error_hints import REBUILD_HINT
from polelab.bootstrap.paths import format_shell_path
from polelab.bootstrap.platforms import check_platform_support
from polelab.bootstrap.requirements import has_essentials
from polelab.bootstrap.signals import is_notebook
from polelab.bootstrap.virtualenv import VirtualEnv
from polelab.errors import LabError
from polelab.file_io import acquire_lock

_REEXECUTED_VARIABLE = "POLELAB_REEXECUTED"


def ensure_environment(lab_root: Path, arguments: list[str] | None) -> None:
    """Return if this interpreter can run the lab. Otherwise run Python with `arguments` in rl_env, and exit.

    `arguments` is None in an import or a worker process, which never install or re-execute.
    """
    virtualenv = VirtualEnv(lab_root)
    is_reexecuted = os.environ.pop(_REEXECUTED_VARIABLE, None)
    child_process.watch_stop_file()
    may_install = arguments is not None and not is_notebook()
    should_check_stamp = may_install and not is_reexecuted and virtualenv.is_running()
    if has_essentials() and not (should_check_stamp and virtualenv.get_setup_reason()):
        if vendored.find_missing_libraries(lab_root):
            _require_terminal(may_install, lab_root)
            unpack_libraries(lab_root, Path(sys.executable))
        _prepend_to_sys_path(lab_root)
        return

    if is_reexecuted:
        raise LabError(
            f"rl_env was set up, but its packages cannot be found. {REBUILD_HINT}", code="broken_environment"
        )
    _require_terminal(arguments is not None, lab_root)
    is_usable = virtualenv.has_essentials()
    if virtualenv.get_setup_reason() or not is_usable:
        _require_terminal(may_install, lab_root)
        if not is_usable:
            check_platform_support(lab_root)
        with _acquire_setup_lock(lab_root):
            if virtualenv.get_setup_reason() or not virtualenv.has_essentials():  # another process may have set it up
                virtualenv.set_up()
    if vendored.find_missing_libraries(lab_root):
        _require_terminal(may_install, lab_root)
        unpack_libraries(lab_root, virtualenv.python)
    _reexecute_script(virtualenv.python, arguments or [])


def unpack_libraries(lab_root: Path, python: Path) -> None:
    """Download the missing vendored libraries with the pip of `python`, under the setup lock."""
    with _acquire_setup_lock(lab_root):
        vendored.download_libraries(lab_root, python)


def _acquire_setup_lock(lab_root: Path) -> AbstractContextManager[None]:
    return acquire_lock(lab_root / ".setup.lock", "Another run is setting up the lab. Waiting for it.")


def _require_terminal(may_install: bool, lab_root: Path) -> None:
    if not may_install:
        raise LabError(
            "The lab is not set up for this Python, and it never installs from a notebook or an "
            f"import. Run `python {format_shell_path(lab_root / 'Pole_cart.py')}` once in a terminal, then use "
            f"{VirtualEnv(lab_root).python} here.",
            code="setup_required",
        )


def _prepend_to_sys_path(lab_root: Path) -> None:
    """Put `lab_root` first on sys.path. Raise LabError if a vendored library was imported from elsewhere."""
    sys.path[:] = [str(lab_root), *(entry for entry in sys.path if entry != str(lab_root))]
    importlib.invalidate_caches()
    for library in vendored.LIBRARIES:
        if library.package in sys.modules:
            directory = vendored.get_imported_directory(library.package)
            if directory.resolve() != (lab_root / library.package).resolve():
                raise LabError(
                    f"{library.package} has already been imported from {directory}, not from the "
                    "lab. Restart Python, and run the lab's script before importing it.",
                    code="library_already_imported",
                )


def _reexecute_script(python: Path, arguments: list[str]) -> NoReturn:
    command = [str(python), *arguments]
    environment = {**os.environ, _REEXECUTED_VARIABLE: "1"}
    if child_process.is_terminal() and os.name == "posix":  # on Windows, exec would not wait
        sys.stdout.flush()
        os.execve(command[0], command, environment)
    sys.exit(child_process.run_process(command, environment, wait_on_interrupt=True))
