"""Detects the systems on which torch cannot be installed, before anything is created or downloaded."""

import platform
import sys
import sysconfig
from pathlib import Path

from polelab.bootstrap.requirements import parse_version
from polelab.errors import LabError

MINIMUM_MACOS_VERSION = 14
MAX_WINDOWS_LAB_PATH_LENGTH = 100  # 260, minus the path inside rl_env and torch's longest file name

_INSTALL_X64_PYTHON = (
    'Install the x64 Python, "Windows installer (64-bit)" at https://www.python.org/downloads/windows/, '
    "and run this with it. It also works on an Arm computer."
)


def check_platform_support(lab_root: Path) -> None:
    """Raise LabError if the setup cannot succeed here. A newer Python is always tried."""
    if sys.platform == "darwin":
        _check_macos()
    if sys.platform == "win32":
        _check_windows(lab_root)


def _check_macos() -> None:
    if platform.machine() == "x86_64":
        raise LabError(
            "torch has no build for Intel Macs, so the lab cannot run on one. Use a Mac with Apple silicon, "
            "Windows or Linux. If this Mac has Apple silicon, this Python runs under Rosetta: use the one "
            "from python.org.",
            code="unsupported_mac_processor",
        )
    version = platform.mac_ver()[0]
    if version and parse_version(version)[0] < MINIMUM_MACOS_VERSION:
        raise LabError(
            f"torch has no build for macOS {version}. Update to macOS {MINIMUM_MACOS_VERSION} or newer, "
            "or use another computer.",
            code="unsupported_macos_version",
            value=version,
        )


def _check_windows(lab_root: Path) -> None:
    # platform.machine() names the processor, which is ARM64 for an emulated x64 Python too.
    python_platform = sysconfig.get_platform()
    if python_platform in ("win-arm64", "win32"):
        architecture = "Arm" if python_platform == "win-arm64" else "32-bit"
        raise LabError(
            f"torch has no build for the {architecture} Python on Windows. {_INSTALL_X64_PYTHON}",
            code="unsupported_python_platform",
            value=python_platform,
        )
    if len(str(lab_root)) > MAX_WINDOWS_LAB_PATH_LENGTH:
        raise LabError(
            f"The path {lab_root} is too long for Windows to install torch under it. "
            "Move the lab's directory to a short path, such as D:\\class5.",
            code="path_too_long",
        )
