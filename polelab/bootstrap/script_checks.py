"""Checks for two mistakes that Python accepts silently: a shadowed module, and ^ used as a power."""

import sys
from collections.abc import Container
from pathlib import Path
lazy import ast

from polelab.errors import LabError
lazy from polelab.bootstrap.requirements import read_requirements

_VENDORED_MODULES = ("gymnasium", "stable_baselines3")
_INDIRECT_IMPORTS = ("gym", "sympy")  # Stable-Baselines3 and torch import these


def check_shadowing_files(*directories: Path) -> None:
    """Raise LabError if a module in `directories` would be imported instead of a library with the same name."""
    paths: list[Path] = []
    for directory in directories:
        packages = [
            path.parent for path in directory.glob("*/__init__.py") if path.parent.name not in _VENDORED_MODULES
        ]
        paths += sorted([*directory.glob("*.py"), *packages])
    _check_module_names(paths, sys.stdlib_module_names)  # first, since read_requirements imports some of them
    _check_module_names(paths, {*read_requirements(), *_VENDORED_MODULES, *_INDIRECT_IMPORTS})


def _check_module_names(paths: list[Path], module_names: Container[str]) -> None:
    for path in paths:
        if path.stem in module_names:
            raise LabError(
                f"{path} hides Python's own '{path.stem}', which the lab may need. "
                f"Rename it, for example to my_{path.name}.",
                code="shadowed_module",
                value=path.name,
            )


def check_caret_powers(filename: str, source: bytes) -> None:
    """Raise LabError if `source` uses ^ as a power. In Python 10^5 is 15, which is a valid buffer size."""
    for node in ast.walk(ast.parse(source, filename)):
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitXor):
            exponent = node.right.operand if isinstance(node.right, ast.UnaryOp) else node.right
            is_bit_toggle = isinstance(node.left, ast.Name) and getattr(node.right, "value", 0) == 1
            if isinstance(exponent, ast.Constant) and not is_bit_toggle:
                line = source.splitlines()[node.lineno - 1].decode(errors="replace")
                raise LabError(
                    f"{filename}, line {node.lineno}: {line.split('#')[0].strip()}\n"
                    "In Python ^ is not a power. Write 1e-3 for a power of ten, or x**2.",
                    code="caret_power",
                    line=node.lineno,
                )
