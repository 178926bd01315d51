"""StepReference and SineReference: a moving setpoint for the cart. The agent observes x minus the reference."""

from dataclasses import dataclass

from polelab.plant.physics import SimulationConfig
from polelab.validation import ValidatedConfig, make_field, make_float_validator, raise_invalid_value

_validate_positive = make_float_validator(0, 1e4, exclude_low=True)


@dataclass(frozen=True, kw_only=True)
class StepReference(ValidatedConfig):
    """A reference that is 0 before `at_s`, and `x_m` from the time step nearest to `at_s`."""

    x_m: float = make_field(1.0, make_float_validator(-1e4, 1e4))
    at_s: float = make_field(2.0, make_float_validator(0, 1e4))

    def __post_init__(self) -> None:
        super().__post_init__()
        if abs(self.x_m) < 1e-6:
            raise_invalid_value("x_m", self.x_m, "a step needs a size of at least 1e-06. For none, use reference=None.")

    def __str__(self) -> str:
        return repr(self)

    @property
    def description(self) -> str:
        return f"a step to {self.x_m:g} m at {self.at_s:g} s"

    def apply_to(self, config: SimulationConfig) -> SimulationConfig:
        """Return `config` with this reference. Raise LabError if `x_m` is outside the track."""
        _validate_within_track("x_m", self.x_m, config)
        return config._replace(reference_amplitude=self.x_m, reference_from=round(self.at_s / config.time_step))


@dataclass(frozen=True, kw_only=True)
class SineReference(ValidatedConfig):
    """The reference `amplitude_m * sin(2 pi frequency_hz t)`."""

    amplitude_m: float = make_field(0.3, _validate_positive)
    frequency_hz: float = make_field(0.2, _validate_positive)

    def __str__(self) -> str:
        return repr(self)

    @property
    def description(self) -> str:
        return f"a sine of {self.amplitude_m:g} m at {self.frequency_hz:g} Hz"

    def apply_to(self, config: SimulationConfig) -> SimulationConfig:
        """Return `config` with this reference. Raise LabError if it is outside the track or would be aliased."""
        _validate_within_track("amplitude_m", self.amplitude_m, config)
        nyquist_hz = 0.5 / config.time_step
        if self.frequency_hz >= nyquist_hz:
            hint = f"keep below the Nyquist frequency, {nyquist_hz:g} Hz for time_step_s = {config.time_step:g}."
            raise_invalid_value("frequency_hz", self.frequency_hz, hint)
        return config._replace(reference_amplitude=self.amplitude_m, reference_frequency=self.frequency_hz)


type Reference = StepReference | SineReference


def _validate_within_track(name: str, value_m: float, config: SimulationConfig) -> None:
    if abs(value_m) >= config.x_limit:
        raise_invalid_value(name, value_m, f"keep the reference within x_limit_m = {config.x_limit:g}.")
