"""Serialize a value of COMPARE as Python source."""

import ast
import contextlib
import inspect
import linecache
import math
import sys
from collections.abc import Sequence
from pathlib import PurePath
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from polelab.comparison.script_ast import ScriptAst, get_keywords
from polelab.errors import LabError
from polelab.user_code import get_source
from polelab.validation import ValidatedConfig


class SourceExpression(NamedTuple):
    """The source text of an expression, with the imports and definitions that must precede it."""

    text: str
    prerequisites: tuple[str, ...] = ()


class _AnonymousValueError(Exception):
    """The value, such as a lambda or an instance, has no name. Only its original expression can recreate it."""


class SourceSerializer:
    """Serializes the values that the frame `caller` passed to compare(), for insertion into `script`.

    `is_caller_script` is True if `caller` belongs to `script`, so that the caller's globals are defined there.
    """

    def __init__(self, script: ScriptAst, caller: FrameType, is_caller_script: bool) -> None:
        self.script = script
        self.caller = caller
        self.is_caller_script = is_caller_script
        self._prerequisites: list[str] = []

    def serialize_value(self, value: object, grid_path: Sequence[Any]) -> SourceExpression:
        """Return an expression for `value`. `grid_path` has its subscripts in the grid, such as ("reward", 0).

        Raises:
            LabError: If no expression in `script` can recreate `value`.
        """
        self._prerequisites = []
        try:
            text = self._format_value(value)
        except _AnonymousValueError:
            return SourceExpression(self._extract_grid_expression(grid_path))
        return SourceExpression(text, tuple(dict.fromkeys(self._prerequisites)))

    def _format_value(self, value: Any) -> str:
        if isinstance(value, np.ndarray):
            return f"{self._format_reference(np.array)}({self._format_value(value.tolist())})"
        if isinstance(value, np.generic):
            return self._format_value(value.item())
        if isinstance(value, PurePath):
            return repr(str(value))
        if isinstance(value, float) and not math.isfinite(value):
            return f'float("{value}")'
        if value is None or type(value) in (bool, int, float, str, range):
            return repr(value)
        if type(value) in (list, tuple):
            items = ", ".join(map(self._format_value, value))
            if type(value) is list:
                return f"[{items}]"
            return f"({items},)" if len(value) == 1 else f"({items})"
        if type(value) is dict:
            items = ", ".join(f"{self._format_value(key)}: {self._format_value(item)}" for key, item in value.items())
            return f"{{{items}}}"
        if isinstance(value, ValidatedConfig):
            keywords = (f"{key}={self._format_value(item)}" for key, item in value.get_non_defaults().items())
            return f"{self._format_reference(type(value))}({', '.join(keywords)})"
        class_name = type(value).__name__
        if class_name in ("Between", "LinearSchedule"):  # their repr is a constructor call
            return self._format_reference(type(value)) + repr(value).removeprefix(class_name)
        return self._format_reference(value)

    def _format_reference(self, target: Any) -> str:
        """Return a name for the function or class `target`, and record the import that the name needs."""
        name = getattr(target, "__name__", "")
        module_name = getattr(target, "__module__", None) or ""
        if module_name == self.caller.f_globals["__name__"]:
            return self._format_caller_global(target, name)
        parts = module_name.split(".")
        for depth in range(1, len(parts) + 1):  # prefer the shortest path: torch.nn, not torch.nn.modules.activation
            exporting_module = ".".join(parts[:depth])
            if getattr(sys.modules.get(exporting_module), name, None) is target:
                break
        else:
            raise _AnonymousValueError
        if self._is_imported(name, package=parts[0]) and name not in self.script.variables:
            return name
        self._prerequisites.append(f"import {exporting_module}")
        return f"{exporting_module}.{name}"

    def _is_imported(self, name: str, package: str) -> bool:
        """Return True if the script's last `from ... import name` imports from `package`."""
        imports = [node for node in self.script.top_level_nodes if isinstance(node, ast.ImportFrom)]
        modules = [str(node.module) for node in imports if name in (alias.name for alias in node.names)]
        return bool(modules) and modules[-1].partition(".")[0] == package

    def _format_caller_global(self, target: Any, name: str) -> str:
        """Return `name`. If the caller is another script, record the definition of `target` as a prerequisite."""
        if self.caller.f_globals.get(name) is not target:
            raise _AnonymousValueError
        if not self.is_caller_script:
            if name in self.script.variables or not get_source(target):
                raise LabError(
                    f"{name} cannot be copied into {self.script.name}. Define it there "
                    "under an unused name, and give that name in quotes.",
                    code="unserializable_value",
                    value=target,
                )
            self._prerequisites.append(inspect.cleandoc("\n" + get_source(target)))
        return name

    def _extract_grid_expression(self, grid_path: Sequence[Any]) -> str:
        """Return the caller's source for the grid value at `grid_path`.

        Literal lists and dicts are followed as far as possible. The rest of the path becomes subscripts.
        """
        file = self.caller.f_code.co_filename
        line_number = self.caller.f_lineno
        caller_ast = ScriptAst(file, "".join(linecache.getlines(file)))
        calls = [
            call for call in caller_ast.find_calls("compare") if call.lineno <= line_number <= (call.end_lineno or 0)
        ]
        node = None
        if calls:
            node = get_keywords(calls[0]).get("grid") or calls[0].args[1]
        remaining_path = list(grid_path)
        with contextlib.suppress(LookupError):
            while remaining_path:
                node = caller_ast.resolve_variable(node)
                elements = node.elts if isinstance(node, ast.List | ast.Tuple) else []
                is_indexable = elements and not any(isinstance(element, ast.Starred) for element in elements)
                children = elements if is_indexable else get_keywords(node)
                node = children[remaining_path[0]]
                remaining_path.pop(0)
        if node is None or (remaining_path and not self.is_caller_script):
            raise LabError(
                f"The value of {grid_path[0]!r} cannot be copied into {self.script.name}. If it is a function, "
                "define it there and give its name in quotes. Otherwise, write COMPARE in that script.",
                code="unserializable_value",
                parameter=str(grid_path[0]),
            )
        text = ast.unparse(node)
        subscripts = "".join(f"[{subscript!r}]" for subscript in remaining_path)
        return f"({text}){subscripts}" if subscripts else text
