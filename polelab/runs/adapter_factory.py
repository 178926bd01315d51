"""Select the ModelAdapter for the object that a script passes to its Run."""

from collections.abc import Mapping
from typing import Any

lazy from torch import nn

from polelab.agents.policy import Policy
from polelab.agents.q_table import QTable
from polelab.errors import LabError
from polelab.runs.adapter import ModelAdapter, PolicyAdapter, QTableAdapter
from polelab.runs.settings import Settings
lazy from polelab.runs.module_adapter import ModuleAdapter
lazy from polelab.runs.sb3_adapter import Sb3Adapter


def create_adapter(model: Any, requested_settings: Settings) -> ModelAdapter:
    """Return the adapter for `model`: a Policy, a QTable, a torch module or an SB3 model. Raise LabError otherwise."""
    if isinstance(model, Policy):
        return PolicyAdapter(model, requested_settings)
    if isinstance(model, QTable):
        return QTableAdapter(model, requested_settings)
    if isinstance(model, nn.Module):
        return ModuleAdapter(model, requested_settings)
    if hasattr(model, "get_env"):
        return Sb3Adapter(model, requested_settings)
    hint = "For your own agent, pass the nn.Module that computes its Q-values."
    if isinstance(model, Mapping):
        hint = "Pass the nn.Module itself, not its state_dict()."
    raise LabError(
        f"The model has type {type(model).__name__}, but a Run takes an SB3 model, a torch module, a QTable "
        f"or a Policy. {hint}",
        code="unsupported_model",
        parameter="model",
    )
