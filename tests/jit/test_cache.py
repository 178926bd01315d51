"""The compile cache depends on all source that kernels use, and on no other."""

import ast
import importlib.util
import shutil
from pathlib import Path

import pytest
from support import needs_numba

from polelab import jit
from polelab.bootstrap.paths import PACKAGE_DIRECTORY

COMPILING_CALLS = {"kernel", "CompiledFunction", "compile_entry_point", "overload", "intrinsic"}


def get_called_name(node):
    """Return `kernel` for each of `kernel`, `jit.kernel` and `kernel(...)`."""
    return ast.unparse(node.func if isinstance(node, ast.Call) else node).removeprefix("jit.")


def find_compiled_names(tree):
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and COMPILING_CALLS & set(map(get_called_name, node.decorator_list)):
            names.add(node.name)
        elif isinstance(node, ast.Call) and node.args and get_called_name(node) in COMPILING_CALLS:
            names.add(ast.unparse(node.args[0]))
    return names


def find_module_path(module, name):
    """Return the path of the file that `from module import name` takes `name` from."""
    spec = importlib.util.find_spec(module)
    submodule = spec.submodule_search_locations and importlib.util.find_spec(f"{module}.{name}")
    return Path((submodule or spec).origin)


def find_kernel_dependencies(path):
    """Return the package files that compiled functions in `path` use, directly or through its top-level names."""
    tree = ast.parse(path.read_bytes())
    definitions = {}
    imports = {}
    for node in tree.body:
        if isinstance(node, ast.FunctionDef):
            definitions[node.name] = node.body
        elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            targets = [
                child for child in ast.walk(node) if isinstance(child, ast.Name) and isinstance(child.ctx, ast.Store)
            ]
            definitions.update({target.id: [node.value] for target in targets})
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("polelab"):
            imports.update({alias.asname or alias.name: (node.module, alias.name) for alias in node.names})
    pending = find_compiled_names(tree) & definitions.keys()
    dependencies = {path} if pending else set()
    visited = set()
    while pending:
        name = pending.pop()
        visited.add(name)
        if name in imports:
            dependencies.add(find_module_path(*imports[name]))
        for statement in definitions.get(name, []):
            pending |= {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)} - visited
    return dependencies


def test_kernel_sources_cover_all_dependencies():
    paths = [
        path for path in PACKAGE_DIRECTORY.rglob("*.py") if "template" not in path.relative_to(PACKAGE_DIRECTORY).parts
    ]
    dependencies = set().union(*map(find_kernel_dependencies, paths))
    assert {PACKAGE_DIRECTORY / "plant/physics.py", PACKAGE_DIRECTORY / "fastdqn/kernels/simd.py"} <= dependencies
    assert dependencies - set(jit.list_kernel_sources(PACKAGE_DIRECTORY)) == set()


def test_kernel_source_patterns_match_files():
    assert [pattern for pattern in jit.KERNEL_SOURCE_PATTERNS if not any(PACKAGE_DIRECTORY.glob(pattern))] == []


@pytest.mark.parametrize(
    "edited_file, invalidates_cache",
    [
        ("display/style.py", False),
        ("report/html.py", False),
        ("lab/run.py", False),
        ("plant/physics.py", True),
        ("agents/policy.py", True),
        ("fastdqn/kernels/simd.py", True),
    ],
)
def test_kernel_digest_changes_only_with_kernel_source(tmp_path, edited_file, invalidates_cache):
    package_copy = shutil.copytree(
        PACKAGE_DIRECTORY, tmp_path / "polelab", ignore=shutil.ignore_patterns("__pycache__")
    )
    with (package_copy / edited_file).open("a") as file:
        file.write("EDITED = True\n")
    has_changed = jit.compute_kernel_digest(package_copy) != jit.compute_kernel_digest(PACKAGE_DIRECTORY)
    assert has_changed == invalidates_cache


@needs_numba
def test_dispatcher_cache_name_includes_digest():
    cache_name = jit.get_dispatcher(get_called_name).py_func.__qualname__
    assert cache_name.endswith(jit.compute_kernel_digest(PACKAGE_DIRECTORY))
