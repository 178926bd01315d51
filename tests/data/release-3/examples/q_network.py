"""A three-layer Q-network, what DQN adds to it, and the drifting cart.

Run:  python examples/q_network.py      Then set COMPARE = PARTS, or COMPARE = DRIFT.
"""

import sys
from pathlib import Path

assert "__file__" in globals(), "In a notebook, write: %run examples/q_network.py"
LAB = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(LAB))

from polelab.bootstrap import prepare

prepare(LAB)

import gymnasium as gym

from polelab import CartPoleLab, Run, Settings, TestPlan, compare, dqn_class

# A target network needs more steps than this script has. A smaller network makes them quick.
SMALL = dict(
    net_arch=[32, 32, 32], learning_rate=1e-3, batch_size=64, train_freq=4, TOTAL_STEPS=150_000
)
TARGET = dict(target_update_interval=1_000)
NO_REPLAY = dict(buffer_size=1, batch_size=1, train_freq=1)  # each step is learnt once, at once
PARTS = {
    "parts": {
        "neither": {**SMALL, **NO_REPLAY},
        "replay only": SMALL,
        "target network only": {**SMALL, **NO_REPLAY, **TARGET},
        "both (the slide)": {**SMALL, **TARGET},
        "both, Huber loss (SB3)": {**SMALL, **TARGET, "loss": "huber"},
    }
}
# Under +1 the reward does not depend on x, and a test of 4 s is too short to show it.
DRIFT = {
    "reward": ["reward", "centred"],
    "case": {"30 s test": {**SMALL, **TARGET, "TEST.steps": 1_500}},
}

SEED = 0
TOTAL_STEPS = 60_000
COMPARE = {}
COMPARE_SEEDS = 10

if COMPARE:
    compare(__file__, COMPARE, COMPARE_SEEDS)
    sys.exit()

TEST = TestPlan(steps=200)


def reward(x, x_dot, theta, theta_dot, action, fallen):
    return 1.0


def centred(x, x_dot, theta, theta_dot, action, fallen):
    return 1.0 / (1.0 + 2.0 * abs(x))


env = gym.make("CartPole-v1", max_episode_steps=200)  # as in CartPole-v0
DQN = dqn_class(fast=True)
model = DQN(  # the sizes and the rate are those of "Cart-Pole Balancing with Q-Network"
    policy="MlpPolicy",
    env=CartPoleLab(env, reward=reward),
    policy_kwargs=dict(net_arch=[64, 64, 64]),
    target_update_interval=1,  # a copy before every update is no target network at all
    loss="squared",
    learning_rate=1e-4,
    buffer_size=100_000,
    learning_starts=1_000,
    batch_size=50,
    train_freq=1,
    exploration_fraction=0.4,
    exploration_final_eps=0.01,
    seed=SEED,
)
run = Run(Settings(name="three layers", test=TEST), LAB / "logs", __file__)
with run.training(model) as log:
    model.learn(TOTAL_STEPS, callback=log)
run.save(model)
run.test_and_report()
