"""The lab's file locations, and paths formatted for the shell."""

import os
from pathlib import Path
lazy import re
lazy import shlex

PACKAGE_DIRECTORY = Path(__file__).resolve().parent.parent
TEMPLATE_DIRECTORY = PACKAGE_DIRECTORY / "template"

_IGNORED_FILE_PATTERN = (
    r"\._.*|\.(ds_store|git|.*_cache|ipynb_checkpoints)|__macosx|__pycache__|thumbs\.db|desktop\.ini"
)


def is_ignored_file(name: str) -> bool:
    """Return True if `name` is a file or directory that an operating system or a tool generates."""
    return re.fullmatch(_IGNORED_FILE_PATTERN, name, re.IGNORECASE) is not None


def get_original_path(name: str) -> Path:
    """Return the path of the unedited version of the lab's file or directory `name`.

    The zip keeps copies of the scripts in `template/`, and a wheel keeps everything there.
    A clone has no copies: its files are the originals.
    """
    return TEMPLATE_DIRECTORY / name if (TEMPLATE_DIRECTORY / name).exists() else PACKAGE_DIRECTORY.parent / name


def get_handout_directory() -> Path:
    """Return the directory with Pole_cart.py and examples/ as they were handed out. A run's edits are relative to it.

    A clone has no `template/`, and its user edits the originals. There, the tests' copies are the unedited ones.
    """
    return TEMPLATE_DIRECTORY if TEMPLATE_DIRECTORY.is_dir() else PACKAGE_DIRECTORY.parent / "tests/data/standard"


def is_lab_root(directory: Path) -> bool:
    """Return True if `directory` is the root of a lab.

    A run directory has a copy of the script but no requirements.txt. A lab's script may have been renamed.
    """
    has_lab_code = (directory / "Pole_cart.py").is_file() or (directory / "polelab").is_dir()
    return has_lab_code and (directory / "requirements.txt").is_file()


def find_lab_root(*paths: Path) -> Path | None:
    """Return the lab root that contains one of `paths`, the working directory or this package, or else None."""
    ancestors = [directory for path in paths for directory in path.parents]
    return next(filter(is_lab_root, (*ancestors, Path.cwd(), *Path.cwd().parents, PACKAGE_DIRECTORY.parent)), None)


def format_shell_path(path: object) -> str:
    """Return `path` quoted for the shell, and relative if it is under the working directory."""
    working_directory_prefix = os.path.join(os.getcwd(), "")
    return quote_shell_argument(os.path.abspath(str(path)).removeprefix(working_directory_prefix))


def quote_shell_argument(text: str) -> str:
    """Return `text` quoted for the shell of this operating system, if it needs quotes."""
    if os.name != "nt":
        return shlex.quote(text)
    return f'"{text}"' if set(text) & set(" &()^;,'") else text


def format_executable(path: object) -> str:
    """Return `path` as the first word of a shell command.

    PowerShell needs `&` before a quoted path. Only cmd.exe sets PROMPT.
    """
    text = format_shell_path(path)
    return f"& {text}" if text.startswith('"') and "PROMPT" not in os.environ else text
