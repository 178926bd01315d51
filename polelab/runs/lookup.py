"""Find a saved run: by its path, or as the newest in logs/. Every command uses the same order."""

import contextlib
import re
import time
from pathlib import Path

from polelab.bootstrap.paths import find_lab_root, format_shell_path, is_ignored_file
from polelab.errors import LabError
from polelab.runs.archives import MAX_REPORT_BYTES, open_report_zip, read_with_limit
from polelab.runs.reader import SavedRun, is_comparison, list_variant_runs


def list_run_directories(logs_directory: Path) -> list[Path]:
    """Return the directories in `logs_directory`, with the newest last."""
    directories = [path for path in logs_directory.glob("*/") if not is_ignored_file(path.name)]
    return sorted(directories, key=_make_age_sort_key)


def _make_age_sort_key(directory: Path) -> tuple[str, float]:
    """Return the timestamp in the name of `directory`, which survives copying, or else that of its oldest file."""
    created_at = min(path.lstat().st_mtime for path in [directory, *directory.glob("*.json")])
    match = re.match(r"\d{8}-\d{6}", directory.name)
    return match[0] if match else time.strftime("%Y%m%d-%H%M%S", time.localtime(created_at)), created_at


def find_newest_run(logs_directory: Path, required_file: str = "train.csv") -> Path:
    """Return the newest run directory that has `required_file`, skipping runs that an error stopped.

    Raises:
        LabError: `logs_directory` has no such run.
    """
    for directory in reversed(list_run_directories(logs_directory)):
        with contextlib.suppress(LabError):
            if (directory / required_file).exists() and SavedRun(directory).settings.get("stopped_by") != "error":
                return directory
    raise LabError(
        f"There is no run with a {required_file} in {logs_directory} yet. Make one with `python Pole_cart.py`.",
        code="no_runs",
    )


def load_run(path: str | Path | None = None) -> SavedRun:
    """Open a saved run.

    Args:
        path: A run directory or its report.html, relative to the current directory or to the lab's.
            The default is the newest run in logs/.

    Raises:
        LabError: `path` is not exactly one run.
    """
    run_path = Path(path or "logs")
    if not run_path.exists():
        lab_root = find_lab_root()
        if lab_root and (lab_root / run_path).exists():
            run_path = lab_root / run_path
    if not path:
        run_path = find_newest_run(run_path)
    if run_path.suffix.lower() == ".html" and run_path.is_file():
        return _load_run_from_report(run_path)
    if not run_path.is_dir():
        raise LabError(
            f"{run_path} is not a directory. Give a run directory, such as one in logs/.", code="not_a_directory"
        )
    if run_path.resolve().name == "best" and (run_path.resolve().parent / "settings.json").is_file():
        raise LabError(
            f"{run_path} holds only the weights of a checkpoint. Give the run directory above it. The commands and "
            'START_FROM use the model that a run tested: for the best one, train with model="best" in the TestPlan.',
            code="not_a_run",
        )
    if is_comparison(run_path):
        variant_runs = list_variant_runs(run_path)
        example = f", such as {format_shell_path(variant_runs[0])}" if variant_runs else ""
        raise LabError(f"{run_path} is a comparison. Give one of the runs inside it{example}.", code="not_a_single_run")
    return SavedRun(run_path, run_path.resolve().name)


def _load_run_from_report(path: Path) -> SavedRun:
    try:
        run = SavedRun(open_report_zip(read_with_limit(path, MAX_REPORT_BYTES)), path.name)
    except LabError as error:
        raise LabError(f"{path}: {error}.", code=error.code) from None
    if not (run.folder / "settings.json").is_file() or is_comparison(run):
        raise LabError(f"{path}: it holds several runs, or none. Give one run's directory.", code="not_a_single_run")
    return run
