"""Validation of invalid settings and code, entered in the real script."""

import importlib.util
import re

import pytest
from support import REWARD_LINE, SHORT_RUN_EDITS, insert_before_model, insert_in_create_env
from torch import nn

from polelab import LabError, load_run
from polelab.bootstrap.error_hints import explain_error

RECORD_VIDEO_CALL = "gym.wrappers.RecordVideo(gym.make('CartPole-v1', render_mode='rgb_array'), LAB / 'videos')"
parametrize_engines = pytest.mark.parametrize("fast", [True, False])


def run_invalid_script(lab, *edits, error_class=LabError):
    """Run the edited script, assert that it raises `error_class` and leaves no run directory, and return the error."""
    lab.edit_script(*edits)
    with pytest.raises(error_class) as exc_info:
        lab.run_in_process()
    assert lab.list_runs() == []
    return exc_info.value


@parametrize_engines
@pytest.mark.parametrize(
    "edit, parameter, value, hint",  # `hint` is a limit or a correction that only the message contains
    [
        ({"batch_size": 0}, "batch_size", 0, "batch_size = 0: use an integer from 1"),
        ({"batch_size": 6.4}, "batch_size", 6.4, None),
        ({"buffer_size": 0}, "buffer_size", 0, None),
        ({"buffer_size": 1e10}, "buffer_size", 1e10, "to 50,000,000"),
        ({"gamma": 9.9}, "gamma", 9.9, "at most 1"),
        ({"gamma": '"0.99"'}, "gamma", "0.99", "without quotes"),
        ({"learning_rate": 0}, "learning_rate", 0, "above 0"),
        ({"learning_rate": '"1e-3"'}, "learning_rate", "1e-3", "without quotes"),
        ({"learning_rate": "10^-3"}, "learning_rate", -9, "write 1e-3"),
        ({"exploration_final_eps": 5}, "exploration_final_eps", 5, None),
        ({"tau": 0}, "tau", 0, None),
        ({"learning_starts": 100_000}, "learning_starts", 100_000, "below TOTAL_STEPS = 100,000"),
        ({"net_arch": 64}, "net_arch", 64, "[64]"),
        ({"net_arch": '"64,64"'}, "net_arch", "64,64", None),
        ({"net_arch": [100_000]}, "a layer of net_arch", 100_000, "to 4,096"),
        ({"net_arch": [4096, 4096]}, "net_arch", [4096, 4096], "at most 5,000,000"),
        (("gamma=0.99", "net_arch=[8]"), "net_arch", [8], "inside policy_kwargs"),
        ({"activation_fn": '"relu"'}, "activation_fn", "relu", "nn.ReLU"),
        ({"SEED": -1}, "seed", -1, None),
        ({"force_levels": 102}, "force_levels", 102, "from 2 to 101"),
        ({"target_x_m": 3}, "target_x_m", 3.0, "x_limit_m"),
        ({"double": "'yes'"}, "double", "yes", "True or False"),
        ({"FAST": "'False'"}, "FAST", "False", "True or False"),
        ({"TOTAL_STEPS": 0}, "TOTAL_STEPS", 0, "START_FROM"),
        ({"TOTAL_STEPS": "100,000"}, "TOTAL_STEPS", (100, 0), "no comma"),
        ({"TOTAL_STEPS": 1e12}, "TOTAL_STEPS", 1e12, "to 1,000,000,000"),
        ({"TEST.disturbance": "Disturbance(push_n=5, push_at_s=60)"}, "push_at_s", 60, "ends at 10 s"),
        (("reward(x, x_dot, theta, theta_dot, action, fallen)", "reward(x, theta)"), "reward", "reward", "def reward"),
        (
            ("reward(x, x_dot, theta, theta_dot", "reward(theta, theta_dot, x, x_dot"),
            "reward",
            "reward",
            "out of order",
        ),
    ],
)
def test_script_rejects_invalid_value(lab, fast, edit, parameter, value, hint):
    error = run_invalid_script(lab, {"FAST": fast}, edit)
    assert error.code == "invalid_value"
    assert error.parameter == parameter
    assert error.value == value
    if hint:
        assert hint in explain_error(error)


@parametrize_engines
def test_script_rejects_activation_instance(lab, fast):
    error = run_invalid_script(lab, {"FAST": fast, "activation_fn": "nn.ReLU()"})
    assert error.parameter == "activation_fn"
    assert isinstance(error.value, nn.ReLU)
    assert "leave out the brackets" in explain_error(error)


@parametrize_engines
@pytest.mark.parametrize("keyword, misspelling", [("learning_rate", "lerning_rate"), ("net_arch", "netarch")])
def test_script_rejects_misspelled_keyword_with_suggestion(lab, fast, keyword, misspelling):
    error = run_invalid_script(lab, {"FAST": fast}, (f"{keyword}=", f"{misspelling}="))
    assert error.code == "unknown_name"
    assert error.parameter == misspelling
    assert f"Did you mean {keyword!r}" in explain_error(error)


@parametrize_engines
def test_script_explains_gymnasium_error_for_string_time_limit(lab, fast):
    error = run_invalid_script(lab, {"FAST": fast, "EPISODE_STEPS": "'500'"}, error_class=TypeError)
    assert "Set max_episode_steps to an integer" in explain_error(error)


@parametrize_engines
@pytest.mark.parametrize(
    "edit, code, pattern",
    [
        (insert_in_create_env("env = gym.wrappers.TimeLimit(env, 2000)"), "ignored_time_limit", "stops at 500"),
        (insert_before_model("train_env.length = 1"), "ignored_attribute", r"Plant\(half_length_m"),
        (insert_in_create_env("return env"), "wrapper_count", r"CartPoleLab\(env"),
        ((REWARD_LINE, "pass"), "invalid_reward", "returned None"),
        ((REWARD_LINE, "return float('nan')"), "invalid_reward", "returned nan.*for x="),
        ((REWARD_LINE, "return 1e999"), "invalid_reward", "returned inf"),
        ((REWARD_LINE, "return 1, 0"), "invalid_reward", r"returned \(1, 0\)"),
        (
            (REWARD_LINE, "return 1 / 0"),
            "reward_exception",
            r"ZeroDivisionError.*Pole_cart.py, line \d+: return 1 / 0",
        ),
    ],
)
def test_script_rejects_invalid_env_or_reward(lab, fast, edit, code, pattern):
    error = run_invalid_script(lab, {"FAST": fast}, edit)
    assert error.code == code
    assert re.search(pattern, explain_error(error), re.DOTALL)


@pytest.mark.parametrize("parameter, value", [("double", True), ("loss", "squared")])
def test_sb3_engine_rejects_fastdqn_only_option(lab, parameter, value):
    error = run_invalid_script(lab, {"FAST": False, parameter: repr(value)})
    assert error.parameter == parameter
    assert error.value == value
    assert "Set FAST = True" in str(error)


@parametrize_engines
def test_script_accepts_integral_floats_tuples_and_extreme_values(lab, fast):
    lab.edit_script(
        {"FAST": fast, "TOTAL_STEPS": 1.2e3, "buffer_size": 1e5, "batch_size": 64.0},
        {"net_arch": (8, 8), "learning_rate": 10},
    ).run_in_process()
    settings = load_run(lab.get_newest_run()).settings
    assert settings["steps_trained"] == 1_200
    assert settings["agent"]["learning_rate"] == 10
    assert settings["agent"]["policy_kwargs"]["net_arch"] == [8, 8]


@pytest.mark.parametrize(
    "edit, expected_text",
    [
        ({"gamma": 9.9}, "gamma = 9.9"),
        ({"buffer_size": "10^5"}, "^ is not a power"),
        ((REWARD_LINE, "return 1 / (0 if fallen and theta < -0.1 else 1)"), "ZeroDivisionError"),
    ],
)
def test_script_exits_with_status_1_and_short_message(lab, edit, expected_text):
    process = lab.edit_script(SHORT_RUN_EDITS, edit).run_python("Pole_cart.py")
    assert process.returncode == 1
    assert expected_text in process.stderr
    assert "Traceback" not in process.stderr
    assert process.stderr.count("\n") <= 6


@pytest.mark.parametrize(
    "package, edit, hint",
    [
        ("tensorboard", {"tensorboard_log": "str(LAB)"}, "-m pip install tensorboard"),
        ("rich", ("callback=log", "callback=log, progress_bar=True"), "-m pip install tqdm rich"),
        ("moviepy", insert_in_create_env(RECORD_VIDEO_CALL), "watch --gif"),
    ],
)
def test_explain_error_gives_hint_for_missing_optional_package(lab, package, edit, hint):
    if importlib.util.find_spec(package):
        pytest.skip(f"{package} is installed")
    with pytest.raises(Exception) as exc_info:
        lab.edit_script(SHORT_RUN_EDITS, edit).run_in_process()
    explanation = explain_error(exc_info.value)
    assert hint in explanation
    assert "doctor" not in explanation
