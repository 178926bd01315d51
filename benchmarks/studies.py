"""Measures how well each method learns, on seeds that no hyperparameter was tuned on.

rl_env/bin/python benchmarks/studies.py [GROUP ...]
"""

import itertools
import re
import shutil
from typing import Any

import from_scratch
import numpy as np
import pandas as pd
from comparison.test_statistics import BALANCING_SCORE, get_significant_pairs, make_equal_variants
from harness import ROOT, create_temporary_lab, load_script_variables, print_row, run_groups, suppress_stdout
from robustness import study_robustness
from scipy import stats
from support import make_lab_env, parse_exercises

from polelab import FastDQN, Run, Settings, Starts, TestPlan, compare, load_run
from polelab.evaluation.evaluator import SimulatorEvaluator
from polelab.evaluation.rollout import TEST_STREAM
from polelab.runs.reader import list_variant_runs
from polelab.sb3.policy_export import export_policy

FIRST_SEED = 2_000  # hyperparameters were tuned on lower seeds
LECTURE_EDITS = dict(reward="plus_one", STARTS=Starts())
FASTEST_DQN_EDITS = dict(  # the DQN that needed the fewest episodes to solve
    n_steps=10,
    learning_rate=2e-3,
    train_freq=2,
    learning_starts=500,
    exploration_fraction=0.03,
    exploration_final_eps=0.02,
)


def run_comparison(script: str, seed_count: int, **variants: dict[str, Any]) -> Any:
    """Compare the `variants` of `script` on `seed_count` seeds. Each variant is a dict of edits."""
    seeds = range(FIRST_SEED, FIRST_SEED + seed_count)
    return compare(ROOT / script, {"case": variants or {"default": {}}}, seeds, report=False)


def print_summary(result: Any) -> None:
    """Print the summary table of a comparison."""
    print(result.summary.drop(columns=["solved_share", "errors"]).round(2).to_string(), flush=True)


def assign_variants(runs: pd.DataFrame, variant_count: int) -> pd.DataFrame:
    """Mark the rows of `runs` as `variant_count` consecutive variants of equal size, and return it."""
    runs.attrs["settings"] = variant_count
    return runs


def study_reliability() -> None:
    """Measure the success rate with 2, 3 and 5 force levels. The ripple is RMS theta over 30,000 steps."""
    cases = {f"{level_count} levels": {"force_levels": level_count, "TEST.steps": 30_000} for level_count in (2, 3, 5)}
    runs = run_comparison("Pole_cart.py", 100, **cases).runs
    for name, variant_runs in runs.groupby("setting"):
        medians = variant_runs[["final_abs_x_m", "rms_theta_deg", "rms_force_n", "switches_per_s"]].median()
        print_row(name, f"{variant_runs['held'].sum()} of 100 hold", medians.round(3).to_dict())
    # The same runs show how often groups of one variant's seeds differ significantly.
    variant_runs = runs[runs["setting"] == "2 levels"]
    rng = np.random.default_rng(FIRST_SEED)
    for variant_count in (2, 5, 10):
        groups = (
            assign_variants(variant_runs.iloc[rng.permutation(100)[: 10 * variant_count]], variant_count)
            for _ in range(1_000)
        )
        fraction = np.mean([bool(get_significant_pairs(table)) for table in groups])
        print_row(f"Real runs, {variant_count} groups of 10 seeds", f"{fraction:.1%}")


def study_lecture() -> None:
    """Measure the lecture's reward and start states."""
    print_summary(run_comparison("Pole_cart.py", 100, lecture=LECTURE_EDITS))


def compute_quadratic_reward(x: float, x_dot: float, theta: float, *_: object) -> float:
    """Return 1 minus the squares of x and theta, each relative to its limit."""
    return 1 - (x / 2.4) ** 2 - (theta / 0.21) ** 2


def study_statistical_power() -> None:
    """Measure how often a real difference is detected: in drift on real runs, and in failures by simulation."""
    rng = np.random.default_rng(FIRST_SEED)
    result = run_comparison("Pole_cart.py", 60, A={}, B={"reward": compute_quadratic_reward})
    print_summary(result)
    runs = result.runs
    subsamples = (runs[runs["seed"].isin(FIRST_SEED + rng.permutation(60)[:10])] for _ in range(500))
    detections = [
        ("final_abs_x_m", "A", "B") in get_significant_pairs(assign_variants(table, 2)) for table in subsamples
    ]
    print_row("10 of these 60 seeds show it", f"{np.mean(detections):.0%}")
    for seeds in (10, 15, 20, 25, 29, 30, 35, 40):
        tables = (make_equal_variants(np.array([[1], [0.7]]), (2, seeds), rng) for _ in range(1_000))
        detections = [("score", "A", "B") in get_significant_pairs(table) for table in tables]
        print_row(f"No falls against 30% falls, {seeds} seeds", f"{np.mean(detections):.0%}")


def study_false_positives() -> None:
    """Measure how often equal variants differ significantly on any metric."""
    rng = np.random.default_rng(FIRST_SEED)
    for name, size in itertools.product(BALANCING_SCORE, [(2, 10), (5, 10), (5, 30)]):
        tables = (make_equal_variants(BALANCING_SCORE[name], size, rng) for _ in range(1_000))
        fraction = np.mean([bool(get_significant_pairs(table)) for table in tables])
        print_row(f"{name} hold", f"{size[0]} settings x {size[1]} seeds", f"{fraction:.1%}")


def study_swing_up() -> None:
    """Measure the success rate and the median time of the swing-up."""
    runs = run_comparison("examples/swing_up.py", 100).runs
    median_time_s = runs["swing_up_time_s"].fillna(np.inf).median()
    print_row(f"{runs['solved'].sum()} of 100 solved", f"median {median_time_s:.2f} s")


def create_script_model(seed: int, **overrides: Any) -> tuple[FastDQN, dict[str, Any]]:
    """Return the model of Pole_cart.py for `seed`, with `overrides` applied, and the script's variables."""
    script = load_script_variables("Pole_cart.py")
    env = make_lab_env(reward=script["reward"], starts=script["STARTS"])
    return FastDQN(**{**script["model"].constructor_keywords, "env": env, "seed": seed, **overrides}), script


def study_continued_training() -> None:
    """Measure how many solved runs stay solved after 20,000 more training steps."""

    def train_run(logs_directory: Any, seed: int, steps: int, start_from: str = "") -> Any:
        model, _ = create_script_model(seed)
        run = Run(Settings(start_from=start_from), logs_directory)
        with suppress_stdout():
            with run.training(model) as log:
                model.learn(steps, callback=log)
            run.save(model)
            run.test()
        return load_run(run.folder)

    solved_before = []
    solved_after = []
    with create_temporary_lab() as lab:
        for seed in range(FIRST_SEED, FIRST_SEED + 100):
            first_run = train_run(lab.root, seed, 100_000)
            solved_before.append(first_run.summary["solved"])
            solved_after.append(
                solved_before[-1] and train_run(lab.root, seed, 20_000, str(first_run.folder)).summary["solved"]
            )
    print_row(f"{sum(solved_before)} of 100 solved", f"{sum(solved_after)} of them still solved")


def study_double_dqn() -> None:
    """Measure the overestimation: Q in the start states, minus the policy's actual discounted return."""

    def compute_q_and_return(is_double: bool, steps: int, seed: int) -> tuple[float, float]:
        model, script = create_script_model(seed, double=is_double)
        evaluator = SimulatorEvaluator(export_policy(model.learn(steps)), script["PLANT"], script["reward"])
        episodes = evaluator.run_episodes(TestPlan(episodes=10, steps=1_000), TEST_STREAM, include_rewards=True)
        returns = [episode.rewards @ 0.99 ** np.arange(episode.length) for episode in episodes]
        return evaluator.compute_mean_q(episodes), np.mean(returns)

    for (steps, seeds), is_double in itertools.product(((100_000, 20), (600_000, 10)), (False, True)):
        mean_q, returns = np.array(
            [compute_q_and_return(is_double, steps, FIRST_SEED + index) for index in range(seeds)]
        ).T
        low, median, high = np.percentile(mean_q - returns, [25, 50, 75])
        print_row(f"double={is_double}, {steps:,} steps", f"{median:+.1f} ({low:+.1f} to {high:+.1f})")


def study_episodes_to_solve() -> None:
    """Measure the training episodes that each method needs to solve the 200-step task."""
    slide = {**LECTURE_EDITS, "EPISODE_STEPS": 200, "TEST.steps": 200}
    for name, script, overrides in (
        ("Q-table", "examples/q_table.py", {}),
        ("SARSA", "examples/q_table.py", {"METHOD": "sarsa"}),
        ("the three-layer Q-network", "examples/q_network.py", {}),
        ("the slide's DQN", "Pole_cart.py", slide),
        ("our quickest DQN", "Pole_cart.py", {**slide, **FASTEST_DQN_EDITS, "TOTAL_STEPS": 60_000}),
    ):
        episode_counts = run_comparison(script, 20, variant=overrides).runs["episodes_to_solve"].dropna().astype(float)
        print_row(name, f"{len(episode_counts)} of 20", *episode_counts.quantile([0, 0.5, 1]).round())


def study_methods() -> None:
    """Compare the methods, each with the hyperparameters of its script, on the same test plan."""
    scripts = dict(table="examples/q_table.py", dqn="Pole_cart.py", ppo="examples/ppo.py")
    cases = {name: {"script": script} for name, script in scripts.items()}
    print_summary(run_comparison("Pole_cart.py", 10, **cases, a2c={**cases["ppo"], "METHOD": "a2c"}))


def study_ablation() -> None:
    """Run the two comparison grids of examples/q_network.py."""
    example = load_script_variables("examples/q_network.py")
    seeds = range(FIRST_SEED, FIRST_SEED + 10)
    for grid in ("PARTS", "DRIFT"):
        print_summary(compare(ROOT / "examples/q_network.py", example[grid], seeds, report=False))


def study_engines() -> None:
    """Compare the score distributions of the engines, which sample differently for the same seed."""
    scores = []
    for fast, seeds in ((True, 100), (False, 20)):
        result = run_comparison("Pole_cart.py", seeds, variant={**LECTURE_EDITS, "FAST": fast})
        scores.append(result.runs["score"])
        print_summary(result)
    print_row(f"Mann-Whitney p = {stats.mannwhitneyu(*scores).pvalue:.2f}")


def run_exercises() -> None:
    """Run the exercises exactly as a student would, except those of from_scratch.py. Copy each figure to logs/."""
    for title, (name, edits) in parse_exercises().items():
        if int(title.partition(".")[0]) in from_scratch.EXERCISE_NUMBERS:
            continue
        print(f"\n{title}", flush=True)
        with create_temporary_lab() as lab:
            if "logs/FOLDER" in str(edits):
                lab.run_python(name)
                edits = [*edits, ("FOLDER", lab.get_newest_run().name)]
            stdout = lab.edit_script(*edits, script=name).run_python(name).stdout
            print(re.split(r"left\n\n|\nTest of.*\n", stdout)[-1].partition("\nSaved in")[0])
            for figure in lab.root.glob("logs/*/comparison.png"):
                shutil.copy(figure, ROOT / "logs" / f"exercise-{title.partition('.')[0]}.png")
            for directory in list_variant_runs(lab.get_newest_run()) or [lab.get_newest_run()]:
                print(
                    "mean Q:",
                    load_run(directory).progress["mean_q"][5::6].round(1).tolist(),
                    flush=True,
                )


GROUPS = frozendict(
    reliability=study_reliability,
    lecture=study_lecture,
    power=study_statistical_power,
    false_winners=study_false_positives,
    swing_up=study_swing_up,
    training_on=study_continued_training,
    double=study_double_dqn,
    episodes_to_solve=study_episodes_to_solve,
    ablation=study_ablation,
    methods=study_methods,
    robustness=study_robustness,
    answers=run_exercises,
    engines=study_engines,
)

if __name__ == "__main__":
    run_groups(GROUPS)
