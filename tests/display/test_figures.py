"""Tests of the figures, by reading the data back from their axes."""

import numpy as np
import pandas as pd
import pytest

from polelab import Disturbance, Plant, StartAt, TestPlan
from polelab.agents.policy import NetworkPolicy
from polelab.display.learning import plot_policy_map
from polelab.display.trajectories import Trace, overlay_traces, plot_time_series, split_episodes
from polelab.evaluation.metrics import build_test_log, summarize_episodes
from polelab.evaluation.rollout import run_rollouts

GAINS = np.array([1, 2, 60, 8])


def make_linear_policy(gains):
    return NetworkPolicy("lqr", [np.array([-gains, gains])], [np.zeros(2)], "ReLU")


def run_test_plan(**options):
    """Return the traces and the summary of a stabilizing policy under TestPlan(**options)."""
    test_plan = TestPlan(**options)
    episodes = list(run_rollouts(make_linear_policy(GAINS), test_plan.build_config(Plant()), test_plan.episodes))
    return split_episodes(Trace(build_test_log(episodes), Plant(), test_plan)), summarize_episodes(episodes)


def get_titles(figure):
    return [axes.get_title("left") for axes in figure.axes]


def get_limit_lines(axes):
    return [line.get_ydata()[0] for line in axes.lines if line.get_linestyle() == "--"]


def test_plot_time_series_scales_to_degrees_and_highlights_one_episode():
    (highlighted, background), summary = run_test_plan()
    figure = plot_time_series([highlighted, background])
    axes = figure.axes[0]
    expected_points = [highlighted.log["t"], np.degrees(highlighted.log["theta"])]
    np.testing.assert_allclose(axes.lines[0].get_xydata().T, expected_points)
    assert get_limit_lines(axes) == []
    assert max(map(abs, axes.get_ylim())) < 1.2 * summary.peak_theta_deg
    assert axes.lines[0].get_alpha() > 2 * axes.lines[1].get_alpha()
    assert background.log["episode"].nunique() == 4
    assert get_titles(figure)[-1].startswith("Steady state")


def test_plot_time_series_shows_limit_and_fall_for_terminated_episode():
    traces, summary = run_test_plan(disturbance=Disturbance(push_n=60), starts=StartAt())
    figure = plot_time_series(traces)
    assert summary.ends == {"angle": 5}
    assert get_limit_lines(figure.axes[0]) == [-12]
    assert get_titles(figure)[-2:] == ["Push: no recovery", "The fall: last 1 s"]
    assert [trace.label for trace in traces] == ["all 5 episodes, which are identical"]


def test_plot_time_series_marks_push_with_recovery_time():
    disturbance = Disturbance(push_n=8, push_at_s=5)
    (trace,), summary = run_test_plan(episodes=1, starts=StartAt(theta_deg=8), disturbance=disturbance)
    unsettled_times = trace.log["t"][np.degrees(trace.log["theta"]).abs() > 1]
    assert summary.settling_time_s == pytest.approx(unsettled_times[unsettled_times < 5].max() + 0.02)
    assert summary.recovery_time_s == pytest.approx(unsettled_times.max() + 0.02 - 5)
    assert unsettled_times.max() > 5
    overview_axes, _, push_axes, _ = plot_time_series([trace]).axes
    assert push_axes.get_title("left") == f"Push: recovery in {summary.recovery_time_s:.2f} s"
    assert push_axes.get_xlim() == (4.75, 7)
    assert len(overview_axes.patches) == 1


@pytest.mark.parametrize("is_binary", [True, False])
def test_plot_time_series_labels_only_binary_actions_left_and_right(is_binary):
    (trace, _), _ = run_test_plan()
    log = trace.log if is_binary else trace.log.assign(action=trace.log["theta"] * 40)
    axes = plot_time_series([trace._replace(log=log)], ["action"]).axes[0]
    assert ("left" in [label.get_text() for label in axes.get_yticklabels()]) == is_binary


def test_overlay_traces_selects_same_single_episode_of_each_log():
    config = TestPlan().build_config(Plant())
    logs = [build_test_log(list(run_rollouts(make_linear_policy(gains), config, 5))) for gains in (GAINS, GAINS**3)]
    logs[0].loc[logs[0]["episode"] == 2, "theta"] *= 50  # this log alone would highlight episode 2
    traces = overlay_traces([Trace(log, label="run") for log in logs])
    (episode_number,) = {number for trace in traces for number in trace.log["episode"]}
    assert [trace.label for trace in traces] == [f"run, episode {episode_number}"] * 2


def test_plot_time_series_preserves_peaks_of_long_log():
    theta = np.zeros(200_000)
    theta[[77_777, 123_456]] = np.radians([9, -7])
    log = pd.DataFrame({"episode": 1, "t": np.arange(len(theta)) * 0.02, "theta": theta})
    (envelope,) = plot_time_series([Trace(log)]).axes[0].collections
    vertices = envelope.get_paths()[0].vertices
    assert len(vertices) < 5_000
    assert (vertices[:, 1].min(), vertices[:, 1].max()) == pytest.approx((-7, 9))


def test_plot_policy_map_shows_argmax_q_and_max_q():
    gains = np.array([0, 0, 1, 0.3])
    policy = NetworkPolicy("dqn", [np.array([-gains, gains])], [np.full(2, 5)], "ReLU")
    traces, _ = run_test_plan()
    figure = plot_policy_map(policy, traces[0].log, Plant(), 0)
    force_image, value_image = (axes.images[0] for axes in figure.axes if axes.images)
    left, right, bottom, top = np.radians(force_image.get_extent())
    theta, theta_dot = np.meshgrid(np.linspace(left, right, 121), np.linspace(bottom, top, 121))
    assert (force_image.get_array() == 10 * np.sign(theta + 0.3 * theta_dot)).mean() > 0.99
    np.testing.assert_allclose(value_image.get_array(), 5 + np.abs(theta + 0.3 * theta_dot), atol=1e-5)
