"""`TestPlan(reference=...)`: what the agent observes, the validation, and saved runs."""

import math

import gymnasium as gym
import numpy as np
import pytest
from support import SHORT_RUN_EDITS, insert_top_level_code, make_lab_env, needs_numba, run_episode, wrap_env

from polelab import (
    Controller,
    Disturbance,
    LabError,
    Plant,
    Run,
    Settings,
    SineReference,
    StartAt,
    StepReference,
    TestPlan,
    load_run,
)
from polelab.agents.lqr import design
from polelab.agents.policy import NetworkPolicy
from polelab.evaluation.metrics import STATE_COLUMNS, build_test_log
from polelab.evaluation.rollout import TEST_STREAM, create_episode_rng

REFERENCE_CASES = [  # (reference, its value in m at the time t)
    pytest.param(StepReference(x_m=-0.5, at_s=1.0), lambda t: -0.5 * (t > 0.99), id="step"),
    pytest.param(StepReference(x_m=0.5, at_s=0.0), lambda t: 0.5, id="step_at_start"),
    pytest.param(
        SineReference(amplitude_m=0.3, frequency_hz=0.25), lambda t: 0.3 * math.sin(t * math.pi / 2), id="sine"
    ),
]


def make_reference_edits(reference):
    """Return the edits that give the script's test `reference`."""
    return insert_top_level_code("from polelab import SineReference, StepReference"), {"TEST.reference": reference}


@needs_numba
@pytest.mark.parametrize(("reference", "compute_expected_reference"), REFERENCE_CASES)
def test_compiled_rollout_matches_plain_gymnasium_loop(reference, compute_expected_reference):
    policy = design(Plant(), Q=[10, 1, 1, 1]).policy()
    test_plan = TestPlan(starts=StartAt(theta_deg=1), reference=reference)
    test_log = build_test_log([run_episode(policy, test_plan.build_config(Plant()))])

    env = gym.make("CartPole-v1").unwrapped
    env.reset(seed=0)
    env.state = np.array([0, 0, math.radians(1), 0])
    expected_rows = []
    for step in range(500):
        x_ref = compute_expected_reference(step * env.tau)
        action = policy.act(env.state - [x_ref, 0, 0, 0])
        expected_rows.append([*env.state, action, x_ref])
        env.step(action)
    rows = test_log[[*STATE_COLUMNS, "action", "x_ref"]].head(500).to_numpy(float)
    np.testing.assert_allclose(rows, expected_rows, atol=1e-6)


@pytest.mark.parametrize(("reference", "compute_expected_reference"), REFERENCE_CASES)
def test_env_with_memory_and_noise_matches_simulator(reference, compute_expected_reference):
    lqr_policy = design(Plant(), Q=[10, 1, 1, 1]).policy()
    weights = np.hstack([lqr_policy.weights[0] / 2, lqr_policy.weights[0] / 2, np.zeros((2, 1))])
    policy = NetworkPolicy("dqn", [weights], lqr_policy.biases, "ReLU", memory_steps=1)  # averages two observations
    disturbance = Disturbance(noise_x_m=0.01)
    episode = run_episode(policy, TestPlan(disturbance=disturbance, reference=reference).build_config(Plant()))
    assert episode.length > 100

    env = make_lab_env(memory_steps=1, disturbance=disturbance, reward=lambda x, *_: x)
    env.reference = reference
    env.np_random = create_episode_rng(TEST_STREAM, 0)
    observation, _ = env.reset()
    for step in range(100):
        expected_x = episode.states[step, 0] - compute_expected_reference(step * 0.02)
        assert observation[0] == pytest.approx(expected_x, abs=0.05)
        assert policy.act(observation) == episode.actions[step]
        observation, reward, *_ = env.step(policy.act(observation))
        assert reward == pytest.approx(episode.states[step + 1, 0])  # the reward receives the true x


def test_track_limit_applies_to_true_position():
    gains = design(Plant()).K
    controller = Controller(lambda x, *rest: -gains @ [x - 0.5, *rest]).bind_plant(Plant(force_levels=101))
    config = TestPlan(reference=StepReference(x_m=2.3, at_s=0)).build_config(Plant(force_levels=101))
    episode = run_episode(controller, config)
    assert episode.end == "position"
    assert episode.states[-1, 0] == pytest.approx(2.4, abs=0.05)


@pytest.mark.parametrize(
    ("make_test_plan", "expected_message"),
    [
        (lambda: TestPlan(reference=StepReference(x_m=-2.4)), "x_m = -2.4: .*x_limit_m = 2.4"),
        (lambda: TestPlan(reference=SineReference(amplitude_m=3)), "amplitude_m = 3.0: .*x_limit_m"),
        (lambda: TestPlan(reference=StepReference(at_s=10)), "the test ends at 10 s"),
        (lambda: TestPlan(reference=SineReference(frequency_hz=25)), "Nyquist"),
        (lambda: TestPlan(reference=StepReference(), target_x_m=1), "target_x_m = 1.0: .*reference=None"),
        (lambda: TestPlan(reference=StepReference(x_m=0)), "x_m = 0.0: .*reference=None"),
        (lambda: TestPlan(reference=StepReference(1.0)), "needs each value named"),
        (lambda: TestPlan(reference=1.0), r"use StepReference\(...\) or SineReference"),
    ],
)
def test_invalid_reference_is_rejected_before_any_file_is_written(tmp_path, make_test_plan, expected_message):
    with pytest.raises(LabError, match=expected_message):
        Run(Settings(test=make_test_plan()), tmp_path / "logs").save(design(Plant()).policy())
    assert not list(tmp_path.glob("logs/*"))


@pytest.mark.parametrize("reference", [StepReference(x_m=-0.5, at_s=1), SineReference(), None])
def test_saved_run_restores_reference(tmp_path, reference):
    run = Run(Settings(test=TestPlan(episodes=1, reference=reference)), tmp_path / "logs")
    run.save(design(Plant()).policy())
    run.save_log(run.test())
    saved_run = load_run(run.folder)
    assert saved_run.conditions[1].reference == reference
    assert ("x_ref" in saved_run.test) == (reference is not None)
    x_error = saved_run.test["x"] - saved_run.test.get("x_ref", 0)
    assert saved_run.summary["rms_x_m"] == pytest.approx(np.sqrt(np.mean(x_error**2)))


def test_step_may_occur_after_end_of_training_evaluations(lab):
    edits = make_reference_edits("StepReference(at_s=15)")
    lab.edit_script(SHORT_RUN_EDITS, {"TEST.steps": 1_000}, *edits).run_in_process()
    assert load_run(lab.get_newest_run()).summary["reference_step_m"] == 1


@needs_numba
@pytest.mark.parametrize("env_template", ["{}", "gym.wrappers.TransformReward({}, abs)"], ids=["simulator", "own_env"])
def test_default_network_follows_step_after_start_from(lab, default_run, env_template):
    edits = *make_reference_edits("StepReference()"), wrap_env(env_template)
    lab.edit_script({"START_FROM": repr(str(default_run.directory)), "TOTAL_STEPS": 0}, *edits).run_in_process()
    run = load_run(lab.get_newest_run())
    assert run.test.query("t > 5")["x"].mean() == pytest.approx(1, abs=0.3)
    assert run.summary["rise_time_s"] > 0


def test_comparison_varies_reference(lab):
    references = [StepReference(x_m=0.5, at_s=0), SineReference(amplitude_m=0.2)]
    lab.compare({"TEST.reference": references}, seeds=1, script="examples/lqr.py")
    runs = [load_run(path.parent) for path in sorted(lab.get_newest_run().glob("[0-9]*/settings.json"))]
    assert [run.conditions[1].reference for run in runs] == references
    assert [run.test["x_ref"].max() for run in runs] == pytest.approx([0.5, 0.2], abs=1e-3)
