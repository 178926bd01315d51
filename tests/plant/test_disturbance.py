"""Tests of disturbances, the observation history, and stress tests of different controllers."""

import copy
import json
import math
import shutil

import gymnasium as gym
import numpy as np
import pytest
from fastdqn.test_parity import patch_sampling
from scipy import optimize, stats
from stable_baselines3 import DQN
from support import (
    ReportPage,
    get_weights,
    insert_after_training,
    insert_top_level_code,
    make_lab_env,
    make_model,
    needs_numba,
    wrap_env,
)

from polelab import Between, Controller, Disturbance, FastDQN, LabError, Plant, TestPlan, load_run
from polelab.agents.lqr import design
from polelab.agents.quadratic_program import QuadraticProgram
from polelab.commands.stress import stress_runs
from polelab.evaluation import stress
from polelab.evaluation.env_evaluator import Sb3EnvEvaluator
from polelab.evaluation.evaluator import SimulatorEvaluator
from polelab.evaluation.metrics import STATE_COLUMNS, summarize_episodes
from polelab.evaluation.rollout import TEST_STREAM, run_rollouts
from polelab.grading.grader import GradingConfig, grade_submissions
from polelab.lab import watch

FULL_DISTURBANCE = Disturbance(
    push_n=Between(-3, 3), push_at_s=Between(0, 0.2), push_for_s=Between(0.02, 0.1),
    noise_x_m=Between(0, 0.01), noise_x_dot_m_s=0.01, noise_theta_deg=Between(0, 1),
    noise_theta_dot_deg_s=Between(1, 2), delay_steps=Between(0, 2), friction_n_s_m=Between(0, 1),
    dead_zone_n=Between(0, 2), bias_theta_deg=Between(-1, 1), length_scale=Between(0.5, 2),
    pole_mass_scale=Between(0.5, 3), cart_mass_scale=Between(0.8, 1.2), force_scale=Between(0.7, 1),
)  # fmt: skip


def run_lqr_episodes(disturbance, episode_count=1, steps=60, plant=None):
    plant = plant or Plant()
    config = TestPlan(steps=steps, disturbance=disturbance).build_config(plant)
    return list(run_rollouts(design(plant).policy(), config, episode_count))


@pytest.fixture
def short_stress_test(monkeypatch):
    for name, value in dict(TRIAL_SECONDS=0.1, TRIAL_EPISODES=2, HOLD_STEPS=50, MAP_POINTS=5).items():
        monkeypatch.setattr(stress, name, value)


def test_sampled_disturbance_matches_gymnasium_with_same_parameters():
    episodes = run_lqr_episodes(FULL_DISTURBANCE, 4, plant=Plant(force_levels=11))
    for episode, metrics in zip(episodes, summarize_episodes(episodes).episodes, strict=True):
        sample = metrics.drawn
        cart = gym.make("CartPole-v1").unwrapped
        assert len(sample) == 14
        assert type(sample["delay_steps"]) is int
        cart.length = 0.5 * sample["length_scale"]
        cart.masspole = 0.1 * sample["pole_mass_scale"]
        cart.total_mass = sample["cart_mass_scale"] + cart.masspole
        cart.polemass_length = cart.masspole * cart.length
        commanded = np.append([0] * sample["delay_steps"], 2 * episode.actions - 10)[: episode.length]
        motor = sample["force_scale"] * np.sign(commanded) * (np.abs(commanded) - sample["dead_zone_n"]).clip(0)
        np.testing.assert_allclose(episode.forces, motor)
        push_start, push_length = (round(sample[name] / 0.02) for name in ("push_at_s", "push_for_s"))
        for step, state in enumerate(episode.states[:-1]):
            push = sample["push_n"] * (push_start <= step < push_start + push_length)
            cart.state = state
            cart.force_mag = motor[step] + push - sample["friction_n_s_m"] * state[1]
            cart.step(1)
            np.testing.assert_allclose(cart.state, episode.states[step + 1], atol=1e-12)


def test_bias_shifts_only_observation():
    env = make_lab_env(disturbance=Disturbance(bias_theta_deg=2))
    observation, _ = env.reset(seed=0)
    np.testing.assert_allclose(observation - env.unwrapped.state, [0, 0, math.radians(2), 0], atol=1e-7)


def test_sample_disturbance_follows_documented_distributions():
    ranges = dict(length_scale=Between(0.25, 4), delay_steps=Between(1, 3), push_n=Between(-2, 6))
    samples = [
        metrics.drawn for metrics in summarize_episodes(run_lqr_episodes(Disturbance(**ranges), 600, 1)).episodes
    ]
    lengths, delays, pushes = ([sample[name] for sample in samples] for name in ranges)
    assert stats.kstest(lengths, stats.loguniform(0.25, 4).cdf).pvalue > 0.01
    assert stats.kstest(pushes, stats.uniform(-2, 8).cdf).pvalue > 0.01
    assert set(delays) == {1, 2, 3}
    assert stats.chisquare(np.bincount(delays)[1:]).pvalue > 0.01


@pytest.mark.parametrize(
    "construct, code, parameter, value",
    [
        (lambda: Disturbance(delay_steps=Between(0, 51)), "invalid_value", "delay_steps", 51),
        (lambda: Disturbance(delay_steps=Between(0, 1.5)), "invalid_value", "delay_steps", 1.5),
        (lambda: Disturbance(length_scale=Between(0, 2)), "invalid_value", "length_scale", 0),
        (lambda: Disturbance(dead_zone_n=-1), "invalid_value", "dead_zone_n", -1),
        (lambda: Disturbance(push_n=Between(3, 1)), "invalid_value", "push_n", Between(3, 1)),
        (lambda: Disturbance(push_n=(1, 3)), "invalid_value", "push_n", (1, 3)),
        (lambda: Plant(half_length_m=Between(1, 2)), "invalid_value", "half_length_m", Between(1, 2)),
        (lambda: make_lab_env(memory_steps=-1), "invalid_value", "memory_steps", -1),
        (
            lambda: run_lqr_episodes(Disturbance(push_n=1, push_for_s=Between(0.001, 1))),
            "push_too_short",
            "push_for_s",
            0.001,
        ),
    ],
)
def test_constructors_reject_out_of_range_values(construct, code, parameter, value):
    with pytest.raises(LabError) as raised:
        construct()
    assert raised.value.code == code
    assert raised.value.parameter == parameter
    assert raised.value.value == value


def test_range_errors_show_where_between_applies():
    with pytest.raises(LabError, match=r"Between\(low, high\)"):
        Disturbance(push_n=(1, 3))
    with pytest.raises(LabError, match="Disturbance"):
        Plant(half_length_m=Between(1, 2))


def test_observation_history_has_past_observations_and_forces():
    env, memoryless_env = (make_lab_env(plant=Plant(force_levels=5), memory_steps=n) for n in (2, 0))
    observation, _ = env.reset(seed=0)
    past_observations = [memoryless_env.reset(seed=0)[0]] * 3
    forces = [0, 0]
    for action in (4, 1, 2, 0):
        np.testing.assert_array_equal(observation, np.concatenate([*past_observations[:3], forces[:2]]))
        assert observation in env.observation_space
        observation = env.step(action)[0]
        past_observations.insert(0, memoryless_env.step(action)[0])
        forces.insert(0, action / 2 - 1)


@needs_numba
def test_compiled_loop_matches_wrapper_with_disturbance_and_memory(monkeypatch):
    fast, reference = (
        make_model(algorithm, make_lab_env(25, disturbance=FULL_DISTURBANCE, memory_steps=3))
        for algorithm in (FastDQN, DQN)
    )
    patch_sampling(reference, copy.deepcopy(fast.get_rng()), monkeypatch)
    for model in (fast, reference):
        model.learn(152).learn(148, reset_num_timesteps=False)  # one episode spans both calls
    for name in ("observations", "next_observations"):
        np.testing.assert_allclose(*(getattr(model.replay_buffer, name) for model in (fast, reference)), atol=1e-5)
    np.testing.assert_allclose(get_weights(fast), get_weights(reference), atol=1e-5)
    assert fast.engine == "compiled"
    next_observations = [model.get_env().envs[0].step(1)[0] for model in (fast, reference)]
    np.testing.assert_allclose(*next_observations, atol=1e-5)


@needs_numba
def test_commands_accept_policy_with_memory(lab, short_stress_test, capsys):
    test_edits = {
        "TEST.length_scale": "Between(0.5, 2)",
        "TEST.push_n": "Between(0, 1)",
        "TEST.steps": 150,
    }
    lab.edit_script({"TOTAL_STEPS": 6_000, "learning_rate": 1e-3}, test_edits, script="examples/robust.py")
    namespace = lab.run_in_process("examples/robust.py")
    run = load_run(lab.get_newest_run())
    model = namespace["model"]
    assert run.settings["disturbance"]["delay_steps"] == [0, 8]
    assert not run.env_description
    assert run.conditions[1] == namespace["TEST"]
    assert run.policy.memory_steps == 8
    assert len({episode["drawn"]["length_scale"] for episode in run.summary["episodes"]}) == 5
    assert "between 0.35 and 5.0" in ReportPage(run.folder / "report.html").text
    env_result = Sb3EnvEvaluator(model, None).run_episodes(namespace["TEST"], TEST_STREAM)
    np.testing.assert_allclose(
        np.vstack([episode.states for episode in env_result]), run.test[STATE_COLUMNS], atol=1e-6
    )

    assert grade_submissions([run.folder / "report.html"], GradingConfig(TestPlan(episodes=2)))["score"][0] > 9
    watch.watch_run(run, lab.root / "a.gif", 0.1)
    stress_runs([run.folder], None)
    lab.edit_script({"TOTAL_STEPS": 0, "START_FROM": repr(run.name), "memory_steps": 8})
    lab.run_in_process()
    np.testing.assert_array_equal(load_run(lab.get_newest_run()).policy.weights[0], run.policy.weights[0])
    with pytest.raises(LabError, match="memory_steps=8"):
        lab.edit_script({"memory_steps": 0}).run_in_process()


def test_controller_receives_rounded_force():
    received_forces = []

    def record_force(x, x_dot, theta, theta_dot, force):
        received_forces.append(force)
        return 3.0 * len(received_forces)

    config = TestPlan(steps=3, disturbance=Disturbance(delay_steps=1)).build_config(Plant(force_levels=5))
    list(run_rollouts(Controller(record_force).bind_plant(Plant(force_levels=5)), config, 2))
    assert received_forces == [0, 5, 5, 0, 10, 10]


@pytest.mark.parametrize("seed", range(5))
def test_quadratic_program_matches_scipy_minimize(seed):
    rng = np.random.default_rng(seed)
    root, G, target, offset = (rng.normal(size=size) for size in ((4, 4), (6, 4), 4, 6))
    H = root @ root.T + np.eye(4)
    offset = offset / 9
    expected = optimize.minimize(
        lambda u: (u - 3 * target) @ H @ (u - 3 * target),
        np.zeros(4),
        constraints=optimize.LinearConstraint(G, -1 - offset, 1 - offset),
        tol=1e-10,
    )
    problem = QuadraticProgram(H, G, np.ones(6))
    np.testing.assert_allclose(problem.solve(3 * target, offset), expected.x, atol=1e-4)
    assert QuadraticProgram(H, G[[0, 0]], np.ones(2)).solve(target, np.array([-5, 5])) is None


def test_mpc_example_matches_lqr_until_saturation(lab):
    namespace = lab.edit_script({"STRESS": False}, script="examples/mpc.py").run_in_process("examples/mpc.py")
    small_state, large_state = np.array([0.1, 0, 0.02, 0]), np.array([0, 0, 0.1, 1.2])
    assert namespace["compute_force"](*small_state) == pytest.approx(-design(Plant()).K @ small_state)
    assert namespace["compute_force"](*large_state) == pytest.approx(10)
    assert load_run(lab.get_newest_run()).summary["solved"]


def test_kalman_example_ignores_velocity_measurements(lab):
    edits = {"STRESS": False, "TEST.noise_x_dot_m_s": 100, "TEST.noise_theta_dot_deg_s": 1_000}
    lab.edit_script(edits, script="examples/kalman.py").run_in_process("examples/kalman.py")
    summary = load_run(lab.get_newest_run()).summary
    assert summary["solved"]
    assert summary["rms_theta_deg"] < 0.5


@needs_numba
def test_stress_test_matches_between_env_and_simulator(short_stress_test):
    policy = design(Plant()).policy()
    plant = Plant(theta_limit_deg=3)
    evaluators = (
        SimulatorEvaluator(policy, plant, None),
        Sb3EnvEvaluator(make_model(DQN, make_lab_env(plant=plant)), policy),
    )
    evaluators[1].vec.reset()
    simulator_result, env_result = (stress.run_stress_test("", evaluator, plant) for evaluator in evaluators)
    np.testing.assert_array_equal(simulator_result.recovers, env_result.recovers)
    for name, sweep in simulator_result.sweeps.items():
        np.testing.assert_array_equal(sweep.survived, env_result.sweeps[name].survived)
    assert 0 < simulator_result.recovers.mean() < 1
    assert 0 < simulator_result.sweeps["length"].survived.mean() < 1


@needs_numba
def test_stress_runs_uses_saved_results_for_user_code(lab, default_run, short_stress_test, capsys):
    frames = wrap_env("gym.wrappers.FrameStackObservation({}, 2)")
    lab.edit_script(
        {"TOTAL_STEPS": 1_100, "NAME": "'frames'"}, frames, insert_after_training("run.stress()")
    ).run_in_process()
    lab.edit_script({"STRESS": True}, script="examples/pid.py").run_in_process("examples/pid.py")
    stacked, pid = lab.list_runs()
    expected_region = capsys.readouterr().out.rpartition("region of attraction (% of map)")[2].split()[0]
    report = shutil.copy(pid / "report.html", lab.root / "pid.html")
    stress_runs([stacked, report, default_run[0]], lab.root / "all.png")
    header, *rows = capsys.readouterr().out.partition("A level")[0].splitlines()
    (region,) = (row for row in rows if "region of attraction" in row)
    assert header.count("(saved)") == 2
    assert region.split()[-3] == expected_region

    saved = json.loads((pid / "stress.json").read_text())
    (pid / "stress.json").write_text(json.dumps({**saved, "recovers": ["1"]}))
    with pytest.raises(LabError, match="stress.json"):
        stress_runs([pid], None)


def test_stress_rejects_env_that_overrides_starts(lab, short_stress_test):
    code = "class StartOverride(gym.Wrapper):\n    def reset(self, **_): return self.env.reset(options={'low': 0})"
    lab.edit_script(
        {"TOTAL_STEPS": 1_100},
        insert_top_level_code(code),
        wrap_env("StartOverride({})"),
        insert_after_training("run.stress()"),
    )
    with pytest.raises(LabError, match="its own starts"):
        lab.run_in_process()
