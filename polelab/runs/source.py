"""Normalize Python source code, so that it can be compared and hashed."""

import ast
import textwrap


def normalize_source(source: str | bytes) -> str:
    """Return `source` without comments, docstrings and layout, so that equal code gives equal text.

    Code that does not parse is returned unchanged.
    """
    try:
        tree = ast.parse(textwrap.dedent(source) if isinstance(source, str) else source)
        for node in ast.walk(tree):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
                del node.body[0]
        return ast.unparse(tree)
    except SyntaxError, ValueError, RecursionError:
        return str(source)
