"""Tests of the physics against Gymnasium and closed-form results."""

import math

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from support import make_lab_env, run_episode

from polelab import CartPoleLab, Disturbance, LabError, Plant, StartAt, Starts, TestPlan
from polelab.agents.policy import NetworkPolicy
from polelab.evaluation.rollout import TEST_STREAM, create_episode_rng
from polelab.plant import physics
from polelab.plant.parameters import build_simulation_config

FEEDBACK_POLICY = NetworkPolicy("lqr", [np.array([[0, 0, 0, 0], [1, 2, 30, 8]])], [np.zeros(2)], "ReLU")


def make_config(plant=None, starts=None, **disturbance):
    return build_simulation_config(plant or Plant(), starts or Starts(), Disturbance(**disturbance), 300)


@pytest.mark.parametrize("seed", range(8))
def test_rollout_matches_gymnasium_step(seed):
    rng = np.random.default_rng(seed)
    cart = gym.make("CartPole-v1").unwrapped
    plant = Plant()
    if seed:
        names = "cart_mass_kg pole_mass_kg half_length_m force_n gravity_m_s2 time_step_s".split()
        values = [getattr(plant, name) * rng.uniform(0.4, 2.5) for name in names]
        integrator = "semi-implicit" if seed % 2 else "euler"
        plant = Plant(**dict(zip(names, values, strict=True)), integrator=integrator)
        cart.masscart, cart.masspole, cart.length, cart.force_mag, cart.gravity, cart.tau = values
        cart.total_mass = cart.masscart + cart.masspole
        cart.kinematics_integrator = integrator
        cart.polemass_length = cart.masspole * cart.length
    for episode_index in range(20):
        episode = run_episode(FEEDBACK_POLICY, make_config(plant), episode_index)
        cart.np_random = create_episode_rng(TEST_STREAM, episode_index)
        start, _ = cart.reset()
        np.testing.assert_allclose(episode.states[0], start, atol=1e-8)
        for step, action in enumerate(episode.actions[:60]):
            cart.state = episode.states[step].copy()
            _, _, terminated, _, _ = cart.step(int(action))
            np.testing.assert_allclose(episode.states[step + 1], cart.state, rtol=0, atol=1e-9)
            assert terminated == physics.has_fallen(episode.config, episode.states[step + 1])


@pytest.mark.parametrize(
    "overrides, expected",
    [
        (dict(cart_mass_kg=5), (1.98, -1.48)),
        (dict(pole_mass_kg=1), (7.37, -9.53)),
        (dict(half_length_m=1), (9.68, -6.49)),
    ],
)
def test_plant_parameters_update_derived_masses(overrides, expected):
    start = StartAt(theta_deg=math.degrees(0.1))
    env = make_lab_env(plant=Plant(**overrides), starts=start)
    env.reset(seed=0)
    np.testing.assert_allclose(env.step(1)[0][[1, 3]] / 0.02, expected, atol=0.006)
    accelerations = physics.compute_accelerations(make_config(Plant(**overrides)), (0, 0, 0.1, 0), 10)
    np.testing.assert_allclose(accelerations, expected, atol=0.006)


def test_wrapper_recomputes_masses_set_on_inner_env():
    env = make_lab_env(starts=StartAt(theta_deg=math.degrees(0.1)))
    env.unwrapped.masspole = 1.0
    env.reset()
    np.testing.assert_allclose(env.step(1)[0][[1, 3]] / 0.02, (7.37, -9.53), atol=0.006)


@pytest.mark.parametrize(
    "disturbance",
    [
        dict(push_n=-6, push_at_s=0.4, push_for_s=0.2),
        dict(noise_theta_deg=1, noise_x_m=0.1, noise_x_dot_m_s=0.1, noise_theta_dot_deg_s=3),
        dict(delay_steps=2),
        dict(friction_n_s_m=3),
    ],
)
def test_disturbance_matches_between_wrapper_and_rollout(disturbance):
    starts = Starts(x_m=0.5, theta_deg=2)
    env = make_lab_env(starts=starts, disturbance=Disturbance(**disturbance))
    episode = run_episode(FEEDBACK_POLICY, make_config(starts=starts, **disturbance)._replace(max_steps=60))
    env.np_random = create_episode_rng(TEST_STREAM, 0)
    observation, _ = env.reset()
    for step, action in enumerate(episode.actions):
        assert FEEDBACK_POLICY.act(observation) == action
        observation = env.step(int(action))[0]
        np.testing.assert_allclose(env.unwrapped.state, episode.states[step + 1], atol=1e-9)
    undisturbed = run_episode(FEEDBACK_POLICY, make_config(starts=starts)._replace(max_steps=60))
    assert not np.array_equal(undisturbed.states, episode.states)


def test_net_force_sums_delayed_motor_push_and_friction():
    config = make_config(push_n=3, push_at_s=0.1, push_for_s=0.04, delay_steps=2, friction_n_s_m=0.5)
    action_buffer = [0] * physics.ACTION_BUFFER_SIZE
    forces = []
    for step, action in enumerate([1, 0, 0, 1, 1, 1, 0, 0]):
        motor_force = physics.compute_motor_force(config, action, action_buffer, step)
        forces.append(physics.compute_net_force(config, (0, 2.0, 0, 0), motor_force, step))
    assert forces == [-1, -1, 9, -11, -11, 12, 12, 9]


def test_noise_has_requested_deviation_and_preserves_state():
    env = make_lab_env(starts=StartAt(), disturbance=Disturbance(noise_theta_deg=2))
    env.reset(seed=0)
    observations = np.array([env.reset()[0] for _ in range(2_000)])
    assert np.degrees(observations[:, 2].std()) == pytest.approx(2, rel=0.06)
    assert not observations[:, [0, 1, 3]].any()
    assert not env.unwrapped.state.any()


def test_start_at_converts_degrees():
    assert make_lab_env(starts=StartAt(theta_deg=5)).reset()[0][2] == pytest.approx(0.0872665)


def test_reward_gets_fallen_false_on_truncation():
    env = make_lab_env(3, reward=lambda x, x_dot, theta, theta_dot, action, fallen: float(fallen))
    env.reset(seed=0)
    assert [env.step(step % 2)[1:4] for step in range(3)][-1] == (0.0, False, True)


@pytest.mark.parametrize(
    "construct, code, parameter",
    [
        (lambda: Plant(integrator="rk4"), "invalid_value", "integrator"),
        (lambda: Plant(half_length_m=0), "invalid_value", "half_length_m"),
        (lambda: Plant(cart_mass_kg=math.nan), "invalid_value", "cart_mass_kg"),
        (lambda: Plant(half_lenght_m=1), "unknown_name", "half_lenght_m"),
        (lambda: StartAt(theta=5), "unknown_name", "theta"),
        (lambda: make_config(starts=StartAt(theta_deg=15)), "start_outside_limits", "starts"),
        (lambda: make_config(starts=Starts(x_m=2.39)), "start_outside_limits", "starts"),
        (lambda: make_config(push_n=5, push_for_s=0.001), "push_too_short", "push_for_s"),
        (lambda: Disturbance(delay_steps=0.5), "invalid_value", "delay_steps"),
        (lambda: CartPoleLab(gym.make("Acrobot-v1")), "not_cartpole", "env"),
        (lambda: CartPoleLab(gym.Wrapper(gym.make("CartPole-v1"))), "inner_wrapper", "env"),
    ],
)
def test_constructors_reject_invalid_values(construct, code, parameter):
    with pytest.raises(LabError) as raised:
        construct()
    assert raised.value.code == code
    assert raised.value.parameter == parameter


@pytest.mark.parametrize(
    "construct, pattern",
    [
        (lambda: Plant(integrator="rk4"), "'euler' or 'semi-implicit'"),
        (lambda: Plant(half_length_m=0), "half_length_m = 0"),
        (lambda: Plant(half_lenght_m=1), "Did you mean 'half_length_m'"),
        (lambda: StartAt(theta=5), "Did you mean 'theta_deg'"),
        (lambda: StartAt(5), r"StartAt\(.*x_m="),
        (lambda: make_config(starts=StartAt(theta_deg=15)), "theta_limit_deg = 12"),
        (lambda: make_config(starts=Starts(x_m=2.39)), "x_limit_m = 2.4"),
        (lambda: Disturbance(delay_steps=0.5), "integer"),
        (lambda: TestPlan(episodes=1_000, steps=100_000), "10,000,000"),
        (lambda: CartPoleLab(gym.Wrapper(gym.make("CartPole-v1"))), r"Wrapper\(CartPoleLab\("),
    ],
)
def test_error_message_names_limit_or_correction(construct, pattern):
    with pytest.raises(LabError, match=pattern):
        construct()


@pytest.mark.filterwarnings("ignore")
def test_wrapper_passes_check_env_with_wide_limits():
    plant = Plant(x_limit_m=20, theta_limit_deg=90)
    env = make_lab_env(plant=plant, starts=StartAt(x_m=15, theta_deg=60))
    check_env(env, skip_render_check=True)
    assert env.spec.make().reset()[0] in env.observation_space


@pytest.mark.parametrize("action", [-1, 0, 1, 2, True, 1.0, np.int64(1), np.array([1]), None])
def test_inner_action_space_matches_gymnasium(action):
    inner_space = make_lab_env().unwrapped.action_space
    gymnasium_space = gym.make("CartPole-v1").action_space
    assert inner_space == gymnasium_space
    assert inner_space.contains(action) == gymnasium_space.contains(action)
