"""FastDQN: Stable-Baselines3's DQN, compiled as far as is possible without changing its behavior."""

from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.dqn.dqn import DQN

from polelab import global_rng
from polelab.fastdqn.eligibility import check_envs, check_learner, get_schedule_parameters, is_episode_callback
from polelab.fastdqn.hyperparameters import (
    DQN_KEYWORDS,
    normalize_dqn_keywords,
    validate_dqn_keywords,
    validate_learning_starts,
)
from polelab.fastdqn.torch_dqn import TorchDQN
from polelab.fastdqn.torch_startup import skip_compiler_import
from polelab.sb3.callback import wrap_function_callbacks
from polelab.sb3.env_inspection import EnvStack, UnsupportedConfigError
from polelab.validation import MAX_STEPS, make_choice_validator, make_int_validator, validate_bool
lazy from polelab.fastdqn.backends import CallbackEngine, CompiledEngine, HybridEngine
lazy from polelab.fastdqn.engine import Engine, ExitReason

_UNSAVED_ATTRIBUTES = ["engine", "engine_note", "_active_engine", "_rng", "_global_states"]


class EnginePlan(NamedTuple):
    """The engine selected for a `learn()` call."""

    engine: str
    reason: str  # why it is not "compiled"
    stacks: list[EnvStack]  # empty unless the engine is "compiled"


class FastDQN(TorchDQN):
    """A faster DQN. It takes DQN's arguments, `loss="squared"` for the slide's loss, and `double=True` for Double DQN.

    After `learn()`, `engine` names the engine that ran: "compiled" (the loop and the envs), "hybrid" (the loop is
    compiled, and Python steps the envs) or "stock" (SB3's loop).
    """

    engine: str | None = None
    engine_note = ""  # why it is not "compiled"
    _active_engine: Engine | None = None
    _rng: np.random.Generator | None = None
    _global_states: global_rng.RngStates | None = None  # this model's global RNG states, for the stock engine

    def __init__(self, *arguments: Any, loss: str = "huber", double: bool = False, **keywords: Any) -> None:
        self.loss = make_choice_validator("huber", "squared")("loss", loss)
        self.double = validate_bool("double", double)
        keywords = normalize_dqn_keywords(dict(**dict(zip(DQN_KEYWORDS, arguments, strict=False)), **keywords))
        if keywords.get("device", "auto") == "auto":
            keywords["device"] = "cpu"  # much faster than a GPU for networks this small
        super().__init__(**keywords)

    def _setup_model(self) -> None:
        with skip_compiler_import():
            super()._setup_model()
            if self.seed is not None:
                self._global_states = global_rng.capture_states()

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed SB3's generators and the generator of the compiled loop."""
        super().set_random_seed(seed)
        if seed is not None:
            self._rng = np.random.default_rng([seed, 1])  # a separate stream: the env uses `seed` itself
            self._global_states = global_rng.capture_states()

    def get_parameters(self) -> dict[str, dict[Any, Any]]:
        """Return the state dictionaries of the policy and the optimizer, as DQN does."""
        with skip_compiler_import():
            return super().get_parameters()

    def get_rng(self) -> np.random.Generator:
        """Return the compiled loop's generator. Without a seed, it derives from NumPy's global one, as in SB3."""
        self._rng = self._rng or np.random.default_rng(np.random.randint(2**31))
        return self._rng

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), *_UNSAVED_ATTRIBUTES]

    def select_engine(self, callback: object = None, reset_num_timesteps: bool = True) -> EnginePlan:
        """Return the fastest engine that behaves exactly like SB3 for `learn()` with these arguments."""
        try:
            check_learner(self, FastDQN)
        except UnsupportedConfigError as error:
            return EnginePlan("stock", str(error), [])
        try:
            stacks = check_envs(self, callback, reset_num_timesteps or self._last_obs is None)
        except UnsupportedConfigError as error:
            return EnginePlan("hybrid", str(error), [])
        return EnginePlan("compiled", "", stacks)

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str = "DQN",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> FastDQN:
        """Train on the fastest eligible engine, and return the model. The arguments are those of `DQN.learn`."""
        assert self.env is not None, "You must set the environment before calling learn()"
        callback = wrap_function_callbacks(callback)
        if isinstance(callback, list) and len(callback) < 2:
            callback = callback[0] if callback else None
        effective_callback: Any = [callback] if progress_bar else callback  # SB3 adds a callback for the bar
        plan = self.select_engine(effective_callback, reset_num_timesteps)
        self.engine = plan.engine
        self.engine_note = plan.reason
        has_run_logger = any(map(is_episode_callback, callback if isinstance(callback, list) else [callback]))
        if plan.reason and not has_run_logger:  # a run's TrainingLogger prints the reason itself
            print(f"FastDQN is on the slower {plan.engine} engine: {plan.reason}")
        if plan.engine == "stock":
            return self._run_stock_engine(
                total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar
            )

        total_timesteps, callback = self._setup_learn(
            total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
        )
        callback.on_training_start(locals(), globals())
        needs_step_calls = effective_callback is not None and not is_episode_callback(effective_callback)
        if needs_step_calls or not get_schedule_parameters(self.exploration_schedule):
            self._run_callback_engine(callback, log_interval)
        elif self.num_timesteps < total_timesteps:
            if plan.stacks:
                CompiledEngine(self, self.get_rng(), plan.stacks, effective_callback, log_interval).run_loop()
            else:
                HybridEngine(self, self.get_rng(), effective_callback, log_interval).run_loop()
        callback.on_training_end()
        return self

    def _run_stock_engine(self, *arguments: Any) -> FastDQN:
        """Run SB3's `learn`. A seeded model resumes from its saved global RNG states, independent of other models."""
        if not self._global_states:
            return super().learn(*arguments)
        with global_rng.fork_global_rng():
            global_rng.restore_states(self._global_states)
            try:
                return super().learn(*arguments)
            finally:
                self._global_states = global_rng.capture_states()

    def _run_callback_engine(self, callback: BaseCallback, log_interval: int) -> None:
        """Train with per-step callback calls. Select the engine again whenever a callback has changed the model."""
        while self.num_timesteps < self._total_timesteps:
            if self.engine == "hybrid":
                plan = self.select_engine([callback])
                if plan.engine == "stock":
                    self.engine = plan.engine
                    self.engine_note = plan.reason
                    print(f"FastDQN continues on the slower stock engine: {plan.reason}")
            if self.engine == "hybrid":
                engine = CallbackEngine(self, self.get_rng(), callback, log_interval)
                self._active_engine = engine
                try:
                    continue_training = engine.run_loop() is ExitReason.MODEL_CHANGED
                finally:
                    self._active_engine = None
                transition_count = int(engine.loop_state["rollout_steps"]) * self.n_envs
            else:
                transition_count, _, continue_training = self.collect_rollouts(
                    self.env, callback, self.train_freq, self.replay_buffer, None, self.learning_starts, log_interval
                )
            if not continue_training:
                return
            gradient_steps = self.gradient_steps if self.gradient_steps >= 0 else transition_count
            if gradient_steps and self.num_timesteps > self.learning_starts:
                self.train(gradient_steps, self.batch_size)

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, Any]:
        """Return (actions, state), as DQN does. A callback's deterministic batches use the faster compiled network."""
        is_batched = getattr(observation, "shape", ())[1:] == self.observation_space.shape
        if self._active_engine and deterministic and is_batched and not self._active_engine.views.has_hooks():
            return self._active_engine.views.action_selector(observation), state
        return super().predict(observation, state, episode_start, deterministic)


class _ValidatingDQN(DQN):
    """A DQN that validates its arguments strictly, and keeps the normalized keywords in `constructor_keywords`."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        keywords = dict(**dict(zip(DQN_KEYWORDS, arguments, strict=False)), **keywords)
        self.constructor_keywords = validate_dqn_keywords(keywords, fast=isinstance(self, FastDQN))
        super().__init__(**self.constructor_keywords)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "constructor_keywords"]

    def learn(
        self,
        total_timesteps: int,
        callback: Any = None,
        log_interval: int = 4,
        tb_log_name: str = "DQN",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Any:
        """Validate `total_timesteps` against `learning_starts`, then train."""
        total_steps = make_int_validator(0, MAX_STEPS)("TOTAL_STEPS", total_timesteps)
        if reset_num_timesteps and not self._n_updates:  # otherwise this is one of several learn() calls
            validate_learning_starts(self.learning_starts, total_steps)
        callback = wrap_function_callbacks(callback)
        return super().learn(total_steps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)


class CheckedDQN(_ValidatingDQN):
    """Stable-Baselines3's DQN, with strict argument validation."""


class CheckedFastDQN(_ValidatingDQN, FastDQN):
    """FastDQN, with strict argument validation."""


def dqn_class(fast: bool = True) -> type[DQN]:
    """Return FastDQN if `fast`, otherwise SB3's DQN, as a subclass that raises LabError for invalid arguments."""
    return CheckedFastDQN if validate_bool("FAST", fast) else CheckedDQN
