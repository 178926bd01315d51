"""The swing-up task: its example script and its metrics."""

import numpy as np
import pytest
from support import assert_log_matches_gymnasium, needs_numba

from polelab import Plant, TestPlan, load_run
from polelab.display.trajectories import Trace, plot_time_series
from polelab.evaluation.metrics import summarize_episodes
from polelab.evaluation.rollout import Episode, EpisodeEnd
from polelab.grading.grader import GradingConfig, grade_submissions
from polelab.lab.watch import watch_run


@needs_numba
def test_swing_up_example_scores_upright_steps(lab):
    lab.run_in_process("examples/swing_up.py")
    run = load_run(lab.get_newest_run())
    assert_log_matches_gymnasium(run.test)
    assert run.test["theta"][0] == np.pi

    is_upright = np.degrees(run.test["theta"]).abs() <= 12
    assert run.summary["score"] == is_upright[1:].sum()
    assert run.summary["score"] > 100
    if run.summary["solved"]:  # true for nearly every seed and platform
        assert run.summary["swing_up_time_s"] == pytest.approx(run.test["t"][~is_upright].max() + 0.02)

    grades = grade_submissions([run.folder], GradingConfig(TestPlan(episodes=1), own_plant=True))
    assert grades["score"][0] == run.summary["score"]

    plotted_theta_deg = plot_time_series([Trace(run.test, *run.conditions)]).axes[0].lines[0].get_ydata()
    assert np.nanmax(np.abs(np.diff(plotted_theta_deg))) < 30  # no line across the wrap at 180 degrees

    watch_run(run, lab.root / "swing.gif", 1)
    assert (lab.root / "swing.gif").exists()


@pytest.mark.parametrize(
    "upright_steps, expected_time_s, expected_solved",
    [(slice(100, 501), 2, True), (slice(300, 501), 6, False), (slice(50, 490), None, False)],
)
def test_swing_up_is_solved_if_upright_from_five_seconds_to_end(upright_steps, expected_time_s, expected_solved):
    states = np.full((501, 4), 3.0)
    states[upright_steps, 2] = 0.2
    config = TestPlan().build_config(Plant(theta_limit_deg=None, x_limit_m=50))
    episode = Episode(config, states, actions=np.zeros(500), forces=np.zeros(500), end=EpisodeEnd.TIME, score=0)
    summary = summarize_episodes([episode])
    assert summary.swing_up_time_s == expected_time_s
    assert summary.solved == expected_solved
