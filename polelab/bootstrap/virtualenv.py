"""Creation, update and rebuilding of the virtual environment `rl_env`."""

import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from polelab import MINIMUM_PYTHON
from polelab.bootstrap import child_process
from polelab.bootstrap.error_hints import MIRROR_HINT
from polelab.bootstrap.paths import PACKAGE_DIRECTORY
from polelab.bootstrap.requirements import parse_requirement
from polelab.errors import LabError

_UNFINISHED = "unfinished"


def run_pip(python: Path, command: str, *arguments: str) -> None:
    """Run a pip `command` in `python`, so that the user's mirror and proxy settings apply."""
    pip_command = [str(python), "-m", "pip", command, "--only-binary=:all:", *arguments]
    # pip stops if the console cannot show a path that it prints.
    environment = {**os.environ, "PYTHONIOENCODING": f"{sys.stdout.encoding or ''}:backslashreplace"}
    if child_process.run_process([*pip_command, "--disable-pip-version-check"], environment):
        raise LabError(f"pip could not {command} the packages; its message is above. {MIRROR_HINT}", code="pip_failed")


def _find_unavailable_package(pip_log: str) -> str | None:
    """Return the package for which the index has no build, or None if the network may have caused the failure."""
    unavailable = re.search(r"No matching distribution found for ([\w-]+)", pip_log)
    index_responded = re.search("(Found|Skipping) link", pip_log) and "Retrying (" not in pip_log
    return unavailable[1] if unavailable and index_responded else None


class VirtualEnv:
    """The lab's virtual environment.

    Its stamp file holds `_UNFINISHED`, or the digest of the requirements.txt that was installed.
    An environment created manually has no stamp, and is never deleted while its Python is supported.
    """

    def __init__(self, lab_root: Path) -> None:
        self.lab_root = lab_root
        self.directory = lab_root / "rl_env"
        scripts_directory = Path(sysconfig.get_path("scripts", "venv", vars={"base": str(self.directory)}))
        self.python = scripts_directory / ("python.exe" if os.name == "nt" else "python")
        self.stamp_path = self.directory / "polelab-setup.txt"

    def is_running(self) -> bool:
        """Return True if the current interpreter belongs to this environment."""
        return Path(sys.prefix).resolve() == self.directory.resolve()

    def _evaluate_condition(self, condition: str) -> bool:
        """Evaluate `condition` in rl_env. Return False if its Python does not start, or is too old for polelab."""
        code = (
            f"import importlib.util, sys; sys.path.insert(0, {ascii(str(PACKAGE_DIRECTORY.parent))}); "
            "from polelab.bootstrap import requirements; "
            f"sys.exit(not (sys.prefix != sys.base_prefix and {condition}))"
        )
        try:
            result = subprocess.run([str(self.python), "-c", code], capture_output=True)
        except OSError:
            return False
        return result.returncode == 0

    def has_supported_python(self) -> bool:
        """Return True if the environment's Python starts and meets the minimum version."""
        return self._evaluate_condition("True")

    def has_essentials(self) -> bool:
        """Return True if the environment has every essential package."""
        return self._evaluate_condition("requirements.has_essentials()")

    def _compute_requirements_digest(self) -> str:
        return hashlib.sha256((self.lab_root / "requirements.txt").read_bytes()).hexdigest()

    def _read_stamp(self) -> str | None:
        return (self.stamp_path.read_text() or _UNFINISHED) if self.stamp_path.exists() else None

    def get_setup_reason(self) -> str:
        """Return why the setup must run, or "" if it is complete or the environment was created manually."""
        stamp = self._read_stamp()
        if stamp == _UNFINISHED:
            return "the setup of rl_env did not finish"
        if stamp and stamp != self._compute_requirements_digest():
            return "requirements.txt has changed"
        return ""

    def _needs_rebuild(self) -> bool:
        """Return False for an update, which pip does in place so that a failure leaves the old packages."""
        if self.is_running():  # an interpreter cannot delete its own files
            return False
        # pip cannot detect a half-written package. Its cache keeps the downloads of an interrupted setup.
        is_unfinished = self._read_stamp() == _UNFINISHED
        is_damaged = self._read_stamp() == self._compute_requirements_digest() and not self.has_essentials()
        return is_unfinished or is_damaged or not self.has_supported_python()

    def set_up(self) -> None:
        """Create, rebuild or update the environment. It is safe to interrupt at any point."""
        reason = self.get_setup_reason() or "this Python lacks the lab's packages, or has old ones"
        needs_rebuild = self._needs_rebuild()
        print(
            f"Setting up the lab, because {reason}:\n"
            f"  1. {'create' if needs_rebuild else 'use'} {self.directory}\n"
            "  2. install requirements.txt into it (a few minutes; docs/setup.md has the size)\n"
            "  3. unpack Gymnasium and Stable-Baselines3 beside it, if they are not there\n"
            "Later runs skip this and need no network. If it is interrupted, just run it again.\n",
            flush=True,
        )
        if needs_rebuild:
            self._create_environment()
        if not self._evaluate_condition("importlib.util.find_spec('pip.__main__')"):
            self._run_setup_command(self.python, "-m", "ensurepip")
        try:
            self._install_requirements(
                (self.lab_root / "requirements.txt").read_text(encoding="utf-8-sig").splitlines()
            )
        except LabError:
            if self._read_stamp() == _UNFINISHED or not self.has_essentials():
                raise
            print("The update failed. Continuing with the installed packages.", flush=True)
            return
        if self.stamp_path.exists():
            self.stamp_path.write_text(self._compute_requirements_digest())

    def _install_requirements(self, requirement_lines: list[str]) -> None:
        """Install the lines. An optional package with no build for this Python is skipped."""
        requirements_path = self.directory / "requirements.txt"
        log_path = self.directory / "pip.log"
        requirements_path.write_text("\n".join(requirement_lines))
        log_path.write_text("")
        try:
            run_pip(self.python, "install", "-r", str(requirements_path), "--log", str(log_path))
        except LabError:
            package = _find_unavailable_package(log_path.read_text(errors="replace"))
            if not package:
                raise
            self._handle_unavailable_package(package, requirement_lines)

    def _handle_unavailable_package(self, package: str, requirement_lines: list[str]) -> None:
        cause = f"pip finds no {package} for Python {platform.python_version()} on {sysconfig.get_platform()}."
        for line in requirement_lines:
            requirement = parse_requirement(line)
            if requirement and requirement.package == package and not requirement.is_essential:
                print(f"{cause} Continuing without it.", flush=True)
                self._install_requirements([other for other in requirement_lines if other != line])
                return
        if self._read_stamp() == _UNFINISHED and not self.is_running():
            self._delete_directory()
        version = ".".join(map(str, MINIMUM_PYTHON))
        raise LabError(
            f"{cause} Use Python {version} from python.org, on a system that docs/setup.md lists. "
            "If you do already, your pip mirror may be out of date: try another.",
            code="package_unavailable",
            value=package,
        ) from None

    def _delete_directory(self) -> None:
        # The interpreter is deleted first, so that a partly deleted rl_env is not mistaken for a manual one.
        shutil.rmtree(self.python.parent, ignore_errors=True)
        shutil.rmtree(self.directory, ignore_errors=True)

    def _create_environment(self) -> None:
        self._delete_directory()
        self.directory.mkdir(exist_ok=True)
        self.stamp_path.write_text(_UNFINISHED)
        self._run_setup_command(sys.executable, "-m", "venv", "--without-pip", self.directory)

    def _run_setup_command(self, *command: object) -> None:
        result = subprocess.run(list(map(str, command)), capture_output=True, errors="replace")
        if result.returncode:
            raise LabError(
                f"rl_env could not be created:\n{(result.stderr or result.stdout).strip()[-400:]}\n"
                "Check the free disk space. On Debian or Ubuntu, install python3-venv.",
                code="environment_creation_failed",
            )
