"""The lecture's other families: PPO and A2C, which learn a policy beside a value.

Run:  python examples/ppo.py      These are SB3's own, not compiled: allow a minute.
"""

import sys
from pathlib import Path

assert "__file__" in globals(), "In a notebook, write: %run examples/ppo.py"
LAB = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(LAB))

from polelab.bootstrap import prepare

prepare(LAB)

import gymnasium as gym
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.env_util import make_vec_env

from polelab import CartPoleLab, Disturbance, Plant, StartAt, Starts
from polelab import Run, Settings, TestPlan, compare

METHOD = "ppo"  # or "a2c"
SEED = 0
TOTAL_STEPS = 100_000
COMPARE = {}  # for example: {"ppo.learning_rate": [3e-4, 1e-3]}
COMPARE_SEEDS = 10

if COMPARE:
    compare(__file__, COMPARE, COMPARE_SEEDS)
    sys.exit()

PLANT = Plant()
STARTS = Starts(x_m=1.5, theta_deg=6.9)
DISTURBANCE = Disturbance()
TEST = TestPlan(episodes=5, steps=500, starts=Starts(), disturbance=Disturbance())


def reward(x, x_dot, theta, theta_dot, action, fallen):
    return 1.0 / (1.0 + 2.0 * abs(x))


def create_env():
    return CartPoleLab(gym.make("CartPole-v1"), PLANT, reward, STARTS, DISTURBANCE)


train_env = make_vec_env(create_env, n_envs=8)  # copies of the plant that are stepped together
ppo = dict(n_steps=128, batch_size=256, learning_rate=1e-3)  # the rest has SB3's defaults
a2c = dict(n_steps=5, learning_rate=7e-4)
if METHOD == "ppo":
    model = PPO("MlpPolicy", train_env, seed=SEED, device="cpu", **ppo)
elif METHOD == "a2c":
    model = A2C("MlpPolicy", train_env, seed=SEED, device="cpu", **a2c)
else:
    sys.exit('METHOD must be "ppo" or "a2c".')

run = Run(Settings(name=METHOD, test=TEST), LAB / "logs", __file__)
with run.training(model) as log:
    model.learn(TOTAL_STEPS, callback=log)
run.save(model)
run.test_and_report()
