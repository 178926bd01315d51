"""Stress tests of every controller. The networks use seeds that no hyperparameter was tuned on."""

import sys
from typing import Any

import joblib
import numpy as np
from harness import ROOT, load_script_variables, print_row

from polelab import Controller, Plant, plus_one
from polelab.agents.lqr import design
from polelab.agents.policy import Policy
from polelab.evaluation.evaluator import SimulatorEvaluator
from polelab.evaluation.metrics import summarize_episodes
from polelab.evaluation.plan import HOLD_STEPS, TestPlan
from polelab.evaluation.rollout import run_rollouts
from polelab.evaluation.stress import run_stress_test
from polelab.sb3.policy_export import export_policy

SEEDS = range(2_000, 2_020)
COLUMNS = "holds push noise delay shortest longest heaviest region ripple".split()


def compute_stress_metrics(policy: Policy) -> list[float]:
    """Run the stress test on `policy`, and return one value for each of COLUMNS."""
    result = run_stress_test("", SimulatorEvaluator(policy, Plant(), plus_one), Plant())
    limits = {name: sweep.find_tolerated_range() or (np.nan, 0) for name, sweep in result.sweeps.items()}
    ripple = summarize_episodes(run_rollouts(policy, TestPlan().build_config(Plant()), 5)).rms_theta_deg
    upper_limits = [limits[name][1] for name in ("push", "noise", "delay")]
    has_survived = min(result.held) == HOLD_STEPS
    return [
        has_survived,
        *upper_limits,
        *limits["length"],
        limits["mass"][1],
        100 * result.recovers.mean(),
        ripple,
    ]


def train_and_stress_test(script: str, edits: dict[str, Any]) -> list[float]:
    """Train the model of `script`, with `edits` applied, and return its stress metrics."""
    sys.path.insert(0, str(ROOT))
    variables = load_script_variables(script, edits)
    return compute_stress_metrics(export_policy(variables["model"].learn(variables["TOTAL_STEPS"])))


def study_robustness() -> None:
    """Print the stress metrics of each controller, and their median and range over SEEDS for each network."""
    print_row("", *COLUMNS)
    for name, policy in (
        ("LQR", design(Plant()).policy()),
        ("MPC", Controller(load_script_variables("examples/mpc.py")["mpc"])),
        ("Kalman filter and LQR", Controller(load_script_variables("examples/kalman.py")["KalmanLQR"]())),
    ):
        print_row(name, *np.round(compute_stress_metrics(policy), 2))
    for script in ("Pole_cart.py", "examples/robust.py"):
        jobs = (joblib.delayed(train_and_stress_test)(script, {"SEED": seed}) for seed in SEEDS)
        metrics = np.array(joblib.Parallel(-1)(jobs))
        print_row(
            script,
            f"{metrics[:, 0].sum():.0f} of {len(SEEDS)}",
            *np.median(metrics, axis=0)[1:].round(2),
        )
        for name, values in (("lowest", metrics.min(axis=0)), ("highest", metrics.max(axis=0))):
            print_row(name, "", *values[1:].round(2))
