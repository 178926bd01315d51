"""Digests of the data files that a run read. A stored run is repeated if one of its files has changed since."""

import hashlib
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path


def _hash_file(path: Path) -> str:
    """Return a digest of the content of `path`, or "" if it cannot be read."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    except OSError:
        return ""


def hash_data_files(lab_root: Path, read_paths: Iterable[str]) -> dict[str, str]:
    """Return the digest of each data file among `read_paths`, by its path from `lab_root`."""
    return {
        path.relative_to(lab_root).as_posix(): _hash_file(path)
        for path in sorted(map(Path, read_paths))
        if path.is_relative_to(lab_root)
        and not path.is_relative_to(sys.prefix)
        and path.suffix != ".py"  # modules are part of the cache key
        and "__pycache__" not in path.parts
    }


def find_outdated_runs[Key](lab_root: Path, digests_by_run: Mapping[Key, Mapping[str, str]]) -> set[Key]:
    """Return the keys of the runs for which a file no longer has its digest from `hash_data_files`."""
    names = {name for digests in digests_by_run.values() for name in digests}
    current_digests = {name: _hash_file(lab_root / name) for name in names}
    return {key for key, digests in digests_by_run.items() if not digests.items() <= current_digests.items()}
