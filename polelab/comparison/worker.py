"""The worker process: run edited scripts in sequence, each as if in a new process."""

import contextlib
import gc
import hashlib
import importlib
import os
import pickle
import shutil
import sys
import tempfile
import threading
import time
from pathlib import Path
from types import ModuleType
from typing import IO, NoReturn

import matplotlib
import psutil

from polelab import bootstrap, jit
from polelab.bootstrap.error_hints import explain_error
from polelab.bootstrap.paths import PACKAGE_DIRECTORY
from polelab.bootstrap.vendored import LIBRARIES, compute_imported_digest
from polelab.comparison import process_state, write_monitor
from polelab.comparison.data_files import hash_data_files
from polelab.comparison.file_journal import FileJournal
from polelab.comparison.isolation import LibrarySnapshot, UserModuleFinder
from polelab.comparison.job import Job, JobContext, JobFinished, JobResult
from polelab.runs import writer
from polelab.runs.settings import to_jsonable
from polelab.user_code import find_user_line

_NO_TEST_MESSAGE = "The script ended before its test. A comparison runs it up to run.test(), so add that call."
_PRELOADED_MODULES = (
    "gymnasium.envs.classic_control",
    "polelab.lab.run",
    "polelab.lab.logger",
    "polelab.runs.sb3_adapter",
    "polelab.fastdqn.model",
    "polelab.agents.controller",
    "polelab.agents.lqr",
)
_PARENT_POLL_INTERVAL_S = 0.3
_exit_lock = threading.Lock()


def serve_jobs(job_pipe: IO[bytes], result_pipe: IO[bytes], parent_pid: int, journal_directory: Path) -> None:
    """Read pickled Jobs from `job_pipe` and write their JobResults to `result_pipe`, until the parent exits.

    After each job, the parent restores the files that are recorded in `journal_directory`.
    """
    threading.Thread(target=_watch_parent, args=[psutil.Process(parent_pid), journal_directory], daemon=True).start()
    bootstrap.is_worker = True
    for name in _PRELOADED_MODULES:
        importlib.import_module(name)
    jit.get_numba()
    matplotlib.interactive(True)  # so that plt.show() does not block, on any backend
    process_state.patch_interop_setter()
    write_monitor.install_audit_hook()
    null_descriptor = os.open(os.devnull, os.O_RDWR)
    library_digest = _compute_library_digest()
    module_count = 0
    while True:
        if len(sys.modules) > module_count:
            snapshot = LibrarySnapshot()
            module_count = len(sys.modules)
            gc.freeze()  # so that gc.collect() after each run skips the libraries' objects
            gc.enable()
        try:
            job = pickle.load(job_pipe)
        except EOFError:
            _exit_worker(journal_directory)
        finder = UserModuleFinder(job.module_sources)
        process_state.reset_streams(null_descriptor)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as logs_directory:
            journal = FileJournal(journal_directory) if job.is_exclusive else None
            monitor = write_monitor.WriteMonitor(Path(logs_directory), journal)
            write_monitor.current = monitor
            result = _run_job(job, finder, Path(logs_directory))
            gc.collect()  # also closes the files that the script left open
            write_monitor.current = None
        if result.trial:
            result.trial.data_file_digests = hash_data_files(job.lab_root, monitor.read_paths)
        result.blocked_operation = monitor.blocked_operation
        result.module_sources = finder.loaded_sources
        result.library_digest = library_digest
        result.needs_worker_restart = finder.has_referenced_modules() or snapshot.has_changed()
        try:
            pickle.dump(result, result_pipe)
            result_pipe.flush()
        except OSError:
            _exit_worker(journal_directory)


def _compute_library_digest() -> str:
    """Return a string that changes with the vendored libraries, polelab's source or any package version."""
    digests = [compute_imported_digest(library.package) for library in LIBRARIES]
    package_source = b"".join(file.read_bytes() for file in sorted(PACKAGE_DIRECTORY.rglob("*.py")))
    return ascii([digests, hashlib.sha256(package_source).hexdigest(), writer.get_versions()])


def _watch_parent(parent: psutil.Process, journal_directory: Path) -> None:
    """Exit this process when `parent` has exited, even if it was killed."""
    with contextlib.suppress(psutil.Error):
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_PARENT_POLL_INTERVAL_S)
    _exit_worker(journal_directory)


def _exit_worker(journal_directory: Path) -> NoReturn:
    """Restore the files that the last run changed, because the parent no longer can, and exit."""
    try:
        _exit_lock.acquire()  # both threads may detect the parent's exit
        if monitor := write_monitor.current:
            monitor.suspend_other_threads()
        FileJournal(journal_directory).restore_paths()
        shutil.rmtree(journal_directory)
    finally:
        os._exit(1)


def _run_job(job: Job, finder: UserModuleFinder, logs_directory: Path) -> JobResult:
    """Execute the job's script as __main__. Any exception becomes the result's `error`."""
    main_module = ModuleType("__main__")
    main_module.__file__ = str(job.path)
    loader = finder.create_loader("__main__", str(job.path), job.script.text)
    vars(main_module)["__loader__"] = loader
    start_time = time.perf_counter()
    context = JobContext(job, logs_directory, finder.loaded_sources)
    with process_state.isolate_process_state(main_module, job, finder, context):
        try:
            exec(loader.get_code("__main__"), vars(main_module))
            message = _NO_TEST_MESSAGE
        except JobFinished, write_monitor.WriteBlocked:
            message = ""
        except SystemExit as error:
            message = f"{error.code}\n{_NO_TEST_MESSAGE}" if isinstance(error.code, str) else _NO_TEST_MESSAGE
        except BaseException as error:
            default_message = f"{type(error).__name__}: {error}\n  at {find_user_line(error)}"
            message = explain_error(error) or default_message
    result = context.result
    result.error = "" if context.is_finished else message
    seeds = (value for name, value in sorted(vars(main_module).items()) if name.lower() == "seed")
    result.script_seed = next((to_jsonable(seed) for seed in seeds if not callable(seed)), None)
    if result.trial:
        result.trial.cells["seconds"] = round(time.perf_counter() - start_time, 2)
    return result
