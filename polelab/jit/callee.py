"""A Numba compiler pipeline for functions that only other compiled code calls.

Numba optimizes every function and generates machine code for it, and repeats both inside each caller. For the
network, five calls deep, that dominates the compile time. This pipeline leaves a callee unoptimized, so that only
the outermost function is optimized.
"""

from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _LinkOnlyLibrary(JITCodeLibrary):
    """A code library that is only linked into callers. If Numba stops calling these overrides, it compiles normally."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self.codegen._data_layout

    def _optimize_final_module(self) -> None:
        self._shared_module = self._final_module.clone()  # the module that callers link
        for function in self._final_module.functions:
            if not function.is_declaration:
                self._shared_module.get_function(function.name).linkage = "linkonce_odr"
                function.linkage = "available_externally"  # LLVM generates no machine code for it


class CalleeCompiler(Compiler):
    """Compile into a _LinkOnlyLibrary, or into the default library if Numba lacks the private attributes."""

    def __init__(self, typing_context: Any, target_context: Any, default_library: object, *arguments: Any) -> None:
        library = _LinkOnlyLibrary(target_context.codegen(), "callee")
        is_supported = hasattr(library, "_shared_module") and hasattr(library, "_final_module")
        is_supported = is_supported and hasattr(library.codegen, "_data_layout")
        super().__init__(typing_context, target_context, library if is_supported else default_library, *arguments)
