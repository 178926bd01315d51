"""Sb3EnvEvaluator runs the test in the training env, with any user-defined wrappers."""

import itertools
import random

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium.envs.classic_control.cartpole import CartPoleEnv
from PIL import Image
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from support import (
    LEARN_CALL,
    compute_centered_reward,
    get_weights,
    insert_before_model,
    insert_in_create_env,
    insert_top_level_code,
    make_lab_env,
    make_model,
    needs_numba,
    wrap_env,
)

from polelab import Disturbance, LabError, Plant, Run, Settings, StartAt, Starts, TestPlan, load_run
from polelab.agents.lqr import design
from polelab.commands.stress import stress_runs
from polelab.evaluation.env_evaluator import Sb3EnvEvaluator
from polelab.evaluation.evaluator import SimulatorEvaluator
from polelab.evaluation.metrics import STATE_COLUMNS
from polelab.evaluation.rollout import TEST_STREAM
from polelab.grading.grader import GradingConfig, grade_submissions
from polelab.lab import watch

SHORT_TRAINING_EDIT = {"TOTAL_STEPS": 1_200}
CARTPOLE_FILE = "gymnasium/envs/classic_control/cartpole.py"
ACTION_REPEAT_SOURCE = """
class ActionRepeat(gym.Wrapper):
    def step(self, action):
        total_reward = 0.0
        for _ in range(4):
            observation, reward, terminated, truncated, info = self.env.step(action)
            total_reward += reward
            if terminated or truncated:
                break
        return observation, total_reward, terminated, truncated, info
"""


def run_script(lab, *edits):
    """Run the script with `edits` and a short training. Return the saved run and the model."""
    namespace = lab.edit_script(SHORT_TRAINING_EDIT, *edits).run_in_process()
    return load_run(lab.get_newest_run()), namespace["model"]


def read_report(run):
    return (run.folder / "report.html").read_text()


def replay_transitions(log, **attributes):
    """Return the next states in `log`, and those that Gymnasium's CartPole computes with `attributes`."""
    env = CartPoleEnv()
    vars(env).update(attributes)
    env.polemass_length = env.masspole * env.length
    logged = []
    expected = []
    for _, rows in log.groupby("episode"):
        states = rows[STATE_COLUMNS].to_numpy()
        for state, action in zip(states[:-1], rows["action"], strict=False):
            env.state = state
            env.steps_beyond_terminated = None
            env.step(int(action))
            expected.append(env.state)
        logged += list(states[1:])
    return np.array(logged), np.array(expected)


@pytest.mark.parametrize(
    "test_plan, env_count",
    [
        (TestPlan(episodes=3, steps=300), 1),
        (TestPlan(episodes=3, steps=100, starts=Starts(x_m=1, theta_deg=4)), 2),
        (TestPlan(episodes=1, starts=StartAt(theta_deg=3), disturbance=Disturbance(push_n=40)), 1),
        (TestPlan(steps=80, disturbance=Disturbance(noise_theta_deg=1, delay_steps=2)), 3),
    ],
)
def test_env_evaluator_matches_simulator_evaluator(test_plan, env_count):
    plant = Plant(half_length_m=0.7)
    vec_env = make_vec_env(lambda: make_lab_env(20, plant=plant, reward=compute_centered_reward), env_count)
    model = make_model(DQN, vec_env)
    policy = design(plant).policy()
    simulator = SimulatorEvaluator(policy, plant, compute_centered_reward)
    simulator_episodes = simulator.run_episodes(test_plan, TEST_STREAM, include_rewards=True)
    env_episodes = Sb3EnvEvaluator(model, policy).run_episodes(test_plan, TEST_STREAM)
    for actual, expected in zip(simulator_episodes, env_episodes, strict=True):
        assert actual.end == expected.end
        assert actual.score == expected.score
        np.testing.assert_array_equal(actual.actions, expected.actions)
        np.testing.assert_array_equal(actual.forces, expected.forces)
        np.testing.assert_allclose(actual.states, expected.states, rtol=0, atol=1e-5)
        np.testing.assert_allclose(actual.rewards, expected.rewards, atol=1e-5)


def test_reward_wrapper_applies_to_all_logs_and_is_reported(lab):
    source = "class Tenfold(gym.RewardWrapper):\n    def reward(self, reward): return 10.0 * reward"
    run, _ = run_script(lab, insert_top_level_code(source), wrap_env("Tenfold({})"))
    for _, rows in run.test.groupby("episode"):
        np.testing.assert_allclose(rows["reward"][:-1], 10 / (1 + 2 * rows["x"].abs()[1:]), 1e-6)
    assert (run.train["shaped_return"] / run.train["length"]).min() > 2
    assert run.summary["shaped_return"] == pytest.approx(run.test["reward"].sum() / 5)
    assert run.settings["env_changes"] == ["Tenfold"]
    assert "Tenfold" in read_report(run)


def test_action_repeat_logs_one_row_per_physics_step(lab):
    run, model = run_script(lab, insert_top_level_code(ACTION_REPEAT_SOURCE), wrap_env("ActionRepeat({})"))
    np.testing.assert_allclose(*replay_transitions(run.test), atol=1e-12)
    for _, rows in run.test.groupby("episode"):
        actions, _ = model.predict(rows[STATE_COLUMNS].to_numpy("float32")[:-1:4], deterministic=True)
        np.testing.assert_array_equal(rows["action"][:-1], actions.repeat(4)[: len(rows) - 1])
        assert rows["reward"].sum() == pytest.approx((1 / (1 + 2 * rows["x"].abs()[1:])).sum(), 1e-5)
    assert run.summary["score"] == run.test.groupby("episode")["step"].max().mean()


def test_env_evaluator_applies_wrapper_changes_to_state_and_plant(lab):
    source = """
    class StateOverride(gym.Wrapper):
        def reset(self, **options):
            _, info = self.env.reset(**options)
            self.unwrapped.length = 2.0
            self.unwrapped.state = np.array([0.0, 0.0, 0.1, 0.0])
            return self.unwrapped.state.astype(np.float32), info

        def step(self, action):
            result = self.env.step(action)
            self.unwrapped.state[1] += 0.01
            return result
    """
    run, _ = run_script(lab, insert_top_level_code(source), wrap_env("StateOverride({})"))
    logged, expected = replay_transitions(run.test.query("end == ''"), length=2.0)
    np.testing.assert_allclose(logged, expected + [0, 0.01, 0, 0], atol=1e-12)
    assert set(run.test.query("step == 0")["theta"]) == {0.1}
    assert run.plant.half_length_m == 2.0
    assert "changes of the state between steps" in read_report(run)


@pytest.mark.parametrize(
    "wrapper_call, transform_observation, transform_action",
    [
        ("gym.wrappers.TransformObservation({}, lambda state: -3 * state, None)", lambda state: -3 * state, int),
        ("gym.wrappers.TransformAction({}, lambda action: 1 - action, None)", np.copy, lambda action: 1 - action),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_env_evaluator_applies_observation_and_action_wrappers(
    lab, wrapper_call, transform_observation, transform_action
):
    run, model = run_script(lab, wrap_env(wrapper_call))
    rows = run.test.dropna()
    actions, _ = model.predict(transform_observation(rows[STATE_COLUMNS].to_numpy("float32")), deterministic=True)
    assert list(map(transform_action, actions)) == rows["action"].tolist()
    np.testing.assert_allclose(*replay_transitions(run.test), atol=1e-12)


def test_env_evaluator_freezes_vecnormalize_statistics(lab):
    imports = insert_top_level_code("from stable_baselines3.common.vec_env import VecNormalize")
    run, model = run_script(lab, imports, insert_before_model("train_env = VecNormalize(train_env)"))
    normalizer = VecNormalize.load(run.folder / "vecnormalize.pkl", make_vec_env("CartPole-v1"))
    assert normalizer.obs_rms.count == model.env.obs_rms.count
    assert normalizer.obs_rms.count == pytest.approx(1_201)
    rows = run.test.dropna()
    observations = normalizer.normalize_obs(rows[STATE_COLUMNS].to_numpy("float32"))
    assert model.predict(observations, deterministic=True)[0].tolist() == rows["action"].tolist()
    assert "VecNormalize" in read_report(run)


@pytest.mark.parametrize(
    "edit",
    [
        insert_before_model("train_env = sb3.common.vec_env.VecFrameStack(train_env, 3)"),
        wrap_env("gym.wrappers.FrameStackObservation({}, 3, padding_type='zero')"),
    ],
)
def test_frame_stack_is_evaluated_in_script_and_rejected_by_commands(lab, edit):
    run, model = run_script(lab, edit)
    rows = run.test.query("episode == 1")
    frames = np.vstack([np.zeros((2, 4)), rows[STATE_COLUMNS]]).astype("float32")
    observations = np.array([frames[step : step + 3] for step in range(len(rows) - 1)])
    actions, _ = model.predict(observations.reshape(-1, *model.observation_space.shape), deterministic=True)
    assert actions.tolist() == rows["action"].dropna().tolist()
    assert "FrameStack" in grade_submissions([run.folder], GradingConfig(TestPlan()))["note"][0]
    with pytest.raises(LabError, match="needs its script's own code .*FrameStack"):
        stress_runs([run.folder], lab.root / "stress.png")


def test_custom_network_is_evaluated_at_best_checkpoint(lab):
    source = """
    from stable_baselines3.dqn.policies import DQNPolicy, QNetwork

    class Dueling(QNetwork):
        def __init__(self, **options):
            super().__init__(**options)
            self.value = nn.Linear(4, 1)

        def forward(self, state):
            advantage = super().forward(state)
            return self.value(state) + advantage - advantage.mean(1, keepdim=True)

    class DuelingPolicy(DQNPolicy):
        def make_q_net(self):
            return Dueling(**self._update_features_extractor(self.net_args))
    """
    edits = {"policy": "DuelingPolicy"}, {"TEST.model": '"best"'}, {"learning_starts": 900}
    run, _ = run_script(lab, insert_top_level_code(source), *edits)
    best_model = DQN.load(run.folder / "best" / "model.zip")
    rows = run.test.dropna()
    actions, _ = best_model.predict(rows[STATE_COLUMNS].to_numpy("float32"), deterministic=True)
    assert actions.tolist() == rows["action"].tolist()
    assert "DuelingPolicy" in read_report(run)
    assert run.progress["mean_q"].notna().all()
    assert not (run.folder / "policy.npz").exists()


def test_gymnasium_edits_are_evaluated_and_reported(lab):
    drag_edit = "x_dot = x_dot + self.tau * xacc", "x_dot = x_dot + self.tau * xacc - 0.01"
    gravity_edit = "self.gravity = 9.8", "self.gravity = 1.6"
    lab.edit_script(SHORT_TRAINING_EDIT).edit_library(CARTPOLE_FILE, drag_edit, gravity_edit)
    process = lab.run_python("Pole_cart.py")
    run = load_run(lab.get_newest_run())
    assert CARTPOLE_FILE in process.stdout
    assert CARTPOLE_FILE in read_report(run)
    logged, expected = replay_transitions(run.test, gravity=1.6)
    np.testing.assert_allclose(logged, expected - [0, 0.01, 0, 0], atol=1e-12)
    assert run.plant.gravity_m_s2 == 1.6


@pytest.mark.parametrize("mechanism", ["option", "edit"])
def test_reward_set_in_gymnasium_is_rejected(lab, monkeypatch, mechanism):
    if mechanism == "option":
        lab.edit_script(insert_in_create_env("env = gym.make('CartPole-v1', sutton_barto_reward=True)"))
    else:
        original_step = CartPoleEnv.step
        monkeypatch.setattr(CartPoleEnv, "step", lambda *args: (original_step(*args)[0], 0.5, False, False, {}))
    with pytest.raises(LabError, match=r"script's reward\(\)"):
        lab.run_in_process()


def test_eval_callback_can_use_training_env(lab):
    callbacks = "[log, sb3.common.callbacks.EvalCallback(model.get_env(), eval_freq=500)]"
    run, _ = run_script(lab, (LEARN_CALL, LEARN_CALL.replace("=log", f"={callbacks}")))
    assert run.settings["steps_trained"] == 1_200
    assert len(run.progress) == 24


MODULE_RNG = np.random.default_rng(0)
NOISE_SAMPLES = []


class NoiseWrapper(gym.Wrapper):
    """Add noise from every random generator that user code might use, and record each sample."""

    def step(self, action):
        NOISE_SAMPLES.append(MODULE_RNG.normal() + np.random.rand() - random.random() + self.np_random.normal())
        self.unwrapped.state[3] += 0.01 * NOISE_SAMPLES[-1]
        return self.env.step(action)


@pytest.mark.parametrize(
    "wrap_vec_env", [lambda vec_env: vec_env, lambda vec_env: VecNormalize(VecFrameStack(vec_env, 2))]
)
def test_env_evaluator_preserves_training_and_rng_state(tmp_path, monkeypatch, wrap_vec_env):
    def build_model(name):
        monkeypatch.setitem(globals(), "MODULE_RNG", np.random.default_rng(0))
        monkeypatch.setitem(globals(), "NOISE_SAMPLES", [])
        call_counter = itertools.count(1)
        env = NoiseWrapper(make_lab_env(reward=lambda *_: next(call_counter) / 100))
        monitor = Monitor(env, str(tmp_path / name))
        return make_model(env=wrap_vec_env(make_vec_env(lambda: monitor)))

    reference_model = build_model("reference").learn(300)
    model = build_model("tested")
    run = Run(Settings(), tmp_path)
    with run.training(model) as log:
        model.learn(300, callback=log)
    assert len(NOISE_SAMPLES) == 300
    run.save(model)
    run.test()
    np.testing.assert_array_equal(get_weights(model), get_weights(reference_model))
    reference_log = pd.read_csv(tmp_path / "reference.monitor.csv", skiprows=1)
    tested_log = pd.read_csv(tmp_path / "tested.monitor.csv", skiprows=1)
    assert tested_log["r"].tolist() == reference_log["r"].tolist()

    model.learn(50, reset_num_timesteps=False)  # the env must still be usable for training
    assert model.num_timesteps == 352
    assert model.get_env().get_attr("starts") == [Starts()]


class TerminationOverride(gym.Wrapper):
    """Terminate only at `terminal_step`, whatever the state. With None, never terminate."""

    def __init__(self, env, terminal_step):
        super().__init__(env)
        self.terminal_step = terminal_step

    def step(self, action):
        observation, reward, _, truncated, info = self.env.step(action)
        return observation, reward, self.env.episode_length == self.terminal_step, truncated, info


def test_env_evaluator_records_early_termination_by_wrapper():
    evaluator = Sb3EnvEvaluator(make_model(DQN, TerminationOverride(make_lab_env(), 3)), None)
    (episode,) = evaluator.run_episodes(TestPlan(episodes=1, steps=200), TEST_STREAM)
    assert episode.end == "other"
    assert episode.length == 3
    assert episode.score == 3


def test_env_evaluator_records_termination_suppressed_by_wrapper():
    evaluator = Sb3EnvEvaluator(make_model(DQN, TerminationOverride(make_lab_env(), None)), None)
    with pytest.warns():  # Gymnasium warns about steps after termination
        (episode,) = evaluator.run_episodes(TestPlan(episodes=1, steps=200), TEST_STREAM)
    assert episode.end == "angle"
    assert episode.length == 200
    assert episode.score < 100


@needs_numba
def test_commands_warn_about_custom_env(lab, capsys):
    run, _ = run_script(lab, insert_top_level_code(ACTION_REPEAT_SOURCE), wrap_env("ActionRepeat({})"))
    capsys.readouterr()
    stress_runs([run.folder], lab.root / "stress.png")
    watch.watch_run(run, lab.root / "a.gif", 0.1)
    stdout = capsys.readouterr().out
    assert stdout.count("was trained with ActionRepeat") == 2
    assert "(plain plant)" in stdout
    with Image.open(lab.root / "a.gif") as gif:
        caption = np.array(gif.convert("RGB").crop((14, 42, 300, 58)))
    assert caption.min() < 128


@pytest.mark.parametrize(
    "wrapper_call, needs_user_code",
    [
        ("gym.Wrapper({})", False),
        ("gym.wrappers.TransformReward({}, lambda reward: 2 * reward)", False),
        ("gym.wrappers.TransformAction({}, lambda action: 1 - action, None)", True),
        ("gym.wrappers.FrameStackObservation({}, 2)", True),
    ],
)
def test_needs_user_code_is_saved_at_test_and_decides_grading(lab, wrapper_call, needs_user_code):
    run, _ = run_script(lab, {"TEST.noise_theta_deg": 2}, wrap_env(wrapper_call))
    assert run.settings["needs_user_code"] is needs_user_code
    row = grade_submissions([run.folder], GradingConfig(TestPlan(episodes=2))).iloc[0]
    assert row["checked"] == (not needs_user_code)
    assert (run.folder / "policy.png").exists() == (not needs_user_code)
