"""LQR state feedback for the lab's physics, designed with python-control."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
lazy from control import StateSpace

from polelab.agents.policy import NetworkPolicy
from polelab.bootstrap.cures import need
from polelab.errors import LabError
from polelab.plant import physics
from polelab.plant.parameters import Disturbance, Plant, StartAt, build_simulation_config
from polelab.validation import make_float_validator, raise_invalid_value

MIN_DECAY_RATE = 1e-4  # per second: a closed-loop pole that decays more slowly is not stabilized
BASELINE_DEADBAND_N = 0.1  # the largest |u| for which the baseline applies no force


class LqrDesign(NamedTuple):
    """The state feedback u = -K s, with u in N and s = (x, x_dot, theta, theta_dot)."""

    K: np.ndarray
    poles: np.ndarray  # of the closed loop
    loop: StateSpace  # L(z) = K (zI - A)^-1 B, the loop broken at the force
    plant: Plant

    def policy(self, target_x_m: float = 0.0) -> NetworkPolicy:
        """Return a policy that applies the force level nearest to u, with the cart's setpoint at `target_x_m`.

        With two levels, that is the full force in the direction of u. The nearest force f maximizes f u - f^2 / 2,
        which is one linear layer.
        """
        f = self.plant.forces
        u_at_zero = self.K[0] * target_x_m
        weights = np.outer(f, -self.K)
        biases = f * u_at_zero - f**2 / 2 + f[0] ** 2 / 2
        return NetworkPolicy("lqr", [weights], [biases], "ReLU")


def linearise(plant: Plant, continuous: bool = False) -> StateSpace:
    """Return the state-space model of `plant` about the upright equilibrium, with the force in N as its input.

    The model is discrete, with the plant's time step, unless `continuous` is True.
    """
    control = need("control", "LQR")
    config = build_simulation_config(plant, StartAt(), Disturbance(), 1)

    def compute_dynamics(t: float, state: physics.State, u: np.ndarray, parameters: object) -> physics.State:
        if not continuous:
            return physics.integrate_step(config, state, u[0])
        x_acc, theta_acc = physics.compute_accelerations(config, state, u[0])
        return state[1], x_acc, state[3], theta_acc

    system = control.nlsys(compute_dynamics, states=4, inputs=1, dt=0 if continuous else config.time_step)
    return system.linearize(np.zeros(4), 0)


def design_baseline(plant: Plant) -> NetworkPolicy:
    """Return the LQR policy (Q = I, R = 1) that stress tests compare with, for any number of force levels.

    An odd number of levels includes zero, and rounding then ignores any |u| below half their spacing: with three
    levels, there is no force until the pole has almost fallen. So that deadband is cut to BASELINE_DEADBAND_N.
    """
    policy = design(plant).policy()
    if plant.force_levels % 2:
        spacing_n = plant.forces[1] - plant.forces[0]
        excess_deadband_n = max(0.0, spacing_n / 2 - BASELINE_DEADBAND_N)
        policy.biases[0][plant.force_levels // 2] -= spacing_n * excess_deadband_n  # the bias of the zero level
    return policy


def design(plant: Plant, Q: ArrayLike = (1, 1, 1, 1), R: float = 1) -> LqrDesign:
    """Design the discrete LQR for `plant`.

    Args:
        plant: The plant to linearize.
        Q: The state cost: a symmetric positive semi-definite 4 x 4 matrix, or its diagonal.
        R: The force cost, above 0.

    Raises:
        LabError: `Q` or `R` is invalid, or the closed loop is not asymptotically stable.
    """
    control = need("control", "LQR")
    model = linearise(plant)
    hint = "use four weights of at least 0, or a symmetric positive semi-definite 4 x 4 matrix."
    try:
        weights = np.diag(np.array(Q, float)) if np.ndim(Q) == 1 else np.array(Q, float)
    except TypeError, ValueError:
        raise_invalid_value("Q", Q, hint)
    if weights.shape != (4, 4) or not np.isfinite(weights).all():
        raise_invalid_value("Q", Q, hint)
    if not np.allclose(weights, weights.T) or np.linalg.eigvalsh(weights).min() < -1e-12:
        raise_invalid_value("Q", Q, hint)
    R = make_float_validator(0, exclude_low=True)("R", R)
    try:
        K, _, poles = control.dlqr(model, weights, R)
    except np.linalg.LinAlgError, ValueError, ArithmeticError:
        poles = np.ones(1)
    if np.abs(poles).max() > math.exp(-MIN_DECAY_RATE * model.dt):
        raise LabError(
            f"No LQR stabilizes this plant with Q = {Q!r}. Give x a weight above 0, and use gravity_m_s2 above 0.",
            code="lqr_not_stabilizing",
            parameter="Q",
            value=Q,
        )
    return LqrDesign(K[0], poles, control.ss(model.A, model.B, K, 0, model.dt), plant)
