"""Test that a comparison ranks the step metrics, RMS force and user metrics like its other metrics."""

import json

import numpy as np
import pandas as pd
import pytest
from comparison.test_figure import get_tick_labels, plot_table
from comparison.test_statistics import compute_statistics, get_significant_pairs, get_verdict_text, make_runs

from polelab.comparison.job import RUN_COLUMNS
from polelab.comparison.metrics import METRICS, RESERVED_NAMES, STEP_METRICS, get_user_metric
from polelab.display import comparison_tables

SOLVED = np.full((2, 10), 500)
SPREAD = np.linspace(0, 1, 10)
ENERGY = get_user_metric("energy_j")
IMPORT_STEP = "from polelab import Disturbance,", "from polelab import StepReference, Disturbance,"
ADD_METRICS = (
    "run.test_and_report()",
    'run.test_and_report(metrics={"min_x": lambda rows: rows["x"].min(), "seed": lambda rows: 7})',
)


def get_median_cells(table, column_name, **spec_fields):
    header, *rows = comparison_tables.build_median_table(compute_statistics(table, **spec_fields).variants)
    return [row[header.index(column_name)] for row in rows]


def test_rms_force_is_ranked_only_if_it_varies_among_solved_runs():
    assert compute_statistics(make_runs(SOLVED)).metrics == METRICS
    assert compute_statistics(make_runs([[500, 9], [500, 500]], rms_force_n=[[10, 8], [10, 10]])).metrics == METRICS
    table = make_runs(SOLVED, rms_force_n=[[10], [5]])
    assert get_significant_pairs(table) == {("rms_force_n", "B", "A")}
    assert "RMS force: #2 (B) is best, with 5.00 N; it is ahead of #1." in get_verdict_text(table)


def test_negative_user_metric_keeps_its_sign_in_table_verdict_and_figure():
    table = make_runs(SOLVED, energy_j=[SPREAD + 1, SPREAD - 4])
    spec_fields = {"optional_metrics": [(ENERGY,)] * 2}
    assert get_median_cells(table, "energy_j", **spec_fields) == ["1.556", "-3.444"]
    assert "energy_j: #2 (B) is best, with -3.444; it is ahead of #1." in get_verdict_text(table, **spec_fields)
    summary = comparison_tables.build_summary_frame(compute_statistics(table, **spec_fields))
    assert summary["energy_j"].tolist() == pytest.approx([14 / 9, -31 / 9])
    axes = plot_table(table, **spec_fields).axes[len(METRICS)]
    assert axes.get_title("left") == "energy_j"
    assert axes.get_ylim()[0] < -4 < 2 < axes.get_ylim()[1]
    assert min(get_tick_labels(axes.yaxis).values()) < 0


def test_failed_run_is_worst_in_user_metric():
    table = make_runs([[20] * 10, [500] * 10], energy_j=[SPREAD, SPREAD + 50])
    spec_fields = {"optional_metrics": [(ENERGY,)] * 2}
    assert get_median_cells(table, "energy_j", **spec_fields) == ["failed", "50.56"]
    assert ("energy_j", "B", "A") in get_significant_pairs(table, **spec_fields)


def test_response_that_never_arrives_has_no_number():
    table = make_runs(SOLVED, **{metric.column: [SPREAD * np.nan, SPREAD] for metric in STEP_METRICS})
    spec_fields = {"optional_metrics": [STEP_METRICS] * 2}
    assert get_median_cells(table, "rise time", **spec_fields) == ["never", "0.56 s"]
    assert get_significant_pairs(table, **spec_fields) == {(metric.column, "B", "A") for metric in STEP_METRICS}


def test_variant_without_metric_is_not_ranked_in_it():
    table = make_runs(np.full((3, 10), 500), energy_j=[SPREAD * np.nan, SPREAD + 2, SPREAD])
    spec_fields = {"optional_metrics": [(), (ENERGY,), (ENERGY,)]}
    assert get_median_cells(table, "energy_j", **spec_fields) == ["-", "2.556", "0.5556"]
    assert get_significant_pairs(table, **spec_fields) == {("energy_j", "C", "B")}
    assert "energy_j, among #2 and #3: #3 (C) is best" in get_verdict_text(table, **spec_fields)


def test_user_metric_cannot_replace_built_in_column():
    statistics = compute_statistics(make_runs(SOLVED))
    summary = comparison_tables.build_summary_frame(statistics)
    assert {*RUN_COLUMNS, *summary, *statistics.variants[0].runs} <= RESERVED_NAMES
    assert get_user_metric("drift").name == "drift_user"


def test_comparison_reports_step_metrics_and_user_metrics_of_its_runs(lab, capsys):
    edits = {"TEST": "TestPlan(episodes=2, reference=StepReference())", "PLANT": "Plant(force_levels=101)"}
    lab.edit_script(IMPORT_STEP, edits, ADD_METRICS, script="examples/lqr.py")
    result = lab.compare({"Q": [[0.001, 1, 1, 1], [100, 1, 1, 1]]}, seeds=1, script="examples/lqr.py")
    runs = pd.read_csv(result.folder / "runs.csv")
    (run_directory,) = result.folder.glob("2-*")
    summary = json.loads((run_directory / "summary.json").read_text())
    for metric in STEP_METRICS:
        assert runs[metric.column][1] == pytest.approx(summary[metric.column])
    test_log = pd.read_csv(run_directory / "test.csv")
    assert runs["min_x"][1] == pytest.approx(test_log.groupby("episode")["x"].min().mean())
    assert runs[["seed", "seed_user"]].to_numpy().tolist() == [[0, 7], [0, 7]]
    assert np.isnan(runs["rise_time_s"][0])
    assert set(pd.read_csv(result.folder / "episodes.csv")["seed"]) == {0}
    for text in (capsys.readouterr().out, (result.folder / "report.html").read_text()):
        assert all(name in text for name in ("rise time", "x settling time", "RMS force", "min_x"))
    assert "x settling time" in result.verdict
