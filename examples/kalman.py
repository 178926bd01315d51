"""LQR with no speed sensors: a Kalman filter estimates the whole state from x and theta.

Run:  python examples/kalman.py
"""

import sys
from pathlib import Path

assert "__file__" in globals(), "In a notebook, write: %run examples/kalman.py"
LAB = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(LAB))

from polelab.bootstrap import prepare

prepare(LAB)

import numpy as np
from matplotlib.figure import Figure

from polelab import Controller, Disturbance, Plant, StartAt, Starts
from polelab import Run, Settings, TestPlan, compare
from polelab.agents.lqr import design, linearise

STRESS = True  # measures its robustness beside LQR
COMPARE = {}  # for example: {"THETA_NOISE_DEG": [0.5, 3, 10]}

if COMPARE:
    compare(__file__, COMPARE, seeds=1)  # every test has the same starts and noise
    sys.exit()

PLANT = Plant(force_levels=2)
TEST = TestPlan(episodes=5, steps=500, starts=Starts(), disturbance=Disturbance())

# The filter's noise model, as standard deviations. Less noise gives a signal more weight.
X_NOISE_M = 0.002
THETA_NOISE_DEG = 3.0
CART_KICKS_M_S = 0.02  # what the model misses in one step, such as a push
POLE_KICKS_DEG_S = 5.0  # or a wrong length
START_DEG_S = 50  # how fast the pole may be turning at the start

model = linearise(PLANT)
A, B = model.A, model.B[:, 0]
C = np.array([[1, 0, 0, 0], [0, 0, 1, 0]])  # it sees x and theta
W = np.diag([0, CART_KICKS_M_S, 0, np.radians(POLE_KICKS_DEG_S)]) ** 2
V = np.diag([X_NOISE_M, np.radians(THETA_NOISE_DEG)]) ** 2
K = design(PLANT, Q=[1, 1, 1, 1], R=1).K

# The Kalman gains. They start high, while little is known, and soon settle.
P = np.diag([1, 0.1, np.radians(3), np.radians(START_DEG_S)]) ** 2  # how uncertain the start is
GAINS = []
for _ in range(100):
    GAINS.append(P @ C.T @ np.linalg.inv(C @ P @ C.T + V))
    P = A @ (P - GAINS[-1] @ C @ P) @ A.T + W


class KalmanLQR:
    def __init__(self):
        self.estimate = np.zeros(4)
        self.step_count = 0

    def __call__(self, x, x_dot, theta, theta_dot, force, log):
        """`force` is the level that the previous output was rounded to. The filter needs it."""
        predicted = A @ self.estimate + B * force
        gain = GAINS[min(self.step_count, len(GAINS) - 1)]
        self.estimate = predicted + gain @ ([x, theta] - C @ predicted)
        self.step_count += 1
        log["x_dot_estimate"] = self.estimate[1]  # each name becomes a column of test.csv
        log["theta_dot_estimate"] = self.estimate[3]
        return -K @ self.estimate


def plot_estimates(test_log):
    """Return a figure of the two speeds in the first 2 s of episode 1: true and estimated."""
    rows = test_log.query("episode == 1 and t <= 2")
    figure = Figure(figsize=(7.6, 4), layout="constrained")
    cart_axes, pole_axes = figure.subplots(2, sharex=True)
    for axes, name, unit in [(cart_axes, "x_dot", "m/s"), (pole_axes, "theta_dot", "rad/s")]:
        axes.plot(rows["t"], rows[name], label="true")
        axes.plot(rows["t"], rows[f"{name}_estimate"], "--", label="estimate")
        axes.set_ylabel(f"{name} ({unit})")
    pole_axes.set_xlabel("t (s)")
    figure.legend(handles=cart_axes.lines, loc="outside upper right", ncols=2)
    return figure


run = Run(Settings(name="kalman", plant=PLANT, test=TEST), LAB / "logs", __file__)
run.save(Controller(KalmanLQR()))
test_log = run.test()
run.save_log(test_log, "test.csv")
run.plot(test_log, "theta_t.png")
run.plot(test_log, "states.png", ["x", "x_dot", "theta", "theta_dot", "action"])
run.save_figure(plot_estimates(test_log), "estimate.png")
run.report()
if STRESS:
    run.stress()
