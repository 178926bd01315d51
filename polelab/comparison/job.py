"""Job and JobResult, the messages between the runner and a worker, and the hooks that carry out a job."""

import enum
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from polelab.comparison.metrics import METRICS, RMS_FORCE, Metric, select_optional_metrics
from polelab.comparison.start_state import StartState
from polelab.errors import LabError
from polelab.evaluation.metrics import Summary
from polelab.runs import writer
from polelab.runs.diagnosis import diagnose_divergence, has_drifted
from polelab.runs.history import TrainingHistory
from polelab.runs.hooks import RunHooks
from polelab.runs.metadata import RunMetadata
from polelab.runs.settings import Json
from polelab.runs.writer import ScriptSource

# The columns that every runs.csv has, with their dtypes. docs/comparisons.md defines them.
RUN_COLUMNS: dict[str, Any] = {
    "seed": int,
    **{metric.column: "Int64" if metric.is_training_metric else float for metric in METRICS},
    **dict.fromkeys(("solved", "held", "collapsed", "drifted"), "boolean"),
    **dict.fromkeys(("first_solved_step", "episodes_to_solve"), "Int64"),
    **dict.fromkeys(("swing_up_time_s", "rms_force_n", "seconds"), float),
    **dict.fromkeys(("status", "note", "engine", "fingerprint", "ends"), object),
}

type JobId = tuple[int, int]  # (variant index, seed)


@dataclass
class Trial:
    """The result of one variant on one seed. It is stored as a line of results.jsonl."""

    cells: dict[str, Any]  # by column of runs.csv; without metrics if the run raised an error
    curve: list[tuple[int, float]] = field(default_factory=list)  # (step, score) of each evaluation
    variant: int = 0  # the variant's index
    metadata: Json = field(default_factory=dict)  # of the tested run; empty if the run raised an error
    has_step: bool = False  # True if the test had a StepReference
    user_metric_names: list[str] = field(default_factory=list)
    data_file_digests: dict[str, str] = field(default_factory=dict)  # see `data_files.py`

    @property
    def optional_metrics(self) -> tuple[Metric, ...]:
        """The metrics that `cells` has in addition to RUN_COLUMNS."""
        return select_optional_metrics(self.has_step, self.user_metric_names)

    def has_same_result(self, other: Trial) -> bool:
        """Return True if `other` has the same fingerprint and engine."""
        return all(self.cells.get(column) == other.cells.get(column) for column in ("fingerprint", "engine"))


def build_trial(metadata: RunMetadata, history: TrainingHistory, summary: Summary, test_log: pd.DataFrame) -> Trial:
    """Return the Trial of a finished run. The runner adds its seed and variant."""
    settings = metadata.settings
    divergence_note = diagnose_divergence(settings, history)
    has_step = summary.reference_step_m is not None
    metrics = *METRICS, RMS_FORCE, *select_optional_metrics(has_step, summary.metrics)
    cells = {
        **{metric.column: metric.get_value(summary, history) for metric in metrics},
        "solved": summary.solved,
        "held": summary.solved,
        "ends": " ".join(sorted(f"{end.value}:{count}" for end, count in summary.ends.items())),
        "collapsed": history.has_collapsed(),
        "drifted": has_drifted(settings, summary),
        "first_solved_step": history.find_first_solved_step(),
        "episodes_to_solve": history.episodes_to_solve(),
        "swing_up_time_s": summary.swing_up_time_s,
        "status": "diverged" if divergence_note else "ok",
        "note": divergence_note,
    }
    curve = [(evaluation.steps, evaluation.score) for evaluation in history.evaluations]
    cells["fingerprint"] = _compute_fingerprint(cells, curve, history, test_log)
    cells["engine"] = metadata.engine
    return Trial(cells, curve, metadata=metadata.to_json(), has_step=has_step, user_metric_names=[*summary.metrics])


def _compute_fingerprint(
    cells: dict[str, Any], curve: list[tuple[int, float]], history: TrainingHistory, test_log: pd.DataFrame
) -> str:
    """Return a digest of a run's results: its `cells` and `curve`, and every column of its training and test logs."""
    digest = hashlib.sha256(ascii([cells, curve]).encode())
    digest.update(history.get_episodes().tobytes())
    digest.update(pd.util.hash_pandas_object(test_log).to_numpy().tobytes())
    return "f" + digest.hexdigest()[:11]  # the "f" stops Excel from parsing a number


class JobMode(enum.Enum):
    """How far a job runs its script, and what it returns."""

    DRY_RUN = enum.auto()  # up to the start of training; returns the metadata
    TRIAL = enum.auto()  # up to the end of the first test; returns a Trial
    SAVE_RUN = enum.auto()  # like TRIAL, and also returns the files of the run directory


class Job(NamedTuple):
    """A request to a worker to run one script."""

    mode: JobMode
    path: Path  # the script's __file__
    script: ScriptSource
    lab_root: Path
    start_state: StartState
    module_sources: dict[str, bytes]  # by file path, the user modules as earlier runs read them
    is_exclusive: bool  # no other run overlaps it, so it may write outside its run directory


@dataclass
class JobResult:
    """A worker's response to a Job."""

    error: str = ""  # empty on success
    metadata: Json = field(default_factory=dict)
    trial: Trial | None = None
    files: dict[str, bytes] = field(default_factory=dict)  # by path relative to the run directory
    script_seed: Any = None  # the value of the script's SEED
    blocked_operation: str = ""  # if not empty, the run was aborted, and must be repeated as an exclusive one
    module_sources: dict[str, bytes] = field(default_factory=dict)  # the user modules that this run imported
    library_digest: str = ""  # of the library code that the worker imported
    needs_worker_restart: bool = False


def add_modules(script: ScriptSource, module_sources: Mapping[str, bytes], lab_root: Path) -> ScriptSource:
    """Return `script` with those of `module_sources` (by file path) that are under `lab_root`."""
    sources = {Path(file).resolve(): source for file, source in module_sources.items()}
    modules = {
        path.relative_to(lab_root).as_posix(): source
        for path, source in sources.items()
        if path.is_relative_to(lab_root)
    }
    return script._replace(modules=frozendict(modules))


class JobFinished(BaseException):
    """Raised to end the script. Like KeyboardInterrupt, it is not caught by `except Exception`."""


class JobContext(RunHooks):
    """Redirects a script's Run to `logs_directory`, fills in `result`, and raises JobFinished."""

    is_interactive = False

    def __init__(self, job: Job, logs_directory: Path, module_sources: Mapping[str, bytes]) -> None:
        self.mode = job.mode
        self.script = job.script
        self.lab_root = job.lab_root
        self.module_sources = module_sources  # by file path; it grows as the script imports
        self.logs_directory = logs_directory
        self.saves_checkpoints = job.mode is JobMode.SAVE_RUN
        self.result = JobResult()
        self.is_finished = False

    def get_logs_directory(self, requested: Path) -> Path:
        return self.logs_directory

    def get_script(self, file: str | Path | None, lab_root: Path) -> ScriptSource:
        return self.script

    def get_modules(self) -> Mapping[str, bytes]:
        return add_modules(self.script, self.module_sources, self.lab_root).modules

    def on_compare(self) -> None:
        raise LabError(
            "The script calls compare() before its test, so each run would start another comparison. "
            "Put that call under `if COMPARE:`.",
            code="nested_comparison",
        )

    def on_start(self, metadata: RunMetadata) -> None:
        if self.mode is JobMode.DRY_RUN and not self.is_finished:
            self.result.metadata = metadata.to_json()
            self.is_finished = True
        if self.is_finished:  # also if a bare `except:` caught an earlier JobFinished
            raise JobFinished

    def on_test(
        self, metadata: RunMetadata, history: TrainingHistory, summary: Summary, log: pd.DataFrame, directory: Path
    ) -> None:
        if not self.is_finished:
            self.result.trial = build_trial(metadata, history, summary, log)
            self.is_finished = True
            if self.mode is JobMode.SAVE_RUN:
                writer.write_csv(directory / "test.csv", log)
                for path in filter(Path.is_file, directory.rglob("*")):
                    self.result.files[path.relative_to(directory).as_posix()] = path.read_bytes()
        raise JobFinished
