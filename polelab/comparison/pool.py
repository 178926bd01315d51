"""Dispatch jobs to worker processes, locally or on the active joblib backend.

A joblib task only forwards its job to a worker subprocess and waits for the result. So concurrent
runs never share a process, even on a cluster, and a crash affects only one run.
"""

import contextlib
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import threading
import uuid
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import joblib
import psutil

from polelab.bootstrap.paths import PACKAGE_DIRECTORY
from polelab.bootstrap.signals import defer_signals
from polelab.comparison.file_journal import FileJournal
from polelab.comparison.job import Job, JobResult
from polelab.comparison.start_state import HEADLESS_ENVIRONMENT

WORKER_MEMORY_BYTES = 500_000_000  # with torch and Numba imported, and a model of the default size

# Jobs and results use duplicates of the stdin and stdout pipes. The script's stdin and stdout are the null device.
_WORKER_SOURCE = """
import gc, os, pickle, sys
gc.disable()  # until the libraries are imported
job_pipe = os.fdopen(os.dup(0), "rb")
result_pipe = os.fdopen(os.dup(1), "wb")
null_device = os.open(os.devnull, os.O_RDWR)
os.dup2(null_device, 0)
os.dup2(null_device, 1)
sys.path[:], parent_pid, journal_directory = pickle.load(job_pipe)
from polelab.comparison.worker import serve_jobs
serve_jobs(job_pipe, result_pipe, parent_pid, journal_directory)
"""


class _PoolConfig(NamedTuple):
    """The configuration that the workers of one pool share."""

    pool_id: str
    working_directory: str
    import_path: tuple[str, ...]


class _Worker:
    """The parent's handle on one worker subprocess."""

    def __init__(self, pool_config: _PoolConfig) -> None:
        self.pool_config = pool_config
        self.is_idle = False
        self.journal = FileJournal(Path(tempfile.mkdtemp(prefix="polelab-backup-")))
        self._process: Any = subprocess.Popen(
            [sys.executable, "-c", _WORKER_SOURCE],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            cwd=pool_config.working_directory if os.path.isdir(pool_config.working_directory) else None,
            env={**os.environ, **HEADLESS_ENVIRONMENT},
            # A separate process group, so that only the parent receives Ctrl-C.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        startup_message = pool_config.import_path, os.getpid(), self.journal.directory
        pickle.dump(startup_message, self._process.stdin)  # type: ignore[arg-type]

    def run_job(self, job: Job) -> JobResult:
        """Send `job` and wait for its result. If the process exits, return a result with an error."""
        try:
            pickle.dump(job, self._process.stdin)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except EOFError, OSError, ValueError, pickle.UnpicklingError:
            return JobResult(
                error=f"The Python process exited with status {self._process.wait()}. It may have run out "
                "of memory. Run this setting alone to see why.",
                needs_worker_restart=True,
            )

    def kill_process(self) -> None:
        """Kill the process, and restore the files that its last run changed."""
        self._process.kill()
        self._process.wait()
        for pipe in (self._process.stdin, self._process.stdout):
            with contextlib.suppress(OSError):
                pipe.close()
        self.journal.restore_paths()
        shutil.rmtree(self.journal.directory, ignore_errors=True)


_lock = threading.Lock()  # guards the two collections below
_workers: list[_Worker] = []  # the children of this process
_closed_pools: set[_PoolConfig] = set()


def _kill_workers(workers: Iterable[_Worker]) -> None:
    with defer_signals(), contextlib.ExitStack() as stack:  # the stack continues after a failed restore
        for worker in list(workers):
            if worker in _workers:
                _workers.remove(worker)
                stack.callback(worker.kill_process)


def _dispatch_job[Tag](pool_config: _PoolConfig, tag: Tag, job: Job) -> tuple[Tag, JobResult]:
    """Run `job` on an idle worker, or on a new one. This is the joblib task."""
    with _lock:
        if pool_config in _closed_pools:
            return tag, JobResult(error="The comparison was stopped.")
        # On a cluster node, close() does not reach the workers of earlier pools.
        _kill_workers(worker for worker in _workers if worker.is_idle and worker.pool_config != pool_config)
        worker = next((worker for worker in _workers if worker.is_idle), None)
        if worker is None:
            worker = _Worker(pool_config)
            _workers.append(worker)
        worker.is_idle = False
    result = worker.run_job(job)
    with _lock:
        worker.is_idle = True
        if result.needs_worker_restart:
            _kill_workers([worker])
        elif job.is_exclusive:
            worker.journal.restore_paths()
    return tag, result


def get_worker_count(extra_bytes: int = 0) -> int:
    """Return the CPU count, limited by the available memory. Each worker needs WORKER_MEMORY_BYTES + `extra_bytes`."""
    capacity = psutil.virtual_memory().available // (WORKER_MEMORY_BYTES + extra_bytes)
    return max(1, min(joblib.cpu_count(), capacity))


class WorkerPool:
    """Runs up to `worker_count` jobs at a time. Workers start on demand and are reused until close()."""

    def __init__(self, lab_root: Path, worker_count: int) -> None:
        import_path = (str(lab_root), *map(os.path.abspath, sys.path), str(PACKAGE_DIRECTORY.parent))
        self.worker_count = worker_count
        self._pool_config = _PoolConfig(uuid.uuid4().hex, os.getcwd(), import_path)

    def run_jobs[Tag](self, jobs: Iterable[tuple[Tag, Job]]) -> Generator[tuple[Tag, JobResult]]:
        """Yield (tag, result) for each (tag, job), in order of completion."""
        parallel = joblib.Parallel(self.worker_count, prefer="threads", return_as="generator_unordered", batch_size=1)
        yield from parallel(joblib.delayed(_dispatch_job)(self._pool_config, tag, job) for tag, job in jobs)

    def run_job(self, job: Job) -> JobResult:
        """Run `job` on a local worker, and return its result."""
        return _dispatch_job(self._pool_config, None, job)[1]

    def close(self) -> None:
        """Kill the pool's workers, and cancel its queued jobs."""
        with _lock:
            _closed_pools.add(self._pool_config)
            _kill_workers(worker for worker in _workers if worker.pool_config == self._pool_config)
