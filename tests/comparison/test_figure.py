"""Test comparison.png on synthetic tables of runs."""

import numpy as np
import pandas as pd
import pytest
from comparison.test_statistics import compute_statistics, make_equal_variants, make_runs

from polelab.comparison.metrics import METRICS
from polelab.display import style
from polelab.display.comparison import VariantRow, plot_comparison
from polelab.display.trajectories import Trace
from polelab.plant.parameters import Plant

CURVES = [np.array([[1_000, score], [2_000, 500]]) for score in (500, 150, 490, 90)]


def plot_table(table, curves=CURVES, episode=None, **spec_fields):
    variants = compute_statistics(table, **spec_fields).variants
    return plot_comparison([VariantRow(variant, curves, episode, "seed 1, episode 2") for variant in variants])


def get_tick_labels(axis):
    return {label.get_text(): tick for label, tick in zip(axis.get_ticklabels(), axis.get_ticklocs(), strict=True)}


def test_rows_share_limits_and_each_has_axis_labels():
    labels = [f"{number} " + "\u5f88\u957f\u7684\u540d\u5b57" * 20 for number in range(9)]
    figure = plot_table(make_equal_variants(0.8, (9, 4), np.random.default_rng(0)), label=labels)
    panels = figure.axes[len(METRICS) :]
    learning_axes = panels[::3]
    assert len({axes.get_ylim() for axes in learning_axes}) == 1
    assert learning_axes[0].lines[0].get_ydata().tolist() == [150, 500]  # the upper median, as in the table
    assert all(len(axes.get_title("left")) < 40 for axes in learning_axes)
    assert [axes.get_xlabel() for axes in panels] == ["training steps", "t (s)", "t (s)"] * 9
    assert all(get_tick_labels(axes.xaxis) for axes in panels)


def test_runs_without_value_are_in_labeled_rows_above_all_numbers():
    table = make_runs([[500, 500, 500, 20]], settling_time_s=[1, 4, np.nan, 2])
    axes = plot_table(table).axes[3]
    ticks = get_tick_labels(axes.yaxis)
    heights = {line.get_marker(): line.get_ydata().tolist() for line in axes.lines}
    assert heights["o"] == [1, 4]
    assert heights["^"] == [ticks.pop("never")]
    assert heights["x"] == [ticks.pop("failed")]
    assert max(4, *ticks.values()) < heights["^"][0] < heights["x"][0] < axes.get_ylim()[1]


@pytest.mark.parametrize("evaluation_interval, expected_labels", [(5_000, ["failed"]), (0, [])])
def test_step_axis_without_values_has_no_numbers(evaluation_interval, expected_labels):
    figure = plot_table(make_runs([[20] * 4]), curves=[], evaluation_interval=[evaluation_interval])
    assert list(get_tick_labels(figure.axes[len(METRICS) - 1].yaxis)) == expected_labels
    assert not figure.axes[len(METRICS)].axison


def test_legend_explains_band_and_limit():
    log = pd.DataFrame({"episode": 1, "t": [0, 1], "theta": [0, 0], "x": [0, 2.5]})
    assert len(plot_table(make_runs([[500] * 4])).legends[0].get_texts()) == 2
    (legend,) = plot_table(make_runs([[50] * 4]), episode=Trace(log, Plant())).legends
    labels = [text.get_text() for text in legend.get_texts()]
    assert labels[1:] == ["middle half of the seeds", "limit of theta or of the track"]
    assert legend.legend_handles[2].get_color() == style.LIMIT_STYLE["color"]


@pytest.mark.parametrize("title, has_note", [("\u5956\u52b1", True), ("r\u00e9compense", False)])
def test_save_figure_reports_characters_without_font(title, has_note, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(style, "_find_cjk_font", list)
    figure, _ = style.create_figure(1, 1, 1, [], title)
    style.save_figure(figure, tmp_path / "figure.png")
    stdout = capsys.readouterr().out
    assert stdout.startswith(f'Note: figure.png shows boxes for "{title}"') if has_note else not stdout
    assert (tmp_path / "figure.png").is_file()
