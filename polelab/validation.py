"""Validators for user-supplied values, and the size limits. Each error names the parameter and its value."""

import copy
import dataclasses
import difflib
import math
import numbers
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, Self

from polelab.errors import LabError

type Validator = Callable[[str, Any], Any]  # (parameter name, value) -> normalized value


@dataclasses.dataclass(frozen=True)
class Between:
    """A range that replaces a number in a Disturbance. A value is sampled from it for each episode."""

    low: float
    high: float

    def __repr__(self) -> str:
        return f"Between({self.low!r}, {self.high!r})"


def get_bounds(value: Any) -> tuple[Any, Any]:
    """Return (low, high) of a Between, or (value, value) for a number."""
    return (value.low, value.high) if isinstance(value, Between) else (value, value)


def raise_invalid_value(name: str, value: object, hint: str) -> NoReturn:
    """Raise LabError with the message `name = value: hint`. A long value is truncated."""
    value_text = repr(value)
    if len(value_text) > 80:
        value_text = value_text[:77] + "..."
    raise LabError(f"{name} = {value_text}: {hint}", code="invalid_value", parameter=name, value=value)


def _require_real(name: str, value: Any) -> Any:
    """Return `value` if it is a real number. Otherwise raise LabError."""
    if isinstance(value, str):
        raise_invalid_value(name, value, "this is text. Write the number without quotes.")
    if isinstance(value, Between):
        raise_invalid_value(name, value, "only a Disturbance takes a range, as in length_scale=Between(0.5, 2).")
    if isinstance(value, tuple):
        raise_invalid_value(name, value, "a comma makes several values. Write 100_000 or 0.5, with no comma.")
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise_invalid_value(name, value, "it must be a number.")
    return value


def make_float_validator(low: float, high: float = math.inf, *, exclude_low: bool = False) -> Validator:
    """Return a validator for a finite number from `low` to `high`. If `exclude_low` is True, `low` is excluded."""
    expected = f"above {low:g}" if exclude_low else f"of at least {low:g}"
    if high < math.inf:
        expected += f" and at most {high:g}"

    def validate(name: str, value: Any) -> float:
        if not low <= _require_real(name, value) <= min(high, 1e300) or (exclude_low and value == low):
            raise_invalid_value(name, value, f"use a number {expected}.")
        return float(value)

    return validate


def make_int_validator(low: int, high: int) -> Validator:
    """Return a validator for an integer from `low` to `high`. It accepts integral floats, such as 1e5 and 64.0."""

    def validate(name: str, value: Any) -> int:
        if not low <= _require_real(name, value) <= high or value != int(value):
            raise_invalid_value(name, value, f"use an integer from {low:,} to {high:,}.")
        return int(value)

    return validate


def make_optional_validator(validator: Validator) -> Validator:
    """Return a validator that accepts None, and passes other values to `validator`."""
    return lambda name, value: None if value is None else validator(name, value)


def make_range_validator(validator: Validator) -> Validator:
    """Return a validator for a number or a Between. `validator` checks each bound."""

    def validate_range(name: str, value: Any) -> object:
        if isinstance(value, tuple | list) and len(value) == 2:
            raise_invalid_value(name, value, "write one number, or for a range, Between(low, high).")
        low, high = (validator(name, bound) for bound in get_bounds(value))
        if low > high:
            raise_invalid_value(name, value, "write the lower end first.")
        return low if low == high else Between(low, high)

    return validate_range


def validate_bool(name: str, value: object) -> bool:
    """Return `value` as a bool. Raise LabError unless it equals True or False."""
    if value not in (True, False):
        raise_invalid_value(name, value, "use True or False, without quotes.")
    return bool(value)


def make_choice_validator(*choices: str) -> Validator:
    """Return a validator that accepts only the strings in `choices`."""

    def validate(name: str, value: object) -> str:
        if value not in choices:
            raise_invalid_value(name, value, f"use {' or '.join(map(repr, choices))}.")
        return str(value)

    return validate


def make_type_validator(*types: type) -> Validator:
    """Return a validator that accepts only instances of `types`."""

    def validate(name: str, value: object) -> object:
        if not isinstance(value, types):
            raise_invalid_value(
                name, value, f"use {' or '.join(f'{expected_type.__name__}(...)' for expected_type in types)}."
            )
        return value

    return validate


def validate_names(names: Iterable[str], valid_names: Iterable[str], owner: str) -> None:
    """Raise LabError for a name that is not in `valid_names`, and suggest the closest match.

    `owner` is the subject of the message, such as "Plant(...)".
    """
    valid_names = list(valid_names)
    for name in names:
        if name not in valid_names:
            prefix_matches = [candidate for candidate in valid_names if candidate.startswith(f"{name}_")]
            matches = prefix_matches or difflib.get_close_matches(str(name).lower(), valid_names, 1)
            hint = f"Did you mean {matches[0]!r}?" if matches else f"Use one of: {', '.join(valid_names)}."
            raise LabError(f"{owner} has no {name!r}. {hint}", code="unknown_name", parameter=name)


def make_field(default: Any, validator: Validator) -> Any:
    """Return a field for a ValidatedConfig dataclass."""
    metadata = {"validator": validator, "default": default}
    return dataclasses.field(default_factory=lambda: default, metadata=metadata)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ValidatedConfig:
    """Base class of dataclasses that validate their keywords and normalize their values on construction."""

    def __new__(cls, *values: object, **keywords: object) -> Any:
        names = [field.name for field in dataclasses.fields(cls)]
        if values:
            raise LabError(
                f"{cls.__name__}(...) needs each value named, as in {names[0]}=...", code="positional_argument"
            )
        validate_names(keywords, names, f"{cls.__name__}(...)")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            normalized = field.metadata["validator"](field.name, getattr(self, field.name))
            object.__setattr__(self, field.name, normalized)

    def copy_unvalidated(self, **changes: object) -> Self:
        """Return a copy with `changes` applied. They are recorded values, not user input, so are not validated."""
        instance = copy.copy(self)
        vars(instance).update(changes)
        return instance

    @classmethod
    def get_defaults(cls) -> dict[str, Any]:
        """Return the default of each field, by name."""
        return {field.name: field.metadata["default"] for field in dataclasses.fields(cls)}

    def get_non_defaults(self) -> dict[str, Any]:
        """Return the fields that differ from their defaults, by name."""
        defaults = self.get_defaults()
        return {key: value for key, value in vars(self).items() if value != defaults[key]}

    def __str__(self) -> str:
        """Return the constructor call as source text, with only the non-default values."""
        arguments = [f"{key}={value!r}" for key, value in self.get_non_defaults().items()]
        return f"{type(self).__name__}({', '.join(arguments)})"


MAX_STEPS = 1_000_000_000
MAX_BUFFER_SIZE = 50_000_000  # transitions, of 52 bytes each
MAX_BATCH_SIZE = 16_384
MAX_LAYERS = 16
MAX_WIDTH = 4_096
MAX_WEIGHTS = 5_000_000
MAX_TABLE_CELLS = 2_000_000


def validate_net_arch(name: str, value: object) -> list[int]:
    """Return the hidden layer sizes as a list. Raise LabError if the network exceeds the size limits."""
    if not isinstance(value, list | tuple):
        raise_invalid_value(name, value, "use a list of layer sizes, such as [64] or [64, 64].")
    if len(value) > MAX_LAYERS:
        raise_invalid_value(name, value, f"use at most {MAX_LAYERS} layers.")
    sizes = [make_int_validator(1, MAX_WIDTH)(f"a layer of {name}", size) for size in value]
    weight_count = sum(inputs * outputs for inputs, outputs in zip(sizes, sizes[1:], strict=False))
    if weight_count > MAX_WEIGHTS:
        raise_invalid_value(name, value, f"that is {weight_count:,} weights. Use at most {MAX_WEIGHTS:,}.")
    return sizes
