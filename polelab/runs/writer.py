"""Write a run directory. docs/files.md describes the format; `reader.py` reads it."""

import codecs
import contextlib
import itertools
import json
import platform
import re
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

lazy import pandas as pd

from polelab.evaluation.metrics import Summary, build_test_log, compute_episode_metrics
from polelab.file_io import write_bytes, write_text
from polelab.runs.diagnosis import diagnose_run
from polelab.runs.edits import compute_modules_diff, compute_script_diff
from polelab.runs.history import CheckpointEpisode, TrainingHistory
from polelab.runs.metadata import RunMetadata
from polelab.runs.settings import Json, to_jsonable

FORMAT_VERSION = 4
CHECKPOINTS_FILE = "checkpoints.json"
_CHECKPOINT_COLUMNS = ("t", "x", "theta", "force", "x_ref")
_PACKAGES = ("polelab", "gymnasium", "stable_baselines3", "torch", "numpy", "numba")


def sanitize_name(name: str) -> str:
    """Return `name` as part of a file name: at most 40 word characters and hyphens."""
    return re.sub(r"\W+", "-", name)[:40].strip("-")


def create_run_directory(logs_directory: Path, name: str) -> Path:
    """Create and return a timestamped directory. It is unique even if another run starts in the same second."""
    logs_directory.mkdir(parents=True, exist_ok=True)
    timestamp = time.strftime("%Y%m%d-%H%M%S")
    safe_name = sanitize_name(name)
    for attempt in itertools.count(1):
        prefix = timestamp if attempt == 1 else f"{timestamp}.{attempt}"
        run_directory = logs_directory / (f"{prefix}-{safe_name}" if safe_name else prefix)
        with contextlib.suppress(FileExistsError):
            run_directory.mkdir()
            break
    return run_directory


def get_versions() -> dict[str, str]:
    """Return the versions of Python, the operating system and those of _PACKAGES that are imported."""
    package_versions = {name: sys.modules[name].__version__ for name in _PACKAGES if sys.modules.get(name)}
    return {"python": platform.python_version(), "system": platform.platform(), **package_versions}


def write_json(path: Path, content: Mapping[str, object]) -> None:
    """Convert `content` with `to_jsonable`, and write it to `path`."""
    write_text(path, json.dumps(to_jsonable(content), indent=2) + "\n")


def _escape_formula(cell: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would execute as a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell


def encode_csv(table: pd.DataFrame, header: bool = True) -> bytes:
    """Return `table` as UTF-8 CSV, with spreadsheet formulas escaped."""
    table = table.rename(columns=_escape_formula)
    for column in table.columns:
        if not pd.api.types.is_numeric_dtype(table[column]):
            table[column] = table[column].map(_escape_formula)
    return table.to_csv(index=False, header=header).encode("utf-8", "backslashreplace")


def write_csv(path: Path, table: pd.DataFrame, add_bom: bool = False) -> None:
    """Write `table` to `path`. `add_bom` adds the byte order mark that Excel needs to show non-ASCII text."""
    byte_order_mark = codecs.BOM_UTF8 if add_bom else b""
    write_bytes(path, byte_order_mark + encode_csv(table))


def serialize_training_logs(history: TrainingHistory) -> dict[str, bytes]:
    """Return the content of train.csv, progress.csv and, if there are evaluations, CHECKPOINTS_FILE, by file name."""
    files = {
        "train.csv": encode_csv(history.build_train_table()),
        "progress.csv": encode_csv(history.build_progress_table()),
    }
    checkpoints = [_build_checkpoint_json(checkpoint) for checkpoint in history.select_checkpoint_episodes()]
    if checkpoints:
        files[CHECKPOINTS_FILE] = json.dumps({"checkpoints": checkpoints}).encode()
    return files


def _build_checkpoint_json(checkpoint: CheckpointEpisode) -> Json:
    """Return one entry of CHECKPOINTS_FILE: the episode's metrics, and the columns of its log that the replay uses."""
    log = build_test_log([checkpoint.episode]).filter(_CHECKPOINT_COLUMNS)
    return {
        "steps": checkpoint.steps,
        "metrics": to_jsonable(compute_episode_metrics(checkpoint.episode)),
        "log": log.fillna(0).round(6).to_dict("list"),
    }


def build_summary_json(metadata: RunMetadata, history: TrainingHistory, summary: Summary) -> Json:
    """Return the content of summary.json."""
    return {
        **to_jsonable(summary),
        "tested": metadata.settings.test.select_model("final", "best" if history.best_evaluation else None),
        "best_checkpoint": to_jsonable(history.best_evaluation),
        "first_solved_step": history.find_first_solved_step(),
        "solved_from_step": history.find_solved_from_step(),
        "episodes_to_solve": history.episodes_to_solve(),
        "diagnoses": diagnose_run(metadata, history, summary),
    }


def write_files(directory: Path, files: dict[str, bytes]) -> None:
    """Write `files`, which maps relative paths to contents, into `directory`. Create subdirectories as needed."""
    for name, content in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        write_bytes(path, content)


def get_module_file(module_path: str) -> str:
    """Return the file name of a module's copy in a run directory: "helpers/gain.py" gives "helpers.gain.py"."""
    return re.sub(r"[/\\:]", ".", module_path)


class ScriptSource(NamedTuple):
    """The script and the user modules that it imported, as Python read them."""

    name: str = ""  # relative to the lab's directory; empty if there is no script, as in a notebook
    text: bytes = b""
    modules: frozendict[str, bytes] = frozendict()  # by path from the lab's directory

    def compute_diff(self) -> str:
        """Return the content of edits.diff: the script's edits, followed by the modules."""
        return compute_script_diff(self.name, self.text) + compute_modules_diff(self.modules)

    def serialize_files(self) -> dict[str, bytes]:
        """Return the script's copy, the modules' copies and edits.diff, by their path in a run directory."""
        if not self.name:
            return {}
        return {
            **{get_module_file(name): source for name, source in self.modules.items()},
            Path(self.name).name: self.text,
            "edits.diff": self.compute_diff().encode(),
        }

    def save(self, directory: Path, metadata_json: Json) -> None:
        """Write the sources and edits.diff to `directory`, and `metadata_json` as settings.json."""
        write_files(directory, self.serialize_files())
        content = {
            "format": FORMAT_VERSION,
            **metadata_json,
            "script": self.name,
            "modules": sorted(self.modules),
            "versions": get_versions(),
        }
        write_json(directory / "settings.json", content)


def read_script(file: str | Path | None, lab_root: Path, text: bytes | None = None) -> ScriptSource:
    """Return the script `file` with `text`, by default its current content. It is empty if `file` is None."""
    if not file:
        return ScriptSource()
    path = Path(file).resolve()
    lab_root = lab_root.resolve()
    name = path.relative_to(lab_root).as_posix() if lab_root in path.parents else path.name
    return ScriptSource(name, path.read_bytes() if text is None else text)
