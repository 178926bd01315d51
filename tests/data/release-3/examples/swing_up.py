"""The pole starts hanging. One network swings it up, and then holds it.

Run:  python examples/swing_up.py      Then:  python -m polelab watch
"""

import sys
from pathlib import Path

assert "__file__" in globals(), "In a notebook, write: %run examples/swing_up.py"
LAB = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(LAB))

from polelab.bootstrap import prepare

prepare(LAB)

import math

import gymnasium as gym
from stable_baselines3.common.utils import LinearSchedule

from polelab import CartPoleLab, Disturbance, Plant, StartAt, Starts
from polelab import Run, Settings, TestPlan, compare, dqn_class

SEED = 0
TOTAL_STEPS = 300_000
COMPARE = {}
COMPARE_SEEDS = 10

if COMPARE:
    compare(__file__, COMPARE, COMPARE_SEEDS)
    sys.exit()

PLANT = Plant(theta_limit_deg=None, force_levels=3)
STARTS = Starts(x_m=1.0, theta_deg=180)  # anywhere on the circle, so it also practises the top
DISTURBANCE = Disturbance()
TEST = TestPlan(episodes=1, steps=500, starts=StartAt(theta_deg=180), disturbance=Disturbance())


def reward(x, x_dot, theta, theta_dot, action, fallen):
    """A product is large only when all its terms are."""
    upright = (1 + math.cos(theta)) / 2
    centred = 1 / (1 + abs(x) / 2)
    slow = (1 + 1 / (1 + theta_dot**2 / 10)) / 2
    return upright * centred * slow


DQN = dqn_class(fast=True)
model = DQN(
    policy="MlpPolicy",
    env=CartPoleLab(gym.make("CartPole-v1"), PLANT, reward, STARTS, DISTURBANCE),
    n_steps=5,  # the top is many steps away, and this carries its reward back five at a time
    learning_rate=LinearSchedule(1e-3, 1e-4, 1.0),  # it falls over the whole of training
    buffer_size=100_000,
    learning_starts=1_000,
    batch_size=64,
    target_update_interval=1_000,
    seed=SEED,
)
run = Run(Settings(name="swing up", test=TEST), LAB / "logs", __file__)
with run.training(model) as log:
    model.learn(TOTAL_STEPS, callback=log)
run.save(model)
run.test_and_report()
