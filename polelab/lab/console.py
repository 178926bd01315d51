"""Format a run's settings, test conditions and progress for the terminal."""

import sys
import textwrap
from pathlib import Path
from typing import Any

from polelab.agents.policy import get_method
from polelab.bootstrap.cures import need
from polelab.display.tables import escape_control_characters
from polelab.evaluation.plan import TestPlan
from polelab.plant.parameters import (
    Disturbance,
    ParameterDifferences,
    Plant,
    StartAt,
    Starts,
    describe_parameter_differences,
)
from polelab.plant.reward import get_callable_name, get_reward_settings
from polelab.runs.metadata import RunMetadata, Schedule
from polelab.runs.settings import Json, to_jsonable
from polelab.sb3.modifications import describe_modifications

ENGINE_NAMES = frozendict(
    compiled="the compiled engine",
    hybrid="the hybrid engine",
    stock="SB3's own loop",
    python="plain Python",
    torch="your own torch loop",
)
_FIELD_WIDTH = 100
_FIELD_LINE_BREAK = "\n" + 12 * " "  # continues below the text of a field
_PRINTED_HYPERPARAMETERS = ("learning_rate", "gamma", "batch_size", "buffer_size")


def _describe_schedule(schedule: Schedule) -> str:
    updates = "updates after whole episodes" if schedule.updates is None else f"{schedule.updates:,} updates"
    epsilon = f"stays at {schedule.last_epsilon:.3g}"
    if schedule.first_epsilon != schedule.last_epsilon:
        epsilon = (
            f"goes from {schedule.first_epsilon:.3g} to {schedule.last_epsilon:.3g} "
            f"by step {schedule.last_epsilon_from_step:,}"
        )
    return f"{updates}, {schedule.target_copies:,} target copies; epsilon {epsilon}"


def _describe_network(network: Json) -> str:
    """Describe the layers from `network`, the recorded `policy_kwargs`. Omit what is unknown."""
    if network.get("layers") is not None:
        layer_types = dict.fromkeys(layer.partition("(")[0] for layer in network["layers"])
        return f"a custom network ({', '.join(layer_types)})"
    layers = " ".join(str(network[key]) for key in ("net_arch", "activation_fn") if network.get(key) is not None)
    extractor = network.get("features_extractor_class")
    return f"{extractor}, then {layers}" if extractor else layers


def describe_run(metadata: RunMetadata, edits: str = "") -> str:
    """Return the text printed at the start of a run: its method, the summary `edits`, and the facts that ran."""
    settings = metadata.settings
    hyperparameters = {name: value for name, value in to_jsonable(settings.agent).items() if value is not None}
    title = f"{get_method(settings.method).title} on CartPole"
    edit_lines = textwrap.wrap(escape_control_characters(edits), _FIELD_WIDTH, break_on_hyphens=False)
    fields = {"edits": _FIELD_LINE_BREAK.join(edit_lines)}
    if "policy_kwargs" in hyperparameters:
        network = hyperparameters["policy_kwargs"]
        values = [f"{name} {hyperparameters[name]}" for name in _PRINTED_HYPERPARAMETERS if name in hyperparameters]
        fields["agent"] = ", ".join(filter(None, [_describe_network(network), *values]))
    elif hyperparameters:
        fields["agent"] = ", ".join(f"{name} {value}" for name, value in hyperparameters.items())
    fields["memory"] = f"the last {metadata.memory_steps} steps" if metadata.memory_steps else ""
    fields["model has"] = ", ".join(metadata.model_changes)
    fields["schedule"] = _describe_schedule(metadata.schedule) if metadata.schedule else ""
    fields["env has"] = describe_modifications(metadata.env_modifications)
    if metadata.engine:
        title += f": seed {settings.seed}"
        if settings.total_steps is not None:
            title += f", {settings.total_steps:,} steps"
        if metadata.n_envs > 1:
            title += f" in {metadata.n_envs} envs"
        if metadata.steps_before:
            title += f", after {metadata.steps_before:,} earlier {'steps' if settings.total_steps is None else 'ones'}"
        if settings.start_from:
            fields["weights"] = f"from {settings.start_from}"
    # A modified env may change the conditions, so they are known only after training.
    conditions = "" if metadata.env_modifications else describe_conditions(metadata)
    return "\n".join(filter(None, [title, _format_fields(fields), conditions]))


def describe_conditions(metadata: RunMetadata) -> str:
    """Describe the plant and, for a trained model, the reward, starts and disturbance of training."""
    settings = metadata.settings
    fields = {"plant": "the standard one" if settings.plant == Plant() else str(settings.plant)}
    if metadata.varying.keys() & vars(settings.plant):
        fields["plant"] += ", but for what the env varied"
    if metadata.engine and settings.total_steps != 0:
        reward_settings = to_jsonable(get_reward_settings(settings.reward))
        arguments = ", ".join(f"{name}={value}" for name, value in reward_settings.items())
        conditions = _list_active_conditions(settings.starts, settings.disturbance, metadata.varying)
        fields["training"] = ", ".join([f"{get_callable_name(settings.reward)}({arguments})", *conditions])
    return _format_fields(fields)


def _format_fields(fields: dict[str, str]) -> str:
    """Return one aligned line for each non-empty field."""
    return "\n".join(f"  {label:<9} {text}" for label, text in fields.items() if text)


def _list_active_conditions(
    starts: Starts | StartAt, disturbance: Disturbance, varying: ParameterDifferences
) -> list[str]:
    """Describe the conditions that took effect. The env's `varying` parameters override the configured ones."""
    disturbance = disturbance.reset_fields(varying)
    conditions = []
    if "starts" not in varying:
        conditions.append("standard starts" if starts == Starts() else str(starts))
    if disturbance != Disturbance():
        conditions.append(str(disturbance))
    if varying:
        conditions.append(f"and from the env {describe_parameter_differences(varying)}")
    return conditions


def describe_test_conditions(test_plan: TestPlan) -> str:
    """Describe the starts and the disturbance of `test_plan`."""
    return ", ".join(_list_active_conditions(test_plan.starts, test_plan.disturbance, {}))


def describe_episodes(test_plan: TestPlan, noun: str = "episode") -> str:
    """Return text such as "5 episodes of up to 500 steps"."""
    return f"{format_count(test_plan.episodes, noun)} of up to {test_plan.steps:,} steps"


def describe_test(metadata: RunMetadata, model_name: str, has_pushed_episode: bool) -> str:
    """Return the heading of the test results.

    Args:
        metadata: The run's metadata, merged with the test conditions.
        model_name: The tested model, "final" or "best".
        has_pushed_episode: Whether any episode lasted until the configured push.
    """
    test_plan = metadata.settings.test
    disturbance = test_plan.disturbance
    note = ""
    if disturbance.push_n and not has_pushed_episode:
        disturbance = disturbance.reset_fields(["push_n", "push_at_s", "push_for_s"])
        note = "\nEvery episode ended before the push was due."
    parts = [
        describe_episodes(test_plan),
        *_list_active_conditions(test_plan.starts, disturbance, metadata.varying_in_test),
    ]
    if test_plan.target_x_m:
        parts.append(f"target x = {test_plan.target_x_m:g} m")
    if test_plan.reference:
        parts.append(str(test_plan.reference))
    title = f"Test of the {model_name} model" if metadata.engine else "Test"
    return f"{title}: {', '.join(parts)}{note}"


def format_count(count: int, noun: str) -> str:
    """Return `count` and `noun`, in the plural unless `count` is 1."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def create_progress_bar(bar_format: str, total: int, **options: object) -> Any:
    """Return a tqdm bar on stdout. It refreshes rarely if stdout is not a terminal."""
    options.update(file=sys.stdout, ascii=True, mininterval=0.2 if sys.stdout.isatty() else 10.0)
    return need("tqdm", "A progress bar").tqdm(bar_format=bar_format, total=total, **options)


def format_duration(seconds: float) -> str:
    """Return `seconds` rounded to s, min or h."""
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6_000 else f"{seconds / 3600:.1f} h"


def format_hand_in_hint(directory: Path) -> str:
    """Return one line that says how to include a run or comparison directory in a hand-in."""
    return f"  To put it into hand_in.md, write this line there: ![]({directory.parent.name}/{directory.name})"
