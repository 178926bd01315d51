"""TestPlan: the conditions under which a policy is tested."""

from dataclasses import dataclass

from polelab.evaluation.step_response import import_control
from polelab.plant.parameters import Disturbance, Plant, StartAt, Starts, build_simulation_config
from polelab.plant.physics import SimulationConfig
from polelab.plant.reference import Reference, SineReference, StepReference
from polelab.validation import (
    ValidatedConfig,
    make_choice_validator,
    make_field,
    make_float_validator,
    make_int_validator,
    make_optional_validator,
    make_type_validator,
    raise_invalid_value,
)

MAX_TEST_STEPS = 10_000_000  # over all the episodes of one test
MAX_TEST_EPISODES = 10_000
HOLD_STEPS = 30_000  # length of the long episodes of `stress` and `watch`: ten minutes


@dataclass(frozen=True, kw_only=True)
class TestPlan(ValidatedConfig):
    """The greedy episodes that give a run its score.

    Attributes:
        episodes: The number of episodes.
        steps: The step limit of each episode.
        starts: The distribution of initial states, or one initial state.
        disturbance: The push, noise, delay and other deviations from the nominal plant.
        model: "final" tests the last weights, and "best" the best checkpoint.
        target_x_m: The cart position from which the metrics measure x.
        reference: A moving setpoint for the cart. The agent observes x minus it, and the metrics measure x from it.
    """

    __test__ = False  # pytest must not collect this class

    episodes: int = make_field(5, make_int_validator(1, MAX_TEST_EPISODES))
    steps: int = make_field(500, make_int_validator(1, MAX_TEST_STEPS))
    starts: Starts | StartAt = make_field(Starts(), make_type_validator(Starts, StartAt))
    disturbance: Disturbance = make_field(Disturbance(), make_type_validator(Disturbance))
    model: str = make_field("final", make_choice_validator("final", "best"))
    target_x_m: float = make_field(0.0, make_float_validator(-1e4, 1e4))
    reference: Reference | None = make_field(
        None, make_optional_validator(make_type_validator(StepReference, SineReference))
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.episodes * self.steps > MAX_TEST_STEPS:
            hint = f"a test may have {MAX_TEST_STEPS:,} steps in all. Lower one of the two."
            raise_invalid_value("episodes x steps", self.episodes * self.steps, hint)
        if self.reference and self.target_x_m:
            hint = f"reference={self.reference} already sets the cart's position. Use target_x_m=0 or reference=None."
            raise_invalid_value("target_x_m", self.target_x_m, hint)

    def build_config(self, plant: Plant) -> SimulationConfig:
        """Return the config of this test on `plant`. Raise LabError if the target or the reference does not fit."""
        if abs(self.target_x_m) >= plant.x_limit_m:
            raise_invalid_value("target_x_m", self.target_x_m, f"keep within x_limit_m = {plant.x_limit_m:g}.")
        config = build_simulation_config(plant, self.starts, self.disturbance, self.steps)
        if self.reference:
            config = self.reference.apply_to(config)
        return config._replace(target_x=self.target_x_m)

    def validate_reference(self, plant: Plant) -> None:
        """Raise LabError if the test cannot measure the response to `reference` on `plant`.

        `build_config` does not check this, because the evaluations during training use a copy with fewer steps.
        """
        config = self.build_config(plant)
        if config.reference_step is None:
            return
        if config.reference_from >= self.steps:
            hint = f"the test ends at {self.steps * plant.time_step_s:g} s. Lower at_s, or raise steps."
            raise_invalid_value("reference", self.reference, hint)
        import_control()

    def select_model[T](self, final: T, best: T | None) -> T:
        """Return `final` or `best`, as `self.model` specifies. `best` is None for a method that does not train."""
        return best if self.model == "best" and best is not None else final
