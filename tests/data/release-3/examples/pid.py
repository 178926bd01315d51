"""Your own controller, with the same test and report as the DQN: here a cascade PID.

Run:  python examples/pid.py
"""

import sys
from pathlib import Path

assert "__file__" in globals(), "In a notebook, write: %run examples/pid.py"
LAB = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(LAB))

from polelab.bootstrap import prepare

prepare(LAB)

from polelab import Controller, Disturbance, Plant, StartAt, Starts
from polelab import Run, Settings, TestPlan, compare

STRESS = False  # True also measures its robustness beside LQR
WATCH = False
COMPARE = {}  # for example: {"KP": [30, 120]}

if COMPARE:
    compare(__file__, COMPARE, seeds=1)  # nothing here is random
    sys.exit()

PLANT = Plant(force_levels=2)  # the force that you ask for is rounded to the nearest level
TEST = TestPlan(episodes=5, steps=500, starts=Starts(), disturbance=Disturbance(), target_x_m=0.0)
KP = 120.0  # the inner loop's gains: N per radian,
KD = 15.0  # and N per radian per second


class CascadePID:
    """To move the cart, the pole must first lean that way. So the outer loop sets the angle."""

    def __init__(self):
        self.integral = 0.0  # each episode gets a fresh copy of this object, so it starts at 0

    def __call__(self, x, x_dot, theta, theta_dot):
        error = TEST.target_x_m - x
        self.integral += error * PLANT.time_step_s
        lean = 0.08 * error + 0.005 * self.integral - 0.1 * x_dot  # the outer PID, in radians
        lean = max(-0.1, min(0.1, lean))
        return KP * (theta - lean) + KD * theta_dot  # the inner PD, in newtons


run = Run(Settings(name="pid", plant=PLANT, test=TEST), LAB / "logs", __file__)
run.save(Controller(CascadePID()))
run.test_and_report()
if STRESS:
    run.stress()
if WATCH:
    run.watch()
