"""Creates copies of the lab: the zip for the class, and a new lab directory."""

import re
import shutil
import zipfile
from pathlib import Path

from polelab.bootstrap import vendored
from polelab.bootstrap.paths import PACKAGE_DIRECTORY, get_original_path
from polelab.errors import LabError
from polelab.file_io import write_atomically

EDITABLE_FILES = ("Pole_cart.py", "hand_in.md", "examples")
SUPPORT_FILES = ("requirements.txt", "README.md", "CHANGELOG.md", "LICENSE", "pytest.ini", "docs", "tests")
INSTRUCTOR_ONLY_FILES = ("docs/answers.md", "docs/architecture.md", "docs/benchmarks.md", "docs/instructors.md")


def _collect_files(path: Path) -> dict[str, Path]:
    """Return the file `path`, or the files in the directory `path`, keyed by their relative path in a lab."""
    if path.is_file():
        return {path.name: path}
    return {f"{path.name}/{name}": path / name for name in vendored.list_files(path)}


def collect_lab_files(scripts: list[Path]) -> dict[str, Path]:
    """Return the source of each file of a new lab, keyed by relative path. The vendored libraries are excluded.

    Each of `scripts` is also copied to polelab/template/.
    """
    files: dict[str, Path] = {}
    for path in [*map(get_original_path, SUPPORT_FILES), PACKAGE_DIRECTORY]:
        files.update(_collect_files(path))
    excluded_prefixes = (*INSTRUCTOR_ONLY_FILES, "polelab/template/")
    files = {name: path for name, path in files.items() if not name.startswith(excluded_prefixes)}
    for script in scripts:
        for name, path in _collect_files(script).items():
            files[name] = files[f"polelab/template/{name}"] = path
    return files


def create_lab(directory: Path) -> None:
    """Create a lab with the original scripts in `directory`, which must be empty or not exist."""
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise LabError(f"{directory} already exists and is not empty. Choose a new name.", code="directory_not_empty")
    for name, path in collect_lab_files([get_original_path(name) for name in EDITABLE_FILES]).items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, directory / name)
    (directory / "logs").mkdir()


def find_missing_exercise_lines(lab_root: Path) -> list[str]:
    """Describe each line that an exercise replaces but that its script in `lab_root` does not have."""
    exercises = (get_original_path("docs") / "exercises.md").read_text()
    descriptions = []
    for number, text in re.findall(r"(?ms)^### (\d+)\.(.*?)(?=^### |\Z)", exercises):
        for script_name, diff in re.findall(r"(?ms)^```diff\n# (\S+)\n(.*?)^```", text):
            script_path = lab_root / script_name
            source = script_path.read_text("utf-8-sig", "replace") if script_path.is_file() else ""
            for line in re.findall(r"(?m)^-(.+)", diff):
                if not re.search(rf"(?m)^{re.escape(line)} *(#.*)?$", source):
                    descriptions.append(f"Exercise {number}, {script_name}: {line.strip()}")
    return descriptions


def build_zip(lab_root: Path, output_path: Path) -> None:
    """Write the zip for the class to `output_path`. Raise LabError if a vendored library was edited.

    The output is reproducible: the order, dates and permissions of the entries are fixed.
    """
    files = collect_lab_files([lab_root / name for name in EDITABLE_FILES])
    for library in vendored.LIBRARIES:
        directory = lab_root / library.package
        edits = vendored.find_library_edits(directory)
        if edits or not (directory / "LICENSE").exists():
            problem = ", ".join(edits) or f"no LICENSE in {library.package}"
            raise LabError(
                f"The lab has {problem}. {vendored.get_restore_hint(library.package)}", code="modified_library"
            )
        files.update(_collect_files(directory))
    with write_atomically(output_path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        for name in sorted([*files, "logs/"]):
            entry = zipfile.ZipInfo(f"class5/{name}", (2020, 1, 1, 0, 0, 0))
            entry.create_system = 3  # Unix
            entry.external_attr = 0o100644 << 16 if name in files else 0o40755 << 16 | 0x10
            content = files[name].read_bytes() if name in files else b""
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED if content else None)
