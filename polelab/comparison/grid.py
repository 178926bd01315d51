"""Expand the COMPARE grid into variants: one edited script for each combination of its values."""

import functools
import importlib.util
import io
import itertools
import math
import tokenize
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from polelab.bootstrap.script_checks import check_caret_powers
from polelab.comparison import script_editor
from polelab.comparison.function_names import FUNCTION_PARAMETERS, resolve_function_name
from polelab.comparison.script_ast import ScriptAst
from polelab.comparison.script_validation import validate_grid_usage, validate_run_creation
from polelab.comparison.serializer import SourceExpression, SourceSerializer
from polelab.errors import LabError
from polelab.redaction import redact_paths
from polelab.runs.writer import ScriptSource, read_script
from polelab.validation import ValidatedConfig, raise_invalid_value

MAX_RUNS = 100_000
_SEED_PLACEHOLDER = "__seed_placeholder__"


class Variant(NamedTuple):
    """One combination of the grid's values. Tables call it a "setting"."""

    label: str
    values: dict[str, object]  # by grid key, as a number or string for tables
    edits: dict[str, str]  # the new source text of each edited name
    lines: list[str]  # the added statements, then each changed line with its number in the original script
    path: Path  # of the original script
    script: ScriptSource  # the edited source, as it is shown and saved: see `build_worker_script`

    def apply_seed(self, seed: int) -> ScriptSource:
        """Return the script with SEED set to `seed`. A script without SEED is returned unchanged."""
        template = _build_seed_template(self.script)
        return self.script._replace(text=template.replace(_SEED_PLACEHOLDER.encode(), str(seed).encode()))


class _Override(NamedTuple):
    """A new value for one name in the script."""

    key: str
    value: object
    grid_path: tuple[Any, ...]  # the subscripts that lead to `value` in the grid


class _AxisPoint(NamedTuple):
    """One of the values of a grid key."""

    table_value: float | str
    overrides: list[_Override]


def expand_grid(script: Path, lab_root: Path, grid: Any, seed_count: int, caller: FrameType) -> list[Variant]:
    """Return a Variant for each combination of the values in `grid`.

    Each script is read once, so a later edit of the file changes no variant.

    Args:
        script: The script to edit, unless the grid has the key "script".
        lab_root: The directory that the values of "script" are relative to.
        grid: Maps each name to a list of values, or to named groups of overrides.
        seed_count: The seeds per variant, for the MAX_RUNS limit.
        caller: The frame that called compare(). The source of a lambda is read from there.

    Raises:
        LabError: If `grid` is malformed or too large, or an edit cannot be applied.
    """
    _validate_grid(grid, seed_count)
    axes = [_build_axis(key, values) for key, values in grid.items()]
    varied_keys = [key for key, axis in zip(grid, axes, strict=True) if len(axis) > 1] or list(grid)
    builders: dict[Path, _VariantBuilder] = {}
    variants = []
    for points in itertools.product(*axes):
        table_values = {str(key): point.table_value for key, point in zip(grid, points, strict=True)}
        label = _format_label(grid, table_values, varied_keys)
        overrides = [override for point in points for override in point.overrides]
        script_names = [str(override.value) for override in overrides if override.key == "script"]
        path = (lab_root / script_names[-1]).resolve() if script_names else script
        overrides = [override for override in overrides if override.key != "script"]
        try:
            if path not in builders:
                builders[path] = _VariantBuilder(path, lab_root, caller)
            variants.append(builders[path].build_variant(label, table_values, overrides))
        except LabError as error:
            raise LabError(
                f"In COMPARE, with {_format_label(grid, table_values, list(grid))}:\n{error}",
                code=error.code,
                parameter=error.parameter,
                value=error.value,
                line=error.line,
            ) from None
    return variants


def parse_script(script: ScriptSource) -> ScriptAst:
    """Decode and parse `script`."""
    return ScriptAst(script.name, importlib.util.decode_source(script.text))


def _encode_script(edited: ScriptAst, original: ScriptSource) -> ScriptSource:
    """Return `edited` in the encoding of `original`."""
    encoding, _ = tokenize.detect_encoding(io.BytesIO(original.text).readline)
    return original._replace(text=edited.code.decode().encode(encoding, "backslashreplace"))


def build_worker_script(script: ScriptSource) -> ScriptSource:
    """Return `script` as a worker executes it: with its compare() calls disabled, which is not a user's edit."""
    return _encode_script(script_editor.disable_compare_calls(parse_script(script)), script)


@functools.lru_cache(maxsize=1_000)
def _build_seed_template(script: ScriptSource) -> bytes:
    """Return the source of `script` with a placeholder as the value of SEED."""
    script_ast = parse_script(script)
    if "seed" not in map(str.lower, script_ast.variables):
        return script.text
    edited = script_editor.apply_edit(script_ast, "SEED", SourceExpression(_SEED_PLACEHOLDER))
    return _encode_script(edited, script).text


def _validate_grid(grid: Any, seed_count: int) -> None:
    if not isinstance(grid, Mapping) or not grid:
        raise_invalid_value("COMPARE", grid, 'use a dict, such as {"learning_rate": [1e-4, 1e-3]}.')
    for key, values in grid.items():
        is_collection = isinstance(values, list | tuple | range | Mapping) or np.ndim(values) > 0
        if not is_collection or not len(values):
            raise_invalid_value(f"COMPARE[{key!r}]", values, "give the values to try as a list: [a, b].")
    run_count = math.prod(map(len, grid.values())) * seed_count
    if run_count > MAX_RUNS:
        raise LabError(
            f"COMPARE needs {run_count:,} runs, and the limit is {MAX_RUNS:,}. "
            "Use fewer values, or lower COMPARE_SEEDS.",
            code="too_many_runs",
            parameter="COMPARE",
            value=grid,
        )


def _build_axis(key: Any, values: Any) -> list[_AxisPoint]:
    """Return a point for each of the `values` of the grid key `key`."""
    if isinstance(values, Mapping):  # named groups: {"no replay": dict(buffer_size=1, ...)}
        return [_build_group_point(key, name, group) for name, group in values.items()]
    values = values.tolist() if isinstance(values, np.ndarray) else list(values)
    table_values = list(map(_to_table_value, values))
    counts = Counter(table_values)
    points = []
    for index, (value, table_value) in enumerate(zip(values, table_values, strict=True)):
        if counts[table_value] > 1:
            if not callable(value):
                raise_invalid_value(f"COMPARE[{key!r}]", values, f"{table_value} is listed twice. Remove one.")
            table_value = f"{table_value} {index + 1}"  # different functions can share a name, as lambdas do
        points.append(_AxisPoint(table_value, [_Override(str(key), value, (key, index))]))
    return points


def _build_group_point(key: Any, group_name: Any, group: Any) -> _AxisPoint:
    if not isinstance(group, Mapping):
        raise_invalid_value(f"COMPARE[{key!r}][{group_name!r}]", group, "use dict(keyword=value, ...).")
    overrides = [_Override(str(name), value, (key, group_name, name)) for name, value in group.items()]
    return _AxisPoint(str(group_name), overrides)


def _to_table_value(value: Any) -> float | str:
    """Return `value` as a number, or as a string without memory addresses and private paths."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, int | float):
        return value
    if isinstance(value, ValidatedConfig) or (" at 0x" not in str(value) and not isinstance(value, type)):
        return redact_paths(str(value))
    return getattr(value, "__name__", type(value).__name__)


def _format_label(grid: Mapping[Any, Any], table_values: Mapping[str, object], keys: Sequence[Any]) -> str:
    """Return a label of `keys`, such as "gamma=0.9, no replay". A named group appears without its grid key."""
    parts = []
    for key in keys:
        table_value = table_values[str(key)]
        parts.append(str(table_value) if isinstance(grid[key], Mapping) else f"{key}={table_value}")
    return ", ".join(parts)


class _VariantBuilder:
    """Builds variants from a snapshot of one script, taken when the comparison starts."""

    def __init__(self, path: Path, lab_root: Path, caller: FrameType) -> None:
        if not path.is_file():
            raise LabError(
                f"There is no script {path}. Give its path relative to the lab's directory.",
                code="script_not_found",
                parameter="script",
                value=path,
            )
        self.path = path
        self.original = read_script(path, lab_root)
        self.import_directories = [path.parent, lab_root]
        original_ast = parse_script(self.original)
        check_caret_powers(self.original.name, self.original.text)
        validate_run_creation(original_ast, self.import_directories)
        validate_grid_usage(original_ast)
        self.script_ast = script_editor.clear_grid(original_ast)
        is_caller_script = Path(caller.f_code.co_filename).resolve() == path
        self.serializer = SourceSerializer(self.script_ast, caller, is_caller_script)

    def build_variant(self, label: str, table_values: Mapping[str, object], overrides: Sequence[_Override]) -> Variant:
        """Apply `overrides` to the script, and return the result as a Variant."""
        spans = self._find_spans(overrides)
        # Variables and wider spans go first, so that "half_length_m" is applied inside a new "plant".
        ordered_spans = sorted(spans, key=lambda span: (not span.is_variable, span.start - span.end))
        expressions = {spans[span].key: self._build_expression(span, spans[span]) for span in ordered_spans}
        edited = self._apply_edits(expressions)
        return Variant(
            label=label,
            values=dict(table_values),
            edits={key: expression.text for key, expression in expressions.items()},
            lines=self._list_changed_lines(edited, expressions),
            path=self.path,
            script=_encode_script(edited, self.original),
        )

    def _build_expression(self, span: script_editor.EditSpan, override: _Override) -> SourceExpression:
        key, value, grid_path = override
        if isinstance(value, str):
            if reference := resolve_function_name(self.script_ast, key, span, value, self.import_directories):
                return reference
        return self.serializer.serialize_value(value, grid_path)

    def _apply_edits(self, expressions: Mapping[str, SourceExpression]) -> ScriptAst:
        edited = self.script_ast
        for key, expression in expressions.items():
            edited = script_editor.apply_edit(edited, key, expression)
        return edited

    def _find_spans(self, overrides: Sequence[_Override]) -> dict[script_editor.EditSpan, _Override]:
        """Return `overrides` by the span that each replaces. Reject seeds, and two overrides of one span."""
        spans: dict[script_editor.EditSpan, _Override] = {}
        for key, value, _ in overrides:
            if key.lower().rpartition(".")[2] == "seed":
                raise LabError(
                    f"{key!r} cannot be a key: the comparison varies the seed. Set the count with COMPARE_SEEDS.",
                    code="seed_in_grid",
                    parameter=key,
                    value=value,
                )
        for override in overrides:
            if isinstance(override.value, str | int | float) and override.key.lower() not in FUNCTION_PARAMETERS:
                script_editor.validate_variable_key(self.script_ast, override.key, override.value)
            span = script_editor.find_edit_span(self.script_ast, override.key)
            if span in spans:
                raise LabError(
                    f"{spans[span].key!r} and {override.key!r} vary the same value. Keep one of them.",
                    code="duplicate_key",
                    parameter=override.key,
                    value=override.value,
                )
            spans[span] = override
        return spans

    def _list_changed_lines(self, edited: ScriptAst, expressions: Mapping[str, SourceExpression]) -> list[str]:
        """Return `Variant.lines` for `edited`, the result of applying `expressions`."""
        statements = [statement for expression in expressions.values() for statement in expression.prerequisites]
        if statements:  # they can shift the line numbers, so compare a version without them
            edited = self._apply_edits({key: SourceExpression(value.text) for key, value in expressions.items()})
        lines = [f"added: {statement.splitlines()[0]}" for statement in dict.fromkeys(statements)]
        line_pairs = itertools.zip_longest(self.script_ast.lines_without_comments, edited.lines_without_comments)
        for number, (original_line, line) in enumerate(line_pairs, 1):
            is_padding = line in ("", ",")  # the remainder of a replaced multi-line value
            if line != original_line and not is_padding:
                lines.append(f"line {number}: {line}")
        return lines
