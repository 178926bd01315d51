"""Store a comparison's results as they arrive, and find them by cache key to resume the comparison."""

import contextlib
import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import pandas as pd

from polelab.comparison.data_files import find_outdated_runs
from polelab.comparison.grid import Variant
from polelab.comparison.job import RUN_COLUMNS, JobId, Trial
from polelab.comparison.metrics import Metric
from polelab.file_io import retry_on_permission_error, write_text
from polelab.runs import writer
from polelab.runs.source import normalize_source


def _compute_digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def _hash_source(source: bytes) -> str:
    """Return a digest of `source` that ignores comments and blank lines."""
    return _compute_digest(normalize_source(source))


class CacheKey:
    """Identifies a comparison, so that it resumes only from results of the same code and inputs.

    No key covers data files or the environment, so stored results are also reproduced before they are used.

    It is stored in key.txt: a digest of `variants` and `inputs`, and one for each user module that a run imported.
    """

    def __init__(self, lab_root: Path, variants: Sequence[Variant], *inputs: object) -> None:
        scripts = [(variant.label, variant.script.name, _hash_source(variant.script.text)) for variant in variants]
        self.lab_root = lab_root
        self.digest = _compute_digest(scripts, inputs)
        self.module_digests: dict[str, str] = {}

    def find_directories(self, logs_directory: Path) -> Iterator[Path]:
        """Yield the comparison directories that have this key, newest first."""
        for key_file in sorted(logs_directory.glob("*-compare/key.txt"), reverse=True):
            is_match = False
            with contextlib.suppress(OSError, ValueError, TypeError):
                digest, module_digests = json.loads(retry_on_permission_error(key_file.read_bytes))
                is_match = digest == self.digest and self._are_modules_unchanged(module_digests)
            if is_match:
                self.module_digests |= module_digests
                yield key_file.parent

    def _are_modules_unchanged(self, module_digests: Mapping[str, str]) -> bool:
        return all(
            _hash_source((self.lab_root / name).read_bytes()) == digest for name, digest in module_digests.items()
        )

    def write_file(self, directory: Path, module_sources: Mapping[str, bytes]) -> None:
        """Add `module_sources` (by file path) to the key, and write key.txt in `directory`."""
        for file, source in module_sources.items():
            path = Path(file)
            name = path.relative_to(self.lab_root).as_posix() if path.is_relative_to(self.lab_root) else file
            self.module_digests[name] = _hash_source(source)
        write_text(directory / "key.txt", json.dumps([self.digest, self.module_digests]))


class ResultStore:
    """The trials in `directory`. Each is appended to results.jsonl, for resuming, and to runs.csv, for the user."""

    def __init__(self, directory: Path, variants: list[Variant]) -> None:
        self.directory = directory
        self.variants = variants
        self.trials: dict[JobId, Trial] = {}
        self._column_dtypes = dict(RUN_COLUMNS)  # of runs.csv, without the setting and the varied values
        self._pending_text = "\n"  # a killed process may have left an incomplete last line
        results_path = directory / "results.jsonl"
        content = retry_on_permission_error(results_path.read_bytes) if results_path.exists() else b""
        for line in content.splitlines():
            with contextlib.suppress(ValueError):
                trial = Trial(**json.loads(line))
                self.trials[trial.variant, trial.cells["seed"]] = trial
        self.write_runs()

    def get_finished_jobs(self) -> set[JobId]:
        """Return the jobs that need no retry. A run that raised is retried, since the cause may be transient."""
        return {job_id for job_id, trial in self.trials.items() if trial.cells["status"] != "error"}

    def select_jobs_to_repeat(self, lab_root: Path) -> list[JobId]:
        """Return each variant's finished job with the lowest seed, and each job whose data files have changed."""
        finished_jobs = self.get_finished_jobs()
        first_seeds = dict(sorted(finished_jobs, reverse=True))  # by variant index; the last one remains
        digests_by_job = {job_id: self.trials[job_id].data_file_digests for job_id in finished_jobs}
        return sorted(find_outdated_runs(lab_root, digests_by_job) | first_seeds.items())

    def list_optional_metrics(self) -> list[tuple[Metric, ...]]:
        """Return, for each variant, the step metrics and user metrics of its trials."""
        metrics_by_variant: list[dict[Metric, None]] = [{} for _ in self.variants]
        for (index, _), trial in sorted(self.trials.items()):
            metrics_by_variant[index] |= dict.fromkeys(trial.optional_metrics)
        return list(map(tuple, metrics_by_variant))

    def add_trial(self, trial: Trial) -> None:
        """Append `trial` to both files. A file that another program has locked is updated by a later write."""
        self.trials[trial.variant, trial.cells["seed"]] = trial
        self._pending_text += json.dumps(vars(trial)) + "\n"
        with contextlib.suppress(PermissionError), (self.directory / "results.jsonl").open("ab") as file:
            file.write(self._pending_text.encode())
            self._pending_text = ""
        if any(metric.column not in self._column_dtypes for metric in trial.optional_metrics):
            self.write_runs()  # the header changes
            return
        with contextlib.suppress(PermissionError), (self.directory / "runs.csv").open("ab") as file:
            file.write(writer.encode_csv(self._build_table([trial]), header=False))

    def write_runs(self) -> pd.DataFrame:
        """Rewrite runs.csv, sorted by variant and seed, and return its table."""
        optional_metrics = (metric for metrics in self.list_optional_metrics() for metric in metrics)
        self._column_dtypes = RUN_COLUMNS | {metric.column: float for metric in optional_metrics}
        table = self._build_table(self.trials.values()).astype(self._column_dtypes)
        writer.write_csv(self.directory / "runs.csv", table, add_bom=True)
        return table

    def _build_table(self, trials: Iterable[Trial]) -> pd.DataFrame:
        reserved_columns = ("setting", *self._column_dtypes)
        grid_columns = [f"{key}_varied" if key in reserved_columns else key for key in self.variants[0].values]
        rows = []
        for trial in sorted(trials, key=lambda trial: (trial.variant, trial.cells["seed"])):
            variant = self.variants[trial.variant]
            rows.append([variant.label, *variant.values.values(), *map(trial.cells.get, self._column_dtypes)])
        return pd.DataFrame(rows, columns=["setting", *grid_columns, *self._column_dtypes])
