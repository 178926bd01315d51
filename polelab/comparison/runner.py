"""Run a comparison's jobs: a dry run of each variant, a trial for each seed, and then the runs to save."""

import contextlib
import itertools
import json
import warnings
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path

from tqdm import tqdm

from polelab.comparison import pool
from polelab.comparison.grid import Variant, build_worker_script, parse_script
from polelab.comparison.job import Job, JobId, JobMode, JobResult, Trial, add_modules
from polelab.comparison.script_ast import get_keywords
from polelab.comparison.start_state import StartState
from polelab.errors import LabError
from polelab.file_io import acquire_lock
from polelab.plant.kernels import get_observation_size
from polelab.redaction import redact_paths
from polelab.runs import writer
from polelab.runs.settings import Json

_ORIGINAL_SEED = -1  # a sentinel: leave the script's SEED unchanged
_PROBE_SEED = 1  # for dry runs: not the default SEED, but usually one of the compared seeds
_TRANSITION_SCALAR_BYTES = 20  # an int64 action, and a float32 each for the reward, done and timeout
_MAX_NOTE_LENGTH = 500


class ComparisonRunner:
    """Runs `variants` on a pool of workers. Call dry_run_variants() first, and `pool.close()` last.

    Each run starts from `start_state`. A `worker_count` below 1 selects the count
    from the CPUs and the available memory.
    """

    def __init__(self, lab_root: Path, variants: list[Variant], start_state: StartState, worker_count: int) -> None:
        self.lab_root = lab_root
        self.variants = variants
        self.start_state = start_state
        self._is_exclusive = False  # True once a run has tried to write outside its run directory
        self._is_worker_count_automatic = worker_count < 1
        if self._is_worker_count_automatic:
            worker_count = pool.get_worker_count()
        self.pool = pool.WorkerPool(lab_root, worker_count)
        self.module_sources: dict[str, bytes] = {}  # by file path, the source of each user module when first read
        self.library_digest = ""
        self.dry_run_results: list[JobResult] = []
        self._first_trials: dict[int, Trial] = {}  # by variant index, the tested run with the lowest seed

    @property
    def variant_metadata(self) -> list[Json]:
        """The metadata of each variant, from its tested run with the lowest seed, or else from its dry run."""
        return [
            self._first_trials[index].metadata if index in self._first_trials else result.metadata
            for index, result in enumerate(self.dry_run_results)
        ]

    def record_trial(self, trial: Trial) -> None:
        """Use `trial` for `variant_metadata`, if it is its variant's tested run with the lowest seed.

        Raises:
            LabError: If the tested model does not receive SEED. A dry run sees only the script's first model.
        """
        if not trial.metadata:
            return
        first_trial = self._first_trials.get(trial.variant, trial)
        model_seed = trial.metadata["seed"]
        is_seed_fixed = model_seed == first_trial.metadata["seed"] and trial.cells["seed"] != first_trial.cells["seed"]
        if trial.metadata["engine"] and (model_seed is None or is_seed_fixed):
            raise _create_seed_error(self.variants[trial.variant], model_seed)
        if trial.cells["seed"] <= first_trial.cells["seed"]:
            self._first_trials[trial.variant] = trial

    def dry_run_variants(self) -> int:
        """Run each variant up to the start of training, and return the script's SEED, or 0 if it has none.

        Raises:
            LabError: If a variant raises an error, or its model does not receive SEED.
        """
        first_indices: dict[Path, int] = {}  # of the first variant of each script
        for index, variant in enumerate(self.variants):
            if variant.path not in first_indices:
                first_indices[variant.path] = index
                variant.apply_seed(0)  # raises if SEED is assigned twice
        original_ids = [(index, _ORIGINAL_SEED) for index in first_indices.values()]
        probe_ids = [(index, _PROBE_SEED) for index in range(len(self.variants))]

        results = {}
        for (index, seed), result in self._run_jobs(JobMode.DRY_RUN, original_ids + probe_ids):
            if result.error:
                label = self.variants[index].label
                raise LabError(f"In COMPARE, with {label}:\n{result.error}", code="dry_run_failed")
            results[index, seed] = result
        self.dry_run_results = [results[job_id] for job_id in probe_ids]
        for variant, probe in zip(self.variants, self.dry_run_results, strict=True):
            original = results[first_indices[variant.path], _ORIGINAL_SEED]
            _validate_model_seed(variant, original, probe)

        if self._is_worker_count_automatic:
            max_buffer_bytes = max(map(_estimate_buffer_bytes, self.variant_metadata))
            self.pool.worker_count = min(self.pool.worker_count, pool.get_worker_count(max_buffer_bytes))
        seeds = (results[job_id].script_seed for job_id in original_ids)
        return next((seed for seed in seeds if seed is not None), 0)

    def run_trials(self, job_ids: Iterable[JobId]) -> Iterator[Trial]:
        """Yield a Trial for each of `job_ids`, in order of completion. A run that raised has the status "error"."""
        for (index, seed), result in self._run_jobs(JobMode.TRIAL, job_ids):
            note = "; ".join(map(str.strip, redact_paths(result.error).splitlines()))
            trial = result.trial or Trial({"status": "error", "note": note[:_MAX_NOTE_LENGTH]})
            trial.variant = index
            trial.cells["seed"] = seed
            self.record_trial(trial)
            yield trial

    def save_runs(self, run_directories: dict[JobId, Path]) -> None:
        """Repeat each job, and write its files to its run directory. A job that raises writes nothing."""
        for (index, seed), result in self._run_jobs(JobMode.SAVE_RUN, run_directories):
            if not result.trial:
                continue
            run_directory = run_directories[index, seed]
            metadata = json.loads(result.files.pop("settings.json"))
            metadata.update(
                name=self.variants[index].label,
                script_seed=seed,
                comparison=run_directory.parent.name,
                arguments=self.start_state.arguments,
            )
            script = add_modules(self.variants[index].apply_seed(seed), result.module_sources, self.lab_root)
            writer.write_files(run_directory, result.files | script.serialize_files())  # not the worker's script
            writer.write_json(run_directory / "settings.json", metadata)

    def _create_job(self, mode: JobMode, index: int, seed: int) -> Job:
        variant = self.variants[index]
        script = build_worker_script(variant.script if seed == _ORIGINAL_SEED else variant.apply_seed(seed))
        module_sources = dict(self.module_sources)
        return Job(mode, variant.path, script, self.lab_root, self.start_state, module_sources, self._is_exclusive)

    def _run_jobs(self, mode: JobMode, job_ids: Iterable[JobId]) -> Iterator[tuple[JobId, JobResult]]:
        """Yield each job's result. Retry a job whose write was blocked, or that read another version of a module."""
        pending_ids = dict.fromkeys(job_ids)
        while pending_ids:
            run_batch = self._run_exclusively if self._is_exclusive else self._run_in_parallel
            with contextlib.closing(run_batch(mode, list(pending_ids))) as results:
                for job_id, result in results:
                    self._validate_library_digest(result)
                    if result.blocked_operation:
                        self._require_exclusive_runs(result.blocked_operation)
                    elif self._merge_module_sources(result):
                        del pending_ids[job_id]
                        yield job_id, result

    def _run_in_parallel(self, mode: JobMode, job_ids: list[JobId]) -> Generator[tuple[JobId, JobResult]]:
        """Yield the results of `job_ids`. Once runs must be exclusive, start no further job."""
        jobs = ((job_id, self._create_job(mode, *job_id)) for job_id in job_ids)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="joblib")  # it warns about the tasks that Ctrl-C cancels
            yield from self.pool.run_jobs(itertools.takewhile(lambda item: not item[1].is_exclusive, jobs))

    def _run_exclusively(self, mode: JobMode, job_ids: list[JobId]) -> Generator[tuple[JobId, JobResult]]:
        """Yield the results of `job_ids`, one at a time. The lock excludes the lab's other comparisons."""
        lock_path = self.lab_root / "logs" / ".exclusive.lock"
        lock_path.parent.mkdir(exist_ok=True)
        with acquire_lock(lock_path, "Another comparison that writes files is running. Waiting."):
            for job_id in job_ids:
                yield job_id, self.pool.run_job(self._create_job(mode, *job_id))

    def _require_exclusive_runs(self, operation: str) -> None:
        if not self._is_exclusive:
            tqdm.write(
                f"The script {operation}, so one run executes at a time, which is slower.\n"
                "  The files that Python writes outside run.folder are restored after each run."
            )
        self._is_exclusive = True

    def _validate_library_digest(self, result: JobResult) -> None:
        self.library_digest = self.library_digest or result.library_digest
        if result.library_digest not in ("", self.library_digest):
            raise LabError("A library was edited while the comparison ran. Run it again.", code="library_changed")

    def _merge_module_sources(self, result: JobResult) -> bool:
        """Add the user modules of `result` to `modules`. Return False if one conflicts with the stored source.

        A run reads a file from disk only if no earlier run has, but two runs can do so concurrently.
        """
        return all(
            self.module_sources.setdefault(file, source) == source for file, source in result.module_sources.items()
        )


def _validate_model_seed(variant: Variant, original: JobResult, probe: JobResult) -> None:
    """Raise LabError unless the model's seed follows SEED, in the dry runs `original` and `probe`.

    Otherwise all seeds would give the same run, or runs that are not reproducible.
    """
    model_seed = probe.metadata["seed"]
    follows_script_seed = model_seed != original.metadata["seed"] or original.script_seed == _PROBE_SEED
    if probe.metadata["engine"] and (model_seed is None or not follows_script_seed):
        raise _create_seed_error(variant, model_seed)


def _create_seed_error(variant: Variant, model_seed: int | None) -> LabError:
    """Return the error for a model whose seed is `model_seed` for every SEED. It lists the lines that pass a seed."""
    script = parse_script(variant.script)
    seed_nodes = filter(None, (get_keywords(node).get("seed") for node in script.nodes))
    lines = ["  line {}: {}\n".format(*script.get_line(script.get_span(node)[0])) for node in seed_nodes]
    return LabError(
        f"The seed does not reach the model in {script.name}, so the comparison would be invalid.\n"
        f"{''.join(lines)}Write SEED = 0 at the top, and give the model seed=SEED.",
        code="seed_not_used",
        parameter="seed",
        value=model_seed,
    )


def _estimate_buffer_bytes(metadata: Json) -> int:
    """Return the memory that the run's replay buffer will fill."""
    observation_bytes = 4 * get_observation_size(metadata["memory_steps"])  # float32
    transition_bytes = 2 * observation_bytes + _TRANSITION_SCALAR_BYTES
    return transition_bytes * min(metadata["agent"].get("buffer_size", 0), metadata["total_steps"] or 0)
