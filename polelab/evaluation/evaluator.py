"""The Evaluator protocol, and its implementation on the lab's simulator."""

import functools
import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from statistics import fmean
from typing import Protocol

import numpy as np

from polelab.agents.policy import Policy, get_method
from polelab.errors import LabError
from polelab.evaluation.plan import TestPlan
from polelab.evaluation.rollout import HOLDOUT_STREAM, Episode, RolloutRunner, run_rollouts
from polelab.plant.parameters import Plant
from polelab.plant.purity import find_impure_reference
from polelab.plant.reward import Reward, bind_force_argument, compute_rewards

type EpisodeRunner = Callable[[TestPlan, int], Episode]  # (test plan, episode index) -> episode


class Evaluator(Protocol):
    """A snapshot of a policy, with the plant or env to evaluate it on. Further training does not change it."""

    @property
    def policy(self) -> Policy | None:
        """The policy as NumPy arrays or a Controller. None if the model cannot be exported."""

    uses_training_env: bool  # if True, episodes can run only after training has ended

    def restore_snapshot(self) -> AbstractContextManager[None]:
        """Load the snapshot into the model for the duration of the `with` block."""

    def run_episodes(self, test_plan: TestPlan, stream: int, include_rewards: bool = False) -> list[Episode]:
        """Run the greedy episodes of `test_plan`, seeded from the random `stream`, such as TEST_STREAM.

        `Episode.rewards` may be None unless `include_rewards` is True.
        """

    def open_episode_runner(self, theta_limit_deg: float) -> AbstractContextManager[EpisodeRunner]:
        """Yield a function that runs single episodes with this angle limit, for a stress test."""

    def compute_mean_q(self, episodes: list[Episode]) -> float:
        """Return the mean of max Q over the initial states of `episodes`, or NaN if the method has no Q-values.

        `episodes` must be the result of the latest `run_episodes` call.
        """


@dataclass
class SimulatorEvaluator:
    """An Evaluator that runs an exported policy on the lab's simulator: the fast path, with no Gymnasium env."""

    policy: Policy
    plant: Plant
    reward: Reward
    uses_training_env = False

    def restore_snapshot(self) -> AbstractContextManager[None]:
        """Do nothing: this evaluator runs immediately, while the model still equals the snapshot."""
        return nullcontext()

    def run_episodes(self, test_plan: TestPlan, stream: int, include_rewards: bool = False) -> list[Episode]:
        """Run the greedy episodes of `test_plan`. Call the reward function only if `include_rewards` is True."""
        episodes = run_rollouts(self.policy, test_plan.build_config(self.plant), test_plan.episodes, stream)
        return add_rewards(episodes, self.reward) if include_rewards else list(episodes)

    def open_episode_runner(self, theta_limit_deg: float) -> AbstractContextManager[EpisodeRunner]:
        """Yield a function that runs single episodes of HOLDOUT_STREAM with this angle limit."""
        runner = RolloutRunner(self.policy)
        plant = self.plant.copy_unvalidated(theta_limit_deg=theta_limit_deg)
        build_config = functools.lru_cache(2)(lambda test_plan: test_plan.build_config(plant))

        def run_episode(test_plan: TestPlan, episode_index: int) -> Episode:
            return runner.start_episode(build_config(test_plan), episode_index, HOLDOUT_STREAM).run_to_end()

        return nullcontext(run_episode)

    def compute_mean_q(self, episodes: list[Episode]) -> float:
        """Return the mean of max Q over the initial states of `episodes`, or NaN if the method has no Q-values."""
        if not get_method(self.policy.kind).has_q:
            return math.nan
        initial_states = np.array([episode.states[0] for episode in episodes])
        return float(self.policy.compute_values(initial_states).max(axis=1).astype(float).mean())


def add_rewards(episodes: Iterable[Episode], reward: Reward) -> list[Episode]:
    """Return copies of `episodes` with `rewards` set. Each action's reward is computed from the next state."""
    rewarded_episodes = []
    for episode in episodes:
        terminated = [False] * (episode.length - 1) + [episode.end.is_failure]
        argument_columns = [*episode.states[1:].T.tolist(), episode.actions.astype(int).tolist(), terminated]
        rewards = compute_rewards(bind_force_argument(reward, episode.config), argument_columns)
        rewarded_episodes.append(episode._replace(rewards=np.array(rewards, float)))
    return rewarded_episodes


def compute_discounted_return(evaluator: Evaluator, episodes: list[Episode], gamma: float) -> float:
    """Return the sum of gamma ** step * reward, averaged over `episodes`, which `evaluator` has run.

    Return NaN if the reward function is impure: a call could change its state, and so the training.
    """
    if isinstance(evaluator, SimulatorEvaluator) and not find_impure_reference(evaluator.reward):
        try:
            episodes = add_rewards(episodes, evaluator.reward)
        except LabError:  # an error in a state that only an evaluation reaches must not abort training
            return math.nan
    discounts = gamma ** np.arange(max(episode.length for episode in episodes))
    return fmean(
        math.nan if episode.rewards is None else (episode.rewards * discounts[: episode.length]).sum()
        for episode in episodes
    )
