"""Find the span of a script that a key of COMPARE refers to, and replace it. See docs/comparisons.md.

Edits preserve line numbers, so that error messages refer to the lines of the original script.
"""

import ast
import builtins
import difflib
import inspect
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, NoReturn

lazy import stable_baselines3

import polelab
from polelab.comparison.script_ast import ScriptAst, get_callee_name, get_keywords, get_parameter_defaults
from polelab.comparison.serializer import SourceExpression
from polelab.errors import LabError
lazy from polelab.fastdqn.hyperparameters import DQN_KEYWORDS


class EditSpan(NamedTuple):
    """The byte range of a script that an edit replaces with `prefix`, the new value and `suffix`."""

    start: int
    end: int
    prefix: str = ""
    suffix: str = ""
    function_name: str = ""  # set for a `def`: the references to the function are replaced, and not this range
    is_variable: bool = False


class _Replacement(NamedTuple):
    start: int
    end: int
    text: str


type _Candidates = Iterator[tuple[str, EditSpan]]  # editable names, each with its span


def apply_edit(script: ScriptAst, key: str, value: SourceExpression) -> ScriptAst:
    """Return `script` with `value` as the value of `key`. Raises the errors of find_edit_span()."""
    span = find_edit_span(script, key)
    if span.function_name:
        replacements = _build_reference_replacements(script, span.function_name, value.text)
    else:
        replacements = [_Replacement(span.start, span.end, f"{span.prefix}{value.text}{span.suffix}")]
    if value.prerequisites and replacements:
        replacements.append(_build_import_insertion(script, min(replacements).start, value.prerequisites))
    return _apply_replacements(script, replacements)


def clear_grid(script: ScriptAst) -> ScriptAst:
    """Return `script` with COMPARE = {}, as in the handed-out scripts."""
    grids = filter(None, map(script.assigned_values.get, script.variables.get("COMPARE", [])))
    return _apply_replacements(script, [_Replacement(*script.get_span(grid), "{}") for grid in grids])


def disable_compare_calls(script: ScriptAst) -> ScriptAst:
    """Return `script` with False as each condition that guards a compare() call, unless `clear_grid` covers it."""
    replacements = []
    calls = script.find_calls("compare")
    for node in script.nodes:
        if isinstance(node, ast.If) and any(getattr(statement, "value", None) in calls for statement in node.body):
            if not re.search(r"\b(COMPARE|__name__)\b", script.get_source(node.test)):
                replacements.append(_Replacement(*script.get_span(node.test), "False"))
    return _apply_replacements(script, replacements)


def validate_variable_key(script: ScriptAst, key: str, value: str | float) -> None:
    """Raise LabError if `value` would replace an object, although `key` is also the name of an unrelated keyword.

    For example, "model": "best" matches both `model = DQN(...)` and `TestPlan(model=...)`.
    """
    names = [name for name in script.variables if name.lower() == key.lower()]
    bindings = [binding for name in ([key] if key in names else names) for binding in script.variables[name]]
    calls = [script.assigned_values.get(binding) for binding in bindings]
    if not calls or not all(
        isinstance(call, ast.Call) and get_callee_name(call) not in dir(builtins) for call in calls
    ):
        return
    reference_offsets = [script.get_span(node)[0] for name in names for node in script.find_references(name)]
    if not reference_offsets:  # find_edit_span() skips a variable that is never read
        return
    nodes = _find_non_grid_nodes(script)
    candidates = [*_find_explicit_keywords(script, nodes), *_find_omitted_keywords(script, nodes)]
    spans = [span for name, span in candidates if name == key]
    if not spans or any(span.start <= offset < span.end for span in spans for offset in reference_offsets):
        return
    offsets = [*(script.get_span(binding)[0] for binding in bindings), *(span.start for span in spans)]
    lines = ["  line {}: {}".format(*script.get_line(offset)) for offset in sorted(offsets)]
    heading = f"{key!r} is both a variable and a keyword in {script.name}, and {value!r} would replace the variable:"
    message = "\n".join([heading, *lines, _format_qualifier_hint(script, key, spans)])
    raise LabError(message, code="ambiguous_key", parameter=key, value=value)


def find_edit_span(script: ScriptAst, key: str) -> EditSpan:
    """Return the span that `key`, such as "gamma" or "TEST.steps", refers to. The first search that matches wins.

    Raises:
        LabError: If `key` is unknown or ambiguous, names a variable that is never read, or leads into a shared one.
    """
    qualifier, _, name = key.rpartition(".")
    if qualifier:  # the keywords of the call take precedence over those of nested calls
        nodes = _find_qualified_nodes(script, qualifier)
        if keyword := _find_forwarding_keyword(script, nodes, name):
            return find_edit_span(script, f"{qualifier}.{keyword}.{name}")
        searches = [_find_explicit_keywords(script, nodes[:1]), _find_omitted_keywords(script, nodes[:1])]
        variable_names = []
    else:
        nodes = _find_non_grid_nodes(script)
        searches = [_find_variables(script, name)]
        variable_names = list(script.variables)
    searches += [
        _find_explicit_keywords(script, nodes),
        _find_omitted_keywords(script, nodes),
        _find_nested_assignments(script, nodes),
    ]

    valid_names = list(variable_names)
    for search in searches:
        candidates = list(search)
        spans = [span for candidate_name, span in candidates if candidate_name == name]
        if len(spans) > 1:
            _raise_ambiguous_key(script, key, spans)
        if spans:
            return spans[0]
        valid_names += [candidate_name for candidate_name, _ in candidates]

    for variable_name in variable_names:
        if variable_name.lower() == name.lower():
            raise LabError(
                f"Nothing in {script.name} uses {variable_name}. Use it in the line that it should affect.",
                code="unused_variable",
                parameter=key,
            )
    _raise_unknown_key(script, key, valid_names)


def _raise_unknown_key(script: ScriptAst, key: str, valid_names: list[str]) -> NoReturn:
    name = key.rpartition(".")[2]
    suggestions = [valid_name for valid_name in valid_names if valid_name.startswith(f"{name}_")]
    suggestions = suggestions or difflib.get_close_matches(name, valid_names, 1)
    if suggestions:
        hint = f"Did you mean {key.removesuffix(name) + suggestions[0]!r}?"
    else:
        hint = "Use the name of a variable or a keyword, as it is written in the script."
    raise LabError(f"{script.name} has no {key!r}. {hint}", code="unknown_name", parameter=key)


def _raise_ambiguous_key(script: ScriptAst, key: str, spans: list[EditSpan]) -> NoReturn:
    lines = ["  line {}: {}".format(*script.get_line(span.start)) for span in sorted(spans)]
    if key == "SEED":
        hint = "A comparison sets the seed for each run. Keep only the line SEED = 0."
    else:
        hint = _format_qualifier_hint(script, key, spans)
    message = "\n".join([f"{key!r} occurs more than once in {script.name}:", *lines, hint])
    raise LabError(message, code="ambiguous_key", parameter=key)


def _format_qualifier_hint(script: ScriptAst, key: str, spans: list[EditSpan]) -> str:
    """Return the advice for an ambiguous `key`, with the qualified keys that select one of `spans`."""
    qualifiers = [] if "." in key else _find_enclosing_variables(script, spans)
    if not qualifiers:
        return "Move the value to vary to a new variable at the top, and compare that."
    qualified_keys = " or ".join(f'"{qualifier}.{key}"' for qualifier in qualifiers)
    return f"Write {qualified_keys}. Or move the value to a new variable at the top, and compare that."


def _find_enclosing_variables(script: ScriptAst, spans: list[EditSpan]) -> list[str]:
    """Return the variables that are assigned once, to an expression that contains one of `spans`."""
    names = []
    for name, bindings in script.variables.items():
        if len(bindings) == 1 and bindings[0] in script.assigned_values:
            start, end = script.get_span(script.assigned_values[bindings[0]])
            if any(start < span.start < end for span in spans):
                names.append(name)
    return names


def _find_variables(script: ScriptAst, key: str) -> _Candidates:
    """Yield the top-level bindings of `key` that the script reads. Ignore case, unless there is an exact match."""
    names = [name for name in script.variables if name.lower() == key.lower()]
    names = [name for name in names if key == "SEED" or any(script.find_references(name))]
    if key in names:
        names = [key]
    bindings = [binding for name in names for binding in script.variables[name]]
    for binding in bindings:
        if isinstance(binding, ast.FunctionDef):
            yield key, EditSpan(*script.get_span(binding), function_name=binding.name, is_variable=True)
        elif binding in script.assigned_values or len(bindings) > 1:
            value = script.assigned_values.get(binding, binding)
            yield key, EditSpan(*script.get_span(value), is_variable=True)
        else:
            line_number, line = script.get_line(script.get_span(binding)[0])
            raise LabError(
                f"{script.name}, line {line_number}: {line}\n"
                f"To compare {key!r}, set it in a simple assignment: {binding.id} = ...",
                code="unsupported_assignment",
                parameter=key,
                line=line_number,
            )


def _find_explicit_keywords(script: ScriptAst, nodes: Iterable[Any]) -> _Candidates:
    """Yield the keyword arguments, dict items and parameter defaults of `nodes`."""
    for node in nodes:
        for name, value in (get_keywords(node) | get_parameter_defaults(node)).items():
            yield name, EditSpan(*script.get_span(value))


def _find_nested_assignments(script: ScriptAst, nodes: Iterable[Any]) -> _Candidates:
    """Yield the assignments inside classes and functions, such as `GAIN = 2` or `self.gain = 2`."""
    for node in nodes:
        is_nested_target = node in script.assigned_values and node not in script.top_level_nodes
        if is_nested_target and isinstance(node, ast.Name | ast.Attribute):
            name = node.id if isinstance(node, ast.Name) else node.attr
            yield name, EditSpan(*script.get_span(script.assigned_values[node]))


def _find_omitted_keywords(script: ScriptAst, nodes: Iterable[Any]) -> _Candidates:
    """Yield the keywords that a call of a model class or a polelab class accepts but does not pass."""
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        keywords = get_keywords(call)
        for name in _get_parameter_names(call)[len(call.args) :]:
            if name not in keywords:
                yield name, _get_insertion_span(script, call, name)
        if not _is_model_call(call):
            continue
        policy_kwargs = script.resolve_variable(keywords.get("policy_kwargs"))
        for name in ("net_arch", "activation_fn"):
            if isinstance(policy_kwargs, ast.Call | ast.Dict) and name not in get_keywords(policy_kwargs):
                yield name, _get_insertion_span(script, policy_kwargs, name)
            elif policy_kwargs is None:
                span = _get_insertion_span(script, call, "policy_kwargs")
                yield name, span._replace(prefix=f"{span.prefix}dict({name}=", suffix=")")


def _is_model_call(call: ast.Call) -> bool:
    policy = get_keywords(call).get("policy") or next(iter(call.args), None)
    return getattr(policy, "value", "") == "MlpPolicy" or get_callee_name(call).endswith("DQN")


def _get_parameter_names(call: ast.Call) -> list[str]:
    """Return the parameters of the model class or polelab class that `call` instantiates, else []."""
    name = get_callee_name(call)
    if _is_model_call(call):
        if name in ("PPO", "A2C"):
            return list(inspect.signature(getattr(stable_baselines3, name)).parameters)
        return list(DQN_KEYWORDS)
    if name == "Settings" and not get_keywords(call).keys() & {"plant", "agent"}:
        return []  # such a Settings only names the run; its other fields are read from the model
    callee = getattr(polelab, name) if name in polelab.__all__ else None
    if not isinstance(callee, type) or name in ("LabError", "Between"):
        return []
    return list(inspect.signature(callee.__init__).parameters)[1:]  # type: ignore[misc]


def _get_insertion_span(script: ScriptAst, node: ast.Call | ast.Dict, name: str) -> EditSpan:
    """Return the empty span at which the keyword `name` can be added to `node`."""
    start, end = script.get_span(node)
    if isinstance(node, ast.Dict):
        return EditSpan(start + 1, start + 1, prefix=f'"{name}": ', suffix=", ")
    if node.keywords:
        end = script.get_span(node.keywords[-1])[1]
        return EditSpan(end, end, prefix=f", {name}=")
    needs_comma = node.args and b"," not in script.code[script.get_span(node.args[-1])[1] : end]
    return EditSpan(end - 1, end - 1, prefix=f", {name}=" if needs_comma else f"{name}=")


def _find_qualified_nodes(script: ScriptAst, qualifier: str) -> list[Any]:
    """Return the call or dict that `qualifier` (the "TEST" of "TEST.steps") refers to, then its descendants."""
    calls = [call for call in script.find_calls(qualifier) if isinstance(call.func, ast.Name)]
    if len(calls) == 1:  # as in "DQN.gamma"
        return list(ast.walk(calls[0]))
    imports = (node for node in script.nodes if isinstance(node, ast.alias))
    if any(qualifier in (node.name, node.asname) for node in imports):
        raise LabError(
            f"COMPARE edits only {script.name}, and not {qualifier}. Move that value into {script.name}.",
            code="key_in_imported_module",
            parameter=qualifier,
        )
    span = find_edit_span(script, qualifier)
    node = script.find_expression(span.start, span.end)
    value = script.resolve_variable(node)
    if isinstance(value, ast.Call | ast.Dict):
        if isinstance(node, ast.Name):
            _validate_single_reference(script, qualifier, node)
        return list(ast.walk(value))
    raise LabError(
        f"{script.name} has no {qualifier} = ...(...) to vary a keyword in. Write one.",
        code="invalid_qualifier",
        parameter=qualifier,
    )


def _find_forwarding_keyword(script: ScriptAst, nodes: list[Any], name: str) -> str:
    """Return the keyword of `nodes[0]` whose value is a variable that has the keyword `name`, or "".

    For example, "TEST.delay_steps" means "TEST.disturbance.delay_steps" after `TestPlan(disturbance=HARD)`.
    """
    call = nodes[0]
    own_names = _get_parameter_names(call) if isinstance(call, ast.Call) else []
    if name in own_names or name in dict(_find_explicit_keywords(script, nodes)):
        return ""
    keywords = []
    for keyword, node in get_keywords(call).items():
        values = [script.resolve_variable(node)] if isinstance(node, ast.Name) else []
        names = dict([*_find_explicit_keywords(script, values), *_find_omitted_keywords(script, values)])
        if name in names:
            keywords.append(keyword)
    return keywords[0] if len(keywords) == 1 else ""


def _validate_single_reference(script: ScriptAst, qualifier: str, reference: ast.Name) -> None:
    """Raise LabError if an edit inside the variable `reference` would affect more than `qualifier`."""
    printed_nodes = {node for call in script.find_calls("print") for node in ast.walk(call)}
    used_nodes = set(_find_non_grid_nodes(script)) - printed_nodes - {reference}
    other_references = [node for node in script.find_references(reference.id) if node in used_nodes]
    if not other_references:
        return
    line_number, line = script.get_line(script.get_span(reference)[0])
    other_lines = ["  line {}: {}".format(*script.get_line(script.get_span(node)[0])) for node in other_references]
    value_text = ast.unparse(script.resolve_variable(reference))
    copy = _apply_replacements(script, [_Replacement(*script.get_span(reference), value_text)])
    message_lines = [
        f"{script.name}, line {line_number}: {line}",
        f"{qualifier} is the variable {reference.id}, so the edit would also change:",
        *other_lines,
        f"To vary only {qualifier}, write in line {line_number}: {copy.lines_without_comments[line_number - 1]}",
        f'To vary every use, start the key with "{reference.id}." instead of "{qualifier}.".',
    ]
    raise LabError("\n".join(message_lines), code="shared_variable", parameter=qualifier, line=line_number)


def _find_non_grid_nodes(script: ScriptAst) -> list[Any]:
    """Return all nodes, except those of compare(...) and of the dicts and lists that no other code reads."""
    grid_nodes = {node for call in script.find_calls("compare") for node in ast.walk(call)}
    for name, bindings in reversed(script.variables.items()):  # a variable can reference only earlier ones
        value = script.assigned_values.get(bindings[0])
        if isinstance(value, ast.Dict | ast.List | ast.DictComp | ast.ListComp) or get_callee_name(value) == "dict":
            if all(reference in grid_nodes for reference in script.find_references(name)):
                grid_nodes.update(ast.walk(value))  # type: ignore[arg-type]
    return [node for node in script.nodes if node not in grid_nodes]


def _build_reference_replacements(script: ScriptAst, function_name: str, expression: str) -> list[_Replacement]:
    """Replace each reference to `function_name` with `expression`.

    The definitions that `expression` names are skipped, so that a new function can call the one that it replaces.
    """
    bindings = [binding for name in re.findall(r"\w+", expression) for binding in script.variables.get(name, [])]
    skipped_nodes = {node for binding in bindings for node in ast.walk(script.assigned_values.get(binding, binding))}
    text = expression if re.fullmatch(r"[\w.]+", expression) else f"({expression})"
    references = (node for node in script.find_references(function_name) if node not in skipped_nodes)
    return [_Replacement(*script.get_span(node), text) for node in references]


def _build_import_insertion(script: ScriptAst, max_offset: int, statements: Iterable[str]) -> _Replacement:
    """Insert `statements` after the last import before `max_offset`, replacing a blank line if there is one."""
    imports = [node for node in script.tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
    import_ends = [end for _, end in map(script.get_span, imports) if end < max_offset]
    start = script.code.index(b"\n", import_ends[-1]) + 1 if import_ends else 0
    end = start + 1 if script.code.startswith(b"\n", start) else start
    return _Replacement(start, end, "\n".join(statements) + "\n")


def _apply_replacements(script: ScriptAst, replacements: Iterable[_Replacement]) -> ScriptAst:
    """Return the edited script. A replacement with fewer lines than the original is padded with newlines."""
    code = script.code
    for start, end, text in sorted(replacements, reverse=True):
        removed_line_count = code.count(b"\n", start, end) - text.count("\n")
        code = code[:start] + text.encode() + b"\n" * removed_line_count + code[end:]
    return ScriptAst(script.name, code.decode())
