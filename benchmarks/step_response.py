"""The response to a step of 1 m. The networks use seeds that no hyperparameter was tuned on."""

import itertools
import math
import sys
from collections.abc import Sequence
from typing import Any

import joblib
import numpy as np
from harness import ROOT, load_script_variables, print_row, run_groups
from scipy.linalg import toeplitz
from scipy.optimize import Bounds, LinearConstraint, milp

from polelab import Controller, Plant, StepReference, TestPlan
from polelab.agents.lqr import design, linearise
from polelab.agents.policy import Policy
from polelab.comparison.metrics import STEP_METRICS, compute_median
from polelab.evaluation.metrics import Summary, summarize_episodes
from polelab.evaluation.rollout import EVALUATION_STREAM, TEST_STREAM, run_rollouts
from polelab.evaluation.step_response import SETTLING_BAND
from polelab.sb3.policy_export import export_policy

SEEDS = range(2_000, 2_020)
PLANT = Plant()
STEP = StepReference(x_m=1.0, at_s=2.0)
TEST = TestPlan(episodes=5, steps=600, reference=STEP)
MAX_OVERSHOOT_PERCENT = 5.0
LQR_WEIGHTS = (10, 30, 100, 300, 1_000), (1, 10, 30, 100), (0, 100, 300, 1_000, 3_000), (0, 3, 30)  # for each state
RECIPE = frozendict(  # edits to Pole_cart.py
    TOTAL_STEPS=300_000,
    n_steps=5,
    learning_rate="sb3.common.utils.LinearSchedule(1e-3, 2e-5, 1.0)",
)


def measure_step_response(policy: Policy, stream: int = TEST_STREAM, episode_count: int = TEST.episodes) -> Summary:
    """Return the summary of `episode_count` episodes of TEST, from the random `stream`."""
    return summarize_episodes(run_rollouts(policy, TEST.build_config(PLANT), episode_count, stream))


def train_and_measure(edits: dict[str, Any]) -> Summary:
    """Train the model of Pole_cart.py, with `edits` applied, and return its step response."""
    sys.path.insert(0, str(ROOT))
    variables = load_script_variables("Pole_cart.py", edits)
    return measure_step_response(export_policy(variables["model"].learn(variables["TOTAL_STEPS"])))


def tune_lqr() -> tuple[float, ...]:
    """Return the diagonal of Q, from LQR_WEIGHTS, that settles soonest with no failure and an acceptable overshoot.

    It sorts the candidates on 2 episodes, and accepts the first that passes 200. None of these episodes is reported.
    """

    def compute_cost(weights: tuple[float, ...], episode_count: int = 2) -> float:
        summary = measure_step_response(design(PLANT, weights).policy(), EVALUATION_STREAM, episode_count)
        if summary.x_settling_time_s is None or summary.overshoot_percent >= MAX_OVERSHOOT_PERCENT:
            return math.inf
        return summary.x_settling_time_s

    candidates = sorted(itertools.product(*LQR_WEIGHTS), key=compute_cost)
    return next(weights for weights in candidates if compute_cost(weights, episode_count=200) < math.inf)


def find_min_settling_time() -> float:
    """Return the shortest settling time of the linear model from rest, within the limits of force and theta.

    For each candidate time, a linear program decides whether any sequence of forces achieves it.
    """
    model = linearise(PLANT)
    step_count = 150
    impulse_response = np.array([np.linalg.matrix_power(model.A, k) @ model.B[:, 0] for k in range(step_count)])
    x_matrix, theta_matrix = (toeplitz(impulse_response[:, column], np.zeros(step_count)) for column in (0, 2))
    theta_constraint = LinearConstraint(theta_matrix, *np.radians([-PLANT.theta_range_deg, PLANT.theta_range_deg]))
    for index in range(step_count):  # row `index` is the state after index + 1 steps
        x_constraint = LinearConstraint(x_matrix[index:] / STEP.x_m, 1 - SETTLING_BAND, 1 + SETTLING_BAND)
        force_bounds = Bounds(-PLANT.force_n, PLANT.force_n)
        if milp(np.zeros(step_count), constraints=[theta_constraint, x_constraint], bounds=force_bounds).success:
            return (index + 1) * PLANT.time_step_s
    return math.inf


def print_medians(name: str, summaries: Sequence[Summary]) -> None:
    """Print the counts of failed and of settled `summaries`, and the upper median of each step metric."""
    solved = np.array([summary.solved for summary in summaries])
    settled_count = sum(summary.x_settling_time_s is not None for summary in summaries)
    medians = []
    for metric in STEP_METRICS:
        values = np.array([getattr(summary, metric.column) for summary in summaries], float)
        medians.append(metric.format_cost(float(compute_median(metric.compute_costs(values, solved)))))
    print_row(name, f"{(~solved).sum()} of {len(summaries)}", f"{settled_count} of {len(summaries)}", *medians)


def study_step_response() -> None:
    """Print the step metrics of each controller, and their medians over SEEDS for each network."""
    print_row("Controller", "failed", "settled", *(metric.name for metric in STEP_METRICS))
    for name, edits in (("Pole_cart.py", {}), ("The recipe", RECIPE)):
        jobs = (joblib.delayed(train_and_measure)({**edits, "SEED": seed}) for seed in SEEDS)
        print_medians(name, joblib.Parallel(-1)(jobs))
    policies: dict[str, Policy] = {
        "PID": Controller(load_script_variables("examples/pid.py")["CascadePID"]()),
        "MPC": Controller(load_script_variables("examples/mpc.py")["compute_force"]),
    }
    for weights in ((1, 1, 1, 1), (100, 1, 1, 1), tune_lqr()):
        policies[f"LQR, Q = {list(weights)}"] = design(PLANT, weights).policy()
    for name, policy in policies.items():
        print_medians(name, [measure_step_response(policy)])
    print(f"No sequence of forces settles the linear model in under {find_min_settling_time():.2f} s.")


if __name__ == "__main__":
    run_groups({"step_response": study_step_response})
