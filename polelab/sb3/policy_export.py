"""Exports an SB3 model's greedy policy as NumPy arrays, where they reproduce it exactly."""

import functools
from collections.abc import Iterable

import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import FlattenExtractor, MlpExtractor
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.dqn.dqn import DQN
from stable_baselines3.dqn.policies import DQNPolicy, QNetwork
from torch import nn

from polelab.agents.policy import ACTIVATIONS, METHODS, NetworkPolicy
from polelab.sb3.env_inspection import find_lab_wrappers
from polelab.sb3.modifications import find_modifications, is_original
from polelab.sb3.network_inspection import list_layer_chains

UNKNOWN_HOOKS: dict[int, object] = {0: "a list of hooks that torch has moved"}
_SB3_MODULE_TYPES = (DQNPolicy, QNetwork, ActorCriticPolicy, MlpExtractor, FlattenExtractor)
_SUPPORTED_MODULE_TYPES = (
    *_SB3_MODULE_TYPES,
    nn.Sequential,
    nn.Flatten,
    nn.Linear,
    *(getattr(nn, name) for name in ACTIVATIONS),
)


def get_module_hooks(policy: nn.Module) -> list[dict[int, object]]:
    """Return torch's hook registries that apply to `policy`, per module and global. Normally all are empty.

    A registry that this torch version lacks is returned as UNKNOWN_HOOKS. The network then counts as hooked, so it is
    always evaluated through torch.
    """
    attributes = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    module_hooks = [getattr(module, name, UNKNOWN_HOOKS) for module in policy.modules() for name in attributes]
    global_hooks = [getattr(nn.modules.module, f"_global{name}", UNKNOWN_HOOKS) for name in attributes]
    return module_hooks + global_hooks


@functools.cache
def _get_default_options(activation: str) -> str:
    return getattr(nn, activation)().extra_repr()


def has_default_options(activation: nn.Module) -> bool:
    """Return True if `activation`, whose class is in ACTIVATIONS, has that class's default options."""
    return activation.extra_repr() == _get_default_options(type(activation).__name__)


def find_network_modifications(policy: BasePolicy) -> list[str]:
    """Describe how `policy` differs from Linear layers alternating with one activation with default options."""
    modifications = ["hooks"] if any(get_module_hooks(policy)) else []
    for module in policy.modules():
        name = type(module).__name__
        modifications += map(str, find_modifications(module, *_SUPPORTED_MODULE_TYPES))
        if name in ACTIVATIONS and not has_default_options(module):
            modifications.append(repr(module))
    if not modifications and not get_dense_layers(_list_action_layers(policy)):
        modifications.append("layers in an unsupported order")
    return list(dict.fromkeys(modifications))


def _list_action_layers(policy: BasePolicy) -> list[nn.Module]:
    """Return the layers from the observation to the action values, or [] if they are not a chain."""
    chains = list_layer_chains(policy)
    return chains[0] if chains else []


def get_dense_layers(modules: Iterable[nn.Module]) -> tuple[list[nn.Linear], str] | None:
    """Return the Linear layers and the activation's name if `modules` alternates between them, and otherwise None."""
    modules = list(modules)
    linear_layers = modules[::2]
    activations = {type(module).__name__ for module in modules[1::2]} or {"ReLU"}
    are_linear = all(type(module) is nn.Linear and module.bias is not None for module in linear_layers)
    has_one_activation = len(activations) == 1 and activations <= ACTIVATIONS.keys()
    ends_with_linear = len(modules) % 2 == 1
    if are_linear and has_one_activation and ends_with_linear:
        return linear_layers, activations.pop()
    return None


def get_method_name(model: BaseAlgorithm) -> str:
    """Return the METHODS key that matches the class of `model` or a base class, or else the class name."""
    names = [cls.__name__.lower() for cls in type(model).__mro__]
    return next((name for name in names if name in METHODS), type(model).__name__)


def copy_network(model: BaseAlgorithm) -> NetworkPolicy:
    """Return a copy of the model's network, which must have no modifications."""
    linear_layers, activation = get_dense_layers(_list_action_layers(model.policy)) or ([], "")
    weights = [layer.weight.detach().cpu().numpy().copy() for layer in linear_layers]
    biases = [layer.bias.detach().cpu().numpy().copy() for layer in linear_layers]
    wrappers = find_lab_wrappers(model.env) if model.env else []
    memory_steps = wrappers[0].memory_steps if wrappers else 0
    return NetworkPolicy(get_method_name(model), weights, biases, activation, memory_steps)


def export_policy(model: BaseAlgorithm) -> NetworkPolicy | None:
    """Return a snapshot of the model's policy, or None if arrays would not select the same actions."""
    predict = getattr(model.predict, "__func__", None)
    if not any(is_original(predict, package, "predict") for package in ("stable_baselines3", "polelab")):
        return None
    if not isinstance(model.observation_space, spaces.Box) or not isinstance(model.action_space, spaces.Discrete):
        return None
    if is_image_space(model.observation_space):  # SB3 divides an image by 255
        return None
    return None if find_network_modifications(model.policy) else copy_network(model)


def load_policy_weights(model: BaseAlgorithm, policy: NetworkPolicy) -> None:
    """Copy the weights of `policy` into an unmodified `model`. A DQN continues at its final exploration rate."""
    linear_layers, _ = get_dense_layers(_list_action_layers(model.policy)) or ([], "")
    for layer, weight, bias in zip(linear_layers, policy.weights, policy.biases, strict=True):
        layer.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})
    if isinstance(model, DQN):
        model.q_net_target.load_state_dict(model.q_net.state_dict())
        model.exploration_initial_eps = epsilon = model.exploration_final_eps
        model.exploration_schedule = LinearSchedule(epsilon, epsilon, model.exploration_fraction)
        model.learning_starts = 0  # those steps would be uniformly random
