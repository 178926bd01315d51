"""RunMetadata: the single source for the terminal output, settings.json, the report and comparisons."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from polelab.errors import LabError
from polelab.evaluation.plan import TestPlan
from polelab.evaluation.rollout import Episode
from polelab.plant.parameters import (
    Disturbance,
    ParameterDifferences,
    ParameterRanges,
    Plant,
    find_parameter_differences,
)
from polelab.plant.reward import get_reward_settings, is_plus_one, plus_one
from polelab.runs.settings import Json, Settings, to_jsonable
from polelab.sb3.modifications import Modification, ModificationKind
from polelab.user_code import get_source

_TRAINING_KEYS = ("seed", "fast", "starts", "disturbance", "episode_steps")


@dataclass(frozen=True)
class Schedule:
    """The update counts and the epsilon range that DQN's hyperparameters imply for a `learn()` call."""

    updates: int | None  # None if train_freq counts episodes
    target_copies: int
    first_epsilon: float
    last_epsilon: float
    last_epsilon_from_step: int


@dataclass(frozen=True)
class RunMetadata:
    """The effective settings and conditions of a run. The field names are keys of settings.json."""

    settings: Settings  # read from the model and its env
    engine: str | None = None
    engine_note: str = ""  # why no faster engine is used
    n_envs: int = 1
    memory_steps: int = 0
    schedule: Schedule | None = None
    steps_before: int = 0  # the model's training steps before this run
    parent_digest: str = ""  # hash of the initial weights, if they came from another run
    controller_source: str = ""
    steps_trained: int | None = None
    steps_unlogged: int = 0  # the part of `steps_trained` from learn() calls without the run's callback
    unchanged_weights_cause: str = ""  # set if training did not change the weights
    is_model_loadable: bool | None = None  # whether SB3's `load` can rebuild model.zip; None without that file
    env_modifications: tuple[Modification, ...] = ()
    model_changes: tuple[str, ...] = ()
    changed_in_training: tuple[str, ...] = ()
    varying: ParameterDifferences = field(default_factory=dict)  # parameters that the env varied in training
    varying_in_test: ParameterDifferences = field(default_factory=dict)  # parameters that differed in the test
    parent_env: str = ""  # env modifications of the START_FROM run that this run lacks
    needs_user_code: bool | None = None  # to reproduce the test's forces; None until the test
    stopped_by: str | None = None  # "signal" or "error", if training was interrupted

    def merge_training_conditions(self, ranges: Sequence[ParameterRanges], nominal_plant: Plant) -> RunMetadata:
        """Return a copy with the effective plant and disturbance of training. `ranges` has one entry per env.

        A parameter that varied keeps its nominal value in `settings`, and is listed in `varying`.
        """
        differences = find_parameter_differences(ranges, vars(nominal_plant) | vars(self.settings.disturbance))
        plant = _move_constant_values(differences, nominal_plant)
        disturbance = _move_constant_values(differences, self.settings.disturbance)
        settings = self.settings.copy_unvalidated(plant=plant, disturbance=disturbance)
        return replace(self, settings=settings, varying=differences)

    def merge_test_conditions(
        self, test_plan: TestPlan, episodes: Sequence[Episode], has_policy_file: bool
    ) -> RunMetadata:
        """Return a copy with the effective disturbance of the test `episodes`, and with `needs_user_code` set.

        A disturbance field that varied is reset to its default in `settings.test`, and is listed in `varying_in_test`.
        """
        ranges = [episode.parameter_ranges for episode in episodes if episode.parameter_ranges]
        differences = find_parameter_differences(ranges, vars(self.settings.plant) | vars(test_plan.disturbance))
        disturbance = _move_constant_values(differences, test_plan.disturbance)
        effective_plan = test_plan.copy_unvalidated(disturbance=disturbance.reset_fields(differences))
        follows_policy = has_policy_file and all(episode.follows_policy for episode in episodes)
        normalizers = {name for episode in episodes for name in episode.normalizers}
        env_modifications = tuple(
            replace(item, kind=ModificationKind.NORMALIZER) if item.name in normalizers else item
            for item in self.env_modifications
        )
        return replace(
            self,
            settings=self.settings.copy_unvalidated(test=effective_plan),
            env_modifications=env_modifications,
            varying_in_test=differences,
            needs_user_code=not follows_policy or "force_n" in differences,
        )

    def to_json(self) -> Json:
        """Return the content of settings.json, except for the keys that `ScriptSource.save` adds.

        For a policy that this run did not train, the training settings that the script did not give are None.
        """
        content = to_jsonable(self)
        settings = content.pop("settings")
        reward = self.settings.reward
        settings["reward_source"] = get_source(reward)
        settings["reward_settings"] = to_jsonable(get_reward_settings(reward))
        settings["reward_is_plus_one"] = is_plus_one(reward)
        if not self.engine:
            given_settings = self.settings.get_non_defaults()
            settings.update({key: None for key in _TRAINING_KEYS if key not in given_settings})
            if reward is plus_one:
                settings.update(reward=None, reward_source="", reward_is_plus_one=None)
        return {**settings, "env_changes": list(map(str, self.env_modifications)), **content}


def _move_constant_values[T: (Plant, Disturbance)](differences: ParameterDifferences, parameters: T) -> T:
    """Return `parameters` with the valid constant values in `differences`, and delete those from `differences`."""
    for name in differences.keys() & vars(parameters).keys():
        with contextlib.suppress(LabError):  # validation rejects a range
            parameters = replace(parameters, **{name: differences[name]})
            del differences[name]
    return parameters
