"""Warm start: initialize a model with the weights of the saved run that START_FROM names."""

import copy
import dataclasses
import io
from pathlib import Path
from typing import NamedTuple

lazy import torch

from polelab.agents.policy import NetworkPolicy, Policy, TablePolicy, get_method
from polelab.agents.policy_file import MAX_POLICY_BYTES
from polelab.errors import LabError
from polelab.runs.archives import read_with_limit
from polelab.runs.lookup import load_run
from polelab.runs.metadata import RunMetadata
from polelab.runs.reader import SavedRun
from polelab.runs.settings import Settings
from polelab.sb3.modifications import Modification, ModificationKind, describe_modifications
from polelab.validation import raise_invalid_value
lazy from polelab.agents.module_policy import ModulePolicy


class ParentRun(NamedTuple):
    """The saved run that supplies the initial weights."""

    name: str
    policy: Policy  # the tested policy: final or best
    steps: int  # training steps of these weights, including those of earlier warm starts
    env_modifications: tuple[Modification, ...]

    def add_to_metadata(self, metadata: RunMetadata) -> RunMetadata:
        """Return a copy of `metadata` with this parent's name, steps, digest and extra env modifications."""
        current_modifications = set(map(str, metadata.env_modifications))
        missing_modifications = [item for item in self.env_modifications if str(item) not in current_modifications]
        return dataclasses.replace(
            metadata,
            settings=metadata.settings.copy_unvalidated(start_from=self.name),
            steps_before=self.steps,
            parent_digest=self.policy.digest,
            parent_env=describe_modifications(missing_modifications),
        )


def resolve_parent_path(settings: Settings, logs_directory: Path) -> Settings:
    """Return `settings` with an absolute `start_from`. Raise LabError if that path does not exist.

    A relative path is searched for in the current directory, the lab's directory and `logs_directory`, in that order.
    """
    if not settings.start_from:
        return settings
    for directory in (Path(), logs_directory.parent, logs_directory):
        path = directory / settings.start_from
        if path.exists():
            return settings.copy_unvalidated(start_from=str(path.resolve()))
    hint = f"there is no such run. Copy a directory's name from {logs_directory}."
    raise_invalid_value("START_FROM", settings.start_from, hint)


def read_parent(path: str, new_policy: Policy | None) -> ParentRun:
    """Load the run at `path` as the parent of a model whose untrained policy is `new_policy`.

    Raises:
        LabError: The parent's env had a normalizer, or the two architectures differ.
    """
    run = load_run(path)
    normalizers = [item for item in run.env_modifications if item.kind == ModificationKind.NORMALIZER]
    if normalizers:
        raise LabError(
            f"START_FROM = {run.name!r}: its weights need the observation statistics that "
            f"{describe_modifications(normalizers)} gathered in training. Leave START_FROM empty. Load the model with "
            "DQN.load(), and restore the statistics: with VecNormalize.load(), or in your own wrapper's code.",
            code="parent_needs_normalizer",
            parameter="START_FROM",
            value=run.name,
        )
    policy = _load_module(run, new_policy) if isinstance(new_policy, ModulePolicy) else _load_arrays(run, new_policy)
    steps_trained = run.settings.get("steps_trained") or 0
    if run.policy_file.startswith("best") and (run.folder / "summary.json").is_file():
        steps_trained = run.summary["best_checkpoint"]["steps"]
    total_steps = int(run.settings.get("steps_before", 0) + steps_trained)
    return ParentRun(run.name, policy, total_steps, run.env_modifications)


def _load_module(run: SavedRun, new_policy: ModulePolicy) -> ModulePolicy:
    """Return a copy of `new_policy` with the weights of the run's tested model.pt. No code in that file is run."""
    policy = copy.deepcopy(new_policy)
    path = run.folder / run.policy_file.replace("policy.npz", "model.pt")
    try:
        file = io.BytesIO(read_with_limit(path, MAX_POLICY_BYTES))
        policy.module.load_state_dict(torch.load(file, map_location="cpu", weights_only=True))
    except Exception as error:  # torch raises different exception types for a damaged file
        is_mismatch = "state_dict" in str(error)
        cause = error if is_mismatch else "that file is missing or damaged."
        raise LabError(
            f"START_FROM = {run.name!r}: {type(policy.module).__name__} cannot load that run's model.pt: {cause}\n"
            "Give a run of a torch module with the same layers.",
            code="architecture_mismatch",
            parameter="START_FROM",
            value=run.name,
        ) from None
    return policy


def _load_arrays(run: SavedRun, new_policy: Policy | None) -> Policy:
    """Return the run's tested policy.npz. Raise LabError unless it has the architecture of `new_policy`."""
    parent_architecture = _describe_architecture(run.policy)
    new_architecture = _describe_architecture(new_policy)
    if new_policy is None or parent_architecture != new_architecture:
        hint = "Give this script's network the same layer sizes, activation, force_levels and memory_steps."
        if new_policy is not None and new_policy.kind != run.policy.kind:
            hint = "Start from a run of the same method."
        elif isinstance(new_policy, TablePolicy):
            hint = "Give this script that run's buckets, bounds and force_levels."
        raise LabError(
            f"START_FROM = {run.name!r}: that run has {parent_architecture}, but this script builds "
            f"{new_architecture}. {hint}",
            code="architecture_mismatch",
            parameter="START_FROM",
            value=run.name,
        )
    return run.policy


def _describe_architecture(policy: Policy | None) -> str:
    """Return a description that is equal for two exported policies only if their weights are interchangeable."""
    if isinstance(policy, NetworkPolicy):
        hidden_sizes = [len(bias) for bias in policy.biases[:-1]]
        interface = f"{policy.weights[0].shape[1]} inputs and {policy.force_levels} force levels"
        if policy.memory_steps:
            interface += f", of memory_steps={policy.memory_steps}"
        return f"a {get_method(policy.kind).title} network {hidden_sizes} {policy.activation} with {interface}"
    if isinstance(policy, TablePolicy):
        bounds = policy.table.bounds.round(3).tolist()
        return f"a table {policy.shape[:4]} within {bounds} with {policy.force_levels} force levels"
    return "a custom network"
