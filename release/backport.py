"""Rewrites an extracted class zip in place, so that it runs on Python 3.14. Used by windows.sh.

    python3 release/backport.py LAB_ROOT

Lazy imports stay lazy: set-up runs before any package is installed, and some packages are optional. Each becomes
a call of `_defer_import`, and each use of its name a call of `_resolve_import`. wine_sitecustomize.py defines both.
Delete this file and that emulation when conda-forge has Python 3.15 for win-64.
"""

import ast
import copy
import sys
from pathlib import Path

type ImportNode = ast.Import | ast.ImportFrom

REQUIRED_VERSION = (3, 15)
TARGET_VERSION = (3, 14)


class LazyImportRewriter(ast.NodeTransformer):
    """Replaces the statements `lazy_imports`, and wraps each read of a name that they bind."""

    def __init__(self, lazy_imports: list[ImportNode]) -> None:
        self.lazy_imports = lazy_imports
        self.lazy_names = {get_bound_name(alias) for node in lazy_imports for alias in node.names}

    def visit_Import(self, node: ImportNode) -> ImportNode | list[ast.stmt]:
        if node not in self.lazy_imports:
            return node
        statements = []
        for alias in node.names:
            eager_import = copy.replace(node, names=[alias], is_lazy=0)
            call = f"_defer_import(globals(), {get_bound_name(alias)!r}, {ast.unparse(eager_import)!r})"
            statements += ast.parse(call).body
        return statements

    visit_ImportFrom = visit_Import

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id in self.lazy_names and isinstance(node.ctx, ast.Load):
            return ast.Call(ast.Name("_resolve_import"), [node])
        return node


def get_bound_name(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def find_lazy_imports(module: ast.Module) -> list[ImportNode]:
    """Return the imports that have the `lazy` keyword, and the top-level imports that `__lazy_modules__` lists."""
    lazy_imports = [node for node in ast.walk(module) if getattr(node, "is_lazy", False)]
    lazy_module_names = []
    for node in module.body:
        match node:
            case ast.Assign(targets=[ast.Name("__lazy_modules__")]):
                lazy_module_names = ast.literal_eval(node.value)
            case ast.ImportFrom(module=name) | ast.Import(names=[ast.alias(name)]) if name in lazy_module_names:
                lazy_imports.append(node)
    return lazy_imports


def rewrite_lazy_imports(source: str) -> str:
    module = ast.parse(source)
    lazy_imports = find_lazy_imports(module)
    if not lazy_imports:
        return source
    return ast.unparse(LazyImportRewriter(lazy_imports).visit(module))


def lower_version_check(path: Path) -> None:
    source = path.read_text()
    if str(REQUIRED_VERSION) not in source:
        sys.exit(f"Expected the minimum version {REQUIRED_VERSION} in {path}.")
    path.write_text(source.replace(str(REQUIRED_VERSION), str(TARGET_VERSION)))


def main() -> None:
    lab_root = Path(sys.argv[1])
    lower_version_check(lab_root / "polelab/__init__.py")
    rewritten_count = 0
    for path in [*lab_root.glob("polelab/**/*.py"), *lab_root.glob("tests/**/*.py")]:
        source = path.read_text()
        rewritten_source = rewrite_lazy_imports(source)
        ast.parse(rewritten_source, path, feature_version=TARGET_VERSION)  # reject any other new syntax
        if rewritten_source != source:
            path.write_text(rewritten_source)
            rewritten_count += 1
    print(f"Backported to Python 3.14: lowered the version check, and rewrote lazy imports in {rewritten_count} files.")


if __name__ == "__main__":
    main()
