"""The LQR that stress tests compare with."""

import numpy as np
import pytest

from polelab import Plant, TestPlan
from polelab.agents.lqr import design, design_baseline
from polelab.evaluation.metrics import summarize_episodes
from polelab.evaluation.rollout import run_rollouts


@pytest.mark.parametrize("force_n", [10, 30])
@pytest.mark.parametrize("force_levels", [3, 4, 5, 7, 11, 21, 100, 101])
def test_baseline_balances_with_any_force_levels(force_levels, force_n):
    plant = Plant(force_levels=force_levels, force_n=force_n)
    episodes = list(run_rollouts(design_baseline(plant), TestPlan(steps=3_000).build_config(plant), 5))
    summary = summarize_episodes(episodes)
    assert summary.solved
    assert summary.rms_theta_deg < 1.5


def test_baseline_with_three_levels_uses_zero_force_only_near_equilibrium():
    plant = Plant(force_levels=3)
    newtons_per_rad = -design(plant).K[2]
    states = np.outer([-0.2, -0.05, 0.05, 0.2], [0, 0, 1 / newtons_per_rad, 0])  # by their value of u
    assert [design_baseline(plant).act(state) for state in states] == [0, 1, 1, 2]


def test_baseline_with_two_levels_is_plain_lqr():
    assert design_baseline(Plant()).digest == design(Plant()).policy().digest
