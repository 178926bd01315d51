"""Describe a comparison's variants: their edits for the terminal, and the content of settings.json."""

import json
from collections.abc import Sequence

from polelab.comparison.grid import Variant
from polelab.redaction import redact_paths
from polelab.runs.edits import compute_script_diff
from polelab.runs.settings import Json

MAX_LISTED_VARIANTS = 30
_VARIANTS_MAX_BYTES = 4_000_000  # before indentation; SavedRun reads a settings.json of at most 10 MB


def format_edits(variants: Sequence[Variant]) -> list[str]:
    """Return the lines that list each variant's edits. Above MAX_LISTED_VARIANTS, each distinct edit appears once."""
    heading = "Each run is the script up to its first test, with these edits:"
    has_several_scripts = len({variant.path for variant in variants}) > 1
    lines = []
    for number, variant in enumerate(variants, 1):
        prefix = f"{variant.script.name}, " if has_several_scripts else ""
        edited_lines = [prefix + line for line in variant.lines]
        if len(variants) > MAX_LISTED_VARIANTS:
            lines += [f"  {line}" for line in edited_lines]
        else:
            lines.append(f"  #{number} {variant.label}")
            lines += [f"      {line}" for line in edited_lines or [f"{prefix}no edit"]]
    return [heading, *(dict.fromkeys(lines) if len(variants) > MAX_LISTED_VARIANTS else lines)]


def get_common_name(variant_metadata: Sequence[Json]) -> str:
    """Return the name that all variants share, or "" if their names differ."""
    names = {metadata["name"] for metadata in variant_metadata}
    return names.pop() if len(names) == 1 else ""


def build_comparison_json(
    variants: Sequence[Variant], variant_metadata: Sequence[Json], seeds: range, arguments: list[str]
) -> Json:
    """Return the content of settings.json: the first variant's metadata, and each variant under `compare`."""
    content = dict(variant_metadata[0], name=get_common_name(variant_metadata), arguments=arguments)
    max_bytes = _VARIANTS_MAX_BYTES // len(variants)
    varied = {key: list(dict.fromkeys(variant.values[key] for variant in variants)) for key in variants[0].values}
    comparison = {
        "varied": varied,
        "first_seed": seeds[0],
        "last_seed": seeds[-1],
        "changes": {variant.label: _redact_edits(variant) for variant in variants},
        "variants": [
            _shrink_entry(_build_entry(variant, metadata, seeds[0]), content, max_bytes)
            for variant, metadata in zip(variants, variant_metadata, strict=True)
        ],
    }
    return dict(content, compare=comparison)


def _redact_edits(variant: Variant) -> dict[str, str]:
    """Return `variant.edits` without absolute paths, because settings.json is embedded in the report."""
    return {key: redact_paths(code) for key, code in variant.edits.items()}


def _build_entry(variant: Variant, metadata: Json, seed: int) -> Json:
    """Return the entry of `variant` in `compare.variants`."""
    return {
        "label": variant.label,
        "script": variant.script.name,
        "diff": redact_paths(compute_script_diff(variant.script.name, variant.apply_seed(seed).text)),
        "edited_lines": list(map(redact_paths, variant.lines)),
        "metadata": metadata,
    }


def _shrink_entry(entry: Json, top_level_metadata: Json, max_bytes: int) -> Json:
    """Return `entry`, reduced if its JSON exceeds `max_bytes`.

    First `metadata` loses the keys that equal those of `top_level_metadata`, and then `diff` is truncated.
    """
    if len(json.dumps(entry)) <= max_bytes:
        return entry
    metadata = {key: value for key, value in entry["metadata"].items() if value != top_level_metadata.get(key)}
    entry = dict(entry, metadata=metadata)
    diff_lines = entry["diff"].splitlines(keepends=True)
    excess_bytes = len(json.dumps(entry)) - max_bytes
    if excess_bytes <= 0 or not diff_lines:
        return entry
    while diff_lines and excess_bytes > 0:
        excess_bytes -= len(json.dumps(diff_lines.pop()).strip('"'))
    return dict(entry, diff="".join(diff_lines) + "[truncated, because the comparison has many settings]\n")
