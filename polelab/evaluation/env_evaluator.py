"""Evaluate a model in its training env, with all its wrappers.

Stepping that env would disturb training, so these evaluations run only after training has ended.
"""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from gymnasium.wrappers import TimeLimit
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, VecNormalize

from polelab import global_rng, jit
from polelab.agents.policy import Policy
from polelab.agents.policy_file import is_compatible_with_plant
from polelab.errors import LabError
from polelab.evaluation.evaluator import EpisodeRunner, SimulatorEvaluator
from polelab.evaluation.plan import TestPlan
from polelab.evaluation.rollout import (
    ACTION_COLUMN,
    FORCE_COLUMN,
    HOLDOUT_STREAM,
    Episode,
    EpisodeEnd,
    compute_score,
    create_episode_rng,
    find_termination_cause,
)
from polelab.plant.parameters import ParameterRanges, describe_parameter_differences, find_parameter_differences
from polelab.plant.physics import State
from polelab.plant.purity import find_impure_reference
from polelab.plant.wrapper import CartPoleLab
from polelab.sb3.env_inspection import NORMALIZERS, find_lab_wrappers, list_all_layers, make_step_function
from polelab.sb3.normalizers import WrapperArrays, copy_wrapper_arrays, find_wrappers_with_statistics
lazy from polelab.fastdqn.kernels.inference import make_action_selector, to_kernel_policy

type AttributeOverride = tuple[Any, str, object]  # instance, attribute name, temporary value
type ActionSelector = Callable[[np.ndarray], np.ndarray]  # a batch of observations -> greedy actions


class _EpisodeRecorder:
    """Record one episode inside CartPoleLab, with one row per physics step.

    An outer wrapper may repeat an action, so one step of the agent can add several rows.
    """

    def __init__(self, wrapper: CartPoleLab, test_plan: TestPlan) -> None:
        self.wrapper = wrapper
        self.test_plan = test_plan
        self.config = wrapper.config
        self.rows: list[tuple[float, ...]] = []  # state, action and motor force
        self.observations: list[np.ndarray] = []  # from CartPoleLab, before any outer wrapper
        self.rewards: list[float] = []
        self.termination: tuple[int, State] | None = None  # step count and state when first past a limit
        wrapper.step_recorder = self
        wrapper.parameter_ranges = ParameterRanges()

    def __call__(self, state: State, action: int, motor_force: float, next_state: State, terminated: bool) -> bool:
        """Record one physics step. Return True if the episode must be truncated."""
        step = self.wrapper.episode_length
        if step == len(self.rows) < self.test_plan.steps:  # excludes the steps after an automatic reset
            if not step:
                self.sampled_disturbance = self.wrapper.sampled_disturbance.copy()
            self.rows.append((*state, action, motor_force))
            self.observations.append(self.wrapper.last_observation.copy())
            self.last_state = next_state
            self.config = self.wrapper.config
            if terminated and not self.termination:
                self.termination = len(self.rows), next_state
        return step + 1 >= self.test_plan.steps

    def add_reward(self, reward: float) -> None:
        """Divide the `reward` of one agent step equally among the rows that this step added."""
        row_count = len(self.rows) - len(self.rewards)
        if row_count:
            self.rewards += [reward / row_count] * row_count
        elif self.rewards:
            self.rewards[-1] += reward

    @property
    def is_full(self) -> bool:
        return len(self.rows) == self.test_plan.steps

    def finish_episode(self, select_actions: ActionSelector | None) -> Episode:
        """Detach from the wrapper and return the episode. `select_actions` is the saved policy, if there is one."""
        parameter_ranges = self.wrapper.parameter_ranges
        self.wrapper.step_recorder = None
        self.wrapper.parameter_ranges = ParameterRanges()

        config = self.config._replace(max_steps=self.test_plan.steps, target_x=self.test_plan.target_x_m)
        if self.termination:  # it counts even if an outer wrapper continued the episode
            survived_steps, terminal_state = self.termination
            end = find_termination_cause(config, terminal_state) or EpisodeEnd.OTHER
        else:
            survived_steps = len(self.rows)
            end = EpisodeEnd.TIME if self.is_full else EpisodeEnd.OTHER
        rows = np.array(self.rows)
        states = np.vstack([rows[:, :4], self.last_state])
        actions = rows[:, ACTION_COLUMN]
        observations = np.array(self.observations)
        return Episode(
            config=config,
            states=states,
            actions=actions,
            forces=rows[:, FORCE_COLUMN],
            end=end,
            score=compute_score(config, states[: survived_steps + 1]),
            rewards=np.array(self.rewards),
            sampled_disturbance=self.sampled_disturbance,
            parameter_ranges=parameter_ranges,
            follows_policy=select_actions is not None and np.array_equal(select_actions(observations), actions),
        )


class EnvEvaluator:
    """An Evaluator that runs a snapshot of a policy and of the normalizers' statistics in the training env.

    Args:
        model: The model, with `get_env()` and `num_timesteps`.
        policy: The snapshot of the model's policy. It may be None only if a subclass selects the actions.
        initial_arrays: The wrappers' arrays before training. If given, `Episode.normalizers` is set.
    """

    uses_training_env = True

    def __init__(self, model: Any, policy: Policy | None, initial_arrays: WrapperArrays | None = None) -> None:
        self.model = model
        self.vec: VecEnv = model.get_env()
        self.policy = policy
        self._num_timesteps = model.num_timesteps
        self._normalizer_statistics: list[AttributeOverride] = [
            (layer, name, copy.deepcopy(value))
            for layer in list_all_layers(self.vec)
            for name, value in vars(layer).items()
            if isinstance(layer, NORMALIZERS) and name.endswith("_rms")
        ]
        self._initial_arrays = initial_arrays
        self._normalizers: frozenset[str] | None = None  # None until the first reset
        self._initial_q_values: list[float] = []
        self._select_actions = _make_batch_selector(policy) if policy else None
        self._policy_fits_plant = is_compatible_with_plant(policy, find_lab_wrappers(self.vec)[0].plant)

    @contextlib.contextmanager
    def restore_snapshot(self) -> Iterator[None]:
        """Load the snapshot into the model and its normalizers for the duration of the `with` block."""
        with override_attributes([*self._normalizer_statistics, (self.model, "num_timesteps", self._num_timesteps)]):
            yield

    def run_episodes(self, test_plan: TestPlan, stream: int, include_rewards: bool = True) -> list[Episode]:
        """Run the greedy episodes of `test_plan`, one per env at a time. They always include their rewards."""
        wrappers = find_lab_wrappers(self.vec)
        episodes: list[Episode] = []
        self._initial_q_values.clear()
        self.vec.unwrapped._reset_seeds()
        with (
            global_rng.fork_global_rng(stream),
            self.restore_snapshot(),
            override_attributes(_build_test_overrides(self.vec, test_plan)),
        ):
            for first_index in range(0, test_plan.episodes, len(wrappers)):
                for episode_index, wrapper in enumerate(wrappers, first_index):
                    wrapper.np_random = create_episode_rng(stream, episode_index)
                active_wrappers = wrappers[: test_plan.episodes - first_index]
                episodes += self._run_batch([_EpisodeRecorder(wrapper, test_plan) for wrapper in active_wrappers])
        return [episode._replace(normalizers=self._normalizers or frozenset()) for episode in episodes]

    @contextlib.contextmanager
    def open_episode_runner(self, theta_limit_deg: float) -> Iterator[EpisodeRunner]:
        """Yield a function that runs one episode in the first env.

        That function raises LabError if user code in the env overrides the test plan's starts or disturbance.
        """
        wrapper = find_lab_wrappers(self.vec)[0]

        def run_episode(test_plan: TestPlan, episode_index: int) -> Episode:
            self._initial_q_values.clear()
            with override_attributes(_build_test_overrides(self.vec, test_plan)):
                wrapper.np_random = create_episode_rng(HOLDOUT_STREAM, episode_index)
                (episode,) = self._run_batch([_EpisodeRecorder(wrapper, test_plan)])
            expected = vars(wrapper.plant) | vars(test_plan.disturbance)
            differences = find_parameter_differences([cast(ParameterRanges, episode.parameter_ranges)], expected)
            overridden = {name: differences[name] for name in differences.keys() - {"state", *vars(wrapper.plant)}}
            if overridden:
                raise LabError(
                    f"Stress sets the starts and the disturbance, but the env gave the cart "
                    f"{describe_parameter_differences(overridden)}. Use STARTS and DISTURBANCE in place of that code.",
                    code="stress_conditions_overridden",
                )
            return episode

        limit_override = wrapper.cart, "theta_threshold_radians", math.radians(theta_limit_deg)
        with (
            global_rng.fork_global_rng(HOLDOUT_STREAM),
            self.restore_snapshot(),
            override_attributes([limit_override]),
        ):
            yield run_episode

    def compute_mean_q(self, episodes: list[Episode]) -> float:
        """Return the mean of max Q over the first observations of the latest episodes, or NaN with no Q-network."""
        return float(np.mean(self._initial_q_values)) if self._initial_q_values else math.nan

    def _reset_envs(self) -> np.ndarray:
        """Reset the envs and return their observations. The first reset also detects user-defined normalizers."""
        if self._initial_arrays is None or self._normalizers is not None:
            return cast(np.ndarray, self.vec.reset())
        arrays_before = copy_wrapper_arrays(self.vec)
        observations = cast(np.ndarray, self.vec.reset())
        lab_observations = [wrapper.last_observation for wrapper in find_lab_wrappers(self.vec)]
        self._normalizers = frozenset()
        if not np.array_equal(observations, lab_observations):
            arrays_after = copy_wrapper_arrays(self.vec)
            self._normalizers = find_wrappers_with_statistics(self._initial_arrays, arrays_before, arrays_after)
        return observations

    def _compute_max_q(self, observations: np.ndarray) -> list[float]:
        """Return max Q for each observation, or [] if the model has no Q-values."""
        return cast(Policy, self.policy).compute_values(observations).max(axis=1).tolist()

    def _predict_actions(self, observations: np.ndarray, episode_starts: np.ndarray) -> np.ndarray:
        """Return the greedy action of each env. `episode_starts` is True where the env has just been reset."""
        return cast(ActionSelector, self._select_actions)(observations)

    def _run_batch(self, recorders: list[_EpisodeRecorder]) -> list[Episode]:
        """Reset the envs, and step them until each recorder has one episode. `recorders[i]` belongs to env i."""
        step_envs = make_step_function(self.vec)
        observations = self._reset_envs()
        self._initial_q_values += self._compute_max_q(observations)[: len(recorders)]
        dones = np.ones(self.vec.num_envs, bool)
        active_recorders = dict(enumerate(recorders))
        saved_policy_selector = self._select_actions if self._policy_fits_plant else None
        episodes: dict[int, Episode] = {}
        while active_recorders:
            observations, rewards, dones, _ = step_envs(self._predict_actions(observations, dones))
            for env_index, recorder in list(active_recorders.items()):
                recorder.add_reward(float(rewards[env_index]))
                if dones[env_index] or recorder.is_full:
                    del active_recorders[env_index]
                    episodes[env_index] = recorder.finish_episode(saved_policy_selector)
        return [episodes[env_index] for env_index in sorted(episodes)]


class Sb3EnvEvaluator(EnvEvaluator):
    """An EnvEvaluator for an SB3 model. Without an exported `policy`, it calls the slower `model.predict`."""

    def __init__(
        self, model: BaseAlgorithm, policy: Policy | None, initial_arrays: WrapperArrays | None = None
    ) -> None:
        super().__init__(model, policy, initial_arrays)
        self._weights = copy.deepcopy(model.policy.state_dict())
        self._recurrent_state: Any = None

    @contextlib.contextmanager
    def restore_snapshot(self) -> Iterator[None]:
        """Load the snapshot into the model and its normalizers for the duration of the `with` block."""
        network = self.model.policy
        current_weights = copy.deepcopy(network.state_dict())
        was_training = network.training
        network.load_state_dict(self._weights)
        network.set_training_mode(False)
        try:
            with super().restore_snapshot():
                yield
        finally:
            network.load_state_dict(current_weights)
            network.set_training_mode(was_training)

    def _reset_envs(self) -> np.ndarray:
        self.model._last_obs = None  # so that further training begins with a reset
        self._recurrent_state = None
        return super()._reset_envs()

    def _compute_max_q(self, observations: np.ndarray) -> list[float]:
        if not hasattr(self.model, "q_net"):
            return []
        with torch.no_grad():
            return self.model.q_net(self.model.policy.obs_to_tensor(observations)[0]).amax(dim=1).tolist()

    def _predict_actions(self, observations: np.ndarray, episode_starts: np.ndarray) -> np.ndarray:
        if self.policy:
            return super()._predict_actions(observations, episode_starts)
        actions, self._recurrent_state = self.model.predict(
            observations, self._recurrent_state, episode_starts, deterministic=True
        )
        return actions


@dataclass
class Sb3SimulatorEvaluator(SimulatorEvaluator):
    """A SimulatorEvaluator for an SB3 model whose env the simulator reproduces exactly."""

    model: BaseAlgorithm

    def run_episodes(self, test_plan: TestPlan, stream: int, include_rewards: bool = False) -> list[Episode]:
        """Run in the simulator, unless an impure reward function is called: it may read the env."""
        if include_rewards and find_impure_reference(self.reward):
            return Sb3EnvEvaluator(self.model, self.policy).run_episodes(test_plan, stream)
        return super().run_episodes(test_plan, stream, include_rewards)


def _make_batch_selector(policy: Policy) -> ActionSelector:
    """Return the greedy action selector of `policy`, compiled if possible."""
    kernel_policy = to_kernel_policy(policy) if jit.get_numba() else None
    if kernel_policy:
        return make_action_selector(kernel_policy)
    return lambda observations: policy.compute_values(observations).argmax(axis=1)


@contextlib.contextmanager
def override_attributes(overrides: list[AttributeOverride]) -> Iterator[None]:
    """Apply `overrides` for the duration of the `with` block."""
    with contextlib.ExitStack() as exit_stack:
        for instance, name, value in overrides:
            exit_stack.callback(setattr, instance, name, getattr(instance, name))
            setattr(instance, name, value)
        yield


def _build_test_overrides(vec_env: VecEnv, test_plan: TestPlan) -> list[AttributeOverride]:
    """Return overrides that apply the starts, disturbance, reference and step limit of `test_plan`.

    They also freeze the normalizers, and disable rendering and the monitors' logs.
    """
    overrides: list[AttributeOverride] = []
    for layer in list_all_layers(vec_env):
        values: dict[str, object] = {}
        if isinstance(layer, CartPoleLab):
            values = {
                "starts": test_plan.starts,
                "disturbance": test_plan.disturbance,
                "reference": test_plan.reference,
                "step_recorder": None,
                "parameter_ranges": ParameterRanges(),
                "np_random": layer.np_random,
            }
            if layer.render_mode == "human":
                overrides.append((layer.cart, "render_mode", None))
        elif isinstance(layer, TimeLimit):
            values = {"_max_episode_steps": test_plan.steps}
        elif isinstance(layer, Monitor):
            layer.needs_reset = True
            values = {
                "results_writer": None,
                "allow_early_resets": True,
                "needs_reset": True,
                "episode_returns": [],
                "episode_lengths": [],
                "episode_times": [],
                "total_steps": 0,
            }
        elif isinstance(layer, VecMonitor):
            values = {"results_writer": None}
        elif isinstance(layer, VecNormalize):
            values = {"training": False}
        elif isinstance(layer, NORMALIZERS):
            values = {"update_running_mean": False}
        overrides += [(layer, name, value) for name, value in values.items()]
    return overrides
