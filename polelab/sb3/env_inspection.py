"""Inspects SB3's vectorized envs: their wrappers, and whether the lab's physics reproduces their steps."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from gymnasium.envs.classic_control.cartpole import CartPoleEnv
from gymnasium.wrappers import NormalizeObservation, NormalizeReward, TimeLimit
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper, VecNormalize

from polelab.bootstrap.vendored import find_imported_edits
from polelab.errors import LabError
from polelab.plant.parameters import Disturbance, Starts, build_simulation_config
from polelab.plant.physics import SimulationConfig
from polelab.plant.reward import Reward, plus_one
from polelab.plant.wrapper import ENV_ATTRIBUTE_NAMES, GYM_WRAPPERS, CartPoleLab, Env, iter_env_layers, read_plant
from polelab.sb3.modifications import Modification, ModificationKind, describe_modifications, find_modifications

type VecStepResult = tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]]  # what VecEnv.step returns


def iter_vec_layers(vec_env: VecEnv) -> Iterator[VecEnv]:
    """Yield the VecEnvWrappers of `vec_env`, outermost first, and then the unwrapped VecEnv."""
    while isinstance(vec_env, VecEnvWrapper):
        yield vec_env
        vec_env = vec_env.venv
    yield vec_env


def make_step_function(vec_env: Any) -> Callable[[np.ndarray], VecStepResult]:
    """Return `vec_env.step`, or for an unmodified DummyVecEnv an equivalent without its slow deep copies."""
    is_modified = find_modifications(vec_env, DummyVecEnv) or find_imported_edits("stable_baselines3")
    if is_modified or not isinstance(vec_env.observation_space, spaces.Box):
        return vec_env.step
    envs = vec_env.envs
    observations = vec_env.buf_obs[None]
    rewards = vec_env.buf_rews
    dones = vec_env.buf_dones

    def step_envs(actions: np.ndarray) -> VecStepResult:
        infos = []
        for index, env in enumerate(envs):
            observation, rewards[index], terminated, truncated, info = env.step(actions[index])
            infos.append({**info, "TimeLimit.truncated": truncated and not terminated})
            dones[index] = done = terminated or truncated
            if done:
                infos[index]["terminal_observation"] = observation
                observation, vec_env.reset_infos[index] = env.reset()
            observations[index] = observation
        return observations.copy(), rewards.copy(), dones.copy(), infos

    return step_envs


NORMALIZERS = (VecNormalize, NormalizeObservation, NormalizeReward)
SUPPORTED_ENV_TYPES = (DummyVecEnv, Monitor, CartPoleLab, *GYM_WRAPPERS, CartPoleEnv)


class UnsupportedConfigError(Exception):
    """A configuration that cannot be compiled. The message gives the reason, and is shown to the user."""


class EnvStack(NamedTuple):
    """One supported CartPole env and its wrappers."""

    cart: CartPoleEnv
    wrapper: CartPoleLab | None
    monitor: Monitor[Any, Any] | None
    monitor_records_reward: bool  # False if the Monitor is inside CartPoleLab, and so records +1 per step
    time_limits: list[TimeLimit[Any, Any]]
    config: SimulationConfig
    reward: Reward


def require_condition(condition: object, reason: str) -> None:
    """Raise UnsupportedConfigError with `reason` if `condition` is false."""
    if not condition:
        raise UnsupportedConfigError(reason)


def find_lab_wrappers(vec_env: VecEnv) -> list[CartPoleLab]:
    """Return all CartPoleLab wrappers in `vec_env`, in env order."""
    return [layer for layer in list_all_layers(vec_env) if isinstance(layer, CartPoleLab)]


def list_all_layers(vec_env: VecEnv) -> list[Any]:
    """Return every wrapper and env in `vec_env`, outermost first."""
    outer = list(iter_vec_layers(vec_env))
    return [*outer, *(layer for env in getattr(outer[-1], "envs", ()) for layer in iter_env_layers(env))]


def find_env_modifications(vec_env: VecEnv) -> list[Modification]:
    """Return the wrappers, subclasses, replaced methods and library edits that user code added to `vec_env`."""
    modifications = []
    for layer in list_all_layers(vec_env):
        if isinstance(layer, NormalizeObservation) or (isinstance(layer, VecNormalize) and layer.norm_obs):
            modifications.append(Modification(ModificationKind.NORMALIZER, type(layer).__name__))
        else:
            modifications += find_modifications(layer, *SUPPORTED_ENV_TYPES)
    modifications += [Modification(ModificationKind.OTHER, edit) for edit in find_imported_edits("gymnasium")]
    return list(dict.fromkeys(modifications))


def inspect_env_stacks(vec_env: VecEnv) -> list[EnvStack]:
    """Return one EnvStack per env. Raise UnsupportedConfigError unless all are identical, supported CartPoles."""
    modifications = find_env_modifications(vec_env)
    require_condition(not modifications, f"the env has {describe_modifications(modifications)}")
    stacks = [_inspect_env_stack(env) for env in vars(vec_env)["envs"]]
    are_identical = len({(stack.config, id(stack.reward)) for stack in stacks}) == 1
    require_condition(are_identical, "the environments differ from each other")
    return stacks


def _inspect_env_stack(env: Env) -> EnvStack:
    *layers, cart = iter_env_layers(env)
    wrapper_types = [type(layer) for layer in layers]
    require_condition(
        max(wrapper_types.count(Monitor), wrapper_types.count(CartPoleLab)) < 2, "a wrapper is used twice"
    )
    wrapper = layers[wrapper_types.index(CartPoleLab)] if CartPoleLab in wrapper_types else None
    monitor = layers[wrapper_types.index(Monitor)] if Monitor in wrapper_types else None
    outside_monitor = wrapper_types[: wrapper_types.index(Monitor)] if monitor else []
    require_condition(TimeLimit not in outside_monitor, "a TimeLimit is outside the Monitor")
    if monitor:
        require_condition(
            not monitor.info_keywords + monitor.reset_keywords, "the Monitor has info_keywords or reset_keywords"
        )
    require_condition(not cart._sutton_barto_reward, "sutton_barto_reward is on")

    time_limits = [layer for layer in layers if type(layer) is TimeLimit]
    max_steps = min((limit._max_episode_steps for limit in time_limits), default=2**62)
    try:
        if wrapper:
            wrapper.refresh_config()
            config = build_simulation_config(wrapper.plant, wrapper.starts, wrapper.disturbance, 0)
        else:
            config = build_simulation_config(read_plant(cart), Starts(), Disturbance(), 0)
    except LabError:
        raise UnsupportedConfigError("the env's parameters are outside the ranges of Plant") from None
    is_consistent = math.isclose(cart.total_mass, cart.masscart + cart.masspole, rel_tol=1e-14)
    is_consistent &= math.isclose(cart.polemass_length, cart.masspole * cart.length, rel_tol=1e-14)
    require_condition(is_consistent, "the env's total_mass or polemass_length is stale; CartPoleLab recomputes them")
    return EnvStack(
        cart=cart,
        wrapper=wrapper,
        monitor=monitor,
        monitor_records_reward=CartPoleLab not in outside_monitor,
        time_limits=time_limits,
        config=config._replace(max_steps=int(max_steps)),
        reward=wrapper.reward if wrapper else plus_one,
    )


_TIME_LIMIT_HINT = "Give max_episode_steps=... to gym.make() instead."
_ATTRIBUTE_HINTS = frozendict(
    {
        **{name: f"Use Plant({name}=...) instead." for name in (*ENV_ATTRIBUTE_NAMES, "force_levels")},
        **{attribute: f"Use Plant({name}=...) instead." for name, attribute in ENV_ATTRIBUTE_NAMES.items()},
        "max_episode_steps": _TIME_LIMIT_HINT,
        "_max_episode_steps": _TIME_LIMIT_HINT,
        "state": "Use StartAt(...) instead.",
    }
)


def require_lab_wrappers(vec_env: VecEnv | None) -> list[CartPoleLab]:
    """Return the CartPoleLab of each env. Raise LabError if the lab could not run its test on `vec_env`."""
    if vec_env is None:
        raise LabError(
            "The model has no env to train in. Load it with DQN.load(path, env=...).",
            code="missing_env",
            parameter="env",
        )
    if not isinstance(vec_env.unwrapped, DummyVecEnv):
        raise LabError(
            f"{type(vec_env.unwrapped).__name__} keeps its envs where the lab cannot reach them for "
            "the test. Leave out vec_env_cls: for CartPole, the default is also faster.",
            code="unsupported_vec_env",
            parameter="vec_env_cls",
            value=type(vec_env.unwrapped).__name__,
        )
    wrappers = find_lab_wrappers(vec_env)
    if len(wrappers) != vec_env.num_envs:
        raise LabError(
            f"The model's env needs one CartPoleLab wrapper per env, but has {len(wrappers)} in {vec_env.num_envs} "
            "env(s), so training would ignore the settings. Write: train_env = make_vec_env(create_env, n_envs=1)\n"
            "and end create_env() with: return CartPoleLab(env, PLANT, reward, STARTS, DISTURBANCE)",
            code="wrapper_count",
            parameter="env",
            value=len(wrappers),
        )
    return wrappers


def validate_wrapper_attributes(vec_env: VecEnv) -> None:
    """Raise LabError if a CartPole parameter was assigned on a wrapper.

    An assignment such as `env.length = 1` only adds an unused attribute to the outermost wrapper.
    """
    for layer in list_all_layers(vec_env):
        if type(layer) in SUPPORTED_ENV_TYPES and type(layer) is not CartPoleEnv:
            for name in vars(layer).keys() & _ATTRIBUTE_HINTS.keys():
                if (type(layer), name) != (TimeLimit, "_max_episode_steps"):
                    raise LabError(
                        f"Setting env.{name} on a wrapper has no effect. {_ATTRIBUTE_HINTS[name]}",
                        code="ignored_attribute",
                        parameter=name,
                        value=vars(layer)[name],
                    )


def get_time_limit(vec_env: VecEnv) -> int | None:
    """Return the maximum episode length of the first env in steps, or None if it has no TimeLimit.

    Raises:
        LabError: The outermost TimeLimit has no effect, because an inner one is shorter.
    """
    layers = iter_env_layers(vars(vec_env.unwrapped)["envs"][0])
    limits = [layer._max_episode_steps for layer in layers if isinstance(layer, TimeLimit)]
    if limits and limits[0] > min(limits):
        raise LabError(
            f"The outer TimeLimit of {limits[0]} steps does nothing: an inner one stops at "
            f"{min(limits)}. Remove it. {_TIME_LIMIT_HINT}",
            code="ignored_time_limit",
            parameter="max_episode_steps",
            value=limits[0],
        )
    return min(limits, default=None)
