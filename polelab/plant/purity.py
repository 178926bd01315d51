"""Static purity check: proves that a function reads only its arguments and constants, and has no side effects.

The compiled engine may defer calls to a pure function, since the time of the call cannot affect the result. The check
compares the bytecode with three allowlists. A missing entry makes training slower, but never incorrect.
"""

import builtins
import dis
import functools
import math
import re
from collections.abc import Iterator
from types import CodeType, FunctionType, LazyImportType, ModuleType
from typing import Any

import numpy as np

from polelab.validation import Between, ValidatedConfig

# Name prefixes of the opcodes that operate only on local values.
_PURE_OPCODE_PREFIXES = tuple(
    """LOAD_FAST STORE_FAST LOAD_CONST LOAD_SMALL_INT LOAD_COMMON_CONSTANT BINARY_ UNARY_ COMPARE_OP IS_OP CONTAINS_OP
    TO_BOOL JUMP POP_ NOT_TAKEN RETURN_ CALL PUSH_NULL RESUME NOP EXTENDED_ARG COPY SWAP BUILD_ UNPACK_ LIST_ DICT_MERGE
    GET_ITER FOR_ITER END_FOR YIELD_VALUE RERAISE MAKE_ SET_FUNCTION_ATTRIBUTE""".split()
)
_PURE_ATTRIBUTES = {"sum", "mean", "min", "max", "dot", "T"}  # of an array that the function created
_PURE_FUNCTIONS = [
    *(abs, all, any, bool, divmod, float, int, len, max, min, pow, range, round, sum, zip),
    *(np.array, np.clip, np.diag, np.dot, np.float32, np.float64, np.interp, np.linalg.norm),
    *(np.max, np.mean, np.min, np.round, np.sum, np.where),
    *(member for name, member in vars(math).items() if name[0] != "_"),
    *(member for member in vars(np).values() if isinstance(member, np.ufunc)),
]
_SCALAR_TYPES = bool, int, float, complex, str, type(None), np.float32, np.float64, np.int64


def find_impure_reference(function: object) -> str:
    """Return the name of the first reference in `function` that is not provably constant, or "" if it is pure."""
    return next(_find_impurities_in_value(getattr(function, "__name__", "an object"), function, set()), "")


def _find_impurities_in_value(name: str, value: Any, visited_ids: set[int]) -> Iterator[str]:
    """Yield the names of the impure references in `value`. `visited_ids` stops recursion between functions."""
    if (
        type(value) in _SCALAR_TYPES
        or id(value) in visited_ids
        or any(value is function for function in _PURE_FUNCTIONS)
    ):
        return
    if isinstance(value, ValidatedConfig | Between) and type(value).__module__.startswith("polelab."):
        members = list(vars(value).values())
    elif type(value) is tuple:
        members = list(value)
    elif type(value) is frozendict:
        members = [*value, *value.values()]
    elif type(value) is functools.partial:
        members = [value.func, *value.args, *value.keywords.values()]
    elif type(value) is FunctionType:
        visited_ids.add(id(value))
        members = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        yield from _find_impurities_in_code(value, value.__code__, visited_ids)
    else:
        yield name
        return
    for member in members:
        yield from _find_impurities_in_value(f"a {type(member).__name__} in {name}", member, visited_ids)


def _find_impurities_in_code(function: FunctionType, code: CodeType, visited_ids: set[int]) -> Iterator[str]:
    """Yield the impure references in `code`: the body of `function`, or a comprehension or lambda inside it."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    instructions = list(dis.get_instructions(code))[::-1]
    while instructions:
        instruction = instructions.pop()
        opname = instruction.opname
        name = instruction.argval
        if opname == "LOAD_GLOBAL" or (opname == "LOAD_DEREF" and name in cells):
            try:
                namespace = {**vars(builtins), **function.__globals__}
                value = _resolve_lazy_import(namespace[name]) if opname == "LOAD_GLOBAL" else cells[name].cell_contents
                while isinstance(value, ModuleType | ValidatedConfig) and _is_attribute_load(instructions[-1]):
                    name = f"{name}.{instructions[-1].argval}"
                    value = _resolve_lazy_import(vars(value)[instructions.pop().argval])
            except KeyError, ValueError, ImportError:  # undefined, or computed on access
                value = object()
            yield from _find_impurities_in_value(name, value, visited_ids)
        elif isinstance(name, CodeType):
            yield from _find_impurities_in_code(function, name, visited_ids)
        elif _is_attribute_load(instruction):
            if name not in _PURE_ATTRIBUTES:
                yield f".{name}"
        elif opname.endswith("_DEREF") and name not in cells:  # a local variable of the same call
            continue
        elif not opname.startswith(_PURE_OPCODE_PREFIXES):
            yield name if isinstance(name, str) else "a statement other than arithmetic"


def _resolve_lazy_import(value: Any) -> Any:
    """Resolve a lazy import of math, NumPy or polelab. Importing any other module early could run user code."""
    if type(value) is LazyImportType and re.match(r"<lazy_import '(math|numpy|polelab)\b", repr(value)):
        return value.resolve()
    return value


def _is_attribute_load(instruction: dis.Instruction) -> bool:
    return instruction.opname == "LOAD_ATTR" and not instruction.is_jump_target
