"""Q-learning and SARSA with a table, and why the lecture moves on to a network.

Run:  python examples/q_table.py
"""

import sys
from pathlib import Path

assert "__file__" in globals(), "In a notebook, write: %run examples/q_table.py"
LAB = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(LAB))

from polelab.bootstrap import prepare

prepare(LAB)

from polelab import Disturbance, Plant, QTable, Run, Settings, Starts, TestPlan, compare
from polelab.display.learning import table_growth

METHOD = "q_table"  # Q-learning; or "sarsa"
SEED = 0
TOTAL_STEPS = 200_000

# The study of finer tables, after this run. An empty list skips it.
FINER = [(1, 1, 6, 3), (1, 1, 12, 6), (3, 3, 6, 6), (3, 3, 12, 6), (6, 6, 12, 12)]
STUDY_STEPS = 6_000_000
STUDY_SEEDS = 10

PLANT = Plant()
TEST = TestPlan(episodes=5, steps=500, starts=Starts(), disturbance=Disturbance())


def reward(x, x_dot, theta, theta_dot, action, fallen):
    return 1.0


settings = Settings(
    name=METHOD,
    method=METHOD,
    seed=SEED,
    plant=PLANT,
    reward=reward,
    episode_steps=200,  # as in CartPole-v0
    test=TEST,
    agent=dict(
        buckets=(1, 1, 6, 3),  # for x, x_dot, theta and theta_dot; 1 ignores a variable
        bounds=(2.4, 0.5, 12, 50),  # they span plus or minus this: m, m/s, deg, deg/s
        gamma=0.99,
        decay_episodes=100,  # alpha and epsilon start at 1 and fall tenfold in this many episodes,
        final_alpha=0.1,  # down to these floors
        final_epsilon=0.01,
    ),
)
model = QTable(settings)
run = Run(settings, LAB / "logs", __file__)
with run.training(model) as log:
    model.learn(TOTAL_STEPS, callback=log)
run.save(model)
solved_after = run.history.episodes_to_solve() or "never"
print(f"Episodes until 100 in a row averaged 195 steps: {solved_after}\n")

if FINER:
    study = compare(__file__, {"buckets": FINER, "TOTAL_STEPS": [STUDY_STEPS]}, STUDY_SEEDS)
    run.save_figure(table_growth(FINER, study.runs), "table_growth.png")
run.test_and_report()
