"""The Q-network: its memory layout, the forward pass and backpropagation.

All weights are in one flat array, so that Adam and the target update are single loops. Hidden layers are padded to
a multiple of LANES with units whose weights are zero. Every supported activation function maps 0 to 0, so the
padding units output zero and receive no gradient.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from polelab.agents.policy import COMPILED_ACTIVATIONS, LEAKY_RELU_SLOPE, Observation, argmax
from polelab.fastdqn.kernels.matrices import (
    allocate_aligned,
    compute_stride,
    find_sgemm_address,
    multiply_matrices,
    round_up,
    to_array,
    transpose_matrix,
    view_matrix,
)
from polelab.fastdqn.kernels.simd import (
    LANES,
    TILE_SIZE,
    Matrix,
    broadcast_scalar,
    load_vector,
    select_if_positive,
    store_vector,
    sum_lanes,
)
from polelab.jit import kernel

RELU, TANH, LEAKY_RELU, ELU = range(len(COMPILED_ACTIVATIONS))

# The columns of Network.layers.
WIDTH = 0  # the layer's padded width
ACTIVATION_OFFSET = 1  # the start of its outputs in Network.activations
NEXT_WEIGHT_OFFSET = 2  # the start of the next layer's parameters in Network.weights


class Network(NamedTuple):
    """A multilayer perceptron. Layer 0 is the input. The head maps the last layer to one Q-value per action."""

    weights: np.ndarray  # flat; each layer after the input has a bias row, then its weight matrix
    layers: np.ndarray  # one row per layer
    activation_id: int  # an index into COMPILED_ACTIVATIONS
    activations: np.ndarray  # flat; each layer's outputs for a batch
    q_values: np.ndarray  # shape (batch_size, action_count)
    sgemm_address: int  # see `find_sgemm_address`


class Workspace(NamedTuple):
    """Preallocated arrays for backpropagation."""

    weight_gradients: np.ndarray  # same layout as Network.weights
    activation_gradients: np.ndarray  # same layout as Network.activations
    transposed: np.ndarray  # one transposed matrix
    zero_bias: np.ndarray


def create_network(layer_sizes: Sequence[int], activation: str, batch_size: int) -> Network:
    """Return a network with zero weights. `layer_sizes` is (input count, *hidden sizes, action count)."""
    action_count = layer_sizes[-1]
    widths = [round_up(size, LANES) for size in layer_sizes[:-1]]
    if len(widths) > 1:
        widths[0] = layer_sizes[0]  # the input needs padding only if it feeds the head directly
    layers = []
    activation_count = 0
    weight_count = 0
    for width, next_width in zip(widths, [*widths[1:], 0], strict=True):
        layers.append((width, activation_count, weight_count))
        activation_count += round_up(batch_size, TILE_SIZE) * compute_stride(width)
        if next_width:
            weight_count += (1 + width) * compute_stride(next_width)
    weight_count += action_count * compute_stride(widths[-1]) + round_up(action_count, LANES)
    max_matrix_size = max(map(math.prod, itertools.pairwise(widths)), default=0)
    return Network(
        weights=allocate_aligned(weight_count),
        layers=np.array(layers, np.int64),
        activation_id=COMPILED_ACTIVATIONS.index(activation),
        activations=allocate_aligned(activation_count),
        q_values=np.zeros((batch_size, action_count), np.float32),
        sgemm_address=find_sgemm_address(batch_size * max_matrix_size),
    )


def create_workspace(network: Network) -> Workspace:
    """Return the arrays that `backward` needs for `network`."""
    widths = network.layers[:, WIDTH].tolist()
    batch_size = len(network.q_values)
    transposed_sizes = [round_up(width, TILE_SIZE) * compute_stride(batch_size) for width in widths]
    transposed_sizes += [next_width * compute_stride(width) for width, next_width in itertools.pairwise(widths)]
    return Workspace(
        weight_gradients=allocate_aligned(network.weights.size),
        activation_gradients=allocate_aligned(network.activations.size),
        transposed=allocate_aligned(max(transposed_sizes)),
        zero_bias=allocate_aligned(compute_stride(max(widths))),
    )


def get_parameter_views(network: Network, data: np.ndarray, layer_sizes: Sequence[int]) -> list[np.ndarray]:
    """Return views of `data`, laid out like network.weights, in torch's order and shapes: W, b, W, b, ..."""
    views = []
    for layer in range(1, len(network.layers)):
        bias, weights = map(to_array, get_layer_weights(network.layers, data, layer))
        views.append(weights[: layer_sizes[layer - 1], : layer_sizes[layer]].T)
        views.append(bias[0, : layer_sizes[layer]])
    head_bias, head_weights = get_head_weights(network.layers, data, layer_sizes[-1])
    return [*views, to_array(head_weights)[:, : layer_sizes[-2]], head_bias]


@kernel
def get_layer_weights(layers: np.ndarray, data: np.ndarray, layer: int) -> tuple[Matrix, Matrix]:
    """Return the bias row and the (inputs, outputs) weight matrix of a hidden layer, as views of `data`."""
    input_count = layers[layer - 1, WIDTH]
    offset = layers[layer - 1, NEXT_WEIGHT_OFFSET]
    width = layers[layer, WIDTH]
    return view_matrix(data, offset, 1, width), view_matrix(data, offset + compute_stride(width), input_count, width)


@kernel
def get_head_weights(layers: np.ndarray, data: np.ndarray, action_count: int) -> tuple[np.ndarray, Matrix]:
    """Return the biases and the (actions, inputs) weight matrix of the head, as views of `data`."""
    width = layers[-1, WIDTH]
    offset = layers[-1, NEXT_WEIGHT_OFFSET]
    bias_offset = offset + action_count * compute_stride(width)
    return data[bias_offset : bias_offset + action_count], view_matrix(data, offset, action_count, width)


@kernel
def get_layer_matrix(layers: np.ndarray, data: np.ndarray, layer: int, row_count: int) -> Matrix:
    """Return a layer's activations or their gradients, as a view of `data` with one row per sample."""
    return view_matrix(data, layers[layer, ACTIVATION_OFFSET], row_count, layers[layer, WIDTH])


@kernel
def _compute_expm1(z: Any) -> Any:
    """Return exp(z) - 1 for z <= 0, from a Taylor series at z / 64 and six doublings of the argument."""
    reduced = select_if_positive(z + 20.0, z, -20.0) * (1 / 64)
    result = reduced * (1 / 5040) + 1 / 720
    for coefficient in (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0):
        result = result * reduced + coefficient
    result = result * reduced
    for _ in range(6):
        result = result * (result + 2.0)
    return result


@kernel
def apply_activation(values: Matrix, activation_id: int) -> None:
    """Apply LeakyReLU, ELU or Tanh in place. ReLU is fused into `multiply_matrices`."""
    for row in range(values.row_count):
        for column in range(0, values.width, LANES):
            z = load_vector(values, row, column)
            if activation_id == TANH:
                expm1 = _compute_expm1(z * select_if_positive(z, -2.0, 2.0))
                output = select_if_positive(z, -1.0, 1.0) * expm1 / (expm1 + 2.0)
            else:
                negative_part = select_if_positive(z, 0.0, z)
                output = (z - negative_part) + (
                    _compute_expm1(negative_part) if activation_id == ELU else negative_part * LEAKY_RELU_SLOPE
                )
            store_vector(values, row, column, output)


@kernel
def forward(network: Network, weights: np.ndarray, row_count: int, actions: np.ndarray | None) -> None:
    """Compute network.q_values for the first `row_count` rows of the input layer.

    `weights` are the online or the target weights. If `actions` has one action per row, only the Q-values of those
    actions are computed.
    """
    inputs = get_layer_matrix(network.layers, network.activations, 0, row_count)
    for layer in range(1, len(network.layers)):
        bias, layer_weights = get_layer_weights(network.layers, weights, layer)
        outputs = get_layer_matrix(network.layers, network.activations, layer, row_count)
        multiply_matrices(outputs, inputs, layer_weights, bias, network.activation_id == RELU, network.sgemm_address)
        if network.activation_id != RELU:
            apply_activation(outputs, network.activation_id)
        inputs = outputs
    head_bias, head_weights = get_head_weights(network.layers, weights, network.q_values.shape[1])
    for row in range(row_count):
        first_action, action_count = (0, network.q_values.shape[1]) if actions is None else (actions[row], 1)
        for action in range(first_action, first_action + action_count):
            total = broadcast_scalar(0.0)
            for column in range(0, head_weights.width, LANES):
                total = total + load_vector(inputs, row, column) * load_vector(head_weights, action, column)
            network.q_values[row, action] = sum_lanes(total) + head_bias[action]


@kernel
def select_network_action(network: Network, observation: Observation) -> int:
    """Return the action with the highest Q-value for one observation."""
    for i in range(len(observation)):
        network.activations[i] = observation[i]
    forward(network, network.weights, 1, None)
    return argmax(network.q_values, 0)


@kernel
def _backpropagate_activation(gradients: Matrix, outputs: Matrix, activation_id: int, d_bias: Matrix) -> None:
    """Multiply `gradients` in place by the activation's derivative, and write their column sums to `d_bias`."""
    for column in range(0, gradients.width, LANES):
        total = broadcast_scalar(0.0)
        for row in range(gradients.row_count):
            output = load_vector(outputs, row, column)
            gradient = load_vector(gradients, row, column)
            if activation_id == RELU:
                gradient = select_if_positive(output, gradient, 0.0)
            elif activation_id == LEAKY_RELU:
                gradient = gradient * select_if_positive(output, 1.0, LEAKY_RELU_SLOPE)
            elif activation_id == ELU:
                gradient = gradient * select_if_positive(output, 1.0, output + 1.0)
            else:
                gradient = gradient * (1.0 - output * output)
            store_vector(gradients, row, column, gradient)
            total = total + gradient
        store_vector(d_bias, 0, column, total)


@kernel
def backward(network: Network, workspace: Workspace, actions: np.ndarray, q_gradients: np.ndarray) -> None:
    """Compute workspace.weight_gradients after `forward`. q_gradients[i] is d loss / d Q(s_i, actions[i]).

    A variable named d_x holds d loss / d x.
    """
    layers = network.layers
    row_count = len(actions)
    last_layer = len(layers) - 1

    # The head.
    outputs = get_layer_matrix(layers, network.activations, last_layer, row_count)
    d_outputs = get_layer_matrix(layers, workspace.activation_gradients, last_layer, row_count)
    _, head_weights = get_head_weights(layers, network.weights, network.q_values.shape[1])
    d_head_bias, d_head_weights = get_head_weights(layers, workspace.weight_gradients, network.q_values.shape[1])
    for i in range(layers[last_layer, NEXT_WEIGHT_OFFSET], workspace.weight_gradients.size):
        workspace.weight_gradients[i] = 0
    for row in range(row_count):
        action = actions[row]
        d_q = q_gradients[row]
        d_head_bias[action] += d_q
        for column in range(0, head_weights.width, LANES):
            store_vector(d_outputs, row, column, d_q * load_vector(head_weights, action, column))
            partial_sum = load_vector(d_head_weights, action, column)
            store_vector(d_head_weights, action, column, partial_sum + d_q * load_vector(outputs, row, column))

    # The hidden layers, last to first.
    zero_bias = view_matrix(workspace.zero_bias, 0, 1, LANES)
    for layer in range(last_layer, 0, -1):
        d_bias, d_weights = get_layer_weights(layers, workspace.weight_gradients, layer)
        _backpropagate_activation(d_outputs, outputs, network.activation_id, d_bias)
        inputs = get_layer_matrix(layers, network.activations, layer - 1, row_count)
        transposed = view_matrix(workspace.transposed, 0, d_weights.row_count, row_count)
        transpose_matrix(transposed, inputs)
        multiply_matrices(d_weights, transposed, d_outputs, zero_bias, False, network.sgemm_address)
        if layer > 1:
            _, weights = get_layer_weights(layers, network.weights, layer)
            transposed = view_matrix(workspace.transposed, 0, weights.width, weights.row_count)
            transpose_matrix(transposed, weights)
            d_inputs = get_layer_matrix(layers, workspace.activation_gradients, layer - 1, row_count)
            multiply_matrices(d_inputs, d_outputs, transposed, zero_bias, False, network.sgemm_address)
            d_outputs = d_inputs
        outputs = inputs
