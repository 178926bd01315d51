"""The version check, and what `import polelab` loads."""

import ast
import shutil
import subprocess
import sys

import pytest
from support import ROOT, STANDARD_SCRIPTS

import polelab
from polelab.bootstrap.paths import get_original_path


def find_working_python(version):
    python = shutil.which(f"python{version}")
    if not python or subprocess.run([python, "-c", "pass"], capture_output=True).returncode:
        pytest.skip(f"Python {version} is not installed")
    return python


@pytest.mark.parametrize("version", ["3.9", "3.11", "3.14"])
@pytest.mark.parametrize("arguments", [["Pole_cart.py"], ["-m", "polelab", "doctor"]])
def test_version_check_exits_on_old_python_without_creating_files(tmp_path, version, arguments):
    python = find_working_python(version)
    shutil.copytree(ROOT / "polelab", tmp_path / "polelab", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(STANDARD_SCRIPTS / "Pole_cart.py", tmp_path)
    shutil.copy(ROOT / "requirements.txt", tmp_path)
    files_before = sorted(tmp_path.iterdir())
    result = subprocess.run([python, *arguments], cwd=tmp_path, capture_output=True, text=True)
    cause, remedy = result.stderr.splitlines()
    assert f"this is Python {version}." in cause
    assert "3.15 or newer" in cause
    assert "python.org" in remedy
    assert result.returncode == 1
    assert sorted(tmp_path.iterdir()) == files_before


def test_entry_files_parse_on_python_3_9():
    paths = [
        get_original_path("Pole_cart.py"),
        *get_original_path("examples").glob("*.py"),
        ROOT / "polelab" / "__init__.py",
    ]
    assert all(ast.parse(path.read_bytes(), feature_version=(3, 9)) for path in paths)
    assert all(path.read_bytes().isascii() for path in [*paths, ROOT / "requirements.txt"])


def test_import_on_newer_python_loads_no_library():
    code = "import sys; sys.version_info = (3, 99); old = {*sys.modules}; import polelab; "
    code += "print(*sorted({*sys.modules} - old))"
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert result.stdout.strip() == "polelab polelab.startup", result.stderr


def test_public_names_resolve():
    assert [getattr(polelab, name).__name__ for name in polelab.__all__] == polelab.__all__
