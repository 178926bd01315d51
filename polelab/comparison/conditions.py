"""Find the conditions in which a comparison's variants differ. Only variants with equal conditions are ranked."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from polelab.runs.settings import Json, flatten_dict

SCORE_DEFINING_FIELDS = ("time_step_s", "x_limit_m", "theta_limit_deg")  # of Plant; they count as part of the test

type Conditions = frozendict[str, str]  # the text of each value, by a dotted name such as "test.steps"


def find_differing_conditions(variant_metadata: Sequence[Json], scripts: Sequence[Hashable]) -> list[Conditions]:
    """Return, for each variant, its values of the test and plant parameters that are not the same in all variants.

    `scripts` identifies each variant's script. A grid key may vary the plant on purpose, so a
    plant parameter counts as the set of values that it has in all variants of one script.
    """
    plants = list(map(_get_plant_values, variant_metadata))
    values_by_script: dict[Hashable, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for script, plant in zip(scripts, plants, strict=True):
        for name, value in plant.items():
            values_by_script[script][name].add(value)

    all_conditions = []
    for script, plant, metadata in zip(scripts, plants, variant_metadata, strict=True):
        conditions = _get_test_values(metadata)
        for name, values in values_by_script[script].items():
            conditions[f"plant.{name}"] = plant[name] if name in SCORE_DEFINING_FIELDS else " or ".join(sorted(values))
        all_conditions.append(conditions)

    names = dict.fromkeys(name for conditions in all_conditions for name in conditions)
    differing_names = [name for name in names if len({conditions.get(name) for conditions in all_conditions}) > 1]
    return [
        frozendict({name: conditions.get(name, "not set") for name in differing_names}) for conditions in all_conditions
    ]


def _get_plant_values(metadata: Json) -> dict[str, str]:
    """Return the parameters of the plant that acted in the test."""
    env_values = _get_env_values(metadata)
    return {name: env_values.get(name, _format_value(value)) for name, value in metadata["plant"].items()}


def _get_test_values(metadata: Json) -> dict[str, str]:
    """Return the fields of the test plan, except `model`, which selects the weights and not the task."""
    values = {name: _format_value(value) for name, value in flatten_dict(metadata["test"], "test.")}
    del values["test.model"]
    for name, value in _get_env_values(metadata).items():
        if name not in metadata["plant"]:
            values[f"test.disturbance.{name}"] = value
    return values


def _get_env_values(metadata: Json) -> dict[str, str]:
    """Return the parameters that the env set in the test. An observed range depends on the seed, so it is omitted."""
    return {
        name: "varied by the env" if isinstance(value, list) else _format_value(value)
        for name, value in metadata["varying_in_test"].items()
    }


def _format_value(value: object) -> str:
    if isinstance(value, list):
        return f"({', '.join(map(_format_value, value))})"
    return f"{value:.12g}" if isinstance(value, float) else str(value)
