"""`compare()`: run a script for every variant and seed, and report the results."""

import contextlib
import importlib
import io
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from polelab.bootstrap.cures import need
from polelab.bootstrap.paths import find_lab_root, format_shell_path
from polelab.comparison.description import build_comparison_json, format_edits, get_common_name
from polelab.comparison.grid import MAX_RUNS, expand_grid
from polelab.comparison.job import JobId, Trial, add_modules
from polelab.comparison.start_state import find_start_state
from polelab.comparison.store import CacheKey, ResultStore
from polelab.display.tables import escape_control_characters
from polelab.errors import LabError
from polelab.file_io import acquire_lock
from polelab.lab.console import ENGINE_NAMES, create_progress_bar, format_count
from polelab.runs import hooks
from polelab.runs.writer import ScriptSource, create_run_directory, read_script
from polelab.validation import make_int_validator, raise_invalid_value
lazy from polelab.comparison.runner import ComparisonRunner
lazy from polelab.lab.compare_report import Comparison, finalize_comparison

_LOCK_MESSAGE = "This comparison is running in another window. Waiting."


def compare(
    script: str | Path,
    grid: Mapping[str, object],
    seeds: int | range = 10,
    *,
    workers: int = -1,
    report: bool = True,
) -> Comparison:
    """Run `script` for every combination of the values in `grid`, with several seeds each.

    Finished runs are stored, so an interrupted comparison resumes when it is called again, if they are reproducible.

    Args:
        script: The script's path. A relative path may also start from the lab root.
        grid: Maps each name in the script to the values to try.
        seeds: The number of seeds, counted from the script's SEED, or the seeds themselves.
        workers: The number of worker processes. -1 selects it automatically.
        report: If False, only return the tables: print nothing, and keep no output directory.
    """
    hooks.current.on_compare()
    if not isinstance(script, str | Path):
        raise_invalid_value("script", script, "expected a file name. Write: compare(__file__, COMPARE, COMPARE_SEEDS)")
    for package in ("scipy", "joblib", "psutil", "tqdm"):
        need(package, "COMPARE")
    lab_root = find_lab_root(Path(script).resolve()) or Path.cwd()
    script_path = (Path(script) if Path(script).is_file() else lab_root / script).resolve()
    seed_count = make_int_validator(1, MAX_RUNS)("COMPARE_SEEDS", len(seeds) if isinstance(seeds, range) else seeds)
    variants = expand_grid(script_path, lab_root, grid, seed_count, caller=sys._getframe(1))
    source = read_script(script_path if script_path.is_file() else None, lab_root)
    start_state = find_start_state(script_path)

    with contextlib.ExitStack() as stack:
        logs_directory = lab_root / "logs"
        if not report:
            logs_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        print(*map(escape_control_characters, format_edits(variants)), sep="\n")

        runner = ComparisonRunner(lab_root, variants, start_state, make_int_validator(-1, 1_000)("workers", workers))
        stack.callback(runner.pool.close)
        first_seed = make_int_validator(0, 2**32 - seed_count)("SEED", runner.dry_run_variants())
        seed_range = seeds if isinstance(seeds, range) else range(first_seed, first_seed + seed_count)
        key = CacheKey(lab_root, variants, seed_range, start_state.arguments, runner.library_digest)
        store, is_new = _open_store(runner, key, logs_directory, stack)
        _save_settings(runner, source, seed_range, store.directory)
        try:
            _run_pending_jobs(runner, store, seed_range, key, is_new)
        except KeyboardInterrupt:
            print(f"\nThe finished runs are kept in {format_shell_path(store.directory)}. Run it again for the rest.")
            raise
        except LabError as error:
            if is_new and error.code == "seed_not_used":  # its rows are invalid
                stack.close()  # releases the lock file
                shutil.rmtree(store.directory, ignore_errors=True)
            raise
        _save_settings(runner, source, seed_range, store.directory)  # now from the tested runs
        return finalize_comparison(runner, store, report)


def _save_settings(runner: ComparisonRunner, source: ScriptSource, seeds: range, directory: Path) -> None:
    """Write the comparison's settings.json and sources to `directory`."""
    content = build_comparison_json(runner.variants, runner.variant_metadata, seeds, runner.start_state.arguments)
    add_modules(source, runner.module_sources, runner.lab_root).save(directory, content)


def _open_store(
    runner: ComparisonRunner, key: CacheKey, logs_directory: Path, stack: contextlib.ExitStack
) -> tuple[ResultStore, bool]:
    """Return the newest store with `key` whose results are reproducible, or else a new one, and whether it is new.

    `stack` holds the lock on its directory.
    """
    fresh_trials: dict[JobId, Trial] = {}
    mismatches = []
    for directory in key.find_directories(logs_directory):
        with contextlib.ExitStack() as lock_stack:
            lock_stack.enter_context(acquire_lock(directory / ".lock", _LOCK_MESSAGE))
            store = ResultStore(directory, runner.variants)
            job_id = _find_mismatch(runner, store, fresh_trials)
            if job_id is None:
                stack.enter_context(lock_stack.pop_all())
                for job_id, trial in store.trials.items():
                    runner.record_trial(fresh_trials.get(job_id, trial))
                key.write_file(directory, runner.module_sources)
                return store, False
            mismatches.append((directory, job_id))
    if mismatches:
        directory, job_id = mismatches[0]
        print(*map(escape_control_characters, _explain_mismatch(runner, directory, fresh_trials[job_id])), sep="\n  ")

    directory = create_run_directory(logs_directory, f"{get_common_name(runner.variant_metadata)[:30]} compare")
    stack.enter_context(acquire_lock(directory / ".lock", _LOCK_MESSAGE))
    key.write_file(directory, runner.module_sources)
    store = ResultStore(directory, runner.variants)
    for trial in fresh_trials.values():
        store.add_trial(trial)
    return store, True


def _find_mismatch(runner: ComparisonRunner, store: ResultStore, fresh_trials: dict[JobId, Trial]) -> JobId | None:
    """Run some stored jobs again, and return one whose fingerprint differs, or None.

    `fresh_trials` caches the new results.
    """
    job_ids = store.select_jobs_to_repeat(runner.lab_root)
    if missing_ids := [job_id for job_id in job_ids if job_id not in fresh_trials]:
        print(f"Checking the stored results: repeating {format_count(len(missing_ids), 'run')}.")
    for trial in runner.run_trials(missing_ids):
        fresh_trials[trial.variant, trial.cells["seed"]] = trial
        importlib.import_module("polelab.lab.compare_report")  # a slow import: overlap it with the jobs
    return next((job_id for job_id in job_ids if not fresh_trials[job_id].has_same_result(store.trials[job_id])), None)


def _explain_mismatch(runner: ComparisonRunner, directory: Path, trial: Trial) -> list[str]:
    """Return the lines that say why `trial` differs from its stored result in `directory`. This runs its job again."""
    seed = trial.cells["seed"]
    if trial.cells["status"] == "error":
        cause = f"It now stops with an error: {trial.cells['note']}"
    elif all(map(trial.has_same_result, runner.run_trials([(trial.variant, seed)]))):
        cause = "Something that the script reads has changed, such as a data file or an environment variable."
    else:
        cause = "The script is not repeatable: two runs with the same SEED differ. Seed all its random numbers."
    return [
        f"Seed {seed} of {runner.variants[trial.variant].label} does not give its stored result.",
        cause,
        f"The comparison starts again in a new directory. The old results stay in {format_shell_path(directory)}.",
    ]


def _run_pending_jobs(runner: ComparisonRunner, store: ResultStore, seeds: range, key: CacheKey, is_new: bool) -> None:
    """Run each (variant index, seed) job that has no result in `store`, with a progress bar."""
    finished_jobs = store.get_finished_jobs()
    variant_count = len(runner.variants)
    jobs = [(index, seed) for seed in seeds for index in range(variant_count)]
    factors = f"{format_count(variant_count, 'setting')} x {format_count(len(seeds), 'seed')}"
    print(f"{factors} = {format_count(len(jobs), 'run')}.")
    if finished_jobs and not is_new:
        print(f"{len(finished_jobs):,} of them are already done, in {format_shell_path(store.directory)}.")
    _print_slow_engines(runner)

    bar_format = "{l_bar}{bar:30}| {n_fmt}/{total_fmt} runs, {elapsed} so far, {remaining} left"
    with create_progress_bar(bar_format, len(jobs), initial=len(finished_jobs)) as bar:
        module_count = len(runner.module_sources)
        for trial in runner.run_trials(job for job in jobs if job not in finished_jobs):
            if len(runner.module_sources) > module_count:  # a user module was first imported during training
                module_count = len(runner.module_sources)
                key.write_file(store.directory, runner.module_sources)
            store.add_trial(trial)
            importlib.import_module("polelab.lab.compare_report")  # a slow import: overlap it with the jobs
            bar.update()


def _print_slow_engines(runner: ComparisonRunner) -> None:
    """Print each engine in use, other than the compiled one, with the reason for it."""
    engine_counts = Counter((metadata["engine"], metadata["engine_note"]) for metadata in runner.variant_metadata)
    for (engine, reason), variant_count in engine_counts.items():
        if engine not in ("compiled", "torch", None):
            scope = "All" if variant_count == len(runner.variants) else "Some"
            print(f"{scope} runs are on {ENGINE_NAMES[engine]}, which is slower: {reason or 'the script chose it'}")
