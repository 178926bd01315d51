"""Sets up and launches the lab from a Python with no packages installed. Standard library only."""

import sys
from pathlib import Path

from polelab.bootstrap.paths import is_lab_root
from polelab.bootstrap.script_checks import check_caret_powers, check_shadowing_files
from polelab.errors import LabError

# Lazy, because a user's random.py would break these imports before it can be reported.
lazy from polelab.bootstrap.launcher import ensure_environment
lazy from polelab.bootstrap.signals import install_handlers
lazy from polelab.bootstrap.source_capture import recorder

is_worker = False  # a comparison's worker is set up already, and has no terminal


def prepare(lab_root: Path) -> None:
    """Ensure that the calling script runs with the packages of the lab at `lab_root`. Call this first.

    Return if this interpreter can run the lab. Otherwise set up `rl_env`, re-execute the script in it,
    and exit with its status. From this call on, the source of the script and of its modules is recorded.
    """
    if is_worker:
        return
    caller_globals = sys._getframe(1).f_globals
    script = Path(caller_globals.get("__file__", "")).resolve()
    is_main_script = caller_globals["__name__"] == "__main__" and script.is_file()
    try:
        if not is_lab_root(lab_root):
            raise LabError(
                f"{lab_root} is not the lab, which has Pole_cart.py and requirements.txt. "
                "Keep a script in the directory that it came from.",
                code="invalid_lab_root",
            )
        check_shadowing_files(lab_root, script.parent)
        if is_main_script:
            recorder.start_recording(lab_root, caller_globals["__file__"])
            install_handlers()
            check_caret_powers(script.name, script.read_bytes())
        ensure_environment(lab_root, [str(script), *sys.argv[1:]] if is_main_script else None)
    except LabError as error:
        if not is_main_script:
            raise
        sys.exit(f"Error: {error}")
