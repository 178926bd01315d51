"""Build a report's table of the facts that ran, from settings.json."""

from polelab.plant.parameters import Disturbance
from polelab.runs.settings import Json, flatten_dict

# The page shows these keys in its own words, or they only serve the commands.
_NON_TABLE_KEYS = frozenset(
    """format name method script modules arguments versions compare comparison fast start_from steps_before
    parent_digest parent_env reward_source reward_is_plus_one controller_source env_changes env_modifications
    model_changes changed_in_training varying varying_in_test needs_user_code is_model_loadable
    unchanged_weights_cause steps_unlogged""".split()
)
_TRAINING_KEYS = frozenset(("seed", "total_steps", "n_envs", "episode_steps", "starts", "disturbance"))


def _extract_facts(settings: Json) -> Json:
    """Return the values of `settings` by dotted name, except those that are unknown or had no effect."""
    omitted_keys = _NON_TABLE_KEYS if settings.get("total_steps") else _NON_TABLE_KEYS | _TRAINING_KEYS
    inactive_disturbance = Disturbance.get_defaults()
    facts = {}
    for name, value in flatten_dict({key: value for key, value in settings.items() if key not in omitted_keys}):
        parts = name.split(".")
        is_inactive = "disturbance" in parts and value == inactive_disturbance.get(parts[-1])
        # The page describes the values that the env set in a separate sentence.
        is_set_by_env = set(parts) & set(settings.get("varying_in_test" if parts[0] == "test" else "varying") or ())
        if value not in (None, "") and not is_inactive and not is_set_by_env:
            facts[name] = value
    return facts


def _list_variant_settings(settings: Json) -> list[Json]:
    """Return the settings of each variant's tested run. Only a comparison of format 4 or later has them."""
    return [settings | variant["metadata"] for variant in settings.get("compare", {}).get("variants", [])]


def find_shared_settings(settings: Json) -> Json:
    """Return the entries of `settings`, the content of settings.json, that hold for every variant of a comparison."""
    variant_settings = _list_variant_settings(settings)
    return {key: value for key, value in settings.items() if all(other[key] == value for other in variant_settings)}


def _get_varied_names(settings: Json) -> set[str]:
    """Return the settings that differ in a comparison before format 4. Before format 3, those are the edited names."""
    comparison = settings.get("compare", {}) if settings["format"] < 4 else {}
    edited_names = (name for edits in comparison.get("changes", {}).values() for name in edits)
    return set(comparison.get("differing", edited_names))


def build_settings_rows(settings: Json) -> list[tuple[str, str]]:
    """Return (name, value) for each fact in `settings`. For a comparison, return those that all variants share."""
    variant_facts = list(map(_extract_facts, _list_variant_settings(settings)))
    varied_names = _get_varied_names(settings)
    rows = []
    for name, value in _extract_facts(settings).items():
        if any(facts.get(name) != value for facts in variant_facts):
            continue
        if name == "seed" and "compare" in settings:  # the page gives the range of seeds
            continue
        parts = name.split(".")
        if name in varied_names or (varied_names & set(parts) and parts[0] != "test"):
            value_text = "varied"
        elif "disturbance" in parts and isinstance(value, list):
            value_text = "between {} and {}".format(*value)
        else:
            value_text = str(value)
        rows.append((name.removeprefix("agent.").removeprefix("policy_kwargs."), value_text))
    return rows
