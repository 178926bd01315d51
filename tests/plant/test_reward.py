"""Tests that a reward function has the same semantics on every engine as in Python."""

import functools
import itertools
import math
import random
import time
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from scipy import stats
from stable_baselines3.common.env_util import make_vec_env
from support import get_weights, make_lab_env, make_model, needs_numba

from polelab import LabError, Plant, QTable, Settings, plus_one
from polelab.plant.purity import find_impure_reference
from polelab.plant.reward import is_plus_one

pytestmark = needs_numba


def compute_guarded_sqrt(x, *_):
    try:
        return math.sqrt(x)
    except ValueError:
        return -1.0


def get_stored_column(model, name):
    return getattr(model.replay_buffer, name)[: model.replay_buffer.pos, 0]


@pytest.mark.parametrize(
    "reward",
    [
        lambda x, v, theta, *_: 1.0 * ((np.abs(x) < 0.5) + (np.abs(theta) < 0.01)),
        lambda x, v, theta, w, action, fallen: 2 ** -int(action + 1) - 5 * fallen,
        lambda x, *_: stats.norm.pdf(x),
        lambda *arguments: [type(value) for value in arguments] == [float] * 4 + [int, bool],
        compute_guarded_sqrt,
    ],
)
def test_replay_buffer_stores_python_rewards(reward):
    model = make_model(env=make_lab_env(reward=reward)).learn(120)
    columns = get_stored_column(model, "next_observations").tolist(), get_stored_column(model, "actions")[:, 0].tolist()
    calls = zip(*columns, get_stored_column(model, "dones").astype(bool).tolist(), strict=True)
    expected = [reward(*state, action, fallen) for state, action, fallen in calls]
    assert np.any(expected)
    np.testing.assert_allclose(get_stored_column(model, "rewards"), expected, atol=1e-5)


@pytest.mark.parametrize("env_count", [1, 3])
def test_reward_is_called_once_per_step_in_order(env_count):
    calls = 0

    def count_calls(*_):
        nonlocal calls
        calls += 1
        return calls

    Settings(reward=count_calls)
    env = make_vec_env(lambda: make_lab_env(reward=count_calls), env_count)
    model = make_model(env=env, n_steps=3).learn(600)
    assert calls == 600
    assert model.replay_buffer.rewards.ravel()[:600].tolist() == list(range(1, 601))
    QTable(Settings(method="q_table", reward=count_calls)).learn(50)
    assert calls == 650


def test_reward_global_rng_follows_seed():
    model = make_model(env=make_lab_env(reward=lambda *_: random.random() + np.random.rand())).learn(100)
    python_rng = random.Random(3)
    numpy_rng = np.random.RandomState(3)
    expected = [python_rng.random() + numpy_rng.rand() for _ in range(100)]
    np.testing.assert_allclose(get_stored_column(model, "rewards"), expected, rtol=1e-6)


def test_reward_can_read_model_timesteps():
    model = make_model(env=make_lab_env(reward=lambda *_: model.num_timesteps))
    assert get_stored_column(model.learn(100), "rewards").tolist() == list(range(100))


def test_is_plus_one_matches_only_constant_one():
    assert is_plus_one(lambda *_: 1.0)
    assert not any(map(is_plus_one, (lambda *_: 2.0, lambda *_: print() or 1.0, compute_guarded_sqrt, math.hypot)))


@pytest.mark.parametrize("wrap", [lambda env: env, gym.Wrapper], ids=["compiled", "hybrid"])
@pytest.mark.parametrize("expression", ["1 / (x - x)", "math.inf", "None", "1e39", "'1'", "unset"])
def test_reward_error_reports_state_and_preserves_model(tmp_path, wrap, expression):
    script = tmp_path / "user_reward.py"
    script.write_text(
        "def r(x, v, theta, w, a, fallen):\n"
        "    if x > 9: unset = 0.0\n"
        f"    return {expression} if fallen and theta < -0.1 else 1.0\n"
    )
    namespace = {"math": math}
    exec(compile(script.read_text(), str(script), "exec"), namespace)
    model = make_model(env=wrap(make_lab_env(reward=namespace["r"])), learning_starts=0)
    with pytest.raises(LabError, match=r"(?s)user_reward.py, line [13].*theta=-0.2.*fallen=True") as raised:
        model.learn(2_000)
    assert raised.value.code == ("reward_exception" if expression in ("1 / (x - x)", "unset") else "invalid_reward")
    assert np.isfinite(get_weights(model)).all()
    assert np.isfinite(model.replay_buffer.rewards).all()
    assert set(get_stored_column(model, "rewards")) <= {1}
    assert all(weight.is_contiguous() for weight in model.policy.parameters())


PLANT = Plant()
WEIGHT = 2.0
WEIGHTS = (1, np.float64(2))
MUTABLE_WEIGHTS = [1.0]
PURE_REWARDS = [
    lambda x, v, theta, *_: math.exp(-WEIGHT * abs(x)) * np.cos(theta) / PLANT.x_limit_m,
    lambda x, v, *_, gain=3: gain - sum(w * s**2 for w, s in zip(WEIGHTS, (x, v))),  # noqa: B905
    lambda *arguments: -np.linalg.norm(np.array([value for value in arguments[:4]]) @ np.diag([1, 2, 3, 4])),  # noqa: C416
    lambda x, *rest: -1 if rest[-1] else halve_value(x, 3) + np.clip(x, 0, math.pi),
    functools.partial(lambda weight, x, *_: weight * x, 2),
    plus_one,
]
IMPURE_REWARDS = [
    lambda *_: MUTABLE_WEIGHTS[0],
    lambda *_: np.random.rand(),
    lambda *_: random.random(),
    lambda *_: time.time(),
    lambda *_: 1 + 2 * abs((math if WEIGHT else np).e) / 3,
    lambda *_: halve_value.__globals__["WEIGHT"],
    lambda x, *_: x.__class__(1),
    lambda *_: sum(next(COUNTER) for _ in range(2)),
    lambda *_, memory=MUTABLE_WEIGHTS: memory[0],
    lambda *_: set_global_variable(),
    lambda *_: print() or 1,
    lambda *_: __import__("random").random(),
    functools.cache(plus_one),
]
COUNTER = itertools.count()


def halve_value(x, depth):
    return halve_value(x / 2, depth - 1) if depth else x


def set_global_variable():
    global CALLED
    CALLED = 1.0
    return 1.0


@pytest.mark.parametrize("reward", PURE_REWARDS + IMPURE_REWARDS)
def test_select_engine_compiles_only_pure_rewards(reward):
    engine = make_model(env=make_lab_env(reward=reward)).select_engine().engine
    assert engine == ("compiled" if reward in PURE_REWARDS else "hybrid")


def test_select_engine_uses_hybrid_for_impure_schedule():
    schedules = (
        (lambda progress_remaining: 1e-3 * progress_remaining),
        (lambda progress_remaining: set_global_variable()),
    )
    models = (make_model(env=make_lab_env(reward=PURE_REWARDS[0]), learning_rate=schedule) for schedule in schedules)
    assert [model.select_engine().engine for model in models] == ["compiled", "hybrid"]


REWARD_TERMS = [
    "halve_value(x, 2) + math.sin(theta) * action",
    "np.tanh(theta_dot) - WEIGHT * fallen",
    "next(counter) / 100",
    "(history.append(x) or sum(history[-3:]))",
    "random.gauss(0, 1) + (np.random.rand() if abs(theta) < 0.02 else 0)",
    "get_timesteps() / 100",
    "model.exploration_rate + model._current_progress_remaining",
    "model._n_updates + model.replay_buffer.pos / 7",
    "env.episode_length / 10",
]


@pytest.mark.parametrize("seed", range(16))
def test_stored_rewards_match_reference_loop(seed):
    terms = random.Random(seed).sample(REWARD_TERMS[: 2 if seed < 2 else None], 2 if seed < 2 else 3)
    code = "def get_timesteps(): return model.num_timesteps\n"
    code += f"def reward(x, x_dot, theta, theta_dot, action, fallen): return {' + '.join(terms)}"

    def execute_script():
        namespace = {**globals(), "counter": itertools.count(), "history": []}
        exec(code, namespace)
        namespace["env"] = make_lab_env(30, reward=namespace["reward"])
        return namespace

    namespace = execute_script()
    steps = 200
    model = namespace["model"] = make_model(env=namespace["env"], seed=seed)
    model.learn(steps, (lambda *_: True) if seed % 4 == 3 else None)
    assert (model.engine == "compiled") == (seed < 2)

    reference = execute_script()
    expected = []
    random.seed(seed)
    np.random.seed(seed)
    reference["env"].reset(seed=seed)
    for step, action in enumerate(get_stored_column(model, "actions")[:, 0]):
        reference["model"] = SimpleNamespace(  # as SB3 has them just before this step
            num_timesteps=step,
            _current_progress_remaining=1 - step / steps,
            exploration_rate=model.exploration_schedule(1 - step / steps) if step else 0.0,
            _n_updates=max(0, step // 4 - 50 // 4),
            replay_buffer=SimpleNamespace(pos=step),
        )
        _, reward, terminated, truncated, _ = reference["env"].step(action)
        expected.append(reward)
        if terminated or truncated:
            reference["env"].reset()
    np.testing.assert_allclose(get_stored_column(model, "rewards"), expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    "definitions, is_pure",
    [
        ("lazy from numpy import cos as function", True),
        ("lazy import numpy\nfunction = lambda x: numpy.cos(x)", True),
        ("GAINS = frozendict(x=2.0)\nfunction = lambda x: GAINS['x'] * x", True),
        ("GAINS = frozendict(x=[2.0])\nfunction = lambda x: GAINS['x'][0] * x", False),
        ("lazy from user_module_with_side_effects import function", False),
    ],
)
def test_find_impure_reference_handles_lazy_imports_and_frozendict(definitions, is_pure):
    namespace = {"__name__": "script"}
    exec(f"{definitions}\ndef reward(x): return function(x)", namespace)
    assert (not find_impure_reference(namespace["reward"])) == is_pure
