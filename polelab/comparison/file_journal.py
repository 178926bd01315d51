"""An undo journal for the files that a run changes. It is on disk, so that it outlives a killed worker."""

import filecmp
import functools
import os
import shutil
from pathlib import Path

from polelab.errors import LabError
from polelab.file_io import retry_on_permission_error, write_bytes


class FileJournal:
    """Backs up paths in `directory` before their first change, and restores them.

    Entry N is the file N.path, which holds the path, and N.backup, which is absent if the path did not exist.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._recorded_paths: set[Path] = set()

    def record_path(self, path: Path) -> None:
        """Back up the file, link or directory `path`, unless it or one of its parents is already recorded."""
        if not self._recorded_paths.isdisjoint([path, *path.parents]):
            return
        entry = self.directory / f"{len(self._recorded_paths):09}.path"
        if os.path.lexists(path):
            _remove_path(entry.with_suffix(".backup"))  # an earlier copy may have failed halfway
            _copy_path(path, entry.with_suffix(".backup"))
        write_bytes(entry, os.fsencode(path))  # last, so that an entry always has a complete backup
        self._recorded_paths.add(path)

    def restore_paths(self) -> None:
        """Undo all recorded changes, newest first. After an interruption, it can be called again.

        Raises:
            LabError: If a path cannot be restored. Its backup is kept.
        """
        for entry in sorted(self.directory.glob("[0-9]*.path"), reverse=True):
            path = Path(os.fsdecode(entry.read_bytes()))
            backup = entry.with_suffix(".backup")
            try:
                retry_on_permission_error(functools.partial(_restore_path, path, backup))
            except OSError as error:
                remedy = f"Copy {backup} over it." if os.path.lexists(backup) else "Delete it."
                raise LabError(
                    f"A run changed {path}, and it could not be restored: {error.strerror or error}. {remedy}",
                    code="restore_failed",
                    value=path,
                ) from None
            entry.unlink()
            _remove_path(backup)


def _is_regular_file(path: Path) -> bool:
    return path.is_file(follow_symlinks=False)


def _restore_path(path: Path, backup: Path) -> None:
    """Make `path` equal to `backup`. A file is overwritten in place, so that open handles and hard links stay valid."""
    if _is_regular_file(path) and _is_regular_file(backup):
        filecmp.clear_cache()
        if not filecmp.cmp(path, backup, shallow=False):
            shutil.copyfile(backup, path)
        if (path.stat().st_mode, path.stat().st_mtime_ns) != (backup.stat().st_mode, backup.stat().st_mtime_ns):
            shutil.copystat(backup, path)
        return
    _remove_path(path)
    if os.path.lexists(backup):
        _copy_path(backup, path)


def _copy_path(source: Path, destination: Path) -> None:
    if source.is_dir(follow_symlinks=False):
        shutil.copytree(source, destination, symlinks=True)
    else:
        shutil.copy2(source, destination, follow_symlinks=False)


def _remove_path(path: Path) -> None:
    if path.is_dir(follow_symlinks=False):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()
