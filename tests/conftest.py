"""Shared fixtures. Helpers that tests call directly are in support.py.

Each fixture imports its dependencies itself, so that pytest-xdist's controller process starts without torch.
"""

import copy
import gc
import os
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest

os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # otherwise each subprocess recompiles the libraries


class CompletedRun(NamedTuple):
    """The output of a script that ran in a subprocess."""

    directory: Path
    stdout: str


@pytest.fixture(scope="session", autouse=True)
def configure_process():
    """Limit torch to one thread, and exclude its objects from garbage collection, which is slow with them."""
    import torch

    torch.set_num_threads(1)
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def shared_worker():
    """Make all comparisons in this process share one worker, whose startup takes longer than their runs.

    Comparisons in a subprocess, and in tests that request `dedicated_workers`, start their workers normally.
    Yields the original WorkerPool class.
    """
    from support import ROOT

    from polelab.comparison import pool

    original_class = pool.WorkerPool
    shared_pool = original_class(ROOT, 1)

    def copy_shared_pool(lab_root, worker_count):
        pool_copy = copy.copy(shared_pool)
        pool_copy.worker_count = worker_count
        pool_copy.close = lambda: None
        return pool_copy

    with mock.patch.object(pool, "WorkerPool", copy_shared_pool):
        yield original_class
    shared_pool.close()


@pytest.fixture
def dedicated_workers(shared_worker, monkeypatch):
    """Restore the original WorkerPool for one test."""
    monkeypatch.setattr("polelab.comparison.pool.WorkerPool", shared_worker)


@pytest.fixture
def lab(tmp_path, monkeypatch):
    """Return a temporary LabCopy in which to edit and run the real scripts."""
    from support import LabCopy

    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")  # the other cores run other tests
    return LabCopy(tmp_path / "lab")


@pytest.fixture(scope="session")
def default_run(tmp_path_factory):
    """Run the unedited Pole_cart.py once, in a subprocess, and return its CompletedRun."""
    from support import LabCopy

    lab = LabCopy(tmp_path_factory.mktemp("default") / "lab")
    process = lab.run_python("Pole_cart.py")
    assert process.returncode == 0, process.stderr
    return CompletedRun(lab.get_newest_run(), process.stdout)
