"""Hints for known errors, shared by scripts and `doctor`."""

import errno
import sys
lazy import traceback

from polelab.bootstrap.paths import format_executable, format_shell_path, get_original_path
from polelab.bootstrap.requirements import read_requirements
from polelab.errors import LabError
lazy from polelab.user_code import find_user_line

REBUILD_HINT = "Delete the rl_env directory and run `python Pole_cart.py` again."
MIRROR_HINT = (
    "Check the network and the free disk space, then run the same command again: the setup "
    "resumes. On a slow link, use a pip mirror (see docs/setup.md)."
)

_DLL_HINT = (
    "torch could not load its DLLs. Install the Microsoft Visual C++ Redistributable (x64) "
    "from https://aka.ms/vs/17/release/vc_redist.x64.exe and restart the computer."
)
_HINTS_BY_MESSAGE = frozendict(
    {
        "WinError 1114": _DLL_HINT,
        "OMP: Error #15": (
            "Two OpenMP libraries are loaded, which happens under Anaconda. Make a separate "
            "environment with `python -m venv rl_env` and run the lab with the Python inside it."
        ),
        "Expect the `max_episode_steps`": "Set max_episode_steps to an integer above 0, such as 500.",
        "has no attribute 'init_callback'": (
            "In a list of callbacks, this SB3 class needs a plain function wrapped. Write "
            "`from stable_baselines3.common.callbacks import ConvertCallback`, and then "
            "callback=[log, ConvertCallback(my_function)]."
        ),
        "Numba needs NumPy": "NumPy is too new for Numba. " + REBUILD_HINT,
        "tensorboard is not installed": "For the lab's Python, run: {pip} tensorboard",
        "install tqdm and rich": "For the lab's Python, run: {pip} tqdm rich",
        "moviepy": (
            "For a video of a run, use `python -m polelab watch --gif pole.gif`. "
            "For RecordVideo itself, run: {pip} moviepy"
        ),
        "WinError 126": _DLL_HINT,
    }
)

_NOT_WRITABLE_HINT = (
    "Close any program that has it open. If the directory is read-only, copy the lab to a writable "
    "one, such as the Desktop. Earlier runs are unharmed."
)
_DISK_FULL_HINT = "The disk is full. Free some space and run again. Earlier runs are unharmed."
_HINTS_BY_ERRNO = frozendict(
    {
        errno.ENOSPC: _DISK_FULL_HINT,
        errno.EDQUOT: _DISK_FULL_HINT,
        errno.EFBIG: _DISK_FULL_HINT,
        errno.EACCES: _NOT_WRITABLE_HINT,
        errno.EPERM: _NOT_WRITABLE_HINT,
        errno.EROFS: _NOT_WRITABLE_HINT,
        errno.ENOENT: "Check the spelling, and that its directory exists.",
        errno.EISDIR: "Give the name of a file, not of a directory.",
        errno.ENOTDIR: "A file has the name of that directory. Rename the file.",
        errno.EEXIST: "A file has the name of that directory. Rename the file.",
    }
)

# Import names for which `pip install NAME` would install the wrong package, or none.
_PIP_NAMES = frozendict({"sklearn": "scikit-learn", "cv2": "opencv-python", "yaml": "pyyaml"})


def find_message_hint(message: str) -> str | None:
    """Return the hint for a known substring of the error `message`, or None."""
    for pattern, hint in _HINTS_BY_MESSAGE.items():
        if pattern.lower() in message.lower():
            return hint.format(pip=_format_pip_command())
    return None


def explain_error(error: BaseException) -> str | None:
    """Return a message to show instead of the traceback, or None if neither the lab nor Python has a hint."""
    if message := explain_known_error(error):
        return message
    return _format_error(error) if _get_python_hint(error) else None


def explain_known_error(error: BaseException) -> str | None:
    """Return the cause of `error` and its hint, or None if the error is not a known one."""
    if isinstance(error, LabError):
        return str(error)
    hint = find_message_hint(str(error))
    if hint:
        return f"{error}\n{hint}"
    if isinstance(error, OSError) and error.errno in _HINTS_BY_ERRNO:
        return f"{error.strerror}: {error.filename or 'a file'}\n{_HINTS_BY_ERRNO[error.errno]}"
    if isinstance(error, MemoryError):
        return "There is not enough memory. Use a smaller buffer_size, batch_size or net_arch."
    if hint := _get_exception_hint(error):
        return f"{_format_error(error)}\n{hint}"
    return None


def get_user_code_hint(error: BaseException, arithmetic_hint: str) -> str:
    """Return a hint for an error in a user's reward or controller, whose traceback is not shown.

    `arithmetic_hint` is used for an ArithmeticError or ValueError that has no more specific hint.
    """
    hint = " ".join(filter(None, [_get_python_hint(error), _get_exception_hint(error)]))
    fallback = arithmetic_hint if isinstance(error, (ArithmeticError, ValueError)) else ""
    return hint or fallback or "Correct that line."


def get_install_command(module: str | None = None) -> str:
    """Return the command that installs `module`, or else all of requirements.txt, for this interpreter."""
    if module is None or module in read_requirements():
        return f"{_format_pip_command()} -r {format_shell_path(get_original_path('requirements.txt'))}"
    return f"{_format_pip_command()} {_PIP_NAMES.get(module, module)}"


def _format_pip_command() -> str:
    return f"{format_executable(sys.executable)} -m pip install"


def _format_message(error: BaseException) -> str:
    """Return the message as a traceback shows it: with Python's hint, which `str(error)` lacks."""
    return str(traceback.TracebackException.from_exception(error, lookup_lines=False))


def _get_python_hint(error: BaseException) -> str:
    """Return Python's suggestion, such as "Did you mean: 'theta'?", or "" if there is none."""
    return _format_message(error).removeprefix(str(error)).lstrip(". ")


def _format_error(error: BaseException) -> str:
    message = f"{type(error).__name__}: {_format_message(error)}"
    line = find_user_line(error)
    return f"{message}\n  at {line}" if line else message


def _get_exception_hint(error: BaseException) -> str | None:
    if isinstance(error, ModuleNotFoundError) and error.name:
        return _get_module_hint(error.name)
    if isinstance(error, ImportError):
        if "cannot import name" in str(error):
            return "Check the spelling of that name."
        return "A package of the lab is missing or damaged: `python -m polelab doctor` shows how to repair it."
    if isinstance(error, UnboundLocalError):
        return "Give it a value first, on every branch. To change a top-level one, write `global`."
    return None


def _get_module_hint(module: str) -> str:
    if module == "gym":  # pip would install the obsolete package
        return "Gym is now called Gymnasium. Write: import gymnasium as gym"
    if "." in module:
        return f"Check the spelling: {module.rpartition('.')[0]} has no such part."
    if module in read_requirements():
        return f"A package of the lab is missing. Run: {get_install_command()}"
    return (
        "If it is a file of your own, check its spelling, and put it beside the script. "
        f"If it is a package, run: {get_install_command(module)}"
    )
