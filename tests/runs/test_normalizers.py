"""START_FROM rejects a parent by what its wrappers do to the observations, not by their names."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import NormalizeObservation, NormalizeReward
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize
from support import make_lab_env, make_model

from polelab import LabError, Run, Settings, TestPlan, load_run


class NormalizeByConstants(gym.ObservationWrapper):
    scales = np.array([2.4, 3, 0.2, 3], np.float32)

    def observation(self, observation):
        return np.tanh(observation / self.scales)


class LowPassFilter(gym.ObservationWrapper):
    def reset(self, **options):
        self.output, info = self.env.reset(**options)
        return 2 * self.output, info

    def observation(self, observation):
        self.output = (self.output + observation) / 2
        return 2 * self.output


class RunningScaler(gym.ObservationWrapper):
    max_update_count = np.inf

    def __init__(self, env):
        super().__init__(env)
        self.statistics = RunningMeanStd(shape=(4,))

    def observation(self, observation):
        if self.statistics.count < self.max_update_count:
            self.statistics.update(observation[None])
        return ((observation - self.statistics.mean) / np.sqrt(self.statistics.var)).astype(np.float32)


class FrozenScaler(RunningScaler):
    max_update_count = 100


class StatisticsLogger(RunningScaler):
    def observation(self, observation):
        super().observation(observation)
        return observation


def run_warm_start(create_env, logs_directory):
    """Train and test a parent, and then start a child from it. Return both SavedRuns."""
    runs = []
    for steps in (300, 0):
        start_from = runs[0].name if runs else ""
        run = Run(Settings(start_from=start_from, test=TestPlan(episodes=1, steps=5)), logs_directory)
        model = make_model(env=create_env(), learning_starts=280)
        with run.training(model) as callback:
            model.learn(steps, callback=callback)
        run.save(model)
        run.test()
        runs.append(load_run(run.folder))
    return runs


@pytest.mark.parametrize(
    "create_env",
    [
        lambda: NormalizeByConstants(make_lab_env()),
        lambda: LowPassFilter(make_lab_env()),
        lambda: StatisticsLogger(make_lab_env()),
        lambda: NormalizeReward(make_lab_env()),
        lambda: VecNormalize(make_vec_env(make_lab_env), norm_obs=False),
    ],
)
def test_start_from_accepts_wrapper_without_observation_statistics(tmp_path, create_env):
    parent, child = run_warm_start(create_env, tmp_path)
    assert child.policy.digest == parent.policy.digest


@pytest.mark.parametrize("wrapper_class", [RunningScaler, FrozenScaler, NormalizeObservation])
def test_start_from_rejects_wrapper_with_observation_statistics(tmp_path, wrapper_class):
    with pytest.raises(LabError, match=wrapper_class.__name__) as error:
        run_warm_start(lambda: wrapper_class(make_lab_env()), tmp_path)
    assert error.value.code == "parent_needs_normalizer"
