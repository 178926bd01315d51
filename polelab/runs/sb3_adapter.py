"""The ModelAdapter for any Stable-Baselines3 model.

When SB3 builds a model, it copies some keywords into its schedules, its optimizer and its replay buffer. The effective
values are therefore read from those objects, and a value that was assigned too late to take effect is rejected.
"""

import dataclasses
import inspect
import io
import math
import pickle
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule, LinearSchedule
from stable_baselines3.dqn.dqn import DQN

from polelab.agents.policy import Policy
from polelab.bootstrap.signals import defer_signals
from polelab.bootstrap.vendored import find_imported_edits
from polelab.errors import LabError
from polelab.evaluation.env_evaluator import Sb3EnvEvaluator, Sb3SimulatorEvaluator
from polelab.evaluation.evaluator import Evaluator
from polelab.fastdqn.eligibility import find_library_modifications
from polelab.fastdqn.model import FastDQN
from polelab.fastdqn.torch_dqn import TorchDQN
from polelab.runs.env_adapter import EnvAdapter
from polelab.runs.metadata import RunMetadata, Schedule
from polelab.runs.settings import Json, to_jsonable
from polelab.sb3 import network_inspection, policy_export
from polelab.user_code import is_user_module

_EXCLUDED_PARAMETERS = ("env", "policy", "seed", "_init_setup_model")  # of a model's constructor
_LINEAR_EPSILON_KEYWORDS = ("exploration_initial_eps", "exploration_final_eps", "exploration_fraction")


class Sb3Adapter(EnvAdapter):
    """The adapter for an SB3 model, whose settings are read from the model and its env."""

    _initial_weights: list[bytes] | None = None

    def prepare_training(self) -> None:
        model = self.model
        super().prepare_training()
        torch.set_num_threads(1)  # so that results do not depend on the number of cores
        if not model.verbose and not model._custom_logger and not model.tensorboard_log:
            model.set_logger(Logger(None, []))  # SB3's default logger creates a directory for each run
        # `_last_episode_starts` has one entry per env of the last learn() call, even in a loaded model.
        previous_env_count = 0 if model._last_episode_starts is None else len(model._last_episode_starts)
        self._initial_steps_per_env = _count_steps_per_env(model)
        self._initial_step_count = max(model.num_timesteps, self._initial_steps_per_env * previous_env_count)

    def record_initial_state(self) -> None:
        self._initial_weights = network_inspection.copy_weights(self.model.policy)
        super().record_initial_state()

    def count_steps(self) -> int:
        new_steps_per_env = _count_steps_per_env(self.model) - self._initial_steps_per_env
        return self._initial_step_count + new_steps_per_env * self.model.n_envs

    def read_metadata(self, total_steps: int | None) -> RunMetadata:
        model = self.model
        settings = self.requested_settings.copy_unvalidated(
            method=policy_export.get_method_name(model),
            seed=model.seed,
            total_steps=total_steps,
            fast=isinstance(model, FastDQN),
            agent=read_keywords(model, getattr(model, "constructor_keywords", {})),
        )
        metadata = self._read_env_metadata(settings)
        classes = [type(model), type(getattr(model, "replay_buffer", None))]
        model_changes = [cls.__name__ for cls in classes if is_user_module(cls.__module__)]
        model_changes += policy_export.find_network_modifications(model.policy)
        model_changes += find_library_modifications(model)
        engine, engine_note = self.get_engine()
        is_dqn = isinstance(model, DQN)
        schedule = compute_schedule(model, total_steps) if is_dqn and total_steps else None
        return dataclasses.replace(
            metadata, engine=engine, engine_note=engine_note, schedule=schedule, model_changes=tuple(model_changes)
        )

    def has_trained(self) -> bool:
        return self.model._n_updates > 0

    def load_policy(self, policy: Any) -> None:
        policy_export.load_policy_weights(self.model, policy)

    def get_policy(self) -> Policy | None:
        return policy_export.export_policy(self.model)

    def create_evaluator(self) -> Evaluator:
        """Return an Evaluator on the simulator if it reproduces the model and its env exactly, or else on the env."""
        stack = self._find_simulated_stack()
        policy = None if find_imported_edits("stable_baselines3") else self.get_policy()
        if policy and stack and stack.wrapper:
            return Sb3SimulatorEvaluator(policy, stack.wrapper.plant, stack.reward, self.model)
        return Sb3EnvEvaluator(self.model, policy, self._initial_arrays)

    def finalize_metadata(self) -> None:
        super().finalize_metadata()
        model = self.model
        settings = self.metadata.settings
        agent = {**settings.agent, "policy_kwargs": network_inspection.read_policy_keywords(model)}
        has_new_steps = self.count_steps() > self._initial_step_count
        is_unchanged = has_new_steps and self._initial_weights == network_inspection.copy_weights(model.policy)
        self.update_metadata(
            settings=settings.copy_unvalidated(agent=agent),
            unchanged_weights_cause=network_inspection.explain_unchanged_weights(model) if is_unchanged else "",
            is_model_loadable=network_inspection.find_loadable_keywords(model) is not None,
        )

    def serialize_model(self) -> dict[str, bytes]:
        archive = io.BytesIO()
        declared_keywords = self.model.policy_kwargs  # `load` builds the layers and the optimizer from these
        with defer_signals():  # an interrupted torch writer would later abort the process
            self.model.policy_kwargs = network_inspection.find_loadable_keywords(self.model) or declared_keywords
            try:
                self.model.save(archive)
            finally:
                self.model.policy_kwargs = declared_keywords
        files = {"model.zip": archive.getvalue()}
        if normalizer := self.model.get_vec_normalize_env():
            files["vecnormalize.pkl"] = pickle.dumps(normalizer)  # as VecNormalize.save does
        return files | super().serialize_model()

    def get_mutable_settings(self) -> Json:
        names = [*self.metadata.settings.agent, "lr_schedule", "exploration_schedule"]
        model_settings = {name: getattr(self.model, name, None) for name in names if name != "policy_kwargs"}
        return super().get_mutable_settings() | to_jsonable(model_settings)


def _count_steps_per_env(model: Any) -> int:
    """Return the steps of each env over all `learn()` calls, from counters that `learn()` does not reset."""
    if isinstance(model, OnPolicyAlgorithm):
        rollout_count = math.ceil(model._n_updates / getattr(model, "n_epochs", 1))
        return rollout_count * model.n_steps
    return getattr(model, "_n_calls", 0)


def read_keywords(model: Any, constructor_keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return the effective hyperparameters of `model`, by constructor keyword.

    Args:
        model: An SB3 model.
        constructor_keywords: The keywords that the script built the model with, as far as they are known.

    Raises:
        LabError: An attribute was assigned after construction, where it has no effect.
    """
    is_dqn = isinstance(model, DQN)
    model_class = DQN if is_dqn else type(model)
    attributes = {}
    for name in inspect.signature(model_class.__init__).parameters:
        if name not in _EXCLUDED_PARAMETERS and hasattr(model, name):
            attributes[name] = _unwrap_schedule(getattr(model, name))
    effective_values = {"learning_rate": _unwrap_schedule(model.lr_schedule)}
    if is_dqn:
        attributes.update(_read_dqn_attributes(model))
        effective_values.update(_read_effective_dqn_values(model))

    for name in effective_values.keys() & attributes.keys():
        value = to_jsonable(attributes[name])
        was_assigned_later = value != to_jsonable(constructor_keywords.get(name))
        if was_assigned_later and value != to_jsonable(effective_values[name]):
            _raise_late_assignment(f"model.{name}", attributes[name], name)
    if "exploration_schedule" in effective_values:  # it replaces the linear schedule
        attributes = {name: value for name, value in attributes.items() if name not in _LINEAR_EPSILON_KEYWORDS}
    return {**attributes, **effective_values, "policy_kwargs": network_inspection.read_policy_keywords(model)}


def _unwrap_schedule(value: object) -> object:
    """Return the number or function inside SB3's FloatSchedule and ConstantSchedule wrappers."""
    value = value.value_schedule if isinstance(value, FloatSchedule) else value
    return value.val if isinstance(value, ConstantSchedule) else value


def _read_dqn_attributes(model: Any) -> dict[str, object]:
    """Return `train_freq` in its keyword form, and the two keywords that FastDQN adds."""
    if isinstance(model.train_freq, int):
        _raise_late_assignment("model.train_freq", model.train_freq, "train_freq")
    frequency, unit = model.train_freq
    return {
        "train_freq": frequency if unit.value == "step" else (frequency, unit.value),
        "loss": getattr(model, "loss", "huber"),
        "double": getattr(model, "double", False),
    }


def _read_effective_dqn_values(model: TorchDQN) -> dict[str, object]:
    """Return the hyperparameters that the replay buffer and the exploration schedule hold."""
    if not model._n_calls and model.exploration_rate:
        _raise_late_assignment("model.exploration_rate", model.exploration_rate, "exploration_initial_eps")
    optimizer_rate = model.policy.optimizer.param_groups[0]["lr"]
    model_rate = _unwrap_schedule(model.learning_rate)
    is_expected_rate = callable(model_rate) or optimizer_rate in (model_rate, _unwrap_schedule(model.lr_schedule))
    if not model._n_updates and not is_expected_rate:
        _raise_late_assignment("The optimizer's lr", optimizer_rate, "learning_rate")

    replay_buffer = model.replay_buffer
    is_expected_size = replay_buffer.buffer_size == max(model.buffer_size // model.n_envs, 1)
    values = {
        "buffer_size": model.buffer_size if is_expected_size else replay_buffer.buffer_size * model.n_envs,
        "n_steps": getattr(replay_buffer, "n_steps", 1),
        "gamma": getattr(replay_buffer, "gamma", model.gamma),
    }
    epsilon_schedule = model.exploration_schedule
    if type(epsilon_schedule) is LinearSchedule:
        values["exploration_initial_eps"] = epsilon_schedule.start
        values["exploration_final_eps"] = epsilon_schedule.end
        values["exploration_fraction"] = epsilon_schedule.end_fraction
    else:
        values["exploration_schedule"] = epsilon_schedule
    return values


def _raise_late_assignment(target: str, value: object, keyword: str) -> NoReturn:
    """Raise LabError for `target = value`, which must be passed as the constructor's `keyword` instead."""
    raise LabError(
        f"{target} = {to_jsonable(value)} has no effect once the model is built. "
        f"Give {keyword}=... when you build or load it.",
        code="late_assignment",
        parameter=keyword,
        value=value,
    )


def compute_schedule(model: TorchDQN, step_count: int) -> Schedule:
    """Return the Schedule of a `learn()` call that trains `model` for `step_count` more steps."""
    frequency, unit = model.train_freq
    first_step = model.num_timesteps
    last_step = first_step + step_count
    update_count = None
    collected_steps = step_count
    if unit.value == "step":
        rollout_steps = frequency * model.n_envs  # from one round of updates to the next
        rollout_count = math.ceil(step_count / rollout_steps)
        warmup_rollout_count = min(rollout_count, max(0, model.learning_starts - first_step) // rollout_steps)
        updates_per_rollout = model.gradient_steps if model.gradient_steps >= 0 else rollout_steps
        update_count = int(rollout_count - warmup_rollout_count) * updates_per_rollout
        collected_steps = rollout_count * rollout_steps
    target_interval = max(model.target_update_interval // model.n_envs, 1)
    epsilon_schedule = model.exploration_schedule
    decay_end_step = min(1.0, getattr(epsilon_schedule, "end_fraction", 1.0)) * last_step
    last_epsilon = epsilon_schedule(0.0)
    return Schedule(
        updates=update_count,
        target_copies=int((model._n_calls % target_interval + collected_steps // model.n_envs) // target_interval),
        first_epsilon=epsilon_schedule(1 - first_step / last_step) if decay_end_step else last_epsilon,
        last_epsilon=last_epsilon,
        last_epsilon_from_step=max(0, round(decay_end_step - first_step)),
    )
