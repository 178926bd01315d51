"""Reads an SB3 policy's layers and optimizer from the torch objects, which a script may have replaced."""

import inspect
from typing import Any, NamedTuple

import torch
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.torch_layers import FlattenExtractor, MlpExtractor
from stable_baselines3.dqn.policies import DQNPolicy, QNetwork
from torch import nn


class Architecture(NamedTuple):
    """A chain of Linear layers that alternate with one activation."""

    hidden_sizes: list[int]
    activation: type[nn.Module] | None  # None if there is no hidden layer


def _get_online_network(policy: BasePolicy) -> nn.Module:
    """Return the module that the optimizer trains: a DQN's `q_net`, or else the whole policy."""
    return getattr(policy, "q_net", policy)


def list_layer_chains(policy: Any) -> list[list[nn.Module]]:
    """Return the layers of the online and the target network, or of the actor and the critic.

    Return [] if a custom `forward` method determines which layers run.
    """
    if isinstance(policy, ActorCriticPolicy):
        extractor = policy.mlp_extractor
        if type(extractor) is not MlpExtractor:
            return []
        return [
            [*_list_layers(extractor.policy_net), policy.action_net],
            [*_list_layers(extractor.value_net), policy.value_net],
        ]
    networks: list[Any] = [getattr(policy, name, None) for name in ("q_net", "q_net_target")]
    if all(getattr(type(network), "forward", None) is QNetwork.forward for network in networks):
        return [_list_layers(network.q_net) for network in networks]
    return []


def _list_layers(module: nn.Module) -> list[nn.Module]:
    return list(module) if type(module) is nn.Sequential else [module]


def _read_architecture(layers: list[nn.Module]) -> Architecture | None:
    """Return the Architecture of `layers`, or None if they are not such a chain."""
    linear_layers = [layer for layer in layers[::2] if type(layer) is nn.Linear and layer.bias is not None]
    activations = {type(layer) for layer in layers[1::2]}
    if len(layers) != 2 * len(linear_layers) - 1 or len(activations) > 1 or activations & {nn.Linear, nn.Sequential}:
        return None
    return Architecture([layer.out_features for layer in linear_layers[:-1]], next(iter(activations), None))


def _read_layer_keywords(policy: BasePolicy) -> dict[str, Any]:
    """Return the `net_arch` and `activation_fn` that describe the layers, or {} if none do."""
    architectures = [*map(_read_architecture, list_layer_chains(policy))]
    if not architectures or not architectures[0]:
        return {}
    actor, critic = architectures[0], architectures[1]
    net_arch: object = actor.hidden_sizes
    if isinstance(policy, ActorCriticPolicy):
        if not critic:
            return {}
        if isinstance(policy.net_arch, dict) or critic.hidden_sizes != actor.hidden_sizes:
            net_arch = {"pi": actor.hidden_sizes, "vf": critic.hidden_sizes}
    return {"net_arch": net_arch, "activation_fn": actor.activation}


def _read_optimizer_keywords(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Return `optimizer_class`, and as `optimizer_kwargs` the options that differ from that class's defaults."""
    parameters = inspect.signature(type(optimizer)).parameters
    options = {
        name: value
        for name, value in optimizer.param_groups[0].items()
        if name in parameters.keys() - {"params", "lr"} and value != parameters[name].default
    }
    return {"optimizer_class": type(optimizer), "optimizer_kwargs": options}


def read_policy_keywords(model: Any) -> dict[str, Any]:
    """Return the effective `policy_kwargs` of `model`.

    If the layers are not a plain chain, `net_arch` and `activation_fn` are None, and `layers` describes each layer.
    """
    policy = model.policy
    layer_keywords = _read_layer_keywords(policy)
    if not layer_keywords:
        modules = _get_online_network(policy).modules()
        layers = [repr(module) for module in modules if not any(True for _ in module.children())]
        layer_keywords = {"net_arch": None, "activation_fn": None, "layers": layers}
    extractor = getattr(_get_online_network(policy), "features_extractor", None)
    if extractor is not None and type(extractor) is not FlattenExtractor:  # `net_arch` omits its layers
        layer_keywords["features_extractor_class"] = type(extractor)
    return {**model.policy_kwargs, **layer_keywords, **_read_optimizer_keywords(policy.optimizer)}


def find_loadable_keywords(model: Any) -> dict[str, Any] | None:
    """Return the `policy_kwargs` with which SB3's `load` rebuilds the model, or None if there are none."""
    policy = model.policy
    keywords = dict(model.policy_kwargs)
    if type(policy) not in (DQNPolicy, ActorCriticPolicy):  # a custom policy class builds its own layers
        return keywords
    layer_keywords = _read_layer_keywords(policy)
    group_sizes = [len(group["params"]) for group in policy.optimizer.param_groups]
    if not layer_keywords or group_sizes != [len(list(_get_online_network(policy).parameters()))]:
        return None
    if isinstance(policy, DQNPolicy) and str(policy.q_net) != str(policy.q_net_target):
        return None
    if layer_keywords["net_arch"] != policy.net_arch:
        keywords["net_arch"] = layer_keywords["net_arch"]
    activation = layer_keywords["activation_fn"]
    is_factory = not isinstance(policy.activation_fn, type)  # such as a lambda that sets the activation's options
    if activation and not is_factory and activation is not policy.activation_fn:
        keywords["activation_fn"] = activation
    if type(policy.optimizer) is not policy.optimizer_class:
        keywords.update(_read_optimizer_keywords(policy.optimizer))
    return keywords


def copy_weights(policy: BasePolicy) -> list[bytes]:
    """Return a copy of the online network's parameters, for comparison with a later copy."""
    parameters = _get_online_network(policy).parameters()
    return [parameter.detach().cpu().double().numpy().tobytes() for parameter in parameters]


def has_stale_optimizer(policy: BasePolicy) -> bool:
    """Return True if the optimizer holds none of the online network's parameters."""
    optimized_ids = {id(parameter) for group in policy.optimizer.param_groups for parameter in group["params"]}
    return optimized_ids.isdisjoint(map(id, _get_online_network(policy).parameters()))


def explain_unchanged_weights(model: Any) -> str:
    """Return the cause and the remedy for a `model` whose weights training did not change."""
    policy = model.policy
    if not model._n_updates:
        return "no update ran. Raise TOTAL_STEPS, or check learning_starts, train_freq and gradient_steps."
    if getattr(model, "q_net", None) is not getattr(policy, "q_net", None):
        return "model.q_net is not model.policy.q_net, which selects the actions. Assign the same network to both."
    if has_stale_optimizer(policy):
        network = "model.q_net" if isinstance(policy, DQNPolicy) else "model.policy"
        return (
            "the optimizer holds the parameters of a network that was replaced. After replacing it, write: "
            f"model.policy.optimizer = torch.optim.Adam({network}.parameters(), model.lr_schedule(1))"
        )
    if not any(parameter.requires_grad for parameter in _get_online_network(policy).parameters()):
        return "every parameter has requires_grad = False."
    return "every update was zero. Check learning_rate and the network's gradients."
