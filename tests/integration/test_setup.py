"""The first-run setup, end to end, on a Python with no packages. pip installs stub wheels from a directory."""

import hashlib
import importlib.util
import os
import platform
import shutil
import subprocess
import venv
import zipfile
from pathlib import Path

import pytest
from support import ROOT, STANDARD_SCRIPTS

from polelab.bootstrap import paths
from polelab.bootstrap.paths import find_lab_root
from polelab.bootstrap.vendored import LIBRARIES
from polelab.bootstrap.virtualenv import VirtualEnv

SCRIPT = """
import sys
from pathlib import Path
LAB = Path(__file__).resolve().parent
sys.path.insert(0, str(LAB))
from polelab.bootstrap import prepare
prepare(LAB)
import gymnasium, torch.inner
if "wait" in sys.argv:
    import time
    try:
        print("training")
        for _ in range(600):
            time.sleep(0.1)
    except KeyboardInterrupt:
        print("saved")
print("ran in", Path(sys.prefix).name, "with", Path(gymnasium.__file__).parent.parent == LAB)
sys.exit(7)
"""
IDLE_SIMULATOR = """
import io, runpy, sys
class Shell(io.StringIO):
    def write(self, text):
        super().write(text)
        if "training" in text:
            raise KeyboardInterrupt  # as IDLE's Ctrl-C does: no signal is sent
sys.stdout = sys.stderr = shell = Shell()
del sys.argv[0]
sys.__stdout__.reconfigure(errors="replace")
try: runpy.run_path(sys.argv[0], run_name="__main__")
except SystemExit as end: print(end.code, shell.getvalue(), file=sys.__stdout__)
"""
SUCCESS_OUTPUT = "ran in rl_env with True"
ESSENTIAL_PACKAGES = ("numpy", "torch")
REQUIREMENTS = "".join(f"{name}>=2  # essential\n" for name in ESSENTIAL_PACKAGES)


def build_wheel(directory, name, version):
    """Write a stub wheel to `directory`, and return its SHA-256."""
    dist_info = f"{name}-{version}.dist-info"
    path = directory / f"{name}-{version}-py3-none-any.whl"
    files = {
        f"{name}/__init__.py": "__version__ = '0'",
        f"{name}/inner.py": "",
        f"{dist_info}/licenses/LICENSE": "a licence",
        f"{dist_info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{dist_info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{dist_info}/RECORD"] = "".join(f"{file},,\n" for file in [*files, f"{dist_info}/RECORD"])
    with zipfile.ZipFile(path, "w") as archive:
        for file, text in files.items():
            archive.writestr(file, text)
    return hashlib.sha256(path.read_bytes()).hexdigest()


class BareInstallation:
    """A lab, a Python with no packages, and a local package index, all under `home`."""

    def __init__(self, home):
        self.lab_root = home / "\u8bfe\u7a0b class 5"
        self.index_directory = home / "index"
        self.index_directory.mkdir()
        self.environment = dict(PIP_NO_INDEX="1", PIP_CONFIG_FILE=os.devnull, PYTHONIOENCODING="ascii")
        venv.create(home / "bare", symlinks=os.name != "nt")
        self.python = home / "bare" / VirtualEnv(home).python.relative_to(home / "rl_env")
        shutil.copytree(ROOT / "polelab", self.lab_root / "polelab", ignore=shutil.ignore_patterns("__pycache__"))
        (self.lab_root / "Pole_cart.py").write_text(SCRIPT)
        (self.lab_root / "requirements.txt").write_text(REQUIREMENTS)
        for name in ESSENTIAL_PACKAGES:
            build_wheel(self.index_directory, name, "9.0")
        vendored_path = self.lab_root / "polelab" / "bootstrap" / "vendored.py"
        for library in LIBRARIES:
            digest = build_wheel(self.index_directory, library.package, library.version)
            vendored_path.write_text(vendored_path.read_text().replace(library.wheel_sha256, digest))

    def preinstall_pip(self):
        """Put pip on PYTHONPATH. Installing it takes most of the setup time, and one test of that is enough."""
        if pip := importlib.util.find_spec("pip"):
            pip_copy = shutil.copytree(Path(pip.origin).parent, self.index_directory / "preinstalled" / "pip")
            self.environment["PYTHONPATH"] = str(pip_copy.parent)

    def start_python(self, *arguments, online=True, python=None):
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("PIP_", "PYTHON"))}
        environment.update(self.environment)
        if online:
            environment["PIP_FIND_LINKS"] = self.index_directory.as_uri()
        return subprocess.Popen(
            [python or self.python, *(arguments or [self.lab_root / "Pole_cart.py"])],
            cwd=self.lab_root if "-m" in arguments else self.index_directory,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )

    def run_python(self, *arguments, **options):
        with self.start_python(*arguments, **options) as process:
            output = process.communicate(timeout=300)[0]
        self.exit_status = process.returncode
        return output

    def find_package(self, name):
        return next((self.lab_root / "rl_env").glob(f"**/site-packages/{name}"))


@pytest.fixture
def installation(tmp_path):
    return BareInstallation(tmp_path)


def test_setup_runs_once_concurrently_then_works_offline_moved_and_in_idle(installation):
    installation.preinstall_pip()
    processes = [installation.start_python(), installation.start_python()]
    output = [process.communicate(timeout=300)[0] for process in processes]
    assert all(SUCCESS_OUTPUT in text for text in output), output
    assert [process.returncode for process in processes] == [7, 7]
    assert "".join(output).count("Setting up the lab") == 1
    assert (installation.lab_root / "gymnasium" / "LICENSE").read_text() == "a licence"

    installation.lab_root = installation.lab_root.rename(installation.lab_root.with_name("moved"))
    shutil.copytree(installation.find_package("torch"), installation.find_package("torch").with_name("gymnasium"))
    assert installation.run_python(online=False).strip() == SUCCESS_OUTPUT
    assert (
        installation.run_python("-c", IDLE_SIMULATOR, installation.lab_root / "Pole_cart.py").strip()
        == f"7 {SUCCESS_OUTPUT}"
    )
    output = installation.run_python("-c", IDLE_SIMULATOR, installation.lab_root / "Pole_cart.py", "wait")
    assert output.split() == f"7 training saved {SUCCESS_OUTPUT}".split()


def test_setup_resumes_after_interruption(installation):
    output = installation.run_python("-c", IDLE_SIMULATOR, installation.lab_root / "Pole_cart.py", online=False)
    assert output.startswith("Error: pip could not")
    assert "ERROR" in output
    assert "did not finish" in installation.run_python("-m", "polelab", "doctor")
    installation.preinstall_pip()
    with zipfile.ZipFile(
        next(installation.index_directory.glob("torch*"))
    ) as archive:  # as if pip was killed while unpacking it
        archive.extractall(
            installation.find_package("pip").parent, [name for name in archive.namelist() if "inner" not in name]
        )
    assert SUCCESS_OUTPUT in installation.run_python()


def test_setup_rebuilds_damaged_environment(installation):
    installation.preinstall_pip()
    assert SUCCESS_OUTPUT in installation.run_python()
    marker = installation.lab_root / "rl_env" / "marker"
    marker.touch()
    shutil.rmtree(installation.find_package("torch"))
    assert SUCCESS_OUTPUT in installation.run_python()
    assert not marker.exists()
    shutil.rmtree(VirtualEnv(installation.lab_root).python.parent)
    shutil.rmtree(installation.lab_root / "gymnasium")
    (installation.lab_root / "gymnasium").mkdir()  # an empty directory would import as a namespace package
    assert SUCCESS_OUTPUT in installation.run_python()
    (installation.lab_root / "gymnasium" / "__init__.py").unlink()
    assert "is incomplete" in installation.run_python()
    assert (installation.lab_root / "gymnasium" / "inner.py").exists()


def test_setup_keeps_environment_and_retries_after_failed_update(installation):
    installation.preinstall_pip()
    assert SUCCESS_OUTPUT in installation.run_python()
    (installation.lab_root / "requirements.txt").write_text(REQUIREMENTS + "added")
    output = installation.run_python(online=False)
    assert "The update failed" in output
    assert SUCCESS_OUTPUT in output
    build_wheel(installation.index_directory, "added", "1.0")
    assert SUCCESS_OUTPUT in installation.run_python()
    assert installation.find_package("added").is_dir()
    assert installation.run_python(online=False).strip() == SUCCESS_OUTPUT


def test_setup_never_deletes_or_updates_manual_environment(installation):
    installation.preinstall_pip()
    venv.create(installation.lab_root / "rl_env", symlinks=os.name != "nt")
    marker = installation.lab_root / "rl_env" / "marker"
    marker.touch()
    assert "pip could not" in installation.run_python(online=False)
    assert SUCCESS_OUTPUT in installation.run_python()
    assert marker.exists()
    (installation.lab_root / "requirements.txt").write_text(REQUIREMENTS + "unobtainable")
    assert installation.run_python(online=False).strip() == SUCCESS_OUTPUT


def test_setup_rebuilds_environment_of_older_python(installation):
    old_python = shutil.which("python3.14")
    if (
        not old_python
        or subprocess.run([old_python, "-m", "venv", "--without-pip", installation.lab_root / "rl_env"]).returncode
    ):
        pytest.skip("Python 3.14 is not installed")
    installation.preinstall_pip()
    assert "too old" in installation.run_python("-m", "polelab", "doctor")
    assert SUCCESS_OUTPUT in installation.run_python()
    assert f"version = {platform.python_version()}" in (installation.lab_root / "rl_env" / "pyvenv.cfg").read_text()


def test_readme_preamble_runs_script_in_environment(installation):
    installation.preinstall_pip()
    first_lines = (ROOT / "README.md").read_text().partition("```python\n")[2].partition("```")[0]
    script = installation.lab_root / "user_script.py"
    script.write_text(f"{first_lines}import numpy, gymnasium\nprint(numpy.__file__)")
    assert "rl_env" in installation.run_python(script).splitlines()[-1]
    assert installation.exit_status == 0


def test_prepare_rejects_script_outside_lab(installation):
    script = installation.lab_root / "user_script.py"
    script.write_text(SCRIPT.replace(".parent\n", ".parent.parent\n", 1))
    assert "is not the lab" in installation.run_python(script)
    assert not any(installation.lab_root.parent.glob("**/rl_env"))


def test_prepare_never_installs_on_import(installation):
    code = "import sys; sys.path.insert(0, sys.argv[1]); import Pole_cart"
    assert "never installs" in installation.run_python("-c", code, installation.lab_root)
    assert not (installation.lab_root / "rl_env").exists()


@pytest.mark.parametrize("name", ["random.py", "shlex.py", "argparse.py", "torch.py"])
def test_script_and_doctor_report_shadowing_file(installation, name):
    (installation.lab_root / name).write_text("raise SystemExit('imported')")
    for output in (installation.run_python(), installation.run_python("-m", "polelab", "doctor")):
        assert f"Rename it, for example to my_{name}" in output
        assert "Traceback" not in output


def test_setup_requires_torch_and_matching_hash_but_not_numba(installation):
    installation.preinstall_pip()
    torch = next(installation.index_directory.glob("torch*"))
    incompatible_wheel = torch.rename(str(torch).replace("py3-none-any", "cp27-none-any"))
    output = installation.run_python()
    assert f"pip finds no torch for Python {platform.python_version()}" in output
    assert "Check the network" not in output
    assert not (installation.lab_root / "rl_env").exists()

    incompatible_wheel.rename(torch)
    (installation.lab_root / "requirements.txt").write_text(REQUIREMENTS + "numba>=0.68  # for the fast engine")
    with zipfile.ZipFile(next(installation.index_directory.glob("stable_baselines3*")), "a") as archive:
        archive.writestr("stable_baselines3/added.py", "")
    output = installation.run_python()
    assert "pip finds no numba" in output
    assert "Unpacking gymnasium" in output
    assert "wrong hash" in output
    assert installation.exit_status == 1
    assert not any((installation.lab_root / name).exists() for name in ("stable_baselines3", ".setup-download"))


def test_script_pasted_into_notebook_suggests_run_magic():
    for path in [STANDARD_SCRIPTS / "Pole_cart.py", *STANDARD_SCRIPTS.glob("examples/*.py")]:
        with pytest.raises(AssertionError, match=f"%run {path.relative_to(STANDARD_SCRIPTS).as_posix()}"):
            exec(path.read_text(), {"__name__": "__main__"})


@pytest.mark.parametrize("in_cmd, expected_prefix", [(False, '& "'), (True, '"')])
def test_format_executable_supports_powershell_and_cmd(monkeypatch, in_cmd, expected_prefix):
    if in_cmd:
        monkeypatch.setenv("PROMPT", "$P$G")
    else:
        monkeypatch.delenv("PROMPT", raising=False)
    with monkeypatch.context() as patch:
        patch.setattr(paths.os, "name", "nt")
        quoted = paths.format_executable("my lab/python.exe")
        unquoted = paths.format_executable("lab/python.exe")
    assert quoted.startswith(f"{expected_prefix}my lab")
    assert unquoted.startswith("lab")


def test_find_lab_root_works_inside_run_directory(lab, monkeypatch):
    directory = lab.root / "logs" / "run"
    directory.mkdir(parents=True)
    shutil.copy(lab.root / "Pole_cart.py", directory)
    monkeypatch.chdir(directory)
    assert find_lab_root() == lab.root
