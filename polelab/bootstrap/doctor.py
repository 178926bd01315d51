"""Diagnoses an installation. It imports none of the installed packages, so it works on a broken one."""

import contextlib
import locale
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from polelab import __version__
from polelab.bootstrap import error_hints, vendored
from polelab.bootstrap.paths import format_executable, format_shell_path
from polelab.bootstrap.platforms import check_platform_support
from polelab.bootstrap.requirements import has_essentials, parse_version, read_requirements
from polelab.bootstrap.script_checks import check_caret_powers, check_shadowing_files
from polelab.bootstrap.virtualenv import VirtualEnv
from polelab.errors import LabError

# Each package is imported in a separate process, since a damaged one can crash the process.
_IMPORT_PROBE = (
    "import sys; sys.path.insert(0, sys.argv[1]); import {0}; print(getattr({0}, '__version__', 'installed'))"
)
_COMBINED_PROBE = "import numpy, torch, matplotlib.figure; torch.ones(9, 9) @ torch.ones(9, 9); print(1)"


class InstallationReport:
    """The result of checking the installation at `lab_root`.

    Attributes:
        facts: System information and package versions, for pasting into a request for help.
        problems: One message for each problem, with its hint.
    """

    def __init__(self, lab_root: Path) -> None:
        self.lab_root = lab_root
        self.virtualenv = VirtualEnv(lab_root)
        self.problems: list[str] = []
        self.facts = {
            "polelab": __version__,
            "system": f"{platform.platform()}, {platform.machine()}",
            "started with": f"Python {platform.python_version()}, {sys.executable}",
            "encodings": f"console {sys.stdout.encoding}, files {locale.getpreferredencoding()}",
            "lab directory": str(lab_root),
            "free disk": f"{shutil.disk_usage(lab_root).free / 1e9:.1f} GB",
        }
        self._check_lab_root()
        self._check_libraries()
        self._check_packages()

    @contextlib.contextmanager
    def _record_problems(self) -> Iterator[None]:
        """Catch an error of the block, and append its message to `problems`."""
        try:
            yield
        except (LabError, OSError) as error:
            self.problems.append(error_hints.explain_error(error) or str(error))
        except SyntaxError as error:
            self.problems.append(f"Pole_cart.py, line {error.lineno}: {error.msg}. Correct it.")

    def _check_lab_root(self) -> None:
        with self._record_problems():
            check_shadowing_files(self.lab_root)
        with self._record_problems():
            check_caret_powers("Pole_cart.py", (self.lab_root / "Pole_cart.py").read_bytes())
        logs = self.lab_root / "logs"
        output_directory = logs if logs.is_dir() else self.lab_root
        with self._record_problems(), tempfile.TemporaryFile(dir=output_directory) as file:
            file.write(bytes(1_000_000))

    def _check_libraries(self) -> None:
        for library in vendored.LIBRARIES:
            directory = self.lab_root / library.package
            if not vendored.list_files(directory):
                self.problems.append(f"{directory.name}/ is missing. `python Pole_cart.py` unpacks it.")
                continue
            edits = ", ".join(vendored.find_library_edits(directory))
            self.facts[f"{directory.name}/"] = edits or f"{library.version}, as pinned"
            if edits:
                hint = vendored.get_restore_hint(directory.name)
                self.problems.append(f"The lab has {edits}, so training is slower. {hint}")

    def _check_packages(self) -> None:
        python = Path(sys.executable)
        if not has_essentials() or self.virtualenv.is_running():
            python = self.virtualenv.python
            if not self.virtualenv.has_essentials():
                with self._record_problems():
                    check_platform_support(self.lab_root)
            with self._record_problems():
                reason = "rl_env has no working Python, or one that is too old"
                if self.virtualenv.has_supported_python():
                    reason = self.virtualenv.get_setup_reason()
                if reason:
                    raise LabError(f"{reason}. Run `python Pole_cart.py`, which sets it up.", code="setup_required")
            if not self.virtualenv.has_supported_python():
                return
        self.facts["runs with"] = str(python)
        requirements = format_shell_path(self.lab_root / "requirements.txt")
        install_hint = f"Run: {format_executable(python)} -m pip install -r {requirements}"
        for name, requirement in read_requirements().items():
            succeeded, output = self._run_probe(python, _IMPORT_PROBE.format(name))
            is_missing = f"No module named '{name}'" in output
            self.facts[name] = "not installed" if is_missing else output.splitlines()[-1]
            if is_missing and not requirement.is_essential:
                self.facts[name] += f"; needed only for {requirement.feature or 'your own code'}. {install_hint}"
            elif not succeeded:
                default_hint = install_hint if is_missing else error_hints.REBUILD_HINT
                hint = error_hints.find_message_hint(output) or default_hint
                self.problems.append(f"{name} cannot be imported. {hint}")
            elif parse_version(self.facts[name]) and requirement.is_too_old(self.facts[name]):
                self.facts[name] += f"; older than requirements.txt allows. {install_hint}"
        if not self.problems:
            succeeded, output = self._run_probe(python, _COMBINED_PROBE)
            if not succeeded:
                hint = error_hints.find_message_hint(output) or error_hints.REBUILD_HINT
                self.problems.append(f"{output[-300:]}\n{hint}")

    def _run_probe(self, python: Path, code: str) -> tuple[bool, str]:
        """Run `code` in `python`. Return whether it succeeded, and its stdout or else its stderr."""
        command = [str(python), "-c", code, str(self.lab_root)]
        try:
            result = subprocess.run(command, capture_output=True, errors="replace", timeout=300)
        except (OSError, subprocess.TimeoutExpired) as error:
            return False, str(error)
        output = result.stderr if result.returncode else result.stdout
        return not result.returncode, output.strip() or f"stopped with status {result.returncode}"
