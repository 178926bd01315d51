"""Settings: every input that determines a run's result, validated before training. Also their JSON form."""

import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, is_dataclass
from typing import Any

from polelab.agents.policy import METHODS
from polelab.evaluation.plan import MAX_TEST_STEPS, TestPlan
from polelab.plant.parameters import Disturbance, Plant, StartAt, Starts, build_simulation_config
from polelab.plant.physics import SimulationConfig
from polelab.plant.reference import SineReference, StepReference
from polelab.plant.reward import Reward, get_callable_name, plus_one, validate_reward
from polelab.redaction import redact_paths
from polelab.validation import (
    MAX_STEPS,
    Between,
    ValidatedConfig,
    make_choice_validator,
    make_field,
    make_int_validator,
    make_type_validator,
    raise_invalid_value,
    validate_bool,
)

type Json = dict[str, Any]  # the content of a JSON file


def _validate_run_name(name: str, value: object) -> str:
    if not isinstance(value, str) or len(value) > 200:
        raise_invalid_value(name, value, 'use up to 200 characters in quotes, such as "small net".')
    return value


def _validate_path(name: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not str(value).isprintable():
        raise_invalid_value(name, value, 'give it in quotes, with / and not \\: "logs/20270102-103000".')
    return str(value)


def _validate_keywords(name: str, value: object) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise_invalid_value(name, value, "use dict(keyword=value, ...).")
    return dict(value)


@dataclass(frozen=True, kw_only=True)
class Settings(ValidatedConfig):
    """The settings of one run. `agent` holds the hyperparameters of `method`, by keyword.

    For an SB3 model, a script sets only `name`, `start_from` and `test`. The other fields are
    read from the model and its env.
    """

    name: str = make_field("", _validate_run_name)
    method: str = make_field("dqn", make_choice_validator(*METHODS))
    seed: int = make_field(0, make_int_validator(0, 2**32 - 1))
    total_steps: int = make_field(100_000, make_int_validator(0, MAX_STEPS))
    start_from: str = make_field("", _validate_path)
    fast: bool = make_field(True, validate_bool)
    plant: Plant = make_field(Plant(), make_type_validator(Plant))
    reward: Reward = make_field(plus_one, validate_reward)
    starts: Starts | StartAt = make_field(Starts(), make_type_validator(Starts, StartAt))
    disturbance: Disturbance = make_field(Disturbance(), make_type_validator(Disturbance))
    episode_steps: int = make_field(500, make_int_validator(1, MAX_TEST_STEPS))
    test: TestPlan = make_field(TestPlan(), make_type_validator(TestPlan))
    agent: dict[str, Any] = make_field(frozendict(), _validate_keywords)

    def validate_against_plant(self) -> None:
        """Raise LabError if the starts, a push or the setpoint do not fit `plant`. Call it once `plant` is known."""
        training_config = self.copy_unvalidated(episode_steps=self.episode_steps or MAX_STEPS).build_config()
        test_config = self.test.build_config(self.plant)
        for config, disturbance in ((training_config, self.disturbance), (test_config, self.test.disturbance)):
            if config.push and config.push_from >= config.max_steps:
                hint = f"the episode ends at {config.max_steps * config.time_step:g} s. Push earlier."
                raise_invalid_value("push_at_s", disturbance.push_at_s, hint)
        self.test.validate_reference(self.plant)

    def build_config(self) -> SimulationConfig:
        """Return the simulation config of the training episodes."""
        return build_simulation_config(self.plant, self.starts, self.disturbance, self.episode_steps)


def to_jsonable(value: Any) -> Any:
    """Convert `value` recursively to JSON types. Functions and classes become their names, and NaN becomes None."""
    if isinstance(value, Starts | StartAt | StepReference | SineReference):
        return {"kind": type(value).__name__, **vars(value)}
    if isinstance(value, Between):
        return [value.low, value.high]
    if is_dataclass(value) and not isinstance(value, type):
        return to_jsonable(vars(value))
    if isinstance(value, Mapping):
        return {str(key): to_jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_jsonable(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    if value is None or isinstance(value, int | float):
        return value
    if hasattr(value, "tolist"):
        return to_jsonable(value.tolist())
    return get_callable_name(value) if hasattr(value, "__name__") else redact_paths(str(value))


def flatten_dict(values: Json, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield (dotted key, value) for each leaf of the nested dict `values`, with keys such as "test.starts.x_m"."""
    for key, value in values.items():
        if isinstance(value, dict):
            yield from flatten_dict(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
