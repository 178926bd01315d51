"""Adapters that give a Run one interface to any model: a network, a Q-table or a control law."""

import dataclasses
from typing import Any, cast

from polelab.agents.policy import METHODS, Policy
from polelab.agents.policy_file import serialize_policy
from polelab.errors import LabError
from polelab.evaluation.evaluator import Evaluator, SimulatorEvaluator
from polelab.runs.history import TrainingHistory
from polelab.runs.metadata import RunMetadata
from polelab.runs.settings import Json, Settings


class ModelAdapter:
    """The base class of the adapters. It owns the run's metadata and training history.

    Args:
        model: The script's model.
        requested_settings: The settings that the script passed to its Run.
    """

    def __init__(self, model: Any, requested_settings: Settings) -> None:
        self.model = model
        self.requested_settings = requested_settings
        self.metadata = RunMetadata(requested_settings)
        self.history = TrainingHistory(requested_settings.test)

    def wraps_model(self, model: object) -> bool:
        """Return True if `model` is the script's object that this adapter was created for."""
        return self.model is model

    def update_metadata(self, **changes: Any) -> None:
        """Replace the fields of `metadata` that `changes` names."""
        self.metadata = dataclasses.replace(self.metadata, **changes)

    def read_metadata(self, total_steps: int | None) -> RunMetadata:
        """Return the model's effective settings and state at the start of `learn(total_steps)`."""
        raise NotImplementedError

    def read_untrained_metadata(self) -> RunMetadata:
        """Return the metadata of a model that is saved without training. Raise LabError if it needs training."""
        raise LabError(
            "Train the model inside `with run.training(model) as log:` to save it.", code="model_not_trained"
        )

    def prepare_training(self) -> None:
        """Prepare the model, once, before `learn()`. Raise LabError if it cannot be trained."""

    def record_initial_state(self) -> None:
        """Keep what `finalize_metadata` and the test compare with, at the start of the first `learn()` call."""

    def count_steps(self) -> int:
        """Return the model's training steps over all its `learn()` calls, including those outside this run."""
        return self.model.num_timesteps

    def has_trained(self) -> bool:
        """Return True if training has updated the model."""
        return self.model.num_timesteps > 0

    def has_changed_weights(self) -> bool:
        """Return True if the weights are known to have changed in this run, even if it has logged no step."""
        return False

    def load_policy(self, policy: Any) -> None:
        """Copy the weights of `policy` into the model, for a warm start."""
        self.model.load_policy(policy)

    def get_policy(self) -> Policy | None:
        """Return a copy of the current policy, or None if the model cannot be exported exactly."""
        return self.model.get_policy()

    def create_evaluator(self) -> Evaluator:
        """Return an Evaluator for a snapshot of the current policy. Safe to call during `learn()`."""
        settings = self.metadata.settings
        return SimulatorEvaluator(cast(Policy, self.get_policy()), settings.plant, settings.reward)

    def finalize_metadata(self) -> None:
        """Update `metadata` with the effective plant and disturbance, after training has ended."""

    def serialize_model(self) -> dict[str, bytes]:
        """Return the content of the model's files, by file name."""
        return serialize_policy(self.get_policy(), self.metadata.settings.plant)

    def get_engine(self) -> tuple[str, str]:
        """Return the name of the training engine, and the reason why no faster engine is used, if any."""
        engine = getattr(self.model, "engine", None) or "stock"
        return engine, getattr(self.model, "engine_note", "")

    def get_mutable_settings(self) -> Json:
        """Return the settings that a callback, or a line between two `learn()` calls, may change."""
        return {}


class QTableAdapter(ModelAdapter):
    """The adapter for a QTable, which has its own Settings."""

    def read_metadata(self, total_steps: int | None) -> RunMetadata:
        settings = self.model.settings.copy_unvalidated(
            name=self.requested_settings.name, test=self.requested_settings.test, total_steps=total_steps
        )
        return RunMetadata(settings, *self.get_engine())


class PolicyAdapter(ModelAdapter):
    """The adapter for a policy that needs no training: an LQR, a Controller, or the policy of a saved run."""

    def prepare_training(self) -> None:
        raise LabError("This policy needs no training. Pass it directly to run.save().", code="policy_not_trainable")

    def read_untrained_metadata(self) -> RunMetadata:
        settings = self.requested_settings
        policy = self.get_policy()
        if policy.force_levels != settings.plant.force_levels:
            raise LabError(
                f"force_levels = {settings.plant.force_levels}: "
                f"this policy needs Settings with Plant(force_levels={policy.force_levels}).",
                code="force_levels_mismatch",
                parameter="force_levels",
                value=settings.plant.force_levels,
            )
        if settings.method != policy.kind or METHODS[settings.method].trains:  # this run does not train it
            settings = settings.copy_unvalidated(method=policy.kind, agent={})
        settings = settings.copy_unvalidated(total_steps=0)
        return RunMetadata(settings, memory_steps=policy.memory_steps, controller_source=policy.source)

    def get_policy(self) -> Policy:
        return self.model.bind_plant(self.requested_settings.plant)
