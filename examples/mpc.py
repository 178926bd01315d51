"""Model predictive control: plan the next forces within the limits, apply the first, plan again.

Run:  python examples/mpc.py      Allow a minute.
"""

import sys
from pathlib import Path

assert "__file__" in globals(), "In a notebook, write: %run examples/mpc.py"
LAB = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(LAB))

from polelab.bootstrap import prepare

prepare(LAB)

import numpy as np

from polelab import Controller, Disturbance, Plant, StartAt, Starts
from polelab import Run, Settings, TestPlan, compare
from polelab.agents.lqr import linearise
from polelab.bootstrap.cures import need

control = need("control", "MPC")

from polelab.agents.quadratic_program import QuadraticProgram

STRESS = True  # measures its robustness beside LQR
COMPARE = {}  # for example: {"HORIZON": [5, 20]}

if COMPARE:
    compare(__file__, COMPARE, seeds=1)  # every test has the same starts and noise
    sys.exit()

PLANT = Plant(force_levels=2)
TEST = TestPlan(episodes=5, steps=500, starts=Starts(), disturbance=Disturbance())
HORIZON = 20  # steps
Q = np.diag([1, 1, 1, 1])  # the cost of x, x_dot, theta and theta_dot
R = 1  # the cost of force
MARGIN = 0.9  # it plans to keep x and theta within this fraction of their limits

# The next states, stacked, are  free @ state + forced @ forces.
model = linearise(PLANT)
A, B = model.A, model.B
free = np.vstack([np.linalg.matrix_power(A, k + 1) for k in range(HORIZON)])
forced = np.zeros((4 * HORIZON, HORIZON))
for k in range(HORIZON):
    forced[4 * k :, k] = np.vstack([B, free @ B])[: 4 * (HORIZON - k), 0]

# The last state carries the cost of all that follows, as the LQR would have it.
weights = np.kron(np.eye(HORIZON), Q).astype(float)
weights[-4:, -4:] = control.dlqr(A, B, Q, R)[1]
H = forced.T @ weights @ forced + R * np.eye(HORIZON)
unconstrained_gain = -np.linalg.solve(H, forced.T @ weights @ free)  # its first row is -K of LQR

# The limits: on each force, and on x and theta, which are every second row of the states.
state_limits = MARGIN * np.array([PLANT.x_limit_m, np.radians(PLANT.theta_limit_deg)])
limits = np.concatenate([np.full(HORIZON, PLANT.force_n), np.tile(state_limits, HORIZON)])
problem = QuadraticProgram(H, np.vstack([np.eye(HORIZON), forced[::2]]), limits)
unforced = np.vstack([np.zeros((HORIZON, 4)), free[::2]])


def compute_force(x, x_dot, theta, theta_dot):
    state = np.array([x, x_dot, theta, theta_dot])
    unconstrained = unconstrained_gain @ state
    plan = problem.solve(unconstrained, unforced @ state)
    if plan is None:  # no plan satisfies the limits, so act as the LQR
        return unconstrained[0]
    return plan[0]


run = Run(Settings(name="mpc", plant=PLANT, test=TEST), LAB / "logs", __file__)
run.save(Controller(compute_force))
run.test_and_report()
if STRESS:
    run.stress()
