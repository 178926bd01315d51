"""Evaluate a snapshot of a torch module, on the simulator or in its training env."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv
from torch import nn

from polelab import global_rng
from polelab.agents.module_policy import copy_module
from polelab.agents.policy import Policy
from polelab.evaluation.env_evaluator import EnvEvaluator, override_attributes
from polelab.evaluation.evaluator import EpisodeRunner, SimulatorEvaluator
from polelab.evaluation.plan import TestPlan
from polelab.evaluation.rollout import HOLDOUT_STREAM, Episode
from polelab.plant import kernels
from polelab.plant.purity import find_impure_reference
from polelab.plant.wrapper import Env
from polelab.sb3.normalizers import WrapperArrays


class ModuleModel:
    """A torch module with its env and step count, under the names that an SB3 model has for them."""

    def __init__(self, module: nn.Module, env: Env | None = None) -> None:
        self.module = module
        self.env = env
        self.num_timesteps = 0
        self._vec_env = DummyVecEnv([lambda: env]) if isinstance(env, gym.Env) else None

    def get_env(self) -> VecEnv | None:
        """Return `env` as a VecEnv, or None if there is no env."""
        return self._vec_env


class ModuleEnvEvaluator(EnvEvaluator):
    """An EnvEvaluator for a torch module. It never writes to the module."""

    def __init__(self, model: ModuleModel, policy: Policy, initial_arrays: WrapperArrays | None = None) -> None:
        super().__init__(model, policy, initial_arrays)
        self._module = copy_module(model.module)

    @contextlib.contextmanager
    def restore_snapshot(self) -> Iterator[None]:
        """Replace the model's module with the snapshot, and restore the normalizers, in the `with` block."""
        with override_attributes([(self.model, "module", self._module)]), super().restore_snapshot():
            yield


@dataclass
class ModuleSimulatorEvaluator(SimulatorEvaluator):
    """A SimulatorEvaluator that isolates the global random generators, because `forward` may sample from them."""

    create_env_evaluator: Callable[[], EnvEvaluator] | None = None  # None if the module has no env

    def run_episodes(self, test_plan: TestPlan, stream: int, include_rewards: bool = False) -> list[Episode]:
        """Run in the simulator, unless an impure reward function is called: it may read the env."""
        if include_rewards and self.create_env_evaluator and find_impure_reference(self.reward):
            return self.create_env_evaluator().run_episodes(test_plan, stream)
        with global_rng.fork_global_rng(stream):
            return super().run_episodes(test_plan, stream, include_rewards)

    @contextlib.contextmanager
    def open_episode_runner(self, theta_limit_deg: float) -> Iterator[EpisodeRunner]:
        """Yield a function that runs single episodes of HOLDOUT_STREAM with this angle limit."""
        with global_rng.fork_global_rng(HOLDOUT_STREAM), super().open_episode_runner(theta_limit_deg) as run_episode:
            yield run_episode

    def compute_mean_q(self, episodes: list[Episode]) -> float:
        """Return the mean of max Q over the initial states of `episodes`."""
        observations = np.zeros((len(episodes), kernels.get_observation_size(self.policy.memory_steps)), np.float32)
        for observation, episode in zip(observations, episodes, strict=True):
            kernels.reset_observation(observation, tuple(episode.states[0].tolist()))
        with global_rng.fork_global_rng():
            return float(self.policy.compute_values(observations).max(axis=1).astype(float).mean())
