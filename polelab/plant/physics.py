"""The single definition of the cart-pole's equations of motion and disturbances.

Python calls these functions directly, and Numba compiles the same source into the training loops and the rollout.
Units are SI and radians.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from polelab.jit import kernel

type State = tuple[float, float, float, float]  # x, x_dot, theta, theta_dot
type ActionBuffer = np.ndarray | list[int]  # a ring buffer of the latest actions, for the motor delay
ACTION_BUFFER_SIZE = 64

STANDARD_SPREAD = 0.05  # Gymnasium samples each initial state variable uniformly from [-0.05, 0.05]


class SimulationConfig(NamedTuple):
    """All parameters that determine an episode, as numbers that Numba can read. Units are SI and radians."""

    cart_mass: float
    pole_mass: float
    half_length: float
    force: float
    force_levels: int
    gravity: float
    time_step: float
    x_limit: float
    theta_limit: float  # infinite where the pole swings freely
    semi_implicit: bool
    start_center: State
    start_spread: float  # the same for all four variables
    start_extra: State  # the half-widths of a second uniform sample, added to the first
    max_steps: int
    target_x: float  # the cart's setpoint; only the metrics use it
    lows: tuple[float, ...]  # the bounds of each Disturbance field, in its order and units
    highs: tuple[float, ...]

    # The reference that is subtracted from the observed x. See `compute_reference`.
    reference_amplitude: float = 0.0  # 0 if there is no reference
    reference_from: int = 0  # the first time step of a step reference
    reference_frequency: float = 0.0  # of a sine reference, in Hz; 0 for a step reference

    # The disturbance of the current episode, set by `apply_disturbance`.
    push: float = 0.0
    push_from: int = 0  # the push acts on steps push_from <= step < push_until
    push_until: int = 0
    noise: State = (0.0, 0.0, 0.0, 0.0)  # standard deviations
    delay: int = 0  # steps
    friction: float = 0.0  # N per m/s
    dead_zone: float = 0.0
    bias: float = 0.0
    length_scale: float = 1.0
    pole_mass_scale: float = 1.0
    cart_mass_scale: float = 1.0
    force_scale: float = 1.0

    @property
    def swings_freely(self) -> bool:
        """True if the pole has no angle limit."""
        return self.theta_limit == math.inf

    @property
    def reference_step(self) -> float | None:
        """The final value of a step reference, in m. None if the reference is a sine, or there is none."""
        return self.reference_amplitude if self.reference_amplitude and not self.reference_frequency else None


class DisturbanceIndex(NamedTuple):
    """The index of each field of a Disturbance in the arrays that the kernels read. The scales come last."""

    push_n: int
    push_at_s: int
    push_for_s: int
    noise_x_m: int
    noise_x_dot_m_s: int
    noise_theta_deg: int
    noise_theta_dot_deg_s: int
    delay_steps: int
    friction_n_s_m: int
    dead_zone_n: int
    bias_theta_deg: int
    length_scale: int
    pole_mass_scale: int
    cart_mass_scale: int
    force_scale: int


DISTURBANCE_FIELD_COUNT = len(DisturbanceIndex._fields)
_INDEX = DisturbanceIndex(*range(DISTURBANCE_FIELD_COUNT))
_FIRST_EPISODE_FIELD = SimulationConfig._fields.index("push")


@kernel
def sample_disturbance(config: SimulationConfig, disturbance: np.ndarray, rng: Generator) -> None:
    """Sample one episode's values into `disturbance`, between `config.lows` and `config.highs`.

    Scales are log-uniform, the delay is a uniform integer including both bounds, and the other fields are uniform.
    """
    for k in range(DISTURBANCE_FIELD_COUNT):
        low, high = config.lows[k], config.highs[k]
        if low == high:
            disturbance[k] = low
        elif k == _INDEX.delay_steps:
            disturbance[k] = math.floor(low + (high + 1 - low) * rng.random())
        elif k >= _INDEX.length_scale:
            disturbance[k] = low * math.pow(high / low, rng.random())
        else:
            disturbance[k] = low + (high - low) * rng.random()


@kernel
def apply_disturbance(config: SimulationConfig, disturbance: Any) -> SimulationConfig:
    """Return `config` with its episode fields set from `disturbance`, converted to SI units and integer steps.

    `disturbance` is a sequence in the order of DisturbanceIndex, in the units of Disturbance.
    """
    push_from = round(disturbance[_INDEX.push_at_s] / config.time_step)
    push_until = push_from + round(disturbance[_INDEX.push_for_s] / config.time_step)
    noise = (
        disturbance[_INDEX.noise_x_m],
        disturbance[_INDEX.noise_x_dot_m_s],
        math.radians(disturbance[_INDEX.noise_theta_deg]),
        math.radians(disturbance[_INDEX.noise_theta_dot_deg_s]),
    )
    episode_fields = (  # in the order of SimulationConfig's fields: Numba has no `_replace`
        disturbance[_INDEX.push_n],
        push_from,
        push_until,
        noise,
        int(disturbance[_INDEX.delay_steps]),
        disturbance[_INDEX.friction_n_s_m],
        disturbance[_INDEX.dead_zone_n],
        math.radians(disturbance[_INDEX.bias_theta_deg]),
        disturbance[_INDEX.length_scale],
        disturbance[_INDEX.pole_mass_scale],
        disturbance[_INDEX.cart_mass_scale],
        disturbance[_INDEX.force_scale],
    )
    return SimulationConfig(*(config[:_FIRST_EPISODE_FIELD] + episode_fields))  # type: ignore[arg-type]


@kernel
def compute_accelerations(config: SimulationConfig, state: State, force: float) -> tuple[float, float]:
    """Return the accelerations of x (m/s^2) and theta (rad/s^2) under a horizontal `force` (N) on the cart."""
    _, _, theta, theta_dot = state
    sin, cos = math.sin(theta), math.cos(theta)
    pole_mass = config.pole_mass * config.pole_mass_scale
    half_length = config.half_length * config.length_scale
    total_mass = config.cart_mass * config.cart_mass_scale + pole_mass
    mass_moment = pole_mass * half_length
    force_per_mass = (force + mass_moment * (theta_dot * theta_dot) * sin) / total_mass
    effective_length = half_length * (4 / 3 - pole_mass * (cos * cos) / total_mass)
    theta_acc = (config.gravity * sin - cos * force_per_mass) / effective_length
    x_acc = force_per_mass - mass_moment * theta_acc * cos / total_mass
    return x_acc, theta_acc


@kernel
def integrate_step(config: SimulationConfig, state: State, force: float) -> State:
    """Return the state one time step later, under the net `force` (N) on the cart."""
    x, x_dot, theta, theta_dot = state
    x_acc, theta_acc = compute_accelerations(config, state, force)
    dt = config.time_step
    new_x_dot = x_dot + dt * x_acc
    new_theta_dot = theta_dot + dt * theta_acc
    if config.semi_implicit:
        x_dot, theta_dot = new_x_dot, new_theta_dot
    return wrap_angle(config, (x + dt * x_dot, new_x_dot, theta + dt * theta_dot, new_theta_dot))


@kernel
def compute_action_force(full_force: float, force_levels: int, action: int) -> float:
    """Return the force of `action`. The levels are evenly spaced from -`full_force` (left) to +`full_force`."""
    return full_force * (2 * action - (force_levels - 1)) / (force_levels - 1)


def find_nearest_action(full_force: float, force_levels: int, force: float) -> int:
    """Return the action whose force is nearest to `force`. A tie selects the lower action (left)."""
    fraction = min(max(force / full_force, -1.0), 1.0)
    return math.ceil((fraction + 1) / 2 * (force_levels - 1) - 0.5)


@kernel
def compute_motor_force(config: SimulationConfig, action: int, action_buffer: ActionBuffer, step: int) -> float:
    """Store `action` in `action_buffer`, and return the motor's force (N) after delay, dead zone and scale.

    The force is 0 for the first `config.delay` steps of an episode.
    """
    action_buffer[step % ACTION_BUFFER_SIZE] = action
    if step < config.delay:
        return 0.0
    delayed_action = action_buffer[(step - config.delay) % ACTION_BUFFER_SIZE]
    commanded_force = compute_action_force(config.force, config.force_levels, delayed_action)
    dead_zone_loss = min(max(commanded_force, -config.dead_zone), config.dead_zone) if config.dead_zone else 0.0
    return (commanded_force - dead_zone_loss) * config.force_scale


@kernel
def compute_net_force(config: SimulationConfig, state: State, motor_force: float, step: int) -> float:
    """Return the sum of the motor force, the friction and the push at `step`, in N."""
    force = motor_force - config.friction * state[1]
    if config.push_from <= step < config.push_until:
        force += config.push
    return force


@kernel
def wrap_angle(config: SimulationConfig, state: State) -> State:
    """Return `state` with theta wrapped to [-pi, pi] if the pole has no angle limit, and otherwise unchanged."""
    x, x_dot, theta, theta_dot = state
    if config.theta_limit == math.inf and abs(theta) > math.pi:
        theta = (theta + math.pi) % (2 * math.pi) - math.pi
    return x, x_dot, theta, theta_dot


@kernel
def has_fallen(config: SimulationConfig, state: State) -> bool:
    """Return True if x or theta exceeds its limit, which terminates the episode."""
    return abs(state[0]) > config.x_limit or abs(state[2]) > config.theta_limit


@kernel
def _sample_uniform(spread: State, rng: Generator) -> State:
    """Return four samples from [-spread, spread], with the same rounding as NumPy's `uniform`."""
    return (
        2 * spread[0] * rng.random() - spread[0],
        2 * spread[1] * rng.random() - spread[1],
        2 * spread[2] * rng.random() - spread[2],
        2 * spread[3] * rng.random() - spread[3],
    )


@kernel
def sample_standard_start(config: SimulationConfig, rng: Generator) -> State:
    """Sample an initial state exactly as Gymnasium's `reset` does."""
    spread = config.start_spread
    return _sample_uniform((spread, spread, spread, spread), rng)


@kernel
def adjust_start(config: SimulationConfig, state: State, rng: Generator) -> State:
    """Return the initial state: the fixed one of StartAt, or the standard `state` plus a sample for Starts."""
    if config.start_spread == 0:
        return wrap_angle(config, config.start_center)
    if config.start_extra == (0.0, 0.0, 0.0, 0.0):
        return state
    extra = _sample_uniform(config.start_extra, rng)
    state = state[0] + extra[0], state[1] + extra[1], state[2] + extra[2], state[3] + extra[3]
    return wrap_angle(config, state)


@kernel
def compute_reference(config: SimulationConfig, step: int) -> float:
    """Return the reference for x at `step`, in m. It is 0 if there is no reference."""
    if config.reference_frequency:
        return config.reference_amplitude * math.sin(2 * math.pi * config.reference_frequency * config.time_step * step)
    return config.reference_amplitude if step >= config.reference_from else 0.0


@kernel
def subtract_reference(config: SimulationConfig, state: State, step: int) -> State:
    """Return `state` with x relative to the reference at `step`."""
    return state[0] - compute_reference(config, step), state[1], state[2], state[3]


@kernel
def measure_state(config: SimulationConfig, state: State, rng: Generator) -> State:
    """Return the observation of `state`, with sensor bias and Gaussian noise added."""
    noise = config.noise
    if config.bias:
        state = state[0], state[1], state[2] + config.bias, state[3]
    if noise == (0.0, 0.0, 0.0, 0.0):
        return state
    return (
        state[0] + noise[0] * rng.standard_normal(),
        state[1] + noise[1] * rng.standard_normal(),
        state[2] + noise[2] * rng.standard_normal(),
        state[3] + noise[3] * rng.standard_normal(),
    )
