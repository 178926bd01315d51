"""Calls and validates the user's reward function. It always runs in Python, and is never compiled."""

import dis
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np

from polelab.bootstrap.error_hints import get_user_code_hint
from polelab.errors import LabError
from polelab.plant.physics import SimulationConfig, compute_action_force
from polelab.user_code import find_user_line
from polelab.validation import raise_invalid_value

type Reward = Callable[[float, float, float, float, int, bool], float]
REWARD_ARGUMENTS = ("x", "x_dot", "theta", "theta_dot", "action", "fallen")
MAX_ABS_REWARD = 3e38  # rewards are stored as float32
_FINITE_HINT = "Make it return one finite number in every state, on every branch."


def plus_one(x: float, x_dot: float, theta: float, theta_dot: float, action: int, fallen: bool) -> float:
    """Return +1 for every step: the reward used in the lecture."""
    return 1.0


def is_plus_one(reward: Reward) -> bool:
    """Return True if the body of `reward` is exactly `return 1.0`, so that calls to it can be skipped."""

    def list_instructions(function: Reward) -> list[tuple[str, object]]:
        return [(instruction.opname, instruction.argval) for instruction in dis.get_instructions(function)]

    return isinstance(reward, FunctionType) and list_instructions(reward) == list_instructions(plus_one)


def get_callable_name(function: object) -> str:
    """Return the name of `function`, or the name of its class if it is a callable object."""
    return getattr(function, "__name__", type(function).__name__)


def is_one_element_array(value: object) -> bool:
    """Return True for an array that stands for one number, such as `-K @ state` with a K of shape (1, 4)."""
    return isinstance(value, np.ndarray) and value.size == 1


def describe_unbound_parameters(
    function: Any, argument_names: Sequence[str], keyword_names: Sequence[str] = ("force",)
) -> str:
    """Name the required parameters of `function` that get no value from `argument_names` or `keyword_names`.

    Return "" if there are none. Otherwise the text ends with a space, for a hint to follow.
    """
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except TypeError, ValueError:
        return ""
    required_names = [
        parameter.name
        for parameter in parameters
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        and parameter.name not in keyword_names
    ]
    if len(required_names) <= len(argument_names):
        return ""
    has_standard_names = set(argument_names) <= set(required_names)
    bound_names = argument_names if has_standard_names else required_names[: len(argument_names)]
    unbound_names = [name for name in required_names if name not in bound_names]
    return f"its parameter {' and '.join(unbound_names)} gets no value from the lab. Remove it or give it a default; "


def get_reward_settings(reward: Reward) -> dict[str, object]:
    """Return the values of the extra parameters of `reward`, such as weights, by name. `force` is excluded."""
    extra_parameters = list(inspect.signature(reward).parameters.values())[len(REWARD_ARGUMENTS) :]
    defaults = {extra.name: extra.default for extra in extra_parameters if extra.default is not extra.empty}
    defaults.pop("force", None)
    return {**defaults, **getattr(reward, "keywords", {})}


def _has_force_parameter(reward: Reward) -> bool:
    return "force" in inspect.signature(reward).parameters


def bind_force_argument(reward: Callable[..., float], config: SimulationConfig) -> Reward:
    """Return `reward` with its parameter `force`, if it has one, bound to the action's force in N."""
    if not _has_force_parameter(reward):
        return reward

    @functools.wraps(reward)
    def call_with_force(*arguments: Any) -> float:
        action = arguments[4]
        return reward(*arguments, force=compute_action_force(config.force, config.force_levels, action))

    return call_with_force


def compute_reward(reward: Reward, *arguments: Any) -> float:
    """Return `reward(*arguments)` as a float.

    Raises:
        LabError: `reward` raised, or did not return a finite number. The message has the state and the user's line.
    """
    try:
        value = reward(*arguments)
    except Exception as error:
        raise _convert_exception(reward, arguments, error) from None
    return _validate_result(reward, arguments, value)


def compute_rewards(reward: Reward, columns: Sequence[Sequence[float]]) -> list[float]:
    """Apply `compute_reward` to many steps, in order. `columns` has one sequence per reward argument."""
    values: list[Any] = []
    try:
        values.extend(map(reward, *columns, strict=True))
    except Exception as error:
        raise _convert_exception(reward, [column[len(values)] for column in columns], error) from None
    try:
        if math.hypot(*values) <= MAX_ABS_REWARD:  # the fastest check that all values are finite and in range
            return values
    except TypeError, ValueError, OverflowError:
        pass
    return [_validate_result(reward, arguments, value) for value, *arguments in zip(values, *columns, strict=True)]


def _validate_result(reward: Reward, arguments: Sequence[float], value: Any) -> float:
    try:
        if math.fabs(value) <= MAX_ABS_REWARD:
            return float(value)
    except TypeError, ValueError, OverflowError:
        if is_one_element_array(value):
            return _validate_result(reward, arguments, value.item())
    code = getattr(inspect.unwrap(reward), "__code__", None)
    location = f"{Path(code.co_filename).name}, line {code.co_firstlineno}" if code else ""
    python_value = value.item() if isinstance(value, np.generic) else value
    raise _build_error(reward, arguments, f"returned {python_value!r}", location, _FINITE_HINT, code="invalid_reward")


def _convert_exception(reward: Reward, arguments: Sequence[float], error: Exception) -> LabError:
    problem = f"raised {type(error).__name__}: {error}"
    hint = get_user_code_hint(error, _FINITE_HINT)
    return _build_error(reward, arguments, problem, find_user_line(error), hint, code="reward_exception")


def _build_error(
    reward: Reward, arguments: Sequence[float], problem: str, location: str, hint: str, *, code: str
) -> LabError:
    pairs = zip(REWARD_ARGUMENTS, [*(f"{value:.6g}" for value in arguments[:4]), *arguments[4:]], strict=True)
    return LabError(
        f"The reward function {get_callable_name(reward)} {problem}\n  at {location}\n"
        f"  for {', '.join(f'{name}={value}' for name, value in pairs)}\n{hint}",
        code=code,
        parameter="reward",
    )


def validate_reward(name: str, reward: Any) -> Reward:
    """Return `reward` if it accepts REWARD_ARGUMENTS in order. Otherwise raise LabError for the parameter `name`."""
    hint = f"use a function that starts: def reward({', '.join(REWARD_ARGUMENTS)}):"
    try:
        signature = inspect.signature(reward)
        signature.bind(*REWARD_ARGUMENTS, **({"force": 0.0} if _has_force_parameter(reward) else {}))
    except TypeError, ValueError:
        hint = describe_unbound_parameters(reward, REWARD_ARGUMENTS) + hint
        raise_invalid_value(name, get_callable_name(reward) if callable(reward) else reward, hint)
    for actual, expected in zip(signature.parameters, REWARD_ARGUMENTS, strict=False):
        if actual in REWARD_ARGUMENTS and actual != expected:
            raise_invalid_value(name, get_callable_name(reward), f"its arguments are out of order; {hint}")
    return reward
