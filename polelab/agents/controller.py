"""Controller: adapts a user-defined control law to the Policy interface."""

import copy
import functools
import inspect
import math
import numbers
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from polelab.agents.policy import Observation, Policy
from polelab.bootstrap.error_hints import get_user_code_hint
from polelab.errors import LabError
from polelab.plant.column_names import KNOWN_HEADERS
from polelab.plant.parameters import Plant
from polelab.plant.physics import compute_action_force, find_nearest_action
from polelab.plant.reward import describe_unbound_parameters, get_callable_name, is_one_element_array
from polelab.user_code import find_user_line, get_source
from polelab.validation import raise_invalid_value

type ControlLaw = Callable[..., float]
_LAW_ARGUMENTS = ("x", "x_dot", "theta", "theta_dot")
_FINITE_HINT = "Make it return one finite force in every state, on every branch."
_COLUMN_NAME = re.compile(r"[a-z][a-z0-9]*(_[a-z0-9]+)*")  # the names that `read_log` returns unchanged


@functools.cache
def _is_valid_column_name(name: object) -> bool:
    return isinstance(name, str) and bool(_COLUMN_NAME.fullmatch(name)) and name not in (*KNOWN_HEADERS, "x_ref")


class Controller(Policy):
    """A policy that applies the force level nearest to `law(x, x_dot, theta, theta_dot)`, a force in N.

    If `law` has a parameter `force`, it receives the level that its previous result was rounded to.
    If `law` has a parameter `log` with no default, it receives an empty dict in each step. The numbers that it stores
    there become columns of the test log.
    If `law` is an object, each episode uses a deep copy, so that state such as an integral is reset.
    Top-level variables are not copied, and persist between episodes.
    """

    kind = "controller"
    is_stateful = True
    force_n = Plant().force_n

    def __init__(self, law: ControlLaw) -> None:
        try:
            signature = inspect.signature(law)
            log_parameter = signature.parameters.get("log")
            self._has_force_parameter = "force" in signature.parameters
            self._has_log_parameter = log_parameter is not None and log_parameter.default is log_parameter.empty
            self._reset_arguments()
            signature.bind(0.0, 0.0, 0.0, 0.0, **self._keyword_arguments)
        except TypeError, ValueError:
            hint = "use a function that starts: def control(x, x_dot, theta, theta_dot):"
            hint = describe_unbound_parameters(law, _LAW_ARGUMENTS, ("force", "log")) + hint
            raise_invalid_value("Controller(...)", get_callable_name(law) if callable(law) else law, hint)
        self.law = self._episode_law = law
        self.source = get_source(law)

    def _reset_arguments(self) -> None:
        self.logged_values: list[dict[str, float]] = []  # one entry per step of the current episode
        self._keyword_arguments: dict[str, Any] = {"force": 0.0} if self._has_force_parameter else {}
        if self._has_log_parameter:
            self._keyword_arguments["log"] = {}

    def bind_plant(self, plant: Plant) -> Controller:
        """Return a copy that rounds to the force levels of `plant`."""
        controller = copy.copy(self)
        controller.force_levels = plant.force_levels
        controller.force_n = plant.force_n
        return controller

    def reset(self) -> None:
        """Start an episode with a new deep copy of `law`. Raise LabError if it cannot be copied."""
        self._reset_arguments()
        try:
            self._episode_law = copy.deepcopy(self.law)
        except TypeError as error:
            raise LabError(
                f"Each episode needs its own copy of {get_callable_name(self.law)}, but Python {error}. "
                "Keep that in a top-level variable, and not in the controller.",
                code="controller_not_copyable",
                parameter="law",
            ) from None

    def act(self, observation: Observation) -> int:
        """Return the action nearest to the law's force. Raise LabError if the law raises or is not finite."""
        try:
            force = self._episode_law(*observation, **self._keyword_arguments)
        except Exception as error:
            problem = f"raised {error!r}\n  at {find_user_line(error)}"
            hint = get_user_code_hint(error, _FINITE_HINT)
            raise self._build_error(observation, problem, hint, code="controller_exception") from None
        if self._has_log_parameter:
            self._record_logged_values(observation)
        if is_one_element_array(force):
            force = np.asarray(force).item()
        try:
            if math.isfinite(force):
                action = find_nearest_action(self.force_n, self.force_levels, float(force))
                if self._has_force_parameter:
                    self._keyword_arguments["force"] = compute_action_force(self.force_n, self.force_levels, action)
                return action
        except TypeError:
            pass
        raise self._build_error(observation, f"returned {force!r}", _FINITE_HINT, code="invalid_force")

    def _record_logged_values(self, observation: Observation) -> None:
        """Move the entries of the `log` argument to `logged_values`. Raise LabError for an invalid name or value."""
        entries = self._keyword_arguments["log"]
        values = {}
        for name, value in entries.items():
            if not _is_valid_column_name(name):
                hint = (
                    "Use lower-case letters, digits and _, and no name that the lab reads as one of its own columns. "
                    'For example: log["theta_estimate"] = ...'
                )
                raise self._build_error(observation, f"logged the name {name!r}", hint, code="invalid_log_name")
            number = value.item() if is_one_element_array(value) else value
            if not isinstance(number, (float, numbers.Real, np.bool)):
                problem = f"logged {value!r} as {name}"
                raise self._build_error(observation, problem, "Log one number per name.", code="invalid_log_value")
            values[name] = float(number)
        self.logged_values.append(values)
        entries.clear()

    def compute_values(self, observations: np.ndarray) -> np.ndarray:
        """Return a one-hot row per observation: the first action of an episode that starts there."""
        controller = copy.copy(self)
        values = np.zeros((len(observations), self.force_levels))
        for row, observation in enumerate(observations.tolist()):
            controller.reset()
            values[row, controller.act(observation)] = 1
        return values

    def _build_error(self, observation: Observation, problem: str, hint: str, *, code: str) -> LabError:
        arguments = ", ".join(f"{name}={value:.6g}" for name, value in zip(_LAW_ARGUMENTS, observation, strict=True))
        return LabError(
            f"The controller {get_callable_name(self.law)} {problem}\n  for {arguments}\n{hint}",
            code=code,
            parameter="law",
        )
