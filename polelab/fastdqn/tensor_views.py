"""Share an SB3 model's networks, optimizer state and replay buffer with the kernels, without copying."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from stable_baselines3.common.buffers import ReplayBuffer

from polelab.fastdqn.eligibility import get_optimizer_hooks, get_update_functions
from polelab.fastdqn.kernels.inference import make_action_selector
from polelab.fastdqn.kernels.matrices import allocate_aligned
from polelab.fastdqn.kernels.network import create_network, create_workspace, get_parameter_views
from polelab.fastdqn.kernels.struct_pointer import PinnedStruct
from polelab.fastdqn.kernels.update import Batch, Learner, ReplayArrays
from polelab.fastdqn.torch_dqn import TorchDQN
from polelab.sb3.policy_export import get_dense_layers, get_module_hooks


class TensorViews:
    """Make the model's tensors views of the kernels' flat arrays, until `release_tensors` is called.

    A callback that saves, evaluates or edits the model therefore sees the current weights, with no copying.
    """

    def __init__(self, model: TorchDQN) -> None:
        self.model = model
        self.optimizer = model.policy.optimizer
        self.replay_buffer = model.replay_buffer
        linear_layers, activation = get_dense_layers(model.q_net.q_net) or ([], "")
        layer_sizes = [linear_layers[0].in_features, *(layer.out_features for layer in linear_layers)]
        network = create_network(layer_sizes, activation, model.batch_size)
        self.learner = Learner(
            network=network,
            target_weights=allocate_aligned(network.weights.size),
            first_moment=allocate_aligned(network.weights.size),
            second_moment=allocate_aligned(network.weights.size),
            workspace=create_workspace(network),
            batch=_create_batch(model.batch_size),
            replay_buffer=_view_replay_buffer(self.replay_buffer),
        )

        self._weights = list(model.q_net.parameters())
        self._adam_states = [self.optimizer.state[weight] for weight in self._weights]
        for weight, state in zip(self._weights, self._adam_states, strict=True):
            if not state:  # Adam creates these on its first step
                state["step"] = torch.tensor(0.0)
                state["exp_avg"] = torch.zeros_like(weight)
                state["exp_avg_sq"] = torch.zeros_like(weight)
        self._step_counts = [state["step"].numpy() for state in self._adam_states]
        self._tensors: list[torch.Tensor] = []
        for flat_array, tensors in (
            (network.weights, self._weights),
            (self.learner.target_weights, list(model.q_net_target.parameters())),
            (self.learner.first_moment, [state["exp_avg"] for state in self._adam_states]),
            (self.learner.second_moment, [state["exp_avg_sq"] for state in self._adam_states]),
        ):
            for view, tensor in zip(get_parameter_views(network, flat_array, layer_sizes), tensors, strict=True):
                view[...] = tensor.detach().numpy()
                tensor.data = torch.from_numpy(view)
            self._tensors += tensors
        self._hooks = [*get_module_hooks(model.policy), *get_optimizer_hooks(self.optimizer)]
        self._layers = [model.q_net.q_net, model.q_net_target.q_net]
        self._initial_signature = self._compute_model_signature()

    def _compute_model_signature(self) -> list[object]:
        """Return a cheap, comparable summary of everything that `eligibility.check_learner` depends on."""
        model = self.model
        policy = model.policy
        adam = self.optimizer
        components = policy, policy.optimizer, adam.state, model.replay_buffer, model.env, model.q_net
        adam_options = adam.param_groups[0]
        return [
            [*map(id, components), id(model.q_net_target), id(self.replay_buffer.observations)],
            [model.batch_size, getattr(self.replay_buffer, "n_steps", 1), len(adam.param_groups)],
            [len(vars(component)) for component in (model, policy, adam, self.replay_buffer, model.q_net)],
            [adam_options["weight_decay"], adam_options["amsgrad"], adam_options["maximize"], len(adam.state)],
            [tensor.data_ptr() for tensor in self._tensors],
            [weight.requires_grad and not weight._backward_hooks for weight in self._weights],
            [[*layers] for layers in self._layers],
            get_update_functions(),
        ]

    @functools.cached_property
    def action_selector(self) -> Callable[[np.ndarray], np.ndarray]:
        """A function from observations to greedy actions, which uses the current online weights at each call."""
        return make_action_selector(PinnedStruct(self.learner.network))

    def has_hooks(self) -> bool:
        """Return whether a torch hook is registered on the policy or the optimizer."""
        return any(self._hooks)

    def is_valid(self) -> bool:
        """Return False if a callback has changed the model in a way that the kernels do not support."""
        return not self.has_hooks() and self._compute_model_signature() == self._initial_signature

    @property
    def adam_steps(self) -> int:
        """The step count in Adam's state."""
        return int(self._step_counts[0])

    @adam_steps.setter
    def adam_steps(self, steps: int) -> None:
        for count in self._step_counts:
            count[...] = steps

    def release_tensors(self) -> None:
        """Replace each view with a contiguous copy of its current values, and remove Adam state that was never used."""
        for tensor in self._tensors:
            tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)
        for weight, state in zip(self._weights, self._adam_states, strict=True):
            if self.adam_steps == 0 and self.optimizer.state.get(weight) is state:
                del self.optimizer.state[weight]


def _create_batch(batch_size: int) -> Batch:
    return Batch(
        first_indices=np.zeros(batch_size, np.int64),
        last_indices=np.zeros(batch_size, np.int64),
        actions=np.zeros(batch_size, np.int64),
        td_targets=allocate_aligned(batch_size),
        q_gradients=allocate_aligned(batch_size),
    )


def _view_replay_buffer(replay_buffer: ReplayBuffer) -> ReplayArrays:
    """Return views of the buffer's arrays in which the row and env axes are merged."""
    capacity = replay_buffer.rewards.size
    return ReplayArrays(
        observations=replay_buffer.observations.reshape(capacity, -1),
        next_observations=replay_buffer.next_observations.reshape(capacity, -1),
        actions=replay_buffer.actions.reshape(-1),
        rewards=replay_buffer.rewards.reshape(-1),
        dones=replay_buffer.dones.reshape(-1),
        timeouts=replay_buffer.timeouts.reshape(-1),
        n_envs=int(replay_buffer.n_envs),
        n_steps=int(getattr(replay_buffer, "n_steps", 1)),
    )
