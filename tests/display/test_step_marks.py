"""The reference and the step metrics in the figure of x."""

import numpy as np
import pytest
from support import run_episode

from polelab import Controller, Plant, SineReference, StepReference, TestPlan
from polelab.agents.lqr import design
from polelab.display.trajectories import Trace, plot_time_series
from polelab.evaluation.metrics import build_test_log, summarize_episodes

PLANT = Plant(force_levels=101)
STEP_PLAN = TestPlan(reference=StepReference(x_m=-0.5))


def run_lqr_episode(test_plan):
    return run_episode(design(PLANT, Q=[100, 1, 1, 1]).policy(), test_plan.build_config(PLANT))


def plot_x(test_log, test_plan):
    return plot_time_series([Trace(test_log, PLANT, test_plan)], ["x"]).axes[0]


def test_marks_show_metrics_of_summary():
    episode = run_lqr_episode(STEP_PLAN)
    summary = summarize_episodes([episode])
    lines = {line.get_label(): line for line in plot_x(build_test_log([episode]), STEP_PLAN).lines}
    assert np.ptp(lines[f"rise time {summary.rise_time_s:.2f} s"].get_xdata()) == pytest.approx(summary.rise_time_s)
    assert lines[f"overshoot {summary.overshoot_percent:.1f}%"].get_ydata() == [episode.states[100:, 0].min()]
    assert lines[f"undershoot {summary.undershoot_percent:.1f}%"].get_ydata() == [episode.states[100:, 0].max()]
    settling_mark = lines[f"settling time {summary.x_settling_time_s:.2f} s"]
    assert settling_mark.get_xdata() == pytest.approx([2 + summary.x_settling_time_s])


def test_failed_episode_has_no_step_metrics():
    episode = run_episode(Controller(lambda *state: 10).bind_plant(PLANT), STEP_PLAN.build_config(PLANT))
    legend = plot_x(build_test_log([episode]), STEP_PLAN).get_legend()
    assert legend.get_title().get_text().endswith("none, because the pole fell")


@pytest.mark.parametrize("condition", ["t < 5", "t > 3"])
def test_partial_response_has_no_marks(condition):
    test_log = build_test_log([run_lqr_episode(STEP_PLAN)]).query(condition)
    assert plot_x(test_log, STEP_PLAN).get_legend() is None


def test_reference_is_drawn_without_run_settings():
    test_log = build_test_log([run_lqr_episode(TestPlan(reference=SineReference()))])
    _, reference_line = plot_time_series([Trace(test_log)], ["x"]).axes[0].lines
    np.testing.assert_allclose(reference_line.get_ydata(), 0.3 * np.sin(0.4 * np.pi * test_log["t"]), atol=1e-12)
