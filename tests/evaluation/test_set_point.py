"""`target_x_m`: a set-point for the cart position."""

import pytest
from support import REWARD_LINE, needs_numba, run_episode

from polelab import Plant, TestPlan, load_run
from polelab.agents.lqr import design


@needs_numba
def test_position_metrics_are_relative_to_set_point(lab):
    lab.edit_script((REWARD_LINE, "return 1 / (1 + 2 * abs(x - 1.0))"), {"target_x_m": 1.0, "TEST.model": '"best"'})
    lab.run_in_process()
    run = load_run(lab.get_newest_run())
    final_x_m = run.test.groupby("episode")["x"].last()
    assert run.summary["final_abs_x_m"] == pytest.approx((final_x_m - 1).abs().mean())
    assert run.summary["final_abs_x_m"] < 0.4
    assert "drifts" not in str(run.summary["diagnoses"])


def test_lqr_converges_to_set_point():
    plant = Plant(force_levels=101)
    config = TestPlan(steps=2_000, target_x_m=1).build_config(plant)
    episode = run_episode(design(plant).policy(1.0), config)
    assert abs(episode.x_error[-1]) < 0.05
