"""The `list` command, and the run that other commands select by default."""

import csv
import json
import shutil
from unittest import mock

import pytest
from support import ROOT, SHORT_RUN_EDITS

from polelab import LabError, cli
from polelab.commands.list import list_runs
from polelab.runs.lookup import find_newest_run
from polelab.runs.reader import SavedRun

DATA_DIRECTORY = ROOT / "tests" / "data"


def test_list_shows_every_directory_with_newest_last(lab, tmp_path, capsys):
    logs_directory = lab.root / "logs"
    lab.edit_script(SHORT_RUN_EDITS, {"gamma": 0.9}).run_in_process()
    run_directory = lab.get_newest_run()
    shutil.copytree(DATA_DIRECTORY / "format-3" / "comparison", logs_directory / "20200102-000000-compare")
    shutil.copytree(DATA_DIRECTORY / "format-1", logs_directory / "20200101-000000")
    (shutil.copytree(run_directory, logs_directory / "20200103-000000") / "summary.json").unlink()
    (shutil.copytree(run_directory, logs_directory / "20200104-000000") / "summary.json").write_text("{")
    (shutil.copytree(run_directory, logs_directory / "20200105-000000") / "summary.json").write_text("{}")
    (logs_directory / "20200106-000000").mkdir()
    (logs_directory / "README.md").touch()
    capsys.readouterr()

    list_runs(logs_directory, tmp_path / "runs.csv")
    with (tmp_path / "runs.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [row["run"] for row in rows] == sorted(path.name for path in logs_directory.glob("2*"))
    old_row, comparison_row, untested_row, truncated_row, incomplete_row, empty_row, new_row = rows
    summary = json.loads((run_directory / "summary.json").read_text())
    assert list(new_row) == ["run", "method", "score", "solved", "edits"]
    assert float(new_row["score"]) == summary["score"]
    assert new_row["solved"] == str(summary["solved"])
    assert "gamma=0.9" in new_row["edits"]
    assert old_row["edits"] == "edits not recorded"
    assert comparison_row["solved"] == "0 of 4"
    assert "gamma" in comparison_row["edits"]
    assert untested_row["score"] == ""
    assert "summary.json" in truncated_row["edits"]
    assert "score" in incomplete_row["edits"]
    assert "settings.json" in empty_row["edits"]
    printed_rows = capsys.readouterr().out.splitlines()[1:-1]
    assert [line.split()[0] for line in printed_rows] == [row["run"] for row in rows]
    assert f"{summary['score']:.1f} of 500" in printed_rows[-1]


def test_find_newest_run_ignores_older_run_that_was_copied_later(tmp_path):
    for name in ("20200102-000000", "20200101-000000-copy"):
        shutil.copytree(DATA_DIRECTORY / "format-1", tmp_path / name, copy_function=shutil.copy)
    assert find_newest_run(tmp_path).name == "20200102-000000"


def test_load_run_rejects_settings_of_another_program(tmp_path):
    (tmp_path / "settings.json").write_text('{"theme": "dark"}')
    with pytest.raises(LabError) as error_info:
        SavedRun(tmp_path).describe_edits()
    assert error_info.value.code == "not_a_run"


def test_list_without_logs_directory_gives_hint(tmp_path, capsys):
    list_runs(tmp_path / "logs")
    assert "python Pole_cart.py" in capsys.readouterr().out


def test_list_rejects_missing_csv_directory(tmp_path):
    with pytest.raises(LabError) as error_info:
        list_runs(tmp_path, tmp_path / "missing" / "runs.csv")
    assert error_info.value.parameter == "--csv"


def test_list_command_imports_no_slow_library(lab):
    shutil.copytree(DATA_DIRECTORY / "format-3" / "run", lab.root / "logs" / "old")
    process = lab.run_python("-X", "importtime", "-m", "polelab", "list")
    assert "old" in process.stdout, process.stderr
    imported_packages = {line.rpartition("|")[2].strip().partition(".")[0] for line in process.stderr.splitlines()}
    assert "json" in imported_packages
    assert imported_packages & {"torch", "stable_baselines3", "numba", "matplotlib", "pandas"} == set()


@pytest.mark.parametrize(
    "command, target",
    [
        ("play", "polelab.commands.play.play_game"),
        ("watch", "polelab.lab.watch.watch_run"),
        ("export", "polelab.cli.export_header"),
        ("stress", "polelab.cli.stress_runs"),
    ],
)
def test_command_defaults_to_newest_run_with_policy(tmp_path, command, target):
    for name in ("network", "pid"):
        shutil.copytree(DATA_DIRECTORY / "format-3" / "run", tmp_path / "logs" / name, copy_function=shutil.copyfile)
    (tmp_path / "logs" / "pid" / "policy.npz").unlink()
    options = cli.build_parser().parse_args([command])
    with mock.patch(target) as command_function:
        options.handler(options, tmp_path)
    selected = command_function.call_args.args[0]
    assert (selected[0] if command == "stress" else selected).name == "network"


def test_play_has_no_opponent_if_no_run_has_policy(tmp_path):
    options = cli.build_parser().parse_args(["play"])
    with mock.patch("polelab.commands.play.play_game") as play_game:
        options.handler(options, tmp_path)
    play_game.assert_called_once_with(None, tmp_path / "logs")
