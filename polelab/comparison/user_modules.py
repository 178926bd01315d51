"""Find and parse the user modules that a script imports, without executing them."""

import ast
import importlib.machinery
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path

from polelab.comparison.script_ast import ScriptAst
from polelab.user_code import is_user_file


def find_user_files(module_name: str, directories: Sequence[Path]) -> list[Path] | None:
    """Return the source files of the top-level module or package of `module_name`.

    `directories` are searched before sys.path. Return [] for a library, and None if the module is not found.
    """
    package = module_name.partition(".")[0]
    if not is_user_file(package, ""):
        return []
    spec = importlib.machinery.PathFinder.find_spec(package, [*map(str, directories), *sys.path])
    if spec is None:
        return None
    if spec.submodule_search_locations is None:
        return [Path(str(spec.origin))] if is_user_file(package, str(spec.origin)) else []
    package_directories = map(Path, spec.submodule_search_locations)
    user_directories = [path for path in package_directories if is_user_file(package, str(path / "__init__.py"))]
    return [file for directory in user_directories for file in directory.rglob("*.py")]


def parse_module(path: Path) -> ScriptAst:
    """Read and parse the source file `path`."""
    return ScriptAst(path.name, importlib.util.decode_source(path.read_bytes()))


def list_imported_modules(script: ScriptAst) -> list[str]:
    """Return the module names in the absolute imports of `script`, in any scope."""
    names = [alias.name for node in script.nodes if isinstance(node, ast.Import) for alias in node.names]
    return names + [str(node.module) for node in script.nodes if isinstance(node, ast.ImportFrom) and not node.level]
