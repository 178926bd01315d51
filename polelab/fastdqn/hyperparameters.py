"""DQN's keyword arguments: lenient normalization for FastDQN, and strict validation for the lab's scripts."""

import contextlib
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import TrainFreq
from stable_baselines3.dqn.dqn import DQN
from stable_baselines3.dqn.policies import DQNPolicy
from torch import nn

from polelab.errors import LabError
from polelab.plant.reward import get_callable_name
from polelab.validation import (
    MAX_BATCH_SIZE,
    MAX_BUFFER_SIZE,
    MAX_STEPS,
    Validator,
    make_choice_validator,
    make_float_validator,
    make_int_validator,
    raise_invalid_value,
    validate_bool,
    validate_names,
    validate_net_arch,
)

DQN_KEYWORDS = [*list(inspect.signature(DQN.__init__).parameters)[1:], "loss", "double"]
POLICY_KEYWORDS = list(inspect.signature(DQNPolicy.__init__).parameters)[4:]


def _validate_learning_rate(name: str, value: object) -> object:
    if callable(value):
        make_float_validator(0)(f"{name}(1.0)", value(1.0))
        return value
    if isinstance(value, int) and value < 0:
        raise_invalid_value(name, value, "it must be above 0. In Python ^ is not a power: write 1e-3.")
    return make_float_validator(0, exclude_low=True)(name, value)


def _validate_train_freq(name: str, value: object) -> object:
    if isinstance(value, TrainFreq):
        return value
    if isinstance(value, tuple | list) and len(value) == 2 and isinstance(value[1], str):
        frequency = make_int_validator(1, MAX_STEPS)(name, value[0])
        unit = make_choice_validator("step", "episode")(name, value[1])
        return frequency, unit
    return make_int_validator(1, MAX_STEPS)(name, value)


def _validate_max_grad_norm(name: str, value: object) -> object:
    return value if value == math.inf else make_float_validator(0, exclude_low=True)(name, value)


def _validate_policy(name: str, value: object) -> object:
    is_network_class = isinstance(value, type) and issubclass(value, nn.Module) and not issubclass(value, BasePolicy)
    if is_network_class or isinstance(value, nn.Module):
        hint = (
            'this is a torch network, but DQN needs an SB3 policy. Write policy="MlpPolicy", and set the layers '
            "with policy_kwargs=dict(net_arch=[64, 64], activation_fn=nn.ReLU)."
        )
        raise_invalid_value(name, get_callable_name(value), hint)
    return value


def _validate_policy_kwargs(name: str, value: object) -> object:
    if value is None:
        return None
    if not isinstance(value, Mapping):
        raise_invalid_value(name, value, "use dict(net_arch=[64, 64], activation_fn=nn.ReLU).")
    normalized = dict(value)
    if normalized.get("net_arch") is not None:
        normalized["net_arch"] = validate_net_arch("net_arch", normalized["net_arch"])
    activation = normalized.get("activation_fn", nn.ReLU)
    if isinstance(activation, nn.Module):
        hint = f"leave out the brackets: nn.{type(activation).__name__}."
        raise_invalid_value("activation_fn", activation, hint)
    if not callable(activation) or inspect.isbuiltin(activation) or not _is_module_factory(activation):
        raise_invalid_value("activation_fn", activation, "use a class such as nn.ReLU, without quotes.")
    return normalized


def _is_module_factory(activation: Callable[[], object]) -> bool:
    """Return whether calling `activation` without arguments returns an nn.Module."""
    try:
        return isinstance(activation(), nn.Module)
    except TypeError:
        return False


_validate_fraction = make_float_validator(0, 1)
VALIDATORS: frozendict[str, Validator] = frozendict(
    {
        "policy": _validate_policy,
        "learning_rate": _validate_learning_rate,
        "buffer_size": make_int_validator(1, MAX_BUFFER_SIZE),
        "learning_starts": make_int_validator(0, MAX_STEPS),
        "batch_size": make_int_validator(1, MAX_BATCH_SIZE),
        "tau": make_float_validator(0, 1, exclude_low=True),
        "gamma": _validate_fraction,
        "train_freq": _validate_train_freq,
        "gradient_steps": make_int_validator(-1, 1_000_000),
        "n_steps": make_int_validator(1, 1_000),
        "target_update_interval": make_int_validator(1, MAX_STEPS),
        "exploration_fraction": make_float_validator(0, 1_000),
        "exploration_initial_eps": _validate_fraction,
        "exploration_final_eps": _validate_fraction,
        "max_grad_norm": _validate_max_grad_norm,
        "stats_window_size": make_int_validator(1, 1_000_000),
        "policy_kwargs": _validate_policy_kwargs,
        "verbose": lambda name, value: value if isinstance(value, bool) else make_int_validator(0, 2)(name, value),
        "seed": lambda name, value: value if value is None else make_int_validator(0, 2**32 - 1)(name, value),
        "double": validate_bool,
        "loss": make_choice_validator("huber", "squared"),
    }
)


def validate_dqn_keywords(keywords: Mapping[str, Any], fast: bool) -> dict[str, Any]:
    """Return `keywords` with normalized values: 1e5 becomes 100000, and a tuple of layer sizes becomes a list.

    Unless `fast`, remove `loss` and `double`, which SB3's DQN lacks. Raise LabError for an unknown name or an
    invalid value.
    """
    for name in set(keywords) & set(POLICY_KEYWORDS):
        raise_invalid_value(name, keywords[name], "this belongs inside policy_kwargs.")
    validate_names(keywords, DQN_KEYWORDS, "DQN")
    normalized = {
        name: VALIDATORS[name](name, value) if name in VALIDATORS else value for name, value in keywords.items()
    }
    if normalized.get("policy", "MlpPolicy") in ("MlpPolicy", DQNPolicy):
        validate_names(normalized.get("policy_kwargs") or {}, POLICY_KEYWORDS, "policy_kwargs")
    if not fast and normalized.pop("loss", "huber") != "huber":
        raise_invalid_value("loss", "squared", "SB3's DQN has only the Huber loss. Set FAST = True.")
    if not fast and normalized.pop("double", False):
        raise_invalid_value("double", True, "SB3's DQN has no Double DQN. Set FAST = True.")
    return normalized


def validate_learning_starts(learning_starts: int, total_steps: int) -> None:
    """Raise LabError if training would end before the first update.

    START_FROM sets `learning_starts` to 0, which is valid with any `total_steps`.
    """
    if learning_starts and not total_steps:
        raise_invalid_value("TOTAL_STEPS", 0, "train for some steps, or name a run to test in START_FROM.")
    if learning_starts >= total_steps > 0:
        hint = f"it must be below TOTAL_STEPS = {total_steps:,}, or nothing is learned."
        raise_invalid_value("learning_starts", learning_starts, hint)


def normalize_dqn_keywords(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Normalize the valid values like `validate_dqn_keywords`, and pass the others unchanged for SB3 to check."""
    validate_names(keywords, DQN_KEYWORDS, "DQN")
    normalized = dict(keywords)
    for name in normalized.keys() & VALIDATORS.keys():
        with contextlib.suppress(LabError):
            if not callable(normalized[name]):
                normalized[name] = VALIDATORS[name](name, normalized[name])
    return normalized
