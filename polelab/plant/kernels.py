"""Episode state for the compiled loops: the CART records and the observation history.

A CART record simulates what CartPoleLab does, except for the reward. With `memory_steps` = n, the observation history
has 4 + 5 n values: the current observation; the n previous observations, newest first; and the n latest commanded
forces, newest first, as fractions of the full force.
"""

import numpy as np
from numpy.random import Generator

from polelab.jit import StructRow, kernel
from polelab.plant import physics
from polelab.plant.physics import SimulationConfig, State

MAX_MEMORY_STEPS = 50


def get_observation_size(memory_steps: int) -> int:
    """Return the length of the observation history for `memory_steps` previous steps."""
    return 4 + 5 * memory_steps


@kernel
def reset_observation(history: np.ndarray, observation: State) -> None:
    """Fill `history` in place with copies of the episode's first `observation`, and with zero forces."""
    force_offset = len(history) - (len(history) - 4) // 5
    for k in range(len(history)):
        history[k] = observation[k % 4] if k < force_offset else 0.0


@kernel
def push_observation(history: np.ndarray, action: int, force_levels: int, observation: State) -> None:
    """Shift `history` in place by one step, and insert the force of `action` and the resulting `observation`."""
    force_offset = len(history) - (len(history) - 4) // 5
    for k in range(len(history) - 1, force_offset, -1):
        history[k] = history[k - 1]
    if force_offset < len(history):
        history[force_offset] = physics.compute_action_force(1.0, force_levels, action)
    for k in range(force_offset - 1, 3, -1):
        history[k] = history[k - 4]
    for k in range(4):
        history[k] = observation[k]


CART = np.dtype(
    [
        ("state", "f8", 4),
        ("observation", "f4", 4),
        ("sampled_disturbance", "f8", physics.DISTURBANCE_FIELD_COUNT),  # the disturbance sampled for this episode
        ("action_buffer", "i8", physics.ACTION_BUFFER_SIZE),  # the action buffer
        ("length", "i8"),  # of the current episode, in steps
    ]
)


def create_carts(cart_count: int) -> np.ndarray:
    """Return a zeroed record array of dtype CART."""
    return np.zeros(cart_count, CART).view(np.recarray)


@kernel
def _set_cart_state(config: SimulationConfig, cart: StructRow, state: State, rng: Generator) -> None:
    """Store `state` and its measurement in `cart`."""
    observation = physics.measure_state(config, state, rng)
    for k in range(4):
        cart.state[k] = state[k]
        cart.observation[k] = observation[k]


@kernel
def reset_cart(config: SimulationConfig, cart: StructRow, rng: Generator) -> None:
    """Start a new episode in `cart`: sample the initial state and the disturbance."""
    cart.length = 0
    initial_state = physics.adjust_start(config, physics.sample_standard_start(config, rng), rng)
    physics.sample_disturbance(config, cart.sampled_disturbance, rng)
    _set_cart_state(physics.apply_disturbance(config, cart.sampled_disturbance), cart, initial_state, rng)


@kernel
def step_cart(config: SimulationConfig, cart: StructRow, action: int, rng: Generator) -> bool:
    """Advance `cart` by one time step under `action`. Return True if the episode terminated."""
    config = physics.apply_disturbance(config, cart.sampled_disturbance)
    state = float(cart.state[0]), float(cart.state[1]), float(cart.state[2]), float(cart.state[3])
    motor_force = physics.compute_motor_force(config, action, cart.action_buffer, cart.length)
    state = physics.integrate_step(config, state, physics.compute_net_force(config, state, motor_force, cart.length))
    cart.length += 1
    _set_cart_state(config, cart, state, rng)
    return physics.has_fallen(config, state)
