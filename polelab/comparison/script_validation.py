"""Reject a script that a comparison cannot run as it is written, before any of it runs."""

import ast
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from polelab.comparison.script_ast import ScriptAst, get_callee_name
from polelab.comparison.user_modules import find_user_files, list_imported_modules, parse_module
from polelab.errors import LabError

_DYNAMIC_IMPORT_FUNCTIONS = "__import__", "import_module", "exec", "exec_module", "run_path", "run_module"
_RUN_TEMPLATE = """\
  from polelab import CartPoleLab, Run, Settings
  SEED = 0
  env = CartPoleLab(gym.make("CartPole-v1"))
  model = DQN("MlpPolicy", env, seed=SEED)  # keep your other keywords
  run = Run(Settings(), "logs", __file__)
  with run.training(model) as log:
      model.learn(total_timesteps=100_000, callback=log)
  run.save(model)
  run.test_and_report()"""


def validate_run_creation(script: ScriptAst, directories: Sequence[Path]) -> None:
    """Raise LabError if neither `script` nor a user module that it imports from `directories` can create a Run."""
    if not _can_create_run(script, directories, visited_files=set()):
        raise LabError(
            f"{script.name} creates no Run, so a comparison cannot test it. Write these lines instead of "
            f"those that create and train your model:\n{_RUN_TEMPLATE}",
            code="script_without_run",
            parameter="script",
            value=script.name,
        )


def _can_create_run(script: ScriptAst, directories: Sequence[Path], visited_files: set[Path]) -> bool:
    """Return True if `script` or its user modules use Run, or if they import code that cannot be inspected."""
    for node in script.nodes:
        is_alias = isinstance(node, ast.alias) and node.name == "Run" and node.asname
        is_reference = "Run" in (getattr(node, "id", ""), getattr(node, "attr", ""))
        if is_alias or is_reference or get_callee_name(node) in _DYNAMIC_IMPORT_FUNCTIONS:
            return True
    for module_name in list_imported_modules(script):
        files = find_user_files(module_name, directories)
        if files is None:  # the script may extend sys.path
            return True
        for file in set(files) - visited_files:
            visited_files.add(file)
            try:
                module = parse_module(file)
            except LabError, SyntaxError, ValueError, OSError:  # if the file is imported, the dry run reports it
                return True
            if _can_create_run(module, directories, visited_files):
                return True
    return False


def validate_grid_usage(script: ScriptAst) -> None:
    """Raise LabError if `script` depends on COMPARE before its test, since each run has COMPARE = {}."""
    guards = [node for node in script.nodes if isinstance(node, ast.If) and _is_comparison_guard(script, node)]
    if not guards:
        return
    skipped_nodes = _find_nodes_without_effect(script, guards)
    references = [node for node in script.nodes if getattr(node, "id", "") == "COMPARE" and node not in skipped_nodes]
    for node in script.nodes:
        if _get_mutated_node(node) in references:
            advice = 'Write the whole grid in one assignment, such as COMPARE = {"gamma": [0.9, 0.99]}.'
            _raise_at_line(script, node, "grid_modified", f"COMPARE cannot be changed after its assignment. {advice}")

    grids = map(script.assigned_values.get, script.variables.get("COMPARE", []))
    if all(isinstance(grid, ast.Dict) and not grid.keys for grid in grids):
        return  # another script called compare(), and this one runs as it does alone
    advice = 'To use another value in the comparison, add it to COMPARE, such as "TOTAL_STEPS": [2_000].'
    for node in script.find_references("COMPARE"):
        if node not in skipped_nodes:
            reason = "Each run has COMPARE = {}, so this line would not see your grid. Remove COMPARE from it."
            _raise_at_line(script, node, "grid_referenced", f"{reason} {advice}")
    for guard in guards:
        for node in _find_overriding_assignments(script, guard, skipped_nodes):
            reason = f"The runs skip this block, so they would not get this value of {node.id}. Remove the line."
            _raise_at_line(script, node, "assignment_in_guard", f"{reason} {advice}")


def _is_comparison_guard(script: ScriptAst, node: ast.If) -> bool:
    """Return True if `node` is `if COMPARE:`, or a similar condition, with a branch that calls compare()."""
    reads_grid = any(getattr(child, "id", "") == "COMPARE" for child in ast.walk(node.test))
    return reads_grid and bool(_get_comparison_branch(script, node))


def _get_comparison_branch(script: ScriptAst, guard: ast.If) -> list[ast.stmt]:
    """Return the branch of `guard` that calls compare(), directly or through a function of `script`, or []."""
    names = {"compare"}
    for node in script.nodes:
        if isinstance(node, ast.FunctionDef) and "compare" in map(get_callee_name, ast.walk(node)):
            names.add(node.name)
    for branch in (guard.body, guard.orelse):
        if any(get_callee_name(node) in names for statement in branch for node in ast.walk(statement)):
            return branch
    return []


def _find_nodes_without_effect(script: ScriptAst, guards: list[ast.If]) -> set[Any]:
    """Return the nodes that cannot affect a run's result: those that start the comparison, print or follow the test."""
    roots: list[Any] = [*script.find_calls("compare"), *script.find_calls("print")]
    for guard in guards:
        roots += [guard.test, *_get_comparison_branch(script, guard)]
    test_calls = [*script.find_calls("test"), *script.find_calls("test_and_report")]
    test_lines = [call.lineno for call in test_calls if call in script.top_level_nodes]
    if test_lines:
        roots += [statement for statement in script.tree.body if statement.lineno > max(test_lines)]
    nodes = {node for root in roots for node in ast.walk(root)}
    for name, bindings in reversed(script.variables.items()):  # such as COMPARE_SEEDS, which only compare() reads
        if name != "COMPARE" and nodes.issuperset(script.find_references(name)):
            for binding in bindings:
                nodes.update(ast.walk(script.assigned_values.get(binding, binding)))
    return nodes


def _get_mutated_node(node: Any) -> Any:
    """Return the `a` of `a[key] = value`, `a |= value`, `a.update()` or `a.setdefault()`, else None."""
    if isinstance(node, ast.AugAssign):
        return node.target
    if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
        return node.value
    if isinstance(node, ast.Attribute) and node.attr in ("update", "setdefault"):
        return node.value
    return None


def _find_overriding_assignments(script: ScriptAst, guard: ast.If, skipped_nodes: set[Any]) -> list[ast.Name]:
    """Return the targets in the comparison's branch of `guard` that reassign a variable which the runs read."""
    statements = [
        node for node in _get_comparison_branch(script, guard) if isinstance(node, ast.Assign | ast.AugAssign)
    ]
    branch_nodes = {node for statement in statements for node in ast.walk(statement)}
    targets = []
    for name, bindings in script.variables.items():
        if bindings[0].lineno < guard.lineno and not skipped_nodes.issuperset(script.find_references(name)):
            targets += [binding for binding in bindings if binding in branch_nodes]
    return targets


def _raise_at_line(script: ScriptAst, node: Any, code: str, message: str) -> NoReturn:
    line_number, line = script.get_line(script.get_span(node)[0])
    message = f"{script.name}, line {line_number}: {line}\n{message}"
    raise LabError(message, code=code, parameter="COMPARE", line=line_number)
