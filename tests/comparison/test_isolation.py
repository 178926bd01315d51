"""A comparison's runs do not affect each other, or the user's files, through files or process state."""

import os
import sys
import time
import types

import pandas as pd
import pytest
import torch
from support import (
    INTERRUPTIBLE_OPTIONS,
    insert_after_training,
    insert_top_level_code,
    interrupt_process,
    make_model,
    needs_numba,
)

from polelab import Plant, load_run
from polelab.comparison import pool
from polelab.comparison.file_journal import FileJournal
from polelab.comparison.isolation import LibrarySnapshot
from polelab.errors import LabError
from polelab.evaluation.metrics import compute_episode_metrics
from polelab.runs.reader import SavedRun

PID_SCRIPT = "examples/pid.py"
METRIC_COLUMNS = ["score", "rms_theta_deg", "final_abs_x_m", "switches_per_s"]
# Each line works only once per process, or gives another OFFSET when it is repeated.
START_STATE_SOURCE = """
import io, os, sys
if os.name != "posix":  # Windows does not keep the initial environment, so polelab copies it when imported
    import polelab
sys.stdout = io.TextIOWrapper(sys.stdout.buffer, encoding="utf-8")
sys.stderr = open(sys.stderr.fileno(), "w", encoding="utf-8")
OFFSET = float(sys.argv.pop()) + float(os.environ.pop("LAB_OFFSET"))
os.chdir("data")
OFFSET += float(open("offset.txt").read())
"""
FILE_ACCESS_SOURCE = """
import torch
torch.set_num_interop_threads(torch.get_num_interop_threads())
print("a", file=sys.stderr), print("b")
with open("offset.txt", "a") as file:
    file.write("0")
os.mkdir("output")
torch.save(KD, "output/gain.pt")
OFFSET += float(open("offset.txt").read()) + torch.load("output/gain.pt")
"""


def insert_pid_code(lab, code):
    """Insert `code` before the gains of the PID script, below its compare() call."""
    return lab.edit_script(("\nKP = ", f"\n{code}\nKP = "), script=PID_SCRIPT)


def read_tree(directory):
    """Return the content of each file under `directory`, and None for each subdirectory."""
    return {path: path.read_bytes() if path.is_file() else None for path in directory.rglob("*")}


def test_row_equals_standalone_run_with_files_directory_and_arguments(lab):
    data_directory = lab.root / "data"
    data_directory.mkdir()
    (data_directory / "offset.txt").write_text("2")
    original_tree = read_tree(data_directory)
    lab.edit_script(
        ("import sys\n", START_STATE_SOURCE),
        ("\nrun = Run(", f"\n{FILE_ACCESS_SOURCE}\nrun = Run("),
        ("KP * (", "(KP + OFFSET) * ("),
        ("seeds=1", "seeds=1, workers=1"),
        {"COMPARE": {"KD": [10, 20]}},
        script=PID_SCRIPT,
    )
    process = lab.run_python(PID_SCRIPT, "7", env={"LAB_OFFSET": "11"})
    assert process.returncode == 0, process.stderr
    assert "The script writes offset.txt, so one run executes at a time" in process.stdout
    assert read_tree(data_directory) == original_tree
    row = pd.read_csv(lab.get_newest_run() / "runs.csv").iloc[1]
    assert SavedRun(lab.get_newest_run()).settings["arguments"] == ["7"]

    exit_after_test = "run.test_and_report()", "run.test(); os._exit(0)"
    lab.edit_script({"COMPARE": {}, "KD": 20}, exit_after_test, script=PID_SCRIPT)
    process = lab.run_python(PID_SCRIPT, "7", env={"LAB_OFFSET": "11"})
    assert process.returncode == 0, process.stderr
    summary = load_run(lab.get_newest_run()).summary
    assert [summary[name] for name in METRIC_COLUMNS] == row[METRIC_COLUMNS].tolist()


@pytest.mark.parametrize(
    "statement",
    [
        "kept.write_text('new')",
        "kept.unlink()",
        "kept.rename(data / 'renamed.txt')",
        "(data / 'new.txt').touch(); os.replace(data / 'new.txt', kept)",
        "(data / 'a' / 'b').mkdir(parents=True); (data / 'a' / 'b' / 'c').touch()",
        "kept.write_text('new'); shutil.rmtree(data)",
        "shutil.copy(__file__, kept)",
        "torch.save(1, kept); torch.save(1, str(data / 'new.pt'))",
        "numpy.save(data / 'new', 1); numpy.ones(1).tofile(kept)",
        "sqlite3.connect(data / 'new.db').execute('create table runs (seed)')",
        "logging.basicConfig(filename=kept); logging.error('new'); assert 'new' in kept.read_text()",
        "file = open(kept, 'a'); file.write('never closed')",
        "try: kept.write_text('new')\nexcept: pass\nassert kept.read_text() == 'new'",
    ],
)
def test_each_run_sees_only_the_original_files(lab, statement):
    data_directory = lab.root / "data"
    data_directory.mkdir()
    (data_directory / "kept.txt").write_text("original")
    original_tree = read_tree(data_directory)
    code = (
        "import logging, numpy, os, shutil, sqlite3, torch\ndata = LAB / 'data'\nkept = data / 'kept.txt'\n"
        f"assert os.listdir(data) == ['kept.txt'] and kept.read_text() == 'original'\n{statement}"
    )
    result = insert_pid_code(lab, code).compare({"KD": [10, 20]}, 1, PID_SCRIPT, report=False)
    assert result.runs["status"].tolist() == ["ok", "ok"]
    assert read_tree(data_directory) == original_tree


@needs_numba
def test_runs_that_share_a_model_file_do_not_overlap(lab, dedicated_workers):
    (lab.root / "shared.zip").write_text("an earlier model")
    lab.edit_script({"TOTAL_STEPS": 1_400, "TEST.steps": 60})
    grid = {"gamma": [0.5, 0.99]}
    code = "model.save(LAB / 'shared'); time.sleep(0.2); model.set_parameters(LAB / 'shared')"
    lab.edit_script(insert_top_level_code("import time\nRELOAD = False"), insert_after_training(f"if RELOAD: {code}"))
    lab.edit_script(("test_log = run.test()", "run.save(model)\ntest_log = run.test()"))
    runs = lab.compare({"RELOAD": [True, False], **grid}, 1, workers=2, report=False).runs
    assert runs["fingerprint"].nunique() == 2
    assert runs["fingerprint"][:2].tolist() == runs["fingerprint"][2:].tolist()
    assert (lab.root / "shared.zip").read_text() == "an earlier model"


@needs_numba
def test_private_writes_keep_runs_parallel_and_workers_alive(lab, capsys, monkeypatch):
    results = []
    original_run_job = pool._Worker.run_job

    def record_job(worker, job):
        results.append(original_run_job(worker, job))
        return results[-1]

    monkeypatch.setattr(pool._Worker, "run_job", record_job)
    code = (
        "import os, tempfile, torch; torch.save(1, run.folder / 'a.pt'); open(os.devnull, 'w').close()\n"
        "with tempfile.TemporaryDirectory() as directory: model.save(f'{directory}/model')"
    )
    lab.edit_script({"TOTAL_STEPS": 1_100, "TEST.steps": 20}, insert_after_training(code))
    cases = {"fast": {}, "sb3": {"FAST": False}, "ppo": {"script": "examples/ppo.py", "TOTAL_STEPS": 64}}
    runs = lab.compare({"case": cases}, 1).runs
    assert set(runs["status"]) == {"ok"}
    assert "one run executes at a time" not in capsys.readouterr().out
    assert not any(result.blocked_operation or result.needs_worker_restart for result in results)


@pytest.mark.parametrize("stop_method", ["ctrl-c", "kill"])
def test_overwritten_file_is_restored_after_stop(lab, stop_method):
    path = lab.root / "model.pt"
    path.write_text("original")
    code = "import os, time; (LAB / 'model.pt').write_text(f'parent {os.getppid()}'); time.sleep(600)"
    insert_pid_code(lab, code).edit_script({"COMPARE": {"KD": [10]}}, script=PID_SCRIPT)
    with lab.start_python(PID_SCRIPT, **INTERRUPTIBLE_OPTIONS) as process:
        while process.poll() is None and not path.read_text().startswith("parent"):
            time.sleep(0.02)
        if stop_method == "ctrl-c":
            interrupt_process(process)
        else:
            os.kill(int(path.read_text().split()[1]) if os.name == "nt" else process.pid, 9)
        assert "Traceback" not in process.communicate(timeout=60)[1]
        assert process.returncode
    deadline = time.monotonic() + (10 if stop_method == "kill" else 0)  # then the orphaned worker restores it
    while path.read_text() != "original" and time.monotonic() < deadline:
        time.sleep(0.02)
    assert path.read_text() == "original"


def test_failed_restore_keeps_backup_and_names_it(tmp_path):
    path = tmp_path / "data" / "model.pt"
    path.parent.mkdir()
    path.write_text("original")
    journal = FileJournal(tmp_path)
    journal.record_path(path)
    path.unlink()
    path.parent.rmdir()
    with pytest.raises(LabError, match=r"Copy .*\.backup over it") as error:
        journal.restore_paths()
    assert error.value.code == "restore_failed"
    path.parent.mkdir()
    journal.restore_paths()
    assert path.read_text() == "original"


@pytest.mark.parametrize(
    "owner, name, value",
    [
        (torch.optim, "Adam", torch.optim.SGD),
        (torch, "relu", torch.tanh),
        (torch.optim.Adam.__init__, "__defaults__", ()),
        (compute_episode_metrics, "__defaults__", (7,)),
        (Plant.__init__, "__defaults__", ()),
        (torch.optim.Adam.__init__, "__kwdefaults__", {}),
    ],
)
def test_library_snapshot_detects_patch(monkeypatch, owner, name, value):
    make_model()
    snapshot = LibrarySnapshot()
    torch.optim.Adamax([torch.zeros(1)])  # torch wraps `step` now
    assert not snapshot.has_changed()
    monkeypatch.setattr(owner, name, value)
    assert snapshot.has_changed()


def test_worker_is_replaced_after_irreversible_change(lab):
    code = (
        "import torch\nassert torch.optim.Adam is not torch.optim.SGD and torch.nn.ELU.__init__.__defaults__[0] == 1\n"
        "PATCH = False\nif PATCH:\n"
        "    torch.optim.Adam = torch.optim.SGD\n    torch.nn.ELU.__init__.__defaults__ = (2.0, False)\n"
        "    torch.set_num_interop_threads(torch.get_num_interop_threads() + 1)"
    )
    lab.edit_script(("run.test_and", f"{code}\nrun.test_and"), script=PID_SCRIPT)
    runs = lab.compare({"PATCH": [True, False]}, 1, PID_SCRIPT, report=False).runs
    assert runs["status"].tolist() == ["ok", "ok"]


def test_library_snapshot_ignores_resolved_lazy_import(monkeypatch):
    module = types.ModuleType("polelab.lazy_example")
    exec("lazy import json\nlazy from json import dumps\ndef resolve(): return json, dumps", vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    snapshot = LibrarySnapshot()
    module.resolve()
    assert not snapshot.has_changed()
    module.dumps = str
    assert snapshot.has_changed()


def test_library_snapshot_detects_changed_constant(monkeypatch):
    snapshot = LibrarySnapshot()
    assert not snapshot.has_changed()
    monkeypatch.setattr("polelab.evaluation.metrics.SETTLED_DEG", 0.01)
    assert snapshot.has_changed()
