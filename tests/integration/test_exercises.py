"""Each edit in docs/exercises.md, applied to the real scripts with fewer steps, has its documented effect."""

import re
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from stable_baselines3 import A2C, DQN
from support import apply_edits, needs_numba, parse_exercises

from polelab import load_run
from polelab.runs.reader import is_comparison, list_variant_runs

pytestmark = needs_numba

EXERCISES = {int(title.split(".")[0]): exercise for title, exercise in parse_exercises().items()}
PARENT_PLACEHOLDER = "logs/FOLDER"
DEFAULT_STEP_COUNT = 1_100
STEP_COUNTS = {1: 8_000, 7: 100_000, 10: 1_400, 11: 2_000, 13: 30_000, 19: 20_000, 22: 100_000}  # by exercise number


def get_setting_values(runs, *keys):
    """Return each run's value at the path `keys` in settings.json."""
    values = [run.settings for run in runs]
    for key in keys:
        values = [value[key] for value in values]
    return values


def load_models(runs):
    return [DQN.load(run.folder / "model.zip") for run in runs]


def assert_rewards_match(run, compute_expected):
    """Assert that the rewards of test episode 1 equal `compute_expected(rows of the next states)`."""
    rows = run.test.query("episode == 1")
    np.testing.assert_allclose(rows["reward"][:-1], compute_expected(rows[1:]))


def assert_learning_rate_applied(runs):
    learning_rates = [model.policy.optimizer.param_groups[0]["lr"] for model in load_models(runs)]
    assert learning_rates == [1e-5, 1e-4, 1e-3, 1e-2, 1e-1]
    assert runs[0].progress["mean_q"].iloc[-1] < runs[2].progress["mean_q"].iloc[-1] / 2


def assert_net_arch_applied(runs):
    layer_sizes = [[len(bias) for bias in run.policy.biases[:-1]] for run in runs]
    assert layer_sizes == [[], [8], [64], [64, 64], [128, 128]]


def assert_total_steps_applied(runs):
    assert [run.progress["steps"].iloc[-1] for run in runs] == [1_100, 1_200]


def assert_final_epsilon_applied(runs):
    assert [run.train["epsilon"].iloc[-1] for run in runs] == [0.05, 1.0]


def assert_angle_weight_applied(runs):
    for run, weight in zip(runs, (0, 20, 200), strict=True):
        assert_rewards_match(
            run, lambda rows, weight=weight: 1 / (1 + 2 * rows["x"].abs() + weight * rows["theta"].abs())
        )


def assert_energy_logged(runs):
    test_log = runs[0].test
    expected_energy_j = 0.1 / 6 * test_log["theta_dot"] ** 2 - 0.49 * (1 - np.cos(test_log["theta"]))
    np.testing.assert_allclose(test_log["energy_j"], expected_energy_j, atol=1e-12)
    assert (runs[0].folder / "energy.png").exists()


def assert_start_and_push_applied(runs):
    test_log = runs[0].test
    assert np.degrees(test_log["theta"][0]) == pytest.approx(8)
    assert set(test_log["episode"]) == {1}
    external_force_n = test_log["x_dot"].diff().shift(-1) / 0.02 * 1.025 - test_log["force"]
    assert test_log["t"][external_force_n > 10].tolist() == [5, 5.02, 5.04, 5.06, 5.08]


def assert_reward_and_starts_varied(runs):
    assert get_setting_values(runs, "reward_is_plus_one") == [True, True, False, False]
    assert get_setting_values(runs, "starts", "x_m") == [0, 1.5, 0, 1.5]
    min_lengths = [run.train["length"].min() for run in runs]
    assert min_lengths[1] < min_lengths[0]  # a wide start range includes positions near the limit


def assert_each_removed_part_changes_weights(runs):
    original, *ablations = runs
    assert len(ablations) == 3
    for run in ablations:
        assert run.train["length"][:20].tolist() == original.train["length"][:20].tolist()  # before the first update
        assert not np.array_equal(run.policy.weights[0], original.policy.weights[0])


def assert_each_extension_changes_values(runs):
    assert len({run.progress["mean_q"].iloc[-1] for run in runs}) == 4
    assert [(run.folder / "policy.npz").exists() for run in runs] == [True, True, False, True]


def assert_custom_schedule_and_network_applied(runs):
    (run,) = runs
    half_life_steps = DEFAULT_STEP_COUNT / 10
    expected_epsilon = 0.05 + 0.95 * 0.5 ** (run.train["length"].cumsum() / half_life_steps)
    np.testing.assert_allclose(run.train["epsilon"], expected_epsilon, atol=0.007)  # SB3's value is one step old
    assert type(DQN.load(run.folder / "model.zip").q_net.features_extractor).__name__ == "ScaledLayer"


def assert_constant_reward_drifts(runs):
    assert_rewards_match(runs[0], lambda rows: np.ones(len(rows)))
    assert runs[0].summary["max_score"] == 3_000
    assert runs[0].summary["final_abs_x_m"] > 0.1


def assert_sarsa_buckets_applied(runs):
    assert {run.policy.kind for run in runs} == {"sarsa"}
    assert (6, 6, 12, 12, 2) in [run.policy.shape for run in runs]


def assert_ablations_applied(runs):
    models = load_models(runs)
    assert [model.buffer_size > 1 for model in models] == [False, True, False, True, True]
    assert [model.target_update_interval > 1 for model in models] == [False, False, True, True, True]


def assert_lqr_weights_applied(runs):
    position_gain = abs(runs[0].policy.weights[0][1, 0]) / 10
    assert position_gain == pytest.approx(9, abs=1)  # 0.91 without the edit
    assert runs[0].summary["final_abs_x_m"] < 0.06


def assert_a2c_trained(runs):
    (run,) = runs
    assert A2C.load(run.folder / "model.zip").num_timesteps == 1_120
    assert run.settings["steps_trained"] == 1_120


def assert_delay_and_memory_varied(runs):
    assert get_setting_values(runs, "disturbance", "delay_steps") == [[0, 8], 0] * 2
    assert [run.policy.memory_steps for run in runs] == [0, 0, 8, 8]
    assert get_setting_values(runs, "test", "disturbance", "delay_steps") == [4] * 4


def assert_mean_q_matches_geometric_series(runs):
    last_evaluation = runs[0].progress.iloc[-1]
    target_update_count = last_evaluation["steps"] / 1_000
    assert last_evaluation["mean_q"] == pytest.approx((1 - 0.99**target_update_count) / 0.01, rel=0.2)


def assert_force_levels_applied(runs):
    assert [run.policy.force_levels for run in runs] == [2, 3, 5]
    assert set(runs[2].test["force"].dropna()) <= {-10, -5, 0, 5, 10}


def assert_swing_up_n_steps_applied(runs):
    assert [model.n_steps for model in load_models(runs)] == [1, 5]
    assert [run.test["theta"][0] for run in runs] == [np.pi, np.pi]


def assert_set_point_reached(runs):
    assert runs[0].test.groupby("episode")["x"].last().mean() == pytest.approx(1, abs=0.5)


def assert_pole_balances_while_cart_drifts(runs):
    assert runs[0].summary["final_abs_x_m"] > 0.1
    assert runs[0].summary["rms_theta_deg"] < 1


def assert_parent_tested_on_longer_pole(runs):
    parent, child = runs
    np.testing.assert_array_equal(child.policy.weights[0], parent.policy.weights[0])
    parent_change, child_change = (run.test["theta_dot"].diff().abs()[1] for run in runs)
    # Twice the pole length gives half the angular acceleration.
    assert child_change == pytest.approx(parent_change / 2, rel=0.05)


def assert_double_dqn_applied(runs):
    assert [model.double for model in load_models(runs)] == [False, True]
    assert not np.array_equal(runs[0].policy.weights[0], runs[1].policy.weights[0])


def assert_methods_varied(runs):
    assert get_setting_values(runs, "method") == ["dqn", "lqr", "controller", "q_table"]


def assert_step_response_has_undershoot(runs):
    pid_rows = runs[2].test.query("episode == 1").set_index("t")
    assert pid_rows["x_ref"][[1.98, 2.0]].tolist() == [0, 1]
    assert pid_rows["x"][2.2] < pid_rows["x"][2.0] < 0.9 < pid_rows["x"][10.0]
    assert pid_rows["theta"][2.2] > pid_rows["theta"][2.0]
    assert "undershoot" in (runs[2].folder.parent / "report.html").read_text()


def assert_heat_measured(runs):
    comparison_directory = runs[0].folder.parent
    two_level_rows = pd.read_csv(comparison_directory / "runs.csv").query("force_levels == 2")
    heat_per_step_j = 0.1 * 10**2 * 0.02
    assert two_level_rows["heat_j"].tolist() == pytest.approx((heat_per_step_j * two_level_rows["score"]).tolist())
    assert "heat_j" in (comparison_directory / "report.html").read_text()


# By exercise number. Exercise 9 has its own test below.
# Exercise 27, the hyperparameter search, is tested in test_compare.py.
EFFECT_ASSERTIONS = {
    1: assert_learning_rate_applied,
    2: assert_net_arch_applied,
    3: assert_total_steps_applied,
    4: assert_final_epsilon_applied,
    5: assert_angle_weight_applied,
    6: assert_energy_logged,
    7: assert_start_and_push_applied,
    8: assert_reward_and_starts_varied,
    10: assert_each_removed_part_changes_weights,
    11: assert_each_extension_changes_values,
    12: assert_custom_schedule_and_network_applied,
    13: assert_constant_reward_drifts,
    14: assert_sarsa_buckets_applied,
    15: assert_ablations_applied,
    16: assert_lqr_weights_applied,
    17: assert_a2c_trained,
    18: assert_delay_and_memory_varied,
    19: assert_mean_q_matches_geometric_series,
    20: assert_force_levels_applied,
    21: assert_swing_up_n_steps_applied,
    22: assert_set_point_reached,
    23: assert_pole_balances_while_cart_drifts,
    24: assert_parent_tested_on_longer_pole,
    25: assert_double_dqn_applied,
    26: assert_methods_varied,
    28: assert_step_response_has_undershoot,
    29: assert_heat_measured,
}


def test_exercises_page_has_one_edit_per_heading():
    assert list(EXERCISES) == list(range(1, 30))


@pytest.mark.filterwarnings("ignore:`n_steps")
@pytest.mark.parametrize("exercise_number", EFFECT_ASSERTIONS)
def test_exercise_edit_has_documented_effect(lab, exercise_number, request):
    script, edits = EXERCISES[exercise_number]
    source = apply_edits((lab.root / script).read_text(), edits)
    step_count = STEP_COUNTS.get(exercise_number, DEFAULT_STEP_COUNT)
    substitutions = {
        r"(TOTAL|STUDY)_STEPS ?= ?[1-9][\d_]*": rf"\1_STEPS = {step_count}",
        r"(COMPARE|STUDY)_SEEDS = .*": r"\1_SEEDS = 1",
        r"\[10_000, 30_000, 100_000, 300_000\]": "[1_100, 1_200]",
        PARENT_PLACEHOLDER: "logs/2000",
    }
    if PARENT_PLACEHOLDER in source:
        shutil.copytree(request.getfixturevalue("default_run").directory, lab.root / "logs" / "2000")
    for pattern, replacement in substitutions.items():
        source = re.sub(pattern, replacement, source)
    (lab.root / script).write_text(source)
    lab.run_in_process(script)

    run_directories = []
    for directory in lab.list_runs():
        assert (directory / "report.html").exists()
        if is_comparison(directory):
            assert "error" not in set(pd.read_csv(directory / "runs.csv")["status"])
            run_directories += list_variant_runs(directory)
        else:
            run_directories.append(directory)
    EFFECT_ASSERTIONS[exercise_number]([load_run(directory) for directory in run_directories])


def test_td_target_exercise_prints_target_values_that_change_only_at_copies(lab, capsys):
    script, edits = EXERCISES[9]
    variables = lab.edit_script(*edits, {"TOTAL_STEPS": 2_000}).run_in_process(script)
    rows = re.findall(r"(?m)^(\d+): Q\(s, a\) = (\S+), target Q\(s'\) = \[(.*)\]", capsys.readouterr().out)
    steps, q_values, target_values = zip(*rows, strict=True)
    assert len(set(q_values)) == 15
    copy_counts = [int(step) // 1_000 for step in steps]
    assert len(set(target_values)) == len(set(zip(copy_counts, target_values, strict=True))) == 4
    with torch.no_grad():
        expected_values = variables["model"].q_net_target(variables["batch"].next_observations)[0]
    assert list(map(float, target_values[-1].split())) == pytest.approx(expected_values.tolist(), abs=1e-4)
