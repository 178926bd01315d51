"""The part of a ModelAdapter that reads a training env. SB3 models and torch modules share it."""

import contextlib

from stable_baselines3.common.vec_env import VecEnv

from polelab.plant.parameters import ParameterRanges
from polelab.plant.wrapper import CartPoleLab
from polelab.runs.adapter import ModelAdapter
from polelab.runs.metadata import RunMetadata
from polelab.runs.settings import Json, Settings, to_jsonable
from polelab.sb3 import env_inspection
from polelab.sb3.env_inspection import EnvStack, UnsupportedConfigError
from polelab.sb3.modifications import NON_IDENTICAL_ENVS
from polelab.sb3.normalizers import WrapperArrays, copy_wrapper_arrays


class EnvAdapter(ModelAdapter):
    """The base class of the adapters whose model has `get_env()`, which returns a VecEnv of CartPoleLab envs."""

    _initial_arrays: WrapperArrays | None = None

    def _get_wrappers(self) -> list[CartPoleLab]:
        return env_inspection.require_lab_wrappers(self.model.get_env())

    def prepare_training(self) -> None:
        for wrapper in self._get_wrappers():
            wrapper.parameter_ranges = ParameterRanges()  # an earlier model may have used this env

    def record_initial_state(self) -> None:
        self._initial_arrays = copy_wrapper_arrays(self.model.get_env())

    def _read_env_metadata(self, settings: Settings) -> RunMetadata:
        """Return the metadata of `settings`, with the plant, conditions and modifications of the env."""
        vec_env: VecEnv = self.model.get_env()
        wrapper, *other_wrappers = self._get_wrappers()
        env_inspection.validate_wrapper_attributes(vec_env)
        settings = settings.copy_unvalidated(
            episode_steps=env_inspection.get_time_limit(vec_env),
            plant=wrapper.plant if wrapper.cart.force_mag else wrapper.nominal_plant,
            reward=wrapper.reward,
            starts=wrapper.starts,
            disturbance=wrapper.disturbance,
        )
        env_modifications = env_inspection.find_env_modifications(vec_env)
        if any(_get_conditions(other) != _get_conditions(wrapper) for other in other_wrappers):
            env_modifications.append(NON_IDENTICAL_ENVS)
        return RunMetadata(
            settings,
            n_envs=vec_env.num_envs,
            memory_steps=wrapper.memory_steps,
            env_modifications=tuple(env_modifications),
        )

    def _find_simulated_stack(self) -> EnvStack | None:
        """Return the first env's stack if the simulator reproduces every env exactly, and otherwise None."""
        vec_env = self.model.get_env()
        env_inspection.validate_wrapper_attributes(vec_env)
        with contextlib.suppress(UnsupportedConfigError):
            return env_inspection.inspect_env_stacks(vec_env)[0]
        return None

    def finalize_metadata(self) -> None:
        wrappers = self._get_wrappers()
        has_stepped = any(wrapper.parameter_ranges.ranges for wrapper in wrappers)
        if has_stepped:
            ranges = [wrapper.parameter_ranges for wrapper in wrappers]
            self.metadata = self.metadata.merge_training_conditions(ranges, wrappers[0].nominal_plant)

    def get_mutable_settings(self) -> Json:
        wrapper = self._get_wrappers()[0]
        return to_jsonable({"reward": wrapper.reward, "starts": str(wrapper.starts)})


def _get_conditions(wrapper: CartPoleLab) -> tuple[object, ...]:
    return wrapper.plant, wrapper.starts, wrapper.disturbance
