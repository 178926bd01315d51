"""Output files that another program has locked, as Excel, OneDrive and antivirus software do on Windows."""

import collections
import contextlib
import os
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest
from stable_baselines3 import DQN
from support import SHORT_RUN_EDITS

from polelab import file_io, load_run
from polelab.comparison.store import ResultStore


@pytest.fixture(autouse=True)
def shorten_retry_delays(monkeypatch):
    monkeypatch.setattr(file_io, "RETRY_DELAYS_S", (0.001, 0.001))


@contextlib.contextmanager
def lock_against_writes(locked_path):
    """Make `locked_path` read-only, as Excel does. The lock is real on Windows and mocked on other platforms."""
    if os.name == "nt":
        import _winapi

        file_share_read = 1
        access = _winapi.GENERIC_READ | _winapi.GENERIC_WRITE
        handle = _winapi.CreateFile(str(locked_path), access, file_share_read, 0, _winapi.OPEN_EXISTING, 0, 0)
        try:
            yield
        finally:
            _winapi.CloseHandle(handle)
        return

    original_replace = os.replace
    original_open = Path.open

    def raise_if_locked(path):
        if Path(path) == locked_path:
            raise PermissionError(13, "Access is denied")

    def replace_unless_locked(source, destination):
        raise_if_locked(destination)
        original_replace(source, destination)

    def open_unless_locked(path, mode="r", *args, **kwargs):
        if "r" not in mode:
            raise_if_locked(path)
        return original_open(path, mode, *args, **kwargs)

    with mock.patch("os.replace", replace_unless_locked), mock.patch.object(Path, "open", open_unless_locked):
        yield


@pytest.mark.parametrize("file_name", ["runs.csv", "results.jsonl"])
def test_comparison_completes_with_locked_output_file(lab, capsys, monkeypatch, file_name):
    original_add_trial = ResultStore.add_trial
    is_locked = False

    def add_trial_and_lock(store, trial):  # the user opens the file after the first trial
        nonlocal is_locked
        original_add_trial(store, trial)
        if not is_locked:
            exit_stack.enter_context(lock_against_writes(store.directory / file_name))
            is_locked = True

    monkeypatch.setattr(ResultStore, "add_trial", add_trial_and_lock)
    with contextlib.ExitStack() as exit_stack:
        comparison = lab.edit_script(SHORT_RUN_EDITS).compare({"gamma": [0.5, 0.9]})
    stdout = capsys.readouterr().out
    assert is_locked
    assert comparison.verdict in stdout
    assert (comparison.folder / "report.html").exists()
    assert comparison.runs["status"].tolist() == ["ok"] * 4
    if file_name == "runs.csv":
        assert "runs.csv is open in another program, so the new one is runs-2.csv" in stdout
        assert len(pd.read_csv(comparison.folder / "runs-2.csv")) == 4


@pytest.mark.parametrize("failure_count, expects_fallback_names", [(1, False), (99, True)])
def test_run_saves_all_files_when_each_new_file_is_locked(lab, monkeypatch, failure_count, expects_fallback_names):
    original_replace = os.replace
    attempt_counts = collections.Counter()

    def replace_after_failures(source, destination):
        attempt_counts[source] += 1
        if lab.root in Path(destination).parents and attempt_counts[source] <= failure_count:
            raise PermissionError(13, "The file is being used by another process")
        original_replace(source, destination)

    monkeypatch.setattr(os, "replace", replace_after_failures)
    monkeypatch.setattr("polelab.lab.logger.CHECKPOINT_INTERVAL_S", 0)
    lab.edit_script(SHORT_RUN_EDITS).run_in_process()
    run_directory = lab.get_newest_run()
    assert DQN.load(run_directory / "model.zip").num_timesteps == 2_000
    assert len(load_run(run_directory).test) > 5
    assert (run_directory / "report.html").exists()
    assert any(run_directory.glob("*-2.*")) == expects_fallback_names
