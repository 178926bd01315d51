"""Avoid importing torch's compiler (torch._dynamo), which takes a second and which polelab never uses."""

import contextlib
import sys
from collections.abc import Iterator

import torch

_WRAPPER_CACHE_ATTRIBUTE = (
    "__dynamo_disable"  # the attribute in which torch caches a method's compiler-disabled wrapper
)


@contextlib.contextmanager
def skip_compiler_import() -> Iterator[None]:
    """Keep optimizer methods from importing torch._dynamo inside the `with` block.

    They import it only to create compiler-disabled wrappers of themselves, and they first check for a cached
    wrapper. This temporarily caches the undecorated function instead. A torch version that no longer checks the
    cache imports its compiler as normal.
    """
    methods = [] if "torch._dynamo" in sys.modules else vars(torch.optim.Optimizer).values()
    undecorated_functions = [method.__wrapped__ for method in methods if hasattr(method, "__wrapped__")]
    for function in undecorated_functions:
        vars(function)[_WRAPPER_CACHE_ATTRIBUTE] = function
    try:
        yield
    finally:
        for function in undecorated_functions:
            vars(function).pop(_WRAPPER_CACHE_ATTRIBUTE, None)
