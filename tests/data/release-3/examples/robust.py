"""A network for a real rig. It remembers its last steps, and trains on many different rigs.

Run:  python examples/robust.py      Then:  python -m polelab export
"""

import sys
from pathlib import Path

assert "__file__" in globals(), "In a notebook, write: %run examples/robust.py"
LAB = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(LAB))

from polelab.bootstrap import prepare

prepare(LAB)

import gymnasium as gym
from stable_baselines3.common.utils import LinearSchedule

from polelab import Between, CartPoleLab, Disturbance, Plant, StartAt, Starts
from polelab import Run, Settings, TestPlan, compare, dqn_class

SEED = 0
TOTAL_STEPS = 1_500_000
STRESS = True  # measures its robustness beside LQR
COMPARE = {}
COMPARE_SEEDS = 10

if COMPARE:
    compare(__file__, COMPARE, COMPARE_SEEDS)
    sys.exit()

PLANT = Plant()
MEMORY_STEPS = 8  # so it can average out noise, and knows the pushes that are still on their way
DISTURBANCE = Disturbance(  # each training episode draws its own rig
    delay_steps=Between(0, 8),
    length_scale=Between(0.35, 5),
    noise_theta_deg=Between(0, 9),
)
STARTS = Starts(x_m=0.5, x_dot_m_s=2.5, theta_deg=8, theta_dot_deg_s=130)  # hard, to learn rescues
TEST = TestPlan(episodes=5, steps=500, starts=Starts(), disturbance=Disturbance())


def reward(x, x_dot, theta, theta_dot, action, fallen):
    return 1.0 / (1.0 + 2.0 * abs(x) + 5.0 * abs(theta))


env = gym.make("CartPole-v1", max_episode_steps=250)
DQN = dqn_class(fast=True)
model = DQN(
    policy="MlpPolicy",
    env=CartPoleLab(env, PLANT, reward, STARTS, DISTURBANCE, memory_steps=MEMORY_STEPS),
    n_steps=15,  # a late push pays off late, so each target adds up this many real rewards
    learning_rate=LinearSchedule(1e-3, 2e-5, 1.0),
    buffer_size=300_000,
    learning_starts=1_000,
    batch_size=64,
    target_update_interval=1_000,
    seed=SEED,
)
run = Run(Settings(name="robust", test=TEST), LAB / "logs", __file__)
with run.training(model) as log:
    model.learn(TOTAL_STEPS, callback=log)
run.save(model)
run.test_and_report()
if STRESS:
    run.stress()
