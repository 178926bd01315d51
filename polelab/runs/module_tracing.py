"""Proves with torch.fx that a module is a chain of Linear layers, which `policy.npz` can represent."""

import numpy as np
import torch
from torch import fx, nn

from polelab.agents.module_policy import ModulePolicy, copy_module
from polelab.agents.policy import ACTIVATIONS, NetworkPolicy
from polelab.sb3.policy_export import get_dense_layers, get_module_hooks, has_default_options

_ACTIVATION_CLASSES = frozendict({name.lower(): getattr(nn, name) for name in ACTIVATIONS})
_RELATIVE_TOLERANCE = 1e-4  # of the largest output, for float32 rounding


def export_module(policy: ModulePolicy, observations: np.ndarray) -> tuple[NetworkPolicy, list[str]] | None:
    """Return `policy` as NumPy arrays, with the names of its Linear layers. Return None if it is not such a chain.

    The two are also compared on `observations`: tracing misses a branch on the type of the module's input.
    """
    module = copy_module(policy.module)  # tracing may leave proxies in its attributes
    layer_names = {layer: name for name, layer in module.named_modules()}
    if any(get_module_hooks(module)) or any(parameter.dtype != torch.float32 for parameter in module.parameters()):
        return None
    dense_layers = get_dense_layers(_trace_layers(module))
    if not dense_layers:
        return None
    linear_layers, activation = dense_layers
    weights = [layer.weight.detach().numpy() for layer in linear_layers]
    biases = [layer.bias.detach().numpy() for layer in linear_layers]
    exported = NetworkPolicy(policy.kind, weights, biases, activation, policy.memory_steps)
    if weights[0].shape[1] != observations[0].size or exported.force_levels != policy.force_levels:
        return None
    expected = policy.compute_values(observations)
    if np.isfinite(expected).all():  # a diverged network has no values to compare
        tolerance = _RELATIVE_TOLERANCE * max(1.0, np.abs(expected).max())
        if not np.allclose(exported.compute_values(observations), expected, rtol=0, atol=tolerance):
            return None
    return exported, [layer_names[layer] for layer in linear_layers]


def _trace_layers(module: nn.Module) -> list[nn.Module]:
    """Return the layers that `module` applies in sequence in eval mode, or [] if it does anything else."""
    root = nn.Sequential(module)  # so that a single Linear is also traced as one layer
    try:
        previous_node, *nodes, output_node = fx.Tracer().trace(root).nodes
    except Exception:  # `forward` is user code, which may fail in any way on a proxy
        return []
    layers = []
    for node in nodes:
        layer = _convert_node(root, node)
        if layer is None or node.all_input_nodes != [previous_node]:
            return []
        previous_node = node
        if not _is_identity(layer):
            layers.append(layer)
    return layers if output_node.args == (previous_node,) else []


def _convert_node(root: nn.Module, node: fx.Node) -> nn.Module | None:
    """Return the layer that `node` applies, or None if it is neither a layer nor an activation with default options."""
    if node.op == "call_module":
        layer = root.get_submodule(str(node.target))
    else:
        name = getattr(node.target, "__name__", str(node.target))
        is_torch_function = node.target in (getattr(torch, name, None), getattr(nn.functional, name, None))
        activation_class = _ACTIVATION_CLASSES.get(name.replace("_", ""))
        if not activation_class or not (is_torch_function or node.op == "call_method"):
            return None
        options = {keyword: value for keyword, value in node.kwargs.items() if keyword != "input"}
        layer = activation_class(*node.args[1:], **options)
    if type(layer).__name__ in ACTIVATIONS:
        vars(layer)["inplace"] = False  # it does not affect the values
        if not has_default_options(layer):
            return None
    return None if "forward" in vars(layer) else layer


def _is_identity(layer: nn.Module) -> bool:
    """Return True if `layer` does not change a batch of vectors."""
    if type(layer) is nn.Flatten:
        return (layer.start_dim, layer.end_dim) == (1, -1)
    return type(layer) is nn.Dropout and not layer.training
