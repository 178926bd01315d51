"""The `list` command: one row for each run and comparison in logs/, from its saved files."""

import csv
from pathlib import Path
from typing import NamedTuple

lazy import pandas as pd

from polelab.bootstrap.paths import format_shell_path
from polelab.display import tables
from polelab.errors import LabError
from polelab.runs.lookup import list_run_directories
from polelab.runs.reader import SavedRun
from polelab.validation import raise_invalid_value
lazy from polelab.runs.writer import write_csv

CSV_COLUMNS = ["run", "method", "score", "solved", "edits"]
MAX_PRINTED_EDITS_LENGTH = 70
MAX_CSV_EDITS_LENGTH = 30_000  # a spreadsheet's cell holds 32,767 characters


class ListRow(NamedTuple):
    """One directory of logs/. The terminal shows `result` in place of `score` and `solved`."""

    run: str
    method: str
    result: str
    edits: str  # or the reason that the directory cannot be read
    score: float | None = None
    solved: bool | str | None = None  # for a comparison, a count such as "14 of 20"


def list_runs(logs_directory: Path, csv_path: Path | None = None) -> None:
    """Print a row for each directory in `logs_directory`, newest last. Write the rows to `csv_path` if it is set."""
    if csv_path and not csv_path.parent.is_dir():
        hint = f"there is no directory {csv_path.parent}. Create it, or choose another."
        raise_invalid_value("--csv", str(csv_path), hint)
    runs = [SavedRun(directory) for directory in list_run_directories(logs_directory)]
    if runs:
        rows = [_read_row(run, MAX_PRINTED_EDITS_LENGTH) for run in runs]
        cells = [[row.run, row.method, row.result, row.edits] for row in rows]
        print(tables.format_table([["run", "method", "result", "edits"], *cells], left_aligned_columns=range(4)))
    else:
        print(f"There is no run in {format_shell_path(logs_directory)} yet. Make one with `python Pole_cart.py`.")
    if csv_path:
        records = [_read_row(run, MAX_CSV_EDITS_LENGTH)._asdict() for run in runs]
        write_csv(csv_path, pd.DataFrame(records, columns=CSV_COLUMNS), add_bom=True)
        print(f"Wrote {format_shell_path(csv_path)}")


def _read_row(run: SavedRun, max_edits_length: int) -> ListRow:
    """Return the row of `run`. If its files are damaged, the row has the reason."""
    try:
        edits = run.describe_edits(max_edits_length)
        return _read_comparison_row(run, edits) if "compare" in run.settings else _read_run_row(run, edits)
    except (LabError, OSError) as error:
        return ListRow(run.name, "", "unreadable", str(error))
    except (KeyError, TypeError, ValueError, OverflowError, csv.Error) as error:
        return ListRow(run.name, "", "unreadable", f"A file has a missing or invalid entry: {error!r}")


def _read_run_row(run: SavedRun, edits: str) -> ListRow:
    method = str(run.settings["method"])
    if not (run.folder / "summary.json").is_file():
        return ListRow(run.name, method, "stopped" if run.settings.get("stopped_by") else "not tested", edits)
    score = float(run.summary["score"])
    is_solved = bool(run.summary["solved"])
    result = f"{score:,.1f} of {run.summary['max_score']:,}, {'solved' if is_solved else 'not solved'}"
    return ListRow(run.name, method, result, edits, score, is_solved)


def _read_comparison_row(run: SavedRun, edits: str) -> ListRow:
    if "COMPARE = " not in edits:  # the grid was not written in the script, or the edits were not recorded
        edits = f"varies {', '.join(run.settings['compare']['varied'])}; {edits}"
    if not (run.folder / "summary.json").is_file():
        return ListRow(run.name, "comparison", "unfinished", edits)
    with Path(str(run.folder), "runs.csv").open(encoding="utf-8-sig", newline="") as file:
        solved_flags = [str(record["solved"]).lower() == "true" for record in csv.DictReader(file)]
    solved_count = f"{sum(solved_flags)} of {len(solved_flags)}"
    return ListRow(run.name, "comparison", f"{solved_count} runs solved", edits, solved=solved_count)
