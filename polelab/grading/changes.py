"""Describe how a submitted run differs from the instructor's run and test."""

from polelab.evaluation.plan import TestPlan
from polelab.plant.parameters import Disturbance, Plant
from polelab.runs.edits import find_closest_handout, join_edits, list_differences, list_edits
from polelab.runs.reader import SavedRun
from polelab.runs.settings import Json, flatten_dict, to_jsonable

MAX_SUMMARY_EDITS_LENGTH = 60

_LIMITS = ("plant.x_limit_m", "plant.theta_limit_deg")  # a lower value is harder
_MAGNITUDE_PREFIXES = (  # a higher absolute value is harder
    "test.episodes",
    "test.steps",
    "test.starts.",
    *(f"test.disturbance.{name}" for name in ("push_n", "push_for_s", "noise_", "delay_steps", "dead_zone_n", "bias_")),
)


def _flatten_conditions(plant: Plant, test_plan: TestPlan, test_overrides: Json | None = None) -> Json:
    """Return the fields of `plant` and `test_plan` by dotted name."""
    test_json = to_jsonable(test_plan) | {"reference": str(test_plan.reference)} | (test_overrides or {})
    return dict(flatten_dict({"plant": to_jsonable(plant), "test": test_json}))


def _flatten_run_conditions(run: SavedRun) -> Json:
    """Return the conditions in which `run` was tested. Fields that an older format lacks have their defaults."""
    return _flatten_conditions(*run.conditions, run.settings.get("varying_in_test"))


def _is_at_least_as_hard(name: str, value: object, expected: object) -> bool:
    """Return True if `value` certainly makes the condition `name` no easier than `expected` does."""
    if name == "test.starts.kind":
        return value == "Starts"  # random starts, instead of a fixed one
    if not isinstance(value, int | float) or not isinstance(expected, int | float):
        return False
    if name in _LIMITS:
        return value <= expected
    return name.startswith(_MAGNITUDE_PREFIXES) and abs(value) >= abs(expected)


def list_easier_conditions(run: SavedRun, plant: Plant, test_plan: TestPlan) -> list[str]:
    """Return each condition of the run's own test that may be easier than in `test_plan` on `plant`.

    A difference with no clear direction, such as another mass, is included.
    """
    values = _flatten_run_conditions(run)
    expected_values = _flatten_conditions(plant, test_plan)
    ignored_names = {"test.model"}
    if test_plan.reference is None:
        ignored_names.add("test.reference")
    if test_plan.disturbance.push_n == Disturbance().push_n:
        ignored_names |= {"test.disturbance.push_at_s", "test.disturbance.push_for_s"}
    conditions = []
    for name, expected in expected_values.items():
        field_name = name.rpartition(".")[2]
        value = values.get(f"test.{field_name}", values.get(name))  # the first key is from `varying_in_test`
        if value != expected and name not in ignored_names and not _is_at_least_as_hard(name, value, expected):
            conditions.append(f"{name}={value} (not {expected})")
    return conditions


def _list_condition_changes(run: SavedRun, reference: SavedRun) -> list[str]:
    """Return each difference of the plant, the test, the env and the model of `run` from `reference`."""
    reference_values = _flatten_run_conditions(reference)
    changes = []
    for name, value in _flatten_run_conditions(run).items():
        if name not in reference_values:
            changes.append(f"{name}={value}")
        elif value != reference_values[name]:
            changes.append(f"{name}={value} (not {reference_values[name]})")
    for subject in ("env", "model"):  # these include edits to the libraries, which no script shows
        modifications = run.settings.get(f"{subject}_changes") or []
        if modifications != (reference.settings.get(f"{subject}_changes") or []):
            changes.append(f"{subject} has {', '.join(map(str, modifications)) or 'no changes'}")
    return changes


def _list_source_changes(run: SavedRun, reference: SavedRun) -> list[str]:
    """Return the edits from the sources of `reference` to those of `run`.

    If `run` came from another handed-out script, return that script's name and the edits to it.
    """
    if not run.script or not reference.script:
        return ["the scripts cannot be compared: one was not saved"]
    handout_name = find_closest_handout(run.script.splitlines())
    if handout_name != find_closest_handout(reference.script.splitlines()):
        origin = [f"from {handout_name}"] if handout_name else []
        return origin + (list_edits(run.edits_diff) if run.edits_diff else [run.describe_edits()])
    changes = list_differences(reference.script, run.script)
    for name, source in run.modules.items():
        changes += [f"{name}: {edit}" for edit in list_differences(reference.modules.get(name, ""), source)]
    return changes


def describe_changes(run: SavedRun, reference: SavedRun) -> str:
    """Return the "changed" cell: every difference of `run` from `reference`, with the plant and the test first."""
    return "; ".join(_list_condition_changes(run, reference) + _list_source_changes(run, reference)) or "nothing"


def summarize_changes(run: SavedRun, reference: SavedRun) -> str:
    """Return `describe_changes` for the terminal. Only the edits to the code are shortened, and the rest counted."""
    changes = _list_condition_changes(run, reference)
    if edits := _list_source_changes(run, reference):
        changes.append(join_edits(edits, MAX_SUMMARY_EDITS_LENGTH))
    return "; ".join(changes) or "nothing"
