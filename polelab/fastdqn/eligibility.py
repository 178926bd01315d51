"""Determine how much of a `learn()` call can be compiled without changing its behavior.

Each check raises `UnsupportedConfigError` with a reason that is shown to the user.
"""

import numbers
import sys
from collections.abc import Sequence

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule, LinearSchedule
from stable_baselines3.dqn import dqn
from stable_baselines3.dqn.policies import DQNPolicy

from polelab import jit
from polelab.agents.policy import COMPILED_ACTIVATIONS
from polelab.bootstrap.vendored import find_imported_edits
from polelab.fastdqn.torch_dqn import TorchDQN
from polelab.plant.purity import find_impure_reference
from polelab.sb3.callback import EpisodeCallback
from polelab.sb3.env_inspection import EnvStack, inspect_env_stacks, require_condition
from polelab.sb3.modifications import find_modifications, find_overridden_methods, find_replaced_methods, is_original
from polelab.sb3.network_inspection import list_layer_chains
from polelab.sb3.policy_export import UNKNOWN_HOOKS, find_network_modifications, get_dense_layers, get_module_hooks

type ScheduleParameters = tuple[float, float, float]  # start, end and end_fraction, as in SB3's LinearSchedule


def get_schedule_parameters(schedule: object) -> ScheduleParameters | None:
    """Return the parameters of SB3's constant or linear schedule, or None for a custom one, which must be called."""
    if type(schedule) is FloatSchedule:
        schedule = schedule.value_schedule
    if type(schedule) is ConstantSchedule:
        return schedule.val, schedule.val, 1.0
    if type(schedule) is LinearSchedule:
        return schedule.start, schedule.end, schedule.end_fraction
    return None


def get_update_functions() -> dict[str, object]:
    """Return the current binding of each function that SB3's update calls, by name."""
    return {
        "smooth_l1_loss": dqn.F.smooth_l1_loss,  # type: ignore[attr-defined]
        "mse_loss": torch.nn.functional.mse_loss,
        "clip_grad_norm_": torch.nn.utils.clip_grad_norm_,
        "polyak_update": dqn.polyak_update,  # type: ignore[attr-defined]
        "step": torch.optim.Adam.step,
    }


def get_optimizer_hooks(optimizer: torch.optim.Optimizer) -> list[dict[int, object]]:
    """Return torch's private dictionaries of optimizer step hooks, with UNKNOWN_HOOKS for each that is missing."""
    module = sys.modules.get("torch.optim.optimizer")
    return [
        getattr(optimizer, "_optimizer_step_pre_hooks", UNKNOWN_HOOKS),
        getattr(optimizer, "_optimizer_step_post_hooks", UNKNOWN_HOOKS),
        getattr(module, "_global_optimizer_pre_hooks", UNKNOWN_HOOKS),
        getattr(module, "_global_optimizer_post_hooks", UNKNOWN_HOOKS),
    ]


def find_library_modifications(model: BaseAlgorithm) -> list[str]:
    """Return a description of each monkey patch or source edit in the library code that trains `model`."""
    patched_names = [
        name
        for name, function in get_update_functions().items()
        if not any(is_original(function, package, name) for package in ("torch", "stable_baselines3"))
    ]
    replacements = [*map(str, find_replaced_methods(model)), *(f"a replaced {name}()" for name in patched_names)]
    return [*replacements, *find_imported_edits("stable_baselines3")]


def _require_unmodified(modifications: Sequence[object], component_name: str) -> None:
    require_condition(not modifications, f"{component_name} has {', '.join(map(str, modifications))}")


def check_learner(model: TorchDQN, base_class: type) -> None:
    """Raise UnsupportedConfigError unless the compiled loop can select actions, store and update for `model`.

    `base_class` is the class whose methods `model` must not override.
    """
    require_condition(jit.get_numba(), jit.explain_missing_numba())
    hooks = [*get_module_hooks(model.policy), *get_optimizer_hooks(model.policy.optimizer)]
    require_condition(UNKNOWN_HOOKS not in hooks, f"torch {torch.__version__} is too new for the fast engine.")
    overridden_methods = find_overridden_methods(model, base_class, base_class)
    _require_unmodified([*overridden_methods, *find_library_modifications(model)], "the model")
    require_condition(model.device.type == "cpu", f"device = {model.device}: the compiled loop needs the CPU")
    require_condition(model.get_vec_normalize_env() is None, "VecNormalize rescales the replayed transitions")
    _check_spaces(model)
    _check_replay_buffer(model)
    _check_counts(model)
    _check_networks(model)
    _check_optimizer(model.policy)


def _check_spaces(model: TorchDQN) -> None:
    observation_space = model.observation_space
    is_array = isinstance(observation_space, spaces.Box) and observation_space.shape
    require_condition(
        is_array and observation_space.dtype == np.float32, "the observations are not an array of float32"
    )
    action_space = model.action_space
    is_zero_based = isinstance(action_space, spaces.Discrete) and action_space.start == 0
    require_condition(is_zero_based and action_space.dtype == np.int64, "the actions are not the integers 0, 1, ...")


def _check_replay_buffer(model: TorchDQN) -> None:
    replay_buffer = model.replay_buffer
    _require_unmodified(find_modifications(replay_buffer, ReplayBuffer, NStepReplayBuffer), "the replay buffer")
    require_condition(not replay_buffer.optimize_memory_usage, "optimize_memory_usage is True")
    require_condition(replay_buffer.handle_timeout_termination, "handle_timeout_termination is False")
    row_shape = replay_buffer.observations.shape[1:]
    expected_shape = (model.n_envs, *(model.observation_space.shape or ()))
    require_condition(
        row_shape == expected_shape, f"the replay buffer's rows have shape {row_shape}; expected {expected_shape}"
    )


def _check_counts(model: TorchDQN) -> None:
    """Check the counts that determine array indices, since the kernels have no bounds checks."""
    frequency, unit = model.train_freq
    n_steps = getattr(model.replay_buffer, "n_steps", 1)
    require_condition(
        all(isinstance(count, numbers.Integral) and int(count) > 0 for count in (model.batch_size, frequency, n_steps)),
        f"batch_size={model.batch_size}, train_freq={frequency} and n_steps={n_steps} must all be integers >= 1",
    )
    require_condition(
        unit.value == "step" or model.n_envs == 1, f"train_freq counts episodes, and n_envs={model.n_envs} is not 1"
    )


def _check_networks(model: TorchDQN) -> None:
    policy = model.policy
    _require_unmodified(find_network_modifications(policy) or find_modifications(policy, DQNPolicy), "the network")
    is_aliased = model.q_net is policy.q_net and model.q_net_target is policy.q_net_target
    require_condition(is_aliased, "q_net or q_net_target has been replaced")
    are_sequential = all(type(network.q_net) is torch.nn.Sequential for network in (policy.q_net, policy.q_net_target))
    require_condition(are_sequential, "the layers are not in an nn.Sequential")
    architectures = []
    for layers in list_layer_chains(policy):
        linear_layers, activation = get_dense_layers(layers) or ([], "a layer")
        require_condition(activation in COMPILED_ACTIVATIONS, f"{activation} has no compiled version")
        architectures.append((activation, [layer.weight.shape for layer in linear_layers]))
    require_condition(architectures[0] == architectures[1], "q_net and q_net_target differ in shape")
    for weight in policy.q_net.parameters():
        is_trainable_float32 = weight.requires_grad and weight.dtype == torch.float32
        has_hooks = getattr(weight, "_backward_hooks", True)
        require_condition(is_trainable_float32 and not has_hooks, "a weight is frozen, hooked or not float32")


def _check_optimizer(policy: DQNPolicy) -> None:
    adam = policy.optimizer
    require_condition(type(adam) is torch.optim.Adam, f"the optimizer is {type(adam).__name__}, not Adam")
    require_condition(not any(get_optimizer_hooks(adam)), "the optimizer has hooks")
    adam_options = adam.param_groups[0]
    has_extra_options = (
        adam_options["weight_decay"] or adam_options["amsgrad"] or adam_options["maximize"] or "step" in vars(adam)
    )
    covers_all_weights = list(map(id, adam_options["params"])) == list(map(id, policy.q_net.parameters()))
    require_condition(len(adam.param_groups) == 1, "the optimizer has several parameter groups")
    require_condition(covers_all_weights, "the optimizer's parameters are not those of q_net")
    require_condition(not has_extra_options, "Adam has extra options")


def is_episode_callback(callback: object) -> bool:
    """Return whether `callback` is an unmodified EpisodeCallback, which needs no call on each step."""
    if not isinstance(callback, EpisodeCallback):
        return False
    return not [*find_overridden_methods(callback, EpisodeCallback, BaseCallback), *find_replaced_methods(callback)]


def check_envs(model: TorchDQN, callback: object, will_reset: bool) -> list[EnvStack]:
    """Return the env stacks if the envs can be compiled too, with no Python code to call on each step.

    `will_reset` says whether `learn()` resets the envs first. Raise UnsupportedConfigError if they cannot be compiled.
    """
    require_condition(callback is None or is_episode_callback(callback), "a callback must be called on every step")
    require_condition(
        get_schedule_parameters(model.exploration_schedule), "exploration_schedule must be called on every step"
    )
    stacks = inspect_env_stacks(model.env)
    for stack in stacks:
        is_mid_episode = stack.cart.state is not None and stack.cart.steps_beyond_terminated is None
        monitor_needs_reset = stack.monitor and stack.monitor.needs_reset
        require_condition(will_reset or (is_mid_episode and not monitor_needs_reset), "the env needs a reset")
        require_condition(stack.cart.render_mode != "human", "the env renders every step")
    force_levels = stacks[0].config.force_levels
    require_condition(
        model.action_space == spaces.Discrete(force_levels),
        f"action_space is {model.action_space}; expected Discrete({force_levels})",
    )
    reference = find_impure_reference(stacks[0].reward)
    require_condition(not reference, f"the reward is called at each step, since it uses {reference}")
    if not get_schedule_parameters(
        model.lr_schedule
    ):  # an impure schedule could change a value that the reward function reads
        reference = find_impure_reference(getattr(model.lr_schedule, "value_schedule", None) or model.lr_schedule)
        require_condition(not reference, f"the learning rate's schedule uses {reference}")
    return stacks
