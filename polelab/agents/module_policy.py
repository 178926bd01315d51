"""ModulePolicy: a snapshot of any torch module, evaluated through torch."""

import copy
import hashlib
import io

import numpy as np
import torch
from torch import nn

from polelab.agents.policy import Policy


def copy_module(module: nn.Module) -> nn.Module:
    """Return an independent copy of `module`, on the CPU and in eval mode."""
    # deepcopy rejects a tensor that is part of an autograd graph, such as an output that `forward` has stored.
    attributes = (value for submodule in module.modules() for value in vars(submodule).values())
    memo = {
        id(value): value.detach().clone() for value in attributes if isinstance(value, torch.Tensor) and value.grad_fn
    }
    module_copy = copy.deepcopy(module, memo)
    module_copy.cpu()
    module_copy.eval()
    return module_copy


def serialize_state_dict(module: nn.Module) -> bytes:
    """Return the content of model.pt: the `state_dict` of `module`, as `torch.save` writes it."""
    file = io.BytesIO()
    torch.save(module.state_dict(), file)
    return file.getvalue()


class ModulePolicy(Policy):
    """The greedy policy of a copy of `module`, which maps a batch of observations to `force_levels` values each."""

    kind = "dqn"

    def __init__(self, module: nn.Module, force_levels: int, memory_steps: int = 0) -> None:
        self.module = copy_module(module)
        self.force_levels = force_levels
        self.memory_steps = memory_steps
        self._dtype = next((parameter.dtype for parameter in module.parameters()), torch.float32)

    def call_module(self, observations: np.ndarray) -> torch.Tensor:
        """Return the module's output for a batch of observations, unvalidated."""
        with torch.no_grad():
            return self.module(torch.tensor(observations, dtype=self._dtype))

    def compute_values(self, observations: np.ndarray) -> np.ndarray:
        values = self.call_module(observations).detach().double().numpy()
        return values.reshape(len(observations), self.force_levels)  # `forward` may squeeze a batch of one

    @property
    def digest(self) -> str:
        return hashlib.sha256(serialize_state_dict(self.module)).hexdigest()[:16]
