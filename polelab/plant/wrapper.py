"""CartPoleLab: a Gymnasium wrapper that applies the lab's plant, reward, initial states and disturbances."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleEnv
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from polelab.errors import LabError
from polelab.plant import kernels, physics
from polelab.plant.parameters import Disturbance, ParameterRanges, Plant, StartAt, Starts, build_simulation_config
from polelab.plant.physics import State
from polelab.plant.reference import Reference
from polelab.plant.reward import Reward, bind_force_argument, compute_reward, plus_one, validate_reward
from polelab.validation import make_int_validator, make_type_validator

type Env = gym.Env[Any, Any]
GYM_WRAPPERS = (TimeLimit, OrderEnforcing, PassiveEnvChecker)  # the wrappers that gym.make adds

ENV_ATTRIBUTE_NAMES = frozendict(
    {  # maps each Plant field to its CartPoleEnv attribute
        "cart_mass_kg": "masscart",
        "pole_mass_kg": "masspole",
        "half_length_m": "length",
        "force_n": "force_mag",
        "gravity_m_s2": "gravity",
        "time_step_s": "tau",
        "x_limit_m": "x_threshold",
        "theta_limit_deg": "theta_threshold_radians",
        "integrator": "kinematics_integrator",
    }
)


def iter_env_layers(env: Env) -> Iterator[Any]:
    """Yield the wrappers of `env`, outermost first, and then the unwrapped env."""
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env
    yield env


def read_plant(cart: CartPoleEnv, force_levels: int = 2) -> Plant:
    """Return the Plant that `cart` currently simulates. Raise LabError if a value is out of range."""
    return Plant(**read_plant_values(cart), force_levels=force_levels)


def read_plant_values(cart: CartPoleEnv) -> dict[str, Any]:
    """Return the current parameters of `cart`, unvalidated, with the names and units of Plant."""
    values = {name: getattr(cart, attribute) for name, attribute in ENV_ATTRIBUTE_NAMES.items()}
    limit = values["theta_limit_deg"]
    values["theta_limit_deg"] = None if limit == math.inf else round(math.degrees(limit), 12)
    if values["integrator"] == "semi-implicit euler":
        values["integrator"] = "semi-implicit"
    return values


def write_plant(cart: CartPoleEnv, plant: Plant) -> None:
    """Write the non-default fields of `plant` to `cart`. Its other attributes stay unchanged."""
    for name, attribute in ENV_ATTRIBUTE_NAMES.items():
        value = getattr(plant, name)
        if value != Plant.get_defaults()[name]:
            setattr(cart, attribute, math.radians(value or math.inf) if "_deg" in name else value)


def _set_masses(cart: CartPoleEnv, cart_mass: float, pole_mass: float, length: float) -> None:
    cart.masscart = cart_mass
    cart.masspole = pole_mass
    cart.length = length
    cart.total_mass = pole_mass + cart_mass  # Gymnasium derives these two only once
    cart.polemass_length = pole_mass * length


class _FastBinarySpace(gym.spaces.Discrete[Any]):
    """Discrete(2) with a fast `contains`. Gymnasium's general check takes as long as its physics step."""

    def contains(self, x: Any) -> bool:
        return (type(x) is int and 0 <= x <= 1) or super().contains(x)


class _ConfigInputs(NamedTuple):
    """The values that `CartPoleLab.config` was built from. A change to one takes effect at the next reset."""

    time_step: float
    starts: Starts | StartAt
    disturbance: Disturbance
    reference: Reference | None


class CartPoleLab(gym.Wrapper[Any, Any, Any, Any], gym.utils.RecordConstructorArgs):
    """A wrapper for `gym.make("CartPole-v1")`. Gymnasium's `step` still integrates the physics.

    Args:
        env: A CartPole env, with no wrappers other than Monitor and those that `gym.make` adds.
        plant: The physical parameters. Its non-default fields are written to `env`.
        reward: A function of (x, x_dot, theta, theta_dot, action, fallen), called on the state after each step.
        starts: The initial states. The default is Gymnasium's distribution.
        disturbance: Pushes, sensor errors, motor errors and parameter scales. The default is none.
        memory_steps: The number of previous observations and forces appended to each observation.

    Raises:
        LabError: `env` is unsupported, or an argument is invalid.
    """

    # Set during a test. Called on each step with (state, action, motor_force, next_state, terminated).
    # Its result replaces `truncated`.
    step_recorder: Callable[[State, int, float, State, bool], bool] | None = None
    # Set during a test. From the next reset, it is subtracted from the observed x.
    reference: Reference | None = None

    def __init__(
        self,
        env: Env,
        plant: Plant | None = None,
        reward: Reward = plus_one,
        starts: Starts | StartAt | None = None,
        disturbance: Disturbance | None = None,
        memory_steps: int = 0,
    ) -> None:
        gym.utils.RecordConstructorArgs.__init__(
            self, plant=plant, reward=reward, starts=starts, disturbance=disturbance,
            memory_steps=memory_steps, _disable_deepcopy=True,
        )  # fmt: skip
        gym.Wrapper.__init__(self, env)
        *wrappers, self.cart = iter_env_layers(env)
        if not isinstance(self.cart, CartPoleEnv):
            name = type(self.cart).__name__
            raise LabError(
                f'env is a {name}, but CartPoleLab needs a CartPole. Use gym.make("CartPole-v1").',
                code="not_cartpole",
                parameter="env",
                value=name,
            )
        for wrapper in wrappers:
            if type(wrapper) not in GYM_WRAPPERS and type(wrapper).__name__ != "Monitor":
                name = type(wrapper).__name__
                raise LabError(
                    f"{name} is inside CartPoleLab, which would hide what it does. "
                    f"Put it outside: {name}(CartPoleLab(...)).",
                    code="inner_wrapper",
                    parameter="env",
                    value=name,
                )
        plant = make_type_validator(Plant)("plant", plant or Plant())
        write_plant(self.cart, plant)
        self._force_levels = plant.force_levels  # Gymnasium supports only two; `step` sets its force_mag
        self.action_space = gym.spaces.Discrete(self._force_levels)
        self.cart.action_space = _FastBinarySpace(2)
        self.reward = validate_reward("reward", reward)
        self.starts = make_type_validator(Starts, StartAt)("starts", starts or Starts())
        self.disturbance = make_type_validator(Disturbance)("disturbance", disturbance or Disturbance())
        self.episode_length = 0
        self.action_buffer = [0] * physics.ACTION_BUFFER_SIZE
        self.memory_steps = make_int_validator(0, kernels.MAX_MEMORY_STEPS)("memory_steps", memory_steps)
        self.last_observation = np.zeros(kernels.get_observation_size(self.memory_steps), np.float32)
        self.sampled_disturbance = np.zeros(physics.DISTURBANCE_FIELD_COUNT)  # for this episode
        self.nominal_plant = read_plant(self.cart, self._force_levels)
        self.parameter_ranges = ParameterRanges()
        self._synced_values: tuple[object, ...] = ()  # the env's parameters and the reward at the last sync
        self.last_state: State | None = None  # the state that the last reset or step produced
        self._config_inputs: _ConfigInputs | None = None
        self.refresh_config()
        high = [2 * self.cart.x_threshold, np.inf, 2 * self.cart.theta_threshold_radians, np.inf]
        bounds = np.array(high, np.float32)  # as CartPoleEnv derives them, but from our limits
        self.cart.observation_space = gym.spaces.Box(-bounds, bounds)
        if self.memory_steps:
            forces = np.ones(self.memory_steps, np.float32)
            bounds = np.append(np.tile(bounds, self.memory_steps + 1), forces)
            self.observation_space = gym.spaces.Box(-bounds, bounds)

    @property
    def plant(self) -> Plant:
        """The plant that the env currently simulates. Not validated: a wrapper may set any value, such as force 0."""
        return self.nominal_plant.copy_unvalidated(**read_plant_values(self.cart))

    def refresh_config(self) -> None:
        """Rebuild `config` from the env's current parameters, `starts`, `disturbance` and `reference`."""
        self.config = build_simulation_config(self.plant, self.starts, self.disturbance, 0)
        if self.reference:
            self.config = self.reference.apply_to(self.config)
        # While the disturbance is unchanged, the current episode keeps its sample.
        if self._config_inputs is None or self._config_inputs.disturbance != self.disturbance:
            self.sampled_disturbance[:] = self.config.highs
        self.config = physics.apply_disturbance(self.config, self.sampled_disturbance.tolist())
        self._config_inputs = _ConfigInputs(self.cart.tau, self.starts, self.disturbance, self.reference)
        self._sync_env_parameters()

    def _sync_env_parameters(self) -> None:
        """Recompute the env's derived masses, copy its force and limits to `config`, and rebind the reward."""
        cart = self.cart
        _set_masses(cart, cart.masscart, cart.masspole, cart.length)
        limits = {"x_limit": cart.x_threshold, "theta_limit": cart.theta_threshold_radians}
        self.config = self.config._replace(force=float(cart.force_mag), **limits)
        self._bound_reward = bind_force_argument(self.reward, self.config)

    def record_parameters(self) -> None:
        """Add the plant and disturbance values that are in effect to `parameter_ranges`."""
        assert self._config_inputs is not None
        self.parameter_ranges.record_values(read_plant_values(self.cart) | vars(self._config_inputs.disturbance))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Sample an initial state and a disturbance, and return (observation, info)."""
        _, info = self.env.reset(seed=seed, options=options)
        if self._config_inputs != (self.cart.tau, self.starts, self.disturbance, self.reference):
            self.refresh_config()
        self.episode_length = 0
        self._synced_values = ()
        self.last_state = physics.adjust_start(self.config, self._read_state(), self.np_random)
        self.cart.state = np.array(self.last_state)
        if options:  # Gymnasium's "low" and "high"
            self.parameter_ranges.direct_writes.add("starts")
        physics.sample_disturbance(self.config, self.sampled_disturbance, self.np_random)
        self.config = physics.apply_disturbance(self.config, self.sampled_disturbance.tolist())
        kernels.reset_observation(self.last_observation, self._measure_state(self.last_state))
        return self.last_observation.copy(), info

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        """Apply `action` for one time step, and return (observation, reward, terminated, truncated, info)."""
        cart = self.cart
        step = self.episode_length
        requested_action = action
        action = int(action)
        if not (0 <= action < self._force_levels and action == requested_action):
            raise LabError(
                f"action = {requested_action!r}: use 0 (left) to {self._force_levels - 1} (right).",
                code="invalid_value",
                parameter="action",
                value=requested_action,
            )
        if cart.state is None:
            raise gym.error.ResetNeeded("Call reset() before step().")
        state = self._read_state()
        full_force = cart.force_mag
        nominal_masses = cart.masscart, cart.masspole, cart.length
        current_values = nominal_masses, full_force, cart.gravity, self.reward
        if current_values != self._synced_values:  # a new episode, or a change by a wrapper or a callback
            self._synced_values = current_values
            self._sync_env_parameters()
            self.record_parameters()
        if state != self.last_state:
            self.parameter_ranges.direct_writes.add("state" if step else "starts")

        config = self.config
        motor_force = physics.compute_motor_force(config, action, self.action_buffer, step)
        force = physics.compute_net_force(config, state, motor_force, step)
        cart.force_mag = abs(force)
        scales = config.cart_mass_scale, config.pole_mass_scale, config.length_scale
        is_scaled = scales != (1, 1, 1)
        if is_scaled:
            cart_mass = cart.masscart * config.cart_mass_scale
            pole_mass = cart.masspole * config.pole_mass_scale
            _set_masses(cart, cart_mass, pole_mass, cart.length * config.length_scale)
        try:
            _, env_reward, terminated, truncated, info = self.env.step(1 if force > 0 else 0)
        finally:
            cart.force_mag = full_force
            if is_scaled:
                _set_masses(cart, *nominal_masses)
        if env_reward != 1 and not cart.steps_beyond_terminated:
            raise LabError(
                f"Gymnasium's CartPole gave the reward {env_reward!r}, but the lab would replace "
                "it. Undo that edit or option, and write your reward in the script's reward().",
                code="env_reward_ignored",
                parameter="reward",
                value=env_reward,
            )
        next_state = self._read_state()
        terminated = bool(terminated)
        if config.swings_freely:
            next_state = physics.wrap_angle(config, next_state)
            cart.state = np.array(next_state)
        if self.step_recorder:
            truncated = self.step_recorder(state, action, motor_force, next_state, terminated)
        self.episode_length = step + 1
        self.last_state = next_state
        observation = self._build_observation(action, next_state)
        reward = compute_reward(self._bound_reward, *next_state, action, terminated)
        return observation, reward, terminated, truncated, info

    def _read_state(self) -> State:
        return tuple(np.asarray(self.cart.state, float).tolist())

    def _measure_state(self, state: State) -> State:
        if self.config.reference_amplitude:
            state = physics.subtract_reference(self.config, state, self.episode_length)
        return physics.measure_state(self.config, state, self.cart.np_random)

    def _build_observation(self, action: int, state: State) -> np.ndarray:
        observation = self._measure_state(state)
        if not self.memory_steps and not self.step_recorder:  # the recorder reads `last_observation`
            return np.array(observation, np.float32)
        kernels.push_observation(self.last_observation, action, self._force_levels, observation)
        return self.last_observation.copy()
