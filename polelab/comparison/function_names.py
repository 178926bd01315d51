"""Decide whether a string in COMPARE is a string literal or the name of a function."""

import ast
import builtins
import pkgutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from polelab.comparison.script_ast import ScriptAst, get_callee_name, get_keywords
from polelab.comparison.script_editor import EditSpan
from polelab.comparison.serializer import SourceExpression
from polelab.comparison.user_modules import find_user_files, parse_module
from polelab.errors import LabError
from polelab.validation import validate_names

# The parameters of polelab and Stable-Baselines3 that accept only a function or a class.
FUNCTION_PARAMETERS = (
    "reward",
    "activation_fn",
    "optimizer_class",
    "features_extractor_class",
    "replay_buffer_class",
    "rollout_buffer_class",
)
_DEFINITION_NODES = ast.FunctionDef, ast.ClassDef, ast.Lambda
_DATA_NODES = ast.Constant, ast.JoinedStr, ast.BinOp, ast.UnaryOp, ast.Compare, ast.List, ast.Tuple, ast.Dict, ast.Set


def resolve_function_name(
    script: ScriptAst, key: str, span: EditSpan, text: str, directories: Sequence[Path]
) -> SourceExpression | None:
    """Return the grid value `text` as a reference if the value at `span` is a function or class, else None.

    `directories` are searched for the user modules that `script` imports.

    Raises:
        LabError: If a function is expected and `text` names none, or if both readings of `text` are possible.
    """
    node = script.find_expression(span.start, span.end)
    is_function = True if span.function_name else _infer_is_function(script, node, directories)
    if not is_function and _is_used_as_function(script, key.rpartition(".")[2], span):
        is_function = not isinstance(getattr(script.resolve_variable(node), "value", None), str)

    root_name = text.partition(".")[0]
    definitions = _find_definitions(script)
    if is_function is None and text in definitions:
        line_number, line = script.get_line(span.start)
        raise LabError(
            f"{script.name}, line {line_number}: {line}\n"
            f"{text!r} can mean a string or the function {text}, and this line does not show which. "
            f"Set the value in this line to {text!r} for the string, or to {text} for the function.",
            code="ambiguous_value",
            parameter=key,
            value=text,
            line=line_number,
        )
    if not is_function:
        return None
    if root_name in (*script.variables, *definitions, *_find_imports(script), *dir(builtins)):
        return SourceExpression(text)
    validate_names([text], [*definitions, "plus_one"], script.name)
    return SourceExpression(text, ("from polelab import plus_one",))


def _infer_is_function(script: ScriptAst, node: Any, directories: Sequence[Path]) -> bool | None:
    """Return whether the expression `node` is a function or class, or None if only running it would tell."""
    visited_nodes = set()
    while node not in visited_nodes:  # follow aliases, such as `REWARD = SHAPED`
        visited_nodes.add(node)
        node = script.resolve_variable(node)
    if node is None or isinstance(node, _DATA_NODES):
        return False
    if isinstance(node, _DEFINITION_NODES) or get_callee_name(node) == "partial":
        return True
    if isinstance(node, ast.IfExp):
        branches = [branch for branch in (node.body, node.orelse) if not isinstance(branch, ast.IfExp)]
        return _infer_is_function(script, branches[0], directories) if branches else None
    if not isinstance(node, ast.Name | ast.Attribute):
        return None
    root_name, dot, attributes = ast.unparse(node).partition(".")
    if root_name in _find_definitions(script):
        return None if attributes else True
    if imported_name := _find_imports(script).get(root_name):
        return _infer_is_imported_function(imported_name + dot + attributes, directories)
    return True if root_name not in script.variables and callable(getattr(builtins, root_name, None)) else None


def _infer_is_imported_function(qualified_name: str, directories: Sequence[Path]) -> bool | None:
    """Look up a name such as "torch.nn.ReLU". A library is imported, and a user module is only parsed."""
    files = find_user_files(qualified_name, directories)
    if files == []:
        try:
            return callable(pkgutil.resolve_name(qualified_name))
        except ImportError, AttributeError, ValueError:
            return None
    module_name, _, name = qualified_name.rpartition(".")
    for file in files or []:
        if module_name.rpartition(".")[2] == (file.parent.name if file.stem == "__init__" else file.stem):
            module = parse_module(file)
            if name in _find_definitions(module):
                return True
            return False if isinstance(module.resolve_variable(ast.Name(name)), _DATA_NODES) else None
    return None


def _is_used_as_function(script: ScriptAst, name: str, span: EditSpan) -> bool:
    """Return True if `name` is one of FUNCTION_PARAMETERS, or a variable that is called or passed to one."""
    if name.lower() in FUNCTION_PARAMETERS:
        return True
    callees = [node.func for node in script.nodes if isinstance(node, ast.Call)]
    arguments = [get_keywords(node).get(parameter) for node in script.nodes for parameter in FUNCTION_PARAMETERS]
    values = [script.resolve_variable(node) for node in callees + arguments if isinstance(node, ast.Name)]
    return (span.start, span.end) in map(script.get_span, values)


def _find_definitions(script: ScriptAst) -> list[str]:
    """Return the names of the top-level functions and classes."""
    return [node.name for node in script.top_level_nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)]


def _find_imports(script: ScriptAst) -> dict[str, str]:
    """Map each name that a top-level import binds to its qualified name, such as "nn" to "torch.nn"."""
    imports: dict[str, str] = {}
    for node in script.top_level_nodes:
        if isinstance(node, ast.ImportFrom):
            imports |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Import):
            for alias in node.names:
                package = alias.name.partition(".")[0]
                imports[alias.asname or package] = alias.name if alias.asname else package
    return imports
