"""State feedback on the same plant: linearise, analyse, design an LQR, test it.

Run:  python examples/lqr.py
"""

import sys
from pathlib import Path

assert "__file__" in globals(), "In a notebook, write: %run examples/lqr.py"
LAB = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(LAB))

from polelab.bootstrap import prepare

prepare(LAB)

import numpy as np

from polelab import Disturbance, Plant, Run, Settings, StartAt, Starts, TestPlan, compare
from polelab.agents.lqr import design, linearise
from polelab.bootstrap.cures import need
from polelab.display.control_plots import bode_nyquist

control = need("control", "LQR")

COMPARE = {}  # for example: {"R": [0.1, 1, 10]}

if COMPARE:
    compare(__file__, COMPARE, seeds=1)  # nothing here is random
    sys.exit()

PLANT = Plant(force_levels=2)  # with 101 levels, it is close to the linear controller
Q = [1, 1, 1, 1]  # the cost of x, x_dot, theta and theta_dot: a diagonal, or a 4 x 4 matrix
R = 1  # the cost of force
TEST = TestPlan(episodes=5, steps=500, starts=Starts(), disturbance=Disturbance())

continuous, model = linearise(PLANT, continuous=True), linearise(PLANT)
A, B = model.A, model.B
lqr = design(PLANT, Q, R)

np.set_printoptions(precision=4, suppress=True)
print(f"The linear model s' = A s + B u, for steps of {model.dt} s\nA =\n{A}\nB = {B.T[0]}")
print("Open-loop poles, in s:", np.sort(continuous.poles().real))
print("                 in z:", np.sort(model.poles().real))
print("Controllability: rank", np.linalg.matrix_rank(control.ctrb(A, B)), "of 4")
for sensor, C in (("x", [[1, 0, 0, 0]]), ("theta", [[0, 0, 1, 0]])):
    rank = np.linalg.matrix_rank(control.obsv(A, C))
    print(f"Observability from {sensor} alone: rank {rank} of 4")
print("LQR: u = -K s, with K =", lqr.K)
print("Closed-loop poles, in z:", lqr.poles)
print(
    f"The test rounds u to the nearest of {PLANT.force_levels} force levels.\n"
    "The poles and the Bode and Nyquist plots are the linear loop's.\n"
)

settings = Settings(name="lqr", method="lqr", plant=PLANT, test=TEST, agent=dict(Q=Q, R=R))
run = Run(settings, LAB / "logs", __file__)
run.save(lqr.policy(TEST.target_x_m))
run.save_figure(bode_nyquist(lqr.loop), "bode_nyquist.png")
run.test_and_report()
