"""The ModelAdapter for a torch module, which the script trains in its own loop or has trained elsewhere."""

import dataclasses
import functools
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from polelab import global_rng
from polelab.agents.module_policy import ModulePolicy, serialize_state_dict
from polelab.agents.policy import NetworkPolicy, Policy
from polelab.bootstrap.signals import defer_signals
from polelab.errors import LabError
from polelab.evaluation.evaluator import Evaluator
from polelab.evaluation.module_evaluator import ModuleEnvEvaluator, ModuleModel, ModuleSimulatorEvaluator
from polelab.plant.kernels import get_observation_size
from polelab.plant.wrapper import CartPoleLab, Env, iter_env_layers
from polelab.runs.env_adapter import EnvAdapter
from polelab.runs.metadata import RunMetadata
from polelab.runs.module_tracing import export_module
from polelab.runs.settings import Json, Settings
from polelab.user_code import find_user_line
from polelab.validation import make_float_validator, raise_invalid_value

TRAINING_USAGE = "with run.training(q_network, env=env, seed=SEED) as log:"
_PROBE_BATCH_SIZE = 32


class ModuleAdapter(EnvAdapter):
    """The adapter for a torch module. It evaluates copies, and writes to the module only for a warm start.

    Args:
        module: Maps a batch of observations to one value for each action.
        requested_settings: The settings that the script passed to its Run. Without `env`, they give the plant.
        env: The env of the script's loop.
        seed: The seed that the script has used. It is only recorded.
        gamma: The discount factor of the script's loop, if it is known.
    """

    model: ModuleModel

    def __init__(
        self,
        module: nn.Module,
        requested_settings: Settings,
        env: Env | None = None,
        seed: int | None = None,
        gamma: float | None = None,
    ) -> None:
        super().__init__(ModuleModel(module, env), requested_settings)
        self._seed = None if seed is None else Settings(seed=seed).seed
        self._hyperparameters = {} if gamma is None else {"gamma": make_float_validator(0, 1)("gamma", gamma)}
        self._initial_parameters: list[torch.Tensor] = []
        self._observation_shape: tuple[int, ...] = (get_observation_size(0),)
        self._action_count = requested_settings.plant.force_levels
        self._memory_steps = 0

    def wraps_model(self, model: object) -> bool:
        return self.model.module is model

    def prepare_training(self) -> None:
        env = self.model.env
        if not isinstance(env, gym.Env) or not any(isinstance(layer, CartPoleLab) for layer in iter_env_layers(env)):
            raise LabError(
                f"env = {env}: a torch module needs the CartPoleLab that your loop steps. Write:\n"
                f'  env = CartPoleLab(gym.make("CartPole-v1"), PLANT, reward, STARTS)\n  {TRAINING_USAGE}',
                code="missing_env",
                parameter="env",
            )
        if not isinstance(env.observation_space, gym.spaces.Box):
            raise_invalid_value("env.observation_space", env.observation_space, "a torch module needs a Box.")
        if not isinstance(env.action_space, gym.spaces.Discrete):
            raise_invalid_value("env.action_space", env.action_space, "a torch module needs a Discrete space.")
        super().prepare_training()
        self._observation_shape = env.observation_space.shape
        self._action_count = int(env.action_space.n)
        self._memory_steps = self.get_wrapper().memory_steps
        self.validate_module()

    def get_wrapper(self) -> CartPoleLab:
        """Return the CartPoleLab in the loop's env."""
        return self._get_wrappers()[0]

    def _create_probe_observations(self) -> np.ndarray:
        return np.random.default_rng(0).normal(size=(_PROBE_BATCH_SIZE, *self._observation_shape)).astype(np.float32)

    def _create_module_policy(self) -> ModulePolicy:
        return ModulePolicy(self.model.module, self._action_count, self._memory_steps)

    def validate_module(self) -> None:
        """Raise LabError unless a copy of the module maps a batch of observations to one value for each action."""
        name = type(self.model.module).__name__
        observations = self._create_probe_observations()
        expected_shape = (len(observations), self._action_count)
        requirement = (
            f"For a batch of observations with shape {observations.shape}, forward() must return a tensor with "
            f"shape {expected_shape}: one value for each of the {self._action_count} actions."
        )
        try:
            with global_rng.fork_global_rng():
                output: object = self._create_module_policy().call_module(observations)
        except Exception as error:
            raise LabError(
                f"Copying and calling {name} raised {error!r}\n  at {find_user_line(error)}\n{requirement}",
                code="module_exception",
                parameter="model",
            ) from None
        if not isinstance(output, torch.Tensor) or output.shape != expected_shape:
            actual = f"shape {tuple(output.shape)}" if isinstance(output, torch.Tensor) else type(output).__name__
            raise LabError(f"{name} returned {actual}. {requirement}", code="invalid_output_shape", parameter="model")

    def record_initial_state(self) -> None:
        super().record_initial_state()
        self._initial_parameters = [parameter.detach().clone() for parameter in self.model.module.parameters()]

    def has_changed_weights(self) -> bool:
        return not all(map(torch.equal, self._initial_parameters, self.model.module.parameters(), strict=False))

    def has_trained(self) -> bool:
        return self.has_changed_weights()

    def read_metadata(self, total_steps: int | None) -> RunMetadata:
        settings = self.requested_settings.copy_unvalidated(seed=self._seed, total_steps=total_steps, fast=False)
        return self._add_network(dataclasses.replace(self._read_env_metadata(settings), engine="torch"))

    def read_untrained_metadata(self) -> RunMetadata:
        self.validate_module()
        return self._add_network(RunMetadata(self.requested_settings.copy_unvalidated(total_steps=0)))

    def _add_network(self, metadata: RunMetadata) -> RunMetadata:
        """Return `metadata` with the module's current layers, and a model change if they cannot be exported."""
        module = self.model.module
        policy = self.get_policy()
        model_changes = []
        network: Json
        if isinstance(policy, NetworkPolicy):
            network = {"net_arch": [len(bias) for bias in policy.biases[:-1]], "activation_fn": policy.activation}
        else:
            network = {"layers": [repr(layer) for layer in module.modules() if not list(layer.children())]}
            model_changes.append(f"{type(module).__name__}, tested through torch")
        agent = {**self._hyperparameters, "policy_kwargs": network}
        settings = metadata.settings.copy_unvalidated(method=policy.kind, agent=agent)
        return dataclasses.replace(metadata, settings=settings, model_changes=tuple(model_changes))

    def get_engine(self) -> tuple[str, str]:
        return "torch", ""

    def _export_module(self) -> tuple[Policy, list[str]]:
        """Return a NetworkPolicy with the names of its Linear layers, or else a ModulePolicy with no names."""
        with global_rng.fork_global_rng():
            policy = self._create_module_policy()
            return export_module(policy, self._create_probe_observations()) or (policy, [])

    def get_policy(self) -> Policy:
        policy, _ = self._export_module()
        return policy

    def load_policy(self, policy: Any) -> None:
        module = self.model.module
        if isinstance(policy, ModulePolicy):
            module.load_state_dict(policy.module.state_dict())
            return
        _, layer_names = self._export_module()
        for name, weight, bias in zip(layer_names, policy.weights, policy.biases, strict=True):
            module.get_submodule(name).load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})

    def create_evaluator(self) -> Evaluator:
        """Return an Evaluator on the simulator, unless the module has an env that the simulator cannot reproduce."""
        policy = self.get_policy()
        if self.model.env is None:
            return ModuleSimulatorEvaluator(policy, self.metadata.settings.plant, self.metadata.settings.reward)
        stack = self._find_simulated_stack()
        if stack and stack.wrapper:
            create_env_evaluator = functools.partial(ModuleEnvEvaluator, self.model, policy)
            return ModuleSimulatorEvaluator(policy, stack.wrapper.plant, stack.reward, create_env_evaluator)
        return ModuleEnvEvaluator(self.model, policy, self._initial_arrays)

    def finalize_metadata(self) -> None:
        super().finalize_metadata()
        cause = ""
        if self.model.num_timesteps and not self.has_changed_weights():
            cause = "check that your loop calls optimizer.step(), for the module that you gave to run.training()."
        self.update_metadata(unchanged_weights_cause=cause)

    def serialize_weights(self) -> dict[str, bytes]:
        """Return {"model.pt": content}. It does not call the module, so it also works for an invalid one."""
        with defer_signals():  # an interrupted torch writer would later abort the process
            return {"model.pt": serialize_state_dict(self.model.module)}

    def serialize_model(self) -> dict[str, bytes]:
        return self.serialize_weights() | super().serialize_model()
