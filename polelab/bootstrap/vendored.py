"""The vendored libraries: Gymnasium and Stable-Baselines3, unpacked into the lab from pinned wheels."""

import base64
import csv
import functools
import hashlib
import os
import shutil
import sys
import zipfile
from pathlib import Path
from typing import NamedTuple

from polelab.bootstrap.paths import is_ignored_file
from polelab.bootstrap.virtualenv import run_pip
from polelab.errors import LabError
from polelab.file_io import retry_on_permission_error


class Library(NamedTuple):
    """A pinned release of a vendored library."""

    package: str
    version: str
    wheel_sha256: str
    files_sha256: str  # `_compute_digest` of the unpacked directory


LIBRARIES = (
    Library(
        "gymnasium",
        "1.4.0",
        "1cb947c59e7c72d8eabb2c2274c00cd20948e69f8452a9ef4092223be24fdf0e",
        "7fc1ad1c52028a4bebfd7cc8d9f0885d14a0d152de022e0ca95a934850737e77",
    ),
    Library(
        "stable_baselines3",
        "2.9.2",
        "0b7db1789bea31d43b3e9be4f88abf639549b587f2bf2a2461ee9d3d77c68e96",
        "385b522a80197e2d8d0d9a312d4c68559cc2291e321dd9bd44517ad44a405836",
    ),
)
DIST_INFO_FILES = ("LICENSE", "NOTICE", "RECORD")  # copied in from the wheel's dist-info


def _is_content(name: str) -> bool:
    return not name.startswith(".") and not is_ignored_file(name)


def list_files(directory: Path) -> list[str]:
    """Return the sorted relative paths of the files under `directory`, without hidden and ignored files."""
    paths = []
    for parent, subdirectories, names in os.walk(directory):
        subdirectories[:] = [name for name in subdirectories if _is_content(name)]
        relative_parent = Path(parent).relative_to(directory)
        paths += [(relative_parent / name).as_posix() for name in names if _is_content(name)]
    return sorted(paths)


def _hash_files(directory: Path) -> dict[str, str]:
    """Return the hash of each file, keyed by path, in the format of a wheel's RECORD."""
    hashes = {}
    for name in list_files(directory):
        if name not in DIST_INFO_FILES:
            digest = hashlib.sha256((directory / name).read_bytes()).digest()
            hashes[f"{directory.name}/{name}"] = "sha256=" + base64.urlsafe_b64encode(digest).decode().rstrip("=")
    return hashes


def _compute_digest(hashes: dict[str, str]) -> str:
    return hashlib.sha256(ascii(list(hashes.items())).encode()).hexdigest()


def _read_recorded_hashes(directory: Path) -> dict[str, str]:
    record = directory / "RECORD"
    lines = record.read_text().splitlines() if record.exists() else []
    return {row[0]: row[1] for row in csv.reader(lines) if row[0].startswith(f"{directory.name}/")}


def find_library_edits(directory: Path) -> list[str]:
    """Describe each difference between the library in `directory` and its pinned release."""
    library = next(library for library in LIBRARIES if library.package == directory.name)
    hashes = _hash_files(directory)
    recorded = _read_recorded_hashes(directory)
    if _compute_digest(hashes) == library.files_sha256:
        return []
    changed = sorted(name for name in {*hashes, *recorded} if hashes.get(name) != recorded.get(name))
    if not recorded or not 0 < len(changed) <= 20:
        return [f"a {directory.name} that is not the pinned release {library.version}"]
    return [f"an edited {name}" if name in hashes else f"a missing {name}" for name in changed]


def get_imported_directory(package: str) -> Path:
    """Return the directory that `package` was imported from."""
    return Path(str(sys.modules[package].__file__)).parent


@functools.cache
def find_imported_edits(package: str) -> list[str]:
    """Describe each difference between the imported `package` and its pinned release."""
    return find_library_edits(get_imported_directory(package))


def compute_imported_digest(package: str) -> str:
    """Return the digest of the files of the imported `package`."""
    return _compute_digest(_hash_files(get_imported_directory(package)))


def get_restore_hint(package: str) -> str:
    """Return the hint on how to restore the pinned release of `package`."""
    return f"Rename or delete the {package} directory, and the next run unpacks a fresh one."


def find_missing_libraries(lab_root: Path) -> list[Library]:
    """Return the libraries to download. Raise LabError for an incomplete one, which is never overwritten."""
    missing = [library for library in LIBRARIES if not (lab_root / library.package / "__init__.py").exists()]
    for library in missing:
        if list_files(lab_root / library.package):
            hint = get_restore_hint(library.package)
            raise LabError(
                f"{lab_root / library.package} is incomplete: it has no __init__.py. {hint}", code="incomplete_library"
            )
    return missing


def download_libraries(lab_root: Path, python: Path) -> None:
    """Download the missing libraries with the pip of `python`, verify their hashes, and install each atomically."""
    for library in find_missing_libraries(lab_root):
        print(f"Unpacking {library.package} {library.version}, the real library.", flush=True)
        staging_directory = lab_root / ".setup-download"
        shutil.rmtree(staging_directory, ignore_errors=True)
        staging_directory.mkdir()
        try:
            specifier = f"{library.package}=={library.version}"
            run_pip(python, "download", "--quiet", "--no-deps", "--dest", str(staging_directory), specifier)
            _extract_wheel(next(staging_directory.glob("*.whl")), library, staging_directory)
            shutil.rmtree(lab_root / library.package, ignore_errors=True)  # it contains no files
            retry_on_permission_error(
                functools.partial(os.rename, staging_directory / library.package, lab_root / library.package)
            )
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)


def _extract_wheel(wheel: Path, library: Library, staging_directory: Path) -> None:
    if hashlib.sha256(wheel.read_bytes()).hexdigest() != library.wheel_sha256:
        raise LabError(
            f"The download {wheel.name} has the wrong hash, so it was not used. Run "
            "`python -m pip cache purge` and try again, or use another pip mirror.",
            code="hash_mismatch",
        )
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(staging_directory)
    for path in staging_directory.glob("*.dist-info/**/*"):
        if path.name in DIST_INFO_FILES:
            shutil.copyfile(path, staging_directory / library.package / path.name)
