"""DQN in plain torch. The numbers 1 to 5 are those of the slide "DQN workflow".

Run:  python examples/dqn_from_scratch.py      Nothing here is compiled: allow a minute.
"""

import copy
import random
import sys
from collections import deque
from pathlib import Path

assert "__file__" in globals(), "In a notebook, write: %run examples/dqn_from_scratch.py"
LAB = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(LAB))

from polelab.bootstrap import prepare

prepare(LAB)

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from polelab import CartPoleLab, Disturbance, Plant, Run, Settings, Starts, TestPlan, compare

SEED = 0
TOTAL_STEPS = 100_000
LEARNING_RATE = 1e-3
BUFFER_SIZE = 100_000  # transitions that the replay buffer holds
LEARNING_STARTS = 1_000  # steps before the first update
BATCH_SIZE = 64  # transitions in a mini-batch: B in the shapes below
GAMMA = 0.99  # the discount factor
TRAIN_FREQ = 4  # steps between updates
TARGET_UPDATE_INTERVAL = 1_000  # steps between copies to the target network
EXPLORATION_FINAL_EPS = 0.05  # epsilon falls from 1 to this,
EXPLORATION_FRACTION = 0.1  # over this fraction of TOTAL_STEPS
COMPARE = {}  # for example: {"GAMMA": [0.9, 0.99]}
COMPARE_SEEDS = 10

if COMPARE:
    compare(__file__, COMPARE, COMPARE_SEEDS)
    sys.exit()

PLANT = Plant()
STARTS = Starts(x_m=1.5, theta_deg=6.9)
TEST = TestPlan(episodes=5, steps=500, starts=Starts(), disturbance=Disturbance())


def reward(x, x_dot, theta, theta_dot, action, fallen):
    return 1.0 / (1.0 + 2.0 * abs(x))


env = CartPoleLab(gym.make("CartPole-v1"), PLANT, reward, STARTS)
action_count = int(env.action_space.n)  # 2: push left, push right
random.seed(SEED)
torch.manual_seed(SEED)
torch.set_num_threads(1)  # more threads do not speed up such a small network

# ---- 1. The replay buffer D. When it is full, each new transition replaces the oldest --------
replay_buffer = deque(maxlen=BUFFER_SIZE)

# ---- 2. The online network Q(s, a; theta): states (B, 4) -> a value for each action (B, 2) ---
q_network = nn.Sequential(
    nn.Linear(4, 64),
    nn.ReLU(),
    nn.Linear(64, 64),
    nn.ReLU(),
    nn.Linear(64, action_count),
)
optimizer = torch.optim.Adam(q_network.parameters(), lr=LEARNING_RATE, fused=True)

# ---- 3. The target network Q(s, a; theta-) starts as a copy. The optimiser never changes it --
target_network = copy.deepcopy(q_network)


def select_action(state, epsilon):
    """Return a random action with probability `epsilon`, and otherwise argmax Q(s, a)."""
    if random.random() < epsilon:
        return random.randrange(action_count)
    with torch.no_grad():
        q_values = q_network(torch.tensor(state).unsqueeze(0))  # (4,) -> (1, 4) -> (1, 2)
    return q_values.argmax().item()


def sample_batch():
    """Return B random transitions, as five tensors: s, a, r, s' and terminated (1 or 0)."""
    transitions = random.choices(replay_buffer, k=BATCH_SIZE)
    columns = zip(*transitions)  # B rows of five values -> five columns of B values
    return [torch.tensor(np.array(column, dtype=np.float32)) for column in columns]


def update_network(states, actions, rewards, next_states, terminated):
    """Take one gradient step, and return the loss. The states are (B, 4), and the rest (B,)."""
    with torch.no_grad():  # the target y is a constant: no gradient flows through it
        next_values = target_network(next_states).amax(dim=1)  # (B, 2) -> (B,)
        td_targets = rewards + GAMMA * (1 - terminated) * next_values  # (B,); y = r after a fall

    q_values = q_network(states)  # (B, 2)
    action_values = q_values[torch.arange(BATCH_SIZE), actions.long()]  # (B,): Q(s, a)
    loss = nn.functional.huber_loss(action_values, td_targets)  # (y - Q)^2 / 2, linear beyond 1

    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(q_network.parameters(), max_norm=10)
    optimizer.step()
    return loss.item()


run = Run(Settings(name="from scratch", test=TEST), LAB / "logs", __file__)
with run.training(q_network, env=env, total_steps=TOTAL_STEPS, seed=SEED, gamma=GAMMA) as log:
    # ---- 4. Repeat: observe, choose, execute, store, sample, compute the target, update ------
    state, _ = env.reset(seed=SEED)  # (4,): x, x_dot, theta, theta_dot
    for step in range(1, TOTAL_STEPS + 1):
        decay_progress = min(step / (EXPLORATION_FRACTION * TOTAL_STEPS), 1.0)
        epsilon = 1.0 - decay_progress * (1.0 - EXPLORATION_FINAL_EPS)
        action = select_action(state, epsilon)
        next_state, step_reward, terminated, truncated, _ = env.step(action)
        # `truncated` is the time limit. It is not stored, because the pole could have stayed up.
        replay_buffer.append((state, action, step_reward, next_state, terminated))

        loss = None
        if step > LEARNING_STARTS and step % TRAIN_FREQ == 0:
            loss = update_network(*sample_batch())

        # ---- 5. Periodically copy the online network to the target network -------------------
        if step % TARGET_UPDATE_INTERVAL == 0:
            target_network.load_state_dict(q_network.state_dict())

        done = terminated or truncated
        log.record_step(step_reward, done, epsilon=epsilon, loss=loss)  # only the lab's log
        state = next_state
        if done:
            state, _ = env.reset()

run.save(q_network)
run.test_and_report()
