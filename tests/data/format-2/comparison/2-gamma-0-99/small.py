"""Balance a pole with DQN.  Run:  python Pole_cart.py

This is the one file to edit. docs/exercises.md says what to try.
"""

# ---- 1. Paths: the local gymnasium/ and stable_baselines3/ come first ------------------------
import sys
from pathlib import Path

LAB = Path(__file__).resolve().parent
sys.path.insert(0, str(LAB))

from polelab.bootstrap import prepare

prepare(LAB)  # the first run installs what is needed; later runs pass straight through

import gymnasium as gym
import stable_baselines3 as sb3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.dqn.dqn import DQN
from torch import nn

from polelab import CartPoleLab, Disturbance, FastDQN, Plant, StartAt, Starts
from polelab import Run, Settings, TestPlan, compare

NAME = ""  # added to the name of the run's folder in logs/
SEED = 0
TOTAL_STEPS = 20_000
START_FROM = ""  # a run's folder, to begin with its weights; TOTAL_STEPS = 0 only tests them
FAST = True  # False uses Stable-Baselines3's own DQN: the same method, much slower
WATCH = False  # True opens a window once everything is saved
COMPARE = {"gamma": [0.5, 0.99]}  # {"learning_rate": [1e-4, 1e-3]} runs each value over many seeds
COMPARE_SEEDS = 2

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

# For the lecture's own set-up, edit two lines: (a) STARTS = Starts() and (b) return 1.0
STARTS = Starts(x_m=1.5, theta_deg=6.9)  # (a) training starts up to this much further out
DISTURBANCE = Disturbance()  # in training: push_n, noise_theta_deg, delay_steps, friction_n_s_m


def reward(x, x_dot, theta, theta_dot, action, fallen):
    """From the state after the step, in metres and radians. `fallen` is False at the time limit."""
    return 1.0 / (1.0 + 2.0 * abs(x))  # (b) 1 at the centre, 1/2 at half a metre


TEST = TestPlan(
    episodes=1,
    steps=50,
    starts=Starts(),  # the standard start; or choose one: StartAt(theta_deg=5)
    disturbance=Disturbance(),  # for example: Disturbance(push_n=10, push_at_s=4)
    model="final",  # or "best": the checkpoint that scored highest in training
    target_x_m=0.0,  # where the cart should be; change the reward to match
)


def create_env(s):
    """`s` holds all of this script's settings: see `settings` below."""
    env = gym.make("CartPole-v1", max_episode_steps=s.episode_steps)
    return CartPoleLab(env, s.plant, s.reward, s.starts, s.disturbance)


# ---- 3. Network ------------------------------------------------------------------------------
policy_kwargs = dict(
    net_arch=[16],  # the sizes of the hidden layers
    activation_fn=nn.ReLU,  # also fast: nn.Tanh, nn.LeakyReLU, nn.ELU
)

# ---- 4. Create, train, test and save ---------------------------------------------------------
dqn_settings = dict(
    learning_rate=1e-3,  # the optimiser's step size
    buffer_size=100_000,  # transitions that the replay buffer holds
    learning_starts=1_000,  # random steps before the first update
    batch_size=64,  # transitions in a mini-batch
    gamma=0.99,  # the discount factor
    train_freq=4,  # steps between updates
    target_update_interval=1_000,  # steps between copies to the target network
    exploration_initial_eps=1.0,  # epsilon, the chance of a random action, starts here,
    exploration_final_eps=0.05,  # falls to this
    exploration_fraction=0.1,  # over this share of TOTAL_STEPS
    double=False,  # True is Double DQN
    verbose=0,  # 1 adds Stable-Baselines3's own long log
    policy_kwargs=policy_kwargs,
)

settings = Settings(  # checks everything above
    name=NAME, seed=SEED, total_steps=TOTAL_STEPS, start_from=START_FROM, fast=FAST,
    plant=PLANT, reward=reward, starts=STARTS, disturbance=DISTURBANCE, test=TEST,
    agent=dqn_settings,
)  # fmt: skip


def create_model(s):
    """The slide's call. It reads `s`, so that COMPARE can call it with other settings and seeds."""
    train_env = make_vec_env(create_env, n_envs=1, env_kwargs=dict(s=s))
    DQN = FastDQN if s.fast else sb3.DQN
    model = DQN(
        policy="MlpPolicy",
        env=train_env,
        seed=s.seed,
        **s.dqn_settings,  # ** writes them out: learning_rate=1e-3, buffer_size=100_000, ...
    )
    return model


if __name__ == "__main__":
    if COMPARE:
        compare(create_model, settings, COMPARE, COMPARE_SEEDS, LAB / "logs", __file__)
    else:
        run = Run(settings, LAB / "logs", __file__)
        model = create_model(settings)
        with run.training(model) as log:
            model.learn(total_timesteps=settings.total_steps, callback=log)
        run.save(model)

        test_log = run.test()  # a pandas table: episode, step, t, the state, action, reward, ...
        run.save_log(test_log, "test.csv")
        run.plot(test_log, "theta_t.png")
        run.plot(test_log, "states.png", ["x", "x_dot", "theta", "theta_dot", "action", "reward"])
        run.report()
        if WATCH:
            run.watch()
