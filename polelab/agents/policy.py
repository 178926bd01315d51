"""Policies, which map an observation to an action, and the registry of the methods that produce them."""

import hashlib
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from polelab import jit
from polelab.plant.parameters import Plant

COMPILED_ACTIVATIONS = ("ReLU", "Tanh", "LeakyReLU", "ELU")
LEAKY_RELU_SLOPE = 0.01  # the slope of LeakyReLU below zero


def _compute_sigmoid(z: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(z / 2)


type Activation = Callable[[np.ndarray], np.ndarray]

# Keyed by class name in torch.nn.
ACTIVATIONS: frozendict[str, Activation] = frozendict(
    {
        "ReLU": lambda z: np.maximum(z, 0),
        "Tanh": np.tanh,
        "LeakyReLU": lambda z: np.maximum(z, LEAKY_RELU_SLOPE * z),
        "ELU": lambda z: np.maximum(z, 0) + np.expm1(np.minimum(z, 0)),
        "Sigmoid": _compute_sigmoid,
        "SiLU": lambda z: z * _compute_sigmoid(z),
        "GELU": lambda z: z * (1 + np.vectorize(math.erf)(z / math.sqrt(2))) / 2,
        "Softplus": lambda z: np.logaddexp(z, 0),
        "Mish": lambda z: z * np.tanh(np.logaddexp(z, 0)),
        "Identity": lambda z: z,
    }
)


class Method(NamedTuple):
    """The display title and the properties of a control method."""

    title: str
    trains: bool = True
    is_dqn: bool = False  # `Settings.agent` holds DQN's keyword arguments
    is_table: bool = False
    on_policy: bool = False  # the update uses the next action actually taken

    @property
    def has_q(self) -> bool:
        """True if the outputs of the method's policy are Q-values."""
        return self.is_dqn or self.is_table


METHODS = frozendict(
    {
        "dqn": Method("DQN", is_dqn=True),
        "q_table": Method("Q-learning with a table", is_table=True),
        "sarsa": Method("SARSA with a table", is_table=True, on_policy=True),
        "lqr": Method("LQR", trains=False),
        "ppo": Method("PPO", on_policy=True),
        "a2c": Method("A2C", on_policy=True),
        "controller": Method("Your own controller", trains=False),
        "keyboard": Method("Played by hand", trains=False),
    }
)


def get_method(name: str) -> Method:
    """Return the Method for `name`. An unlisted name, which a loaded file may contain, gets default properties."""
    return METHODS.get(name, Method(name))


type Observation = Sequence[float] | np.ndarray


class Policy:
    """Base class of policies: computes a value for each action, and selects the maximum."""

    kind: str  # the method that produced it: "dqn", "q_table", "sarsa", "lqr", "ppo", ...
    force_levels = 2  # the number of actions
    weight_count = 1  # the number of weights read to select one action
    is_stateful = False  # True if it has internal state, which `reset` clears
    memory_steps = 0  # previous steps in each observation: see plant/kernels.py
    source = ""  # the source code of a user-defined policy

    def bind_plant(self, plant: Plant) -> Policy:
        """Return this policy adapted to the force levels of `plant`, or itself if it cannot be adapted."""
        return self

    def compute_values(self, observations: np.ndarray) -> np.ndarray:
        """Return the action values, with shape (len(observations), force_levels). For DQN they are Q-values."""
        raise NotImplementedError

    def act(self, observation: Observation) -> int:
        """Return the greedy action. With two levels, 0 is left and 1 is right. A tie selects the lower action."""
        return int(self.compute_values(np.array([observation])).argmax())

    def reset(self) -> None:
        """Clear any internal state at the start of an episode."""

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays of `policy.npz`, except `kind`. Empty if arrays cannot represent this policy."""
        return {}

    @property
    def digest(self) -> str:
        """A hash of the policy's arrays, to detect identical policies."""
        buffers = (np.ascontiguousarray(array).tobytes() for array in self.to_arrays().values())
        return hashlib.sha256(b"".join(buffers)).hexdigest()[:16]


def select_greedy_action(policy: object, observation: Observation) -> int:
    """Return the action in a rollout, or -1 if the caller must get it from `Policy.act`.

    This Python version always returns -1. `fastdqn/kernels/inference.py` has the compiled overloads.
    """
    return -1


@jit.kernel
def argmax(q: np.ndarray, row: int) -> int:
    """Return the action with the highest value in `q[row]`. A tie selects the lower action."""
    best_action = 0
    for action in range(1, q.shape[1]):
        if q[row, action] > q[row, best_action]:
            best_action = action
    return best_action


class NetworkPolicy(Policy):
    """A dense network. Each weight has shape (outputs, inputs). State feedback is the one-layer case."""

    def __init__(
        self,
        kind: str,
        weights: list[np.ndarray],
        biases: list[np.ndarray],
        activation: str,
        memory_steps: int = 0,
    ) -> None:
        self.kind = kind
        self.activation = activation
        self.memory_steps = memory_steps
        self.weights = [np.asarray(weight, np.float32) for weight in weights]
        self.biases = [np.asarray(bias, np.float32) for bias in biases]
        self.weight_count = sum(weight.size for weight in self.weights)
        self.force_levels = len(self.biases[-1])

    def compute_values(self, observations: np.ndarray) -> np.ndarray:
        activations = np.asarray(observations, np.float32).reshape(len(observations), -1)
        if self.memory_steps and activations.shape[1] == 4:  # pad the history as at the start of an episode
            zero_forces = np.zeros((len(activations), self.memory_steps), np.float32)
            activations = np.hstack([np.tile(activations, self.memory_steps + 1), zero_forces])
        with np.errstate(all="ignore"):  # a diverged network must still select an action
            for weight, bias in zip(self.weights[:-1], self.biases, strict=False):
                activations = ACTIVATIONS[self.activation](activations @ weight.T + bias)
            return np.asarray(activations @ self.weights[-1].T + self.biases[-1])

    def to_arrays(self) -> dict[str, np.ndarray]:
        weights = {f"weight_{index}": weight for index, weight in enumerate(self.weights)}
        biases = {f"bias_{index}": bias for index, bias in enumerate(self.biases)}
        options = {"activation": self.activation, "memory_steps": self.memory_steps}
        return {name: np.asarray(value) for name, value in {**options, **weights, **biases}.items()}


class QTableArrays(NamedTuple):
    """A Q-table. Each state variable is discretized into equal buckets from -bound to +bound."""

    q: np.ndarray  # (cells, actions)
    buckets: np.ndarray
    bounds: np.ndarray


@jit.kernel
def get_cell_index(table: QTableArrays, observation: Observation) -> int:
    """Return the row of `table.q` for `observation`. A value beyond a bound uses the outermost bucket."""
    cell = 0
    for k in range(4):
        position = (observation[k] / table.bounds[k] + 1) / 2 * table.buckets[k]
        bucket = int(min(position, table.buckets[k] - 1)) if position > 0 else 0
        cell = cell * table.buckets[k] + bucket
    return int(cell)


@jit.kernel
def select_table_action(table: QTableArrays, observation: Observation) -> int:
    """Return the greedy action of `table` for `observation`."""
    return argmax(table.q, get_cell_index(table, observation))


class TablePolicy(Policy):
    """A tabular policy. `q` has shape (*buckets, actions). `bounds` are in SI units and radians."""

    def __init__(self, kind: str, q: np.ndarray, bounds: np.ndarray) -> None:
        self.kind = kind
        self.shape = q.shape
        self.force_levels = q.shape[-1]
        cells = np.array(q, float, order="C").reshape(-1, self.force_levels)
        self.table = QTableArrays(cells, np.array(q.shape[:4], np.int64), np.array(bounds, float))

    def compute_values(self, observations: np.ndarray) -> np.ndarray:
        return np.asarray(self.table.q[[get_cell_index(self.table, observation) for observation in observations]])

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {"q": self.table.q.reshape(self.shape), "bounds": self.table.bounds}
