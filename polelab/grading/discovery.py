"""Discover the submitted runs under a directory, in zip files and in reports.

A directory with a settings.json is a run, and the lab's output files in it belong to that run.
Every other file is classified by its content, and yields either runs or an error.
"""

import contextlib
import io
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from polelab.bootstrap.paths import is_ignored_file
from polelab.errors import LabError
from polelab.runs.archives import MAX_REPORT_BYTES, ReadablePath, open_report_zip, open_zip, read_with_limit
from polelab.runs.reader import SavedRun, is_comparison

MAX_DEPTH = 16  # of nested directories and zip files combined
MAX_ZIP_BYTES = 2_000_000_000  # of one zip file, and of all the zip files nested in it combined
MAX_ROWS_IN_ZIP = 10_000

_LAB_SUBDIRECTORIES = ("polelab", "gymnasium", "stable_baselines3", "rl_env", "tests", "docs", "examples")
_UNSUPPORTED_ZIPS = frozendict(  # a member that identifies the format: the error message
    {
        "policy.pth": "it is SB3's own model file, which can hold code",
        "archive/data.pkl": "it is a torch module's weights without their run",
        "kind.npy": "it is a policy without its run",
        "[Content_Types].xml": "it is an Office document, and not a report of this lab",
    }
)

type Submission = tuple[str, SavedRun | Exception]  # a label, and the run or the reason that there is none


class SubmissionFinder:
    """A recursive search for runs.

    Attributes:
        zip_encoding: Decodes the member names in zip files from Windows.
        expand_reports: If False, each report or hand-in is one submission: a SavedRun of its embedded zip's root.
    """

    def __init__(self, zip_encoding: str, expand_reports: bool = True) -> None:
        self.zip_encoding = zip_encoding
        self.expand_reports = expand_reports
        self._remaining_zip_bytes = MAX_ZIP_BYTES

    def find_submissions(self, path: ReadablePath, label: str, depth: int = 0) -> Iterator[Submission]:
        """Yield each submission under `path`, with a label that extends `label`. Errors are yielded, not raised.

        Use each run before advancing the iterator, which may close the zip file that contains the run.
        """
        try:
            if depth > MAX_DEPTH:
                raise LabError(f"it is nested in more than {MAX_DEPTH} directories or zips", code="nesting_too_deep")
            if path.is_dir():
                yield from self._search_directory(path, label, depth)
            elif not path.is_file():
                raise LabError("there is no such directory or file", code="missing_file")
            elif _is_zip(path):
                yield from self._search_zip(path, label, depth)
            else:
                yield from self._search_report(path, label, depth)
        except Exception as error:
            yield label, error

    def _search_report(self, path: ReadablePath, label: str, depth: int) -> Iterator[Submission]:
        try:
            archive = open_report_zip(read_with_limit(path, MAX_REPORT_BYTES))
        except LabError as error:
            if error.code == "not_a_report" and path.name.lower().endswith((".md", ".markdown")):
                message = "it is Markdown source, which carries no run. Ask for hand_in.html"
                raise LabError(message, code="markdown_source") from None
            raise
        if not self.expand_reports:
            yield label, SavedRun(archive, label)
            return
        if not any(child.is_dir() or child.name == "settings.json" for child in archive.iterdir()):
            raise LabError("it is a hand-in that shows no run", code="empty_hand_in")
        yield from self._search_directory(archive, label, depth + 1, is_in_report=True)

    def _search_directory(
        self, directory: ReadablePath, label: str, depth: int, is_in_report: bool = False
    ) -> Iterator[Submission]:
        """`is_in_report` is True inside a report's embedded zip, where every file is the lab's output."""
        children = [child for child in directory.iterdir() if not is_ignored_file(child.name)]
        if is_in_report:
            children = [child for child in children if child.is_dir()]
        is_run = (directory / "settings.json").is_file()
        if is_run:
            run = SavedRun(directory, directory.name or label)
            children = [child for child in children if not _is_run_output(run, child)]
            if not is_comparison(run):
                yield label, run
            elif not any(child.is_dir() for child in children):
                message = "it is a comparison that carries no runs. `report` adds them"
                yield label, LabError(message, code="no_saved_runs")
        elif not children:
            yield label, LabError("it is empty", code="empty_directory")

        is_lab_root = (directory / "polelab/cli.py").is_file()
        is_archive_root = not directory.name and not isinstance(directory, Path)
        child_inherits_label = is_archive_root and not is_run and len(children) == 1
        for child in sorted(children, key=lambda child: _make_natural_sort_key(child.name)):
            child_label = label if child_inherits_label else str(Path(label, child.name))
            if is_lab_root and child.name in _LAB_SUBDIRECTORIES:
                message = "it is a part of the lab itself, and was not searched"
                yield child_label, LabError(message, code="lab_subdirectory")
            elif not is_in_report:
                yield from self.find_submissions(child, child_label, depth + 1)
            elif depth < MAX_DEPTH:
                yield from self._search_directory(child, child_label, depth + 1, is_in_report)

    def _search_zip(self, path: ReadablePath, label: str, depth: int) -> Iterator[Submission]:
        with self._open_zip_stream(path) as stream:
            if not zipfile.is_zipfile(stream):
                raise LabError("it is not a complete .zip file", code="truncated_zip")
            root = open_zip(stream, self.zip_encoding)
            for member_name, message in _UNSUPPORTED_ZIPS.items():
                if (root / member_name).is_file():
                    raise LabError(message, code="unsupported_zip")
            for index, submission in enumerate(self.find_submissions(root, label, depth + 1)):
                if index == MAX_ROWS_IN_ZIP:
                    message = f"it has over {MAX_ROWS_IN_ZIP:,} rows. The rest were not read"
                    raise LabError(message, code="too_many_submissions")
                yield submission

    def _open_zip_stream(self, path: ReadablePath) -> BinaryIO:
        """Open a zip file on disk, or read a nested one into memory within the remaining byte limit."""
        if isinstance(path, Path):
            self._remaining_zip_bytes = MAX_ZIP_BYTES
            if path.stat().st_size > MAX_ZIP_BYTES:
                raise LabError(f"it is over the limit of {MAX_ZIP_BYTES // 10**9} GB", code="file_too_large")
            return path.open("rb")
        content = read_with_limit(path, self._remaining_zip_bytes)
        self._remaining_zip_bytes -= len(content)
        return io.BytesIO(content)


def _is_zip(path: ReadablePath) -> bool:
    with path.open("rb") as file:
        return file.read(4) in (b"PK\3\4", b"PK\5\6")


def _is_run_output(run: SavedRun, child: ReadablePath) -> bool:
    """Return True if the lab wrote `child` for `run`.

    A report or a directory may be another submission whatever its name, so its content decides.
    """
    if child.name == "report.html":
        with contextlib.suppress(Exception):
            embedded_run = SavedRun(open_report_zip(read_with_limit(child, MAX_REPORT_BYTES)))
            return (embedded_run.settings, embedded_run.summary) == (run.settings, run.summary)
        return False
    if child.is_dir():
        names = {entry.name for entry in child.iterdir()}
        return child.name == "best" and names <= {"model.zip", "model.pt", "policy.npz", "vecnormalize.pkl"}
    return run.is_output_file(child.name)


def _make_natural_sort_key(name: str) -> str:
    """Return a case-insensitive key that sorts "2" before "10"."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), name.casefold())
