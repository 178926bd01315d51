"""A script's syntax tree, with lookups of its variables, calls and source offsets."""

import ast
import functools
import io
import itertools
import tokenize
from collections.abc import Iterator
from typing import Any

from polelab.errors import LabError

_FUNCTION_NODES = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda
_SCOPE_NODES = *_FUNCTION_NODES, ast.ClassDef, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp


class ScriptAst:
    """A parsed script. The constructor raises LabError if `source` has a syntax error.

    Attributes:
        code: The source in UTF-8, because the column offsets of `ast` count UTF-8 bytes.
        nodes: All nodes of `tree`.
        top_level_nodes: The nodes in the module's scope, as an ordered set.
        assigned_values: Maps the target node of each assignment, in any scope, to its value node.
        variables: Maps each top-level variable or function name to the nodes that bind it.
    """

    def __init__(self, name: str, source: str) -> None:
        try:
            self.tree = ast.parse(source, name)
        except SyntaxError as error:
            message = f"{name}, line {error.lineno}: {error.msg}."
            raise LabError(message, code="syntax_error", line=error.lineno) from None
        self.name = name
        self.code = source.encode()
        self._lines = self.code.splitlines(keepends=True)
        self._line_offsets = [0, *itertools.accumulate(map(len, self._lines))]
        self.nodes: list[Any] = list(ast.walk(self.tree))
        self.top_level_nodes = dict.fromkeys(_walk_scope(self.tree))
        self.assigned_values = {target: value for node in self.nodes for target, value in _iter_assignments(node)}

        self.variables: dict[str, list[Any]] = {}
        for node in self.top_level_nodes:
            if isinstance(node, ast.FunctionDef):
                self.variables.setdefault(node.name, []).append(node)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                self.variables.setdefault(node.id, []).append(node)

    def get_span(self, node: Any) -> tuple[int, int]:
        """Return the start and end offsets of `node` in `code`."""
        start = self._line_offsets[node.lineno - 1] + node.col_offset
        end = self._line_offsets[node.end_lineno - 1] + node.end_col_offset
        return start, end

    def get_source(self, node: Any) -> str:
        """Return the source text of `node`."""
        start, end = self.get_span(node)
        return self.code[start:end].decode()

    def get_line(self, offset: int) -> tuple[int, str]:
        """Return the number and the text, without its comment, of the line that contains `offset`."""
        index = self.code.count(b"\n", 0, offset)
        return index + 1, self.lines_without_comments[index]

    @functools.cached_property
    def lines_without_comments(self) -> list[str]:
        """The text of each line, without its indentation and its comment."""
        source = self.code.decode()
        lines = source.split("\n")
        for token in tokenize.generate_tokens(io.StringIO(source).readline):
            if token.type == tokenize.COMMENT:
                line_number, column = token.start
                lines[line_number - 1] = lines[line_number - 1][:column]
        return [line.strip() for line in lines]

    def find_expression(self, start: int, end: int) -> ast.expr | None:
        """Return the outermost expression from the offset `start` to `end`, or None if there is none."""
        expressions = (node for node in self.nodes if isinstance(node, ast.expr))
        return next((node for node in expressions if self.get_span(node) == (start, end)), None)

    def resolve_variable(self, node: Any) -> Any:
        """Return the assigned value if `node` names a top-level variable that is bound once, else `node`."""
        bindings = self.variables.get(node.id, []) if isinstance(node, ast.Name) else []
        return self.assigned_values.get(bindings[0], node) if len(bindings) == 1 else node

    def find_calls(self, name: str) -> list[ast.Call]:
        """Return the calls of the functions and methods called `name`."""
        return [node for node in self.nodes if get_callee_name(node) == name]

    def find_references(self, name: str, root: Any = None) -> Iterator[ast.Name]:
        """Yield the nodes below `root` that read the global `name`. Skip functions that shadow it."""
        for node in ast.iter_child_nodes(root or self.tree):
            if isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Load):
                yield node
            elif not (isinstance(node, _FUNCTION_NODES) and name in _get_local_names(node)):
                yield from self.find_references(name, node)


def get_callee_name(node: Any) -> str:
    """Return "f" for the call `f()` or `a.f()`, and "" for other nodes."""
    function = node.func if isinstance(node, ast.Call) else None
    return getattr(function, "id", None) or getattr(function, "attr", "")


def get_keywords(node: Any) -> dict[str, Any]:
    """Return the value nodes of `f(name=value)` or `{"name": value}` by name, and {} for other nodes."""
    if isinstance(node, ast.Call):
        return {keyword.arg: keyword.value for keyword in node.keywords if keyword.arg}
    if isinstance(node, ast.Dict):
        items = zip(node.keys, node.values, strict=True)
        return {str(key.value): value for key, value in items if isinstance(key, ast.Constant)}
    return {}


def get_parameter_defaults(node: Any) -> dict[str, Any]:
    """Return the value nodes of the parameters in `def f(name=value)` by name, and {} for other nodes."""
    if not isinstance(node, ast.arguments):
        return {}
    positional = zip([*node.posonlyargs, *node.args][::-1], node.defaults[::-1], strict=False)
    keyword_only = zip(node.kwonlyargs, node.kw_defaults, strict=True)
    return {parameter.arg: value for parameter, value in (*positional, *keyword_only) if value}


def _iter_assignments(node: Any) -> Iterator[tuple[Any, Any]]:
    """Yield the (target, value) nodes of `a = 1`, `a: int = 1` or `a, b = 1, 2`."""
    if isinstance(node, ast.AnnAssign) and node.value:
        yield node.target, node.value
    elif isinstance(node, ast.Assign) and len(node.targets) == 1:
        target = node.targets[0]
        if not isinstance(target, ast.Tuple):
            yield target, node.value
        elif isinstance(node.value, ast.Tuple) and len(node.value.elts) == len(target.elts):
            yield from zip(target.elts, node.value.elts, strict=True)


def _walk_scope(node: Any) -> Iterator[Any]:
    """Yield the descendants of `node`, without entering nested scopes."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, _SCOPE_NODES):
            yield from _walk_scope(child)


def _get_local_names(function: Any) -> set[str]:
    names = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
    for node in _walk_scope(function):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
    return names
