"""Balance a pole with DQN.  Run:  python Pole_cart.py      docs/exercises.md says what to edit."""

# ---- 1. Paths: the local gymnasium/ and stable_baselines3/ come first ------------------------
import sys
from pathlib import Path

assert "__file__" in globals(), "In a notebook, write: %run Pole_cart.py"
LAB = Path(__file__).resolve().parent
sys.path.insert(0, str(LAB))

from polelab.bootstrap import prepare

prepare(LAB)  # the first run installs what is needed; later runs pass straight through

import gymnasium as gym
import stable_baselines3 as sb3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.dqn.dqn import DQN
from torch import nn

from polelab import CartPoleLab, Disturbance, Plant, StartAt, Starts, StepReference
from polelab import Run, Settings, TestPlan, compare, dqn_class

NAME = ""  # added to the name of the run's directory in logs/
SEED = 0
TOTAL_STEPS = 100_000
START_FROM = ""  # a run's directory, to begin with its weights; TOTAL_STEPS = 0 only tests them
FAST = True  # False uses Stable-Baselines3's own DQN: the same method, much slower
WATCH = False  # True opens a window once everything is saved
COMPARE = {}  # {"learning_rate": [1e-4, 1e-3]} runs each value over many seeds
COMPARE_SEEDS = 10

if COMPARE:  # runs this script again, for each value and seed
    compare(__file__, COMPARE, COMPARE_SEEDS)
    sys.exit()

# ---- 2. Environment --------------------------------------------------------------------------
PLANT = Plant(
    cart_mass_kg=1.0,
    pole_mass_kg=0.1,
    half_length_m=0.5,
    force_n=10.0,  # action 0 pushes left with this force, action 1 pushes right
    force_levels=2,  # 3 adds "no push" between them
    gravity_m_s2=9.8,
    time_step_s=0.02,
    x_limit_m=2.4,  # an episode ends past either limit
    theta_limit_deg=12.0,  # None lets the pole swing: see examples/swing_up.py
)
EPISODE_STEPS = 500  # the time limit in training

# For the lecture's own set-up, edit two lines: (a) STARTS = Starts() and (b) return 1.0
STARTS = Starts(x_m=1.5, theta_deg=6.9)  # (a) training starts up to this much further out
DISTURBANCE = Disturbance()  # in training: push_n, noise_theta_deg, delay_steps, friction_n_s_m


def reward(x, x_dot, theta, theta_dot, action, fallen):
    """From the state after the step, in metres and radians. `fallen` is False at the time limit."""
    return 1.0 / (1.0 + 2.0 * abs(x))  # (b) 1 at the centre, 1/2 at half a metre


def create_env():
    env = gym.make("CartPole-v1", max_episode_steps=EPISODE_STEPS)
    return CartPoleLab(env, PLANT, reward, STARTS, DISTURBANCE)


TEST = TestPlan(
    episodes=5,
    steps=500,
    starts=Starts(),  # the standard start; or choose one: StartAt(theta_deg=5)
    disturbance=Disturbance(),  # for example: Disturbance(push_n=10, push_at_s=4)
    model="final",  # or "best": the checkpoint that scored highest in training
    target_x_m=0.0,  # where the cart should be; change the reward to match
    reference=None,  # a moving target, for example: StepReference(x_m=1.0, at_s=2.0)
)

# ---- 3. Network ------------------------------------------------------------------------------
policy_kwargs = dict(
    net_arch=[64, 64],  # the sizes of the hidden layers
    activation_fn=nn.ReLU,  # also fast: nn.Tanh, nn.LeakyReLU, nn.ELU
)
DQN = dqn_class(FAST)  # the fast DQN or SB3's own; either one now checks its values

# ---- 4. Create and train ---------------------------------------------------------------------
train_env = make_vec_env(create_env, n_envs=1)
model = DQN(
    policy="MlpPolicy",
    env=train_env,
    learning_rate=1e-3,  # the optimiser's step size
    buffer_size=100_000,  # transitions that the replay buffer holds
    learning_starts=1_000,  # random steps before the first update
    batch_size=64,  # transitions in a mini-batch
    gamma=0.99,  # the discount factor
    train_freq=4,  # steps between updates
    target_update_interval=1_000,  # steps between copies to the target network
    exploration_initial_eps=1.0,  # epsilon, the chance of a random action, starts here,
    exploration_final_eps=0.05,  # falls to this
    exploration_fraction=0.1,  # over this fraction of TOTAL_STEPS
    verbose=0,  # 1 adds Stable-Baselines3's own long log
    policy_kwargs=policy_kwargs,
    seed=SEED,
)
run = Run(Settings(name=NAME, start_from=START_FROM, test=TEST), LAB / "logs", __file__)
with run.training(model) as log:
    model.learn(total_timesteps=TOTAL_STEPS, callback=log)

# ---- 5. Save, test and plot ------------------------------------------------------------------
run.save(model)
test_log = run.test()  # a pandas table: episode, step, t, the state, action, reward, ...
run.save_log(test_log, "test.csv")
run.plot(test_log, "theta_t.png")
run.plot(test_log, "states.png", ["x", "x_dot", "theta", "theta_dot", "action", "reward"])
run.report()
if WATCH:
    run.watch()
