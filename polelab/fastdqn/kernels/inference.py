"""The compiled implementations of `policy.select_greedy_action`, for a network and for a Q-table."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from polelab.agents.policy import (
    COMPILED_ACTIVATIONS,
    NetworkPolicy,
    Policy,
    QTableArrays,
    TablePolicy,
    select_greedy_action,
    select_table_action,
)
from polelab.fastdqn.kernels.network import create_network, get_parameter_views, select_network_action
from polelab.fastdqn.kernels.struct_pointer import PinnedStruct, StructPointer
from polelab.jit import CompiledFunction, get_callee_options


def to_kernel_policy(policy: Policy) -> PinnedStruct | QTableArrays | None:
    """Return `policy` in the format that compiled code uses, or None if it has no such format."""
    if isinstance(policy, TablePolicy):
        return policy.table
    if not isinstance(policy, NetworkPolicy) or policy.activation not in COMPILED_ACTIVATIONS:
        return None
    weights = policy.weights
    biases = policy.biases
    layer_sizes = [weights[0].shape[1], *map(len, biases)]
    network = create_network(layer_sizes, policy.activation, 1)
    views = get_parameter_views(network, network.weights, layer_sizes)
    for view, values in zip([*views[::2], *views[1::2]], [*weights, *biases], strict=True):
        view[...] = values
    return PinnedStruct(network)


def _select_greedy_actions(policy: Any, observations: np.ndarray, actions: np.ndarray) -> None:
    for row in range(len(observations)):
        actions[row] = select_greedy_action(policy, observations[row])


def make_action_selector(kernel_policy: PinnedStruct | QTableArrays) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from a batch of observations to greedy actions. For one row, it is much faster than NumPy."""
    compiled_selector = CompiledFunction(_select_greedy_actions)

    def select_actions(observations: np.ndarray) -> np.ndarray:
        actions = np.empty(len(observations), np.int64)
        inputs = np.array(observations, np.float32, order="C").reshape(len(observations), -1)
        compiled_selector(kernel_policy, inputs, actions)
        return actions

    return select_actions


@overload(select_greedy_action, jit_options=get_callee_options(), strict=False)
def _overload_greedy_action(policy: Any, observation: Any) -> Any:
    if isinstance(policy, types.NoneType):
        return lambda policy, observation: -1
    select_action: Any = select_network_action if isinstance(policy, StructPointer) else select_table_action
    return lambda policy, observation: select_action(policy, observation)
