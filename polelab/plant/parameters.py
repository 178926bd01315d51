"""User-facing parameters of the plant, the initial states and the disturbances. Each name ends with its unit."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from polelab import validation
from polelab.errors import LabError
from polelab.plant.physics import (
    STANDARD_SPREAD,
    DisturbanceIndex,
    SimulationConfig,
    apply_disturbance,
    compute_action_force,
)
from polelab.validation import (
    Between,
    ValidatedConfig,
    get_bounds,
    make_field,
    make_float_validator,
    make_int_validator,
    make_range_validator,
)

MAX_DELAY_STEPS = 50
MAX_FORCE_LEVELS = 101

_validate_positive = make_float_validator(0, 1e4, exclude_low=True)
_validate_magnitude = make_float_validator(0, 1e4)
_validate_signed = make_float_validator(-1e4, 1e4)
_validate_scale = make_range_validator(make_float_validator(1e-3, 1e3))
type NumberOrRange = float | Between


@dataclass(frozen=True, kw_only=True)
class Plant(ValidatedConfig):
    """The physical parameters of the cart and the pole. The defaults are Gymnasium's."""

    cart_mass_kg: float = make_field(1.0, _validate_positive)
    pole_mass_kg: float = make_field(0.1, _validate_positive)
    half_length_m: float = make_field(0.5, _validate_positive)
    force_n: float = make_field(10.0, _validate_positive)
    gravity_m_s2: float = make_field(9.8, _validate_magnitude)
    time_step_s: float = make_field(0.02, make_float_validator(1e-5, 1))
    x_limit_m: float = make_field(2.4, _validate_positive)
    theta_limit_deg: float | None = make_field(
        12.0, validation.make_optional_validator(make_float_validator(0, 180, exclude_low=True))
    )
    integrator: str = make_field("euler", validation.make_choice_validator("euler", "semi-implicit"))
    force_levels: int = make_field(2, make_int_validator(2, MAX_FORCE_LEVELS))

    @property
    def swings_freely(self) -> bool:
        """True if the pole has no angle limit, as in a swing-up task."""
        return self.theta_limit_deg is None

    @property
    def theta_limit_rad(self) -> float:
        """The angle at which an episode terminates. Infinite if the pole has no angle limit."""
        return math.inf if self.swings_freely else math.radians(self.theta_range_deg)

    @property
    def theta_range_deg(self) -> float:
        """The maximum angle within an episode: the limit, or 180 if the pole has no angle limit."""
        return 180.0 if self.theta_limit_deg is None else self.theta_limit_deg

    @property
    def forces(self) -> np.ndarray:
        """Each action's force, in N."""
        return np.array(
            [compute_action_force(self.force_n, self.force_levels, action) for action in range(self.force_levels)]
        )


@dataclass(frozen=True, kw_only=True)
class Starts(ValidatedConfig):
    """Random initial states: Gymnasium's sample, plus a uniform sample from [-value, value] for each field."""

    x_m: float = make_field(0.0, _validate_magnitude)
    x_dot_m_s: float = make_field(0.0, _validate_magnitude)
    theta_deg: float = make_field(0.0, _validate_magnitude)
    theta_dot_deg_s: float = make_field(0.0, _validate_magnitude)


@dataclass(frozen=True, kw_only=True)
class StartAt(ValidatedConfig):
    """A fixed initial state for every episode."""

    x_m: float = make_field(0.0, _validate_signed)
    x_dot_m_s: float = make_field(0.0, _validate_signed)
    theta_deg: float = make_field(0.0, _validate_signed)
    theta_dot_deg_s: float = make_field(0.0, _validate_signed)


@dataclass(frozen=True, kw_only=True)
class Disturbance(ValidatedConfig):
    """The differences between real hardware and the nominal plant. The sensor noise is Gaussian.

    Any field can be Between(low, high), which is sampled again for each episode.
    """

    push_n: NumberOrRange = make_field(0.0, make_range_validator(_validate_signed))  # positive is to the right
    push_at_s: NumberOrRange = make_field(2.0, make_range_validator(_validate_magnitude))
    push_for_s: NumberOrRange = make_field(0.1, make_range_validator(_validate_positive))
    noise_x_m: NumberOrRange = make_field(0.0, make_range_validator(_validate_magnitude))  # standard deviations
    noise_x_dot_m_s: NumberOrRange = make_field(0.0, make_range_validator(_validate_magnitude))
    noise_theta_deg: NumberOrRange = make_field(0.0, make_range_validator(_validate_magnitude))
    noise_theta_dot_deg_s: NumberOrRange = make_field(0.0, make_range_validator(_validate_magnitude))
    delay_steps: NumberOrRange = make_field(0, make_range_validator(make_int_validator(0, MAX_DELAY_STEPS)))
    friction_n_s_m: NumberOrRange = make_field(0.0, make_range_validator(_validate_magnitude))  # viscous, on the cart
    dead_zone_n: NumberOrRange = make_field(0.0, make_range_validator(_validate_magnitude))  # subtracted from |force|
    bias_theta_deg: NumberOrRange = make_field(0.0, make_range_validator(make_float_validator(-180, 180)))
    length_scale: NumberOrRange = make_field(1.0, _validate_scale)  # the actual value divided by the plant's
    pole_mass_scale: NumberOrRange = make_field(1.0, _validate_scale)
    cart_mass_scale: NumberOrRange = make_field(1.0, _validate_scale)
    force_scale: NumberOrRange = make_field(1.0, _validate_scale)

    def reset_fields(self, names: Collection[str]) -> Disturbance:
        """Return a copy with the fields in `names` set to their defaults."""
        return self.copy_unvalidated(
            **{name: default for name, default in self.get_defaults().items() if name in names}
        )

    @property
    def has_fixed_push_time(self) -> bool:
        """True if there is a push, and its start time and duration are the same in every episode."""
        times = self.push_at_s, self.push_for_s
        return bool(self.push_n) and not any(isinstance(time, Between) for time in times)


def build_simulation_config(
    plant: Plant, starts: Starts | StartAt, disturbance: Disturbance, max_steps: int
) -> SimulationConfig:
    """Combine the settings into a SimulationConfig, in SI units and integer steps.

    Until an episode samples its disturbance, each range is set to its bound of larger magnitude.

    Raises:
        LabError: An initial state can be outside the plant's limits, or a push is shorter than one time step.
    """
    zero_state = (0.0, 0.0, 0.0, 0.0)
    start = starts.x_m, starts.x_dot_m_s, math.radians(starts.theta_deg), math.radians(starts.theta_dot_deg_s)
    is_fixed_start = isinstance(starts, StartAt)
    spread = 0.0 if is_fixed_start else STANDARD_SPREAD
    limit_deg = math.inf if plant.swings_freely else plant.theta_range_deg
    max_start_m = abs(start[0]) + spread
    max_start_deg = math.degrees(abs(start[2]) + spread)
    if max_start_m >= plant.x_limit_m or max_start_deg >= limit_deg - 1e-9:
        raise LabError(
            f"{starts} can start at {max_start_m:.3g} m and {max_start_deg:.3g} degrees, but an episode "
            f"ends at x_limit_m = {plant.x_limit_m:g} or theta_limit_deg = "
            f"{limit_deg:g}. Narrow the start, or widen the limit.",
            code="start_outside_limits",
            parameter="starts",
            value=starts,
        )
    min_push_s = get_bounds(disturbance.push_for_s)[0]
    if disturbance.push_n and not round(min_push_s / plant.time_step_s):
        raise LabError(
            f"push_for_s = {min_push_s:g} is under one time step, so the push would never act. "
            f"Use at least {plant.time_step_s:g}.",
            code="push_too_short",
            parameter="push_for_s",
            value=min_push_s,
        )
    bounds = [get_bounds(getattr(disturbance, name)) for name in DisturbanceIndex._fields]
    lows = tuple(float(low) for low, _ in bounds)
    highs = tuple(float(high) for _, high in bounds)
    config = SimulationConfig(
        cart_mass=plant.cart_mass_kg,
        pole_mass=plant.pole_mass_kg,
        half_length=plant.half_length_m,
        force=float(plant.force_n),
        force_levels=plant.force_levels,
        gravity=plant.gravity_m_s2,
        time_step=plant.time_step_s,
        x_limit=plant.x_limit_m,
        theta_limit=plant.theta_limit_rad,
        semi_implicit=plant.integrator != "euler",
        start_center=start if is_fixed_start else zero_state,
        start_spread=spread,
        start_extra=zero_state if is_fixed_start else start,
        max_steps=max_steps,
        target_x=0.0,
        lows=lows,
        highs=highs,
    )
    return apply_disturbance(config, [max(pair, key=abs) for pair in zip(lows, highs, strict=True)])


type ParameterDifferences = dict[str, Any]  # maps a parameter's name to its value, or to [minimum, maximum]
_DIRECT_WRITE_DESCRIPTIONS = frozendict(starts="its own starts", state="changes of the state between steps")


class ParameterRanges:
    """The parameter values that were in effect in one env. Wrappers and callbacks can change them at any step.

    Attributes:
        ranges: The minimum and the maximum of each numeric parameter.
        direct_writes: Contains "starts" if user code set an initial state, and "state" if it set a later state.
    """

    def __init__(self) -> None:
        self.ranges: dict[str, tuple[float, float]] = {}
        self.direct_writes: set[str] = set()

    def record_values(self, values: Mapping[str, Any]) -> None:
        """Extend `ranges` to include `values`. Non-numeric values are ignored."""
        for name, value in values.items():
            if isinstance(value, int | float | Between) or hasattr(value, "dtype"):
                low, high = get_bounds(value)
                previous_low, previous_high = self.ranges.get(name, (low, high))
                self.ranges[name] = min(low, previous_low), max(high, previous_high)


def find_parameter_differences(
    ranges_per_env: Iterable[ParameterRanges], expected: Mapping[str, Any]
) -> ParameterDifferences:
    """Return the parameters whose range over all envs differs from `expected`, and any direct writes of the state."""
    merged = ParameterRanges()
    differences: ParameterDifferences = {}
    for env_ranges in ranges_per_env:
        merged.record_values({name: Between(*bounds) for name, bounds in env_ranges.ranges.items()})
        differences.update(dict.fromkeys(sorted(env_ranges.direct_writes), "set by the env"))
    for name, (low, high) in merged.ranges.items():
        if (low, high) != get_bounds(expected[name]):
            differences[name] = low if low == high else [low, high]
    return differences


def describe_parameter_differences(differences: ParameterDifferences) -> str:
    """Return `differences` as comma-separated text, such as "force_n = 5, push_n between 1 and 3"."""
    return ", ".join(_describe_difference(name, value) for name, value in differences.items())


def _describe_difference(name: str, value: Any) -> str:
    if isinstance(value, list):
        return f"{name} between {value[0]:.3g} and {value[1]:.3g}"
    return _DIRECT_WRITE_DESCRIPTIONS.get(name) or f"{name} = {value:.3g}"
