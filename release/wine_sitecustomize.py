"""Makes Python under Wine 8 behave like Python 3.15 on Windows without administrator rights.

windows.sh installs this file as sitecustomize.py. The 3.15 features are emulated only on an older Python, for the
code that backport.py generates.
"""

import _winapi
import builtins
import importlib
import os
import sys
import types


def raise_privilege_error(*args, **kwargs):
    raise OSError(22, "A required privilege is not held by the client", None, 1314)


class FrozenDict(dict):
    """An immutable, hashable mapping. Unlike the builtin it subclasses dict, so that json can serialise it."""

    def _reject_mutation(self, *args, **kwargs):
        raise TypeError("'frozendict' object does not support mutation")

    __setitem__ = __delitem__ = clear = pop = popitem = setdefault = update = _reject_mutation

    def __hash__(self):
        return hash(frozenset(self.items()))

    def __or__(self, other):
        return FrozenDict({**self, **other})

    __ior__ = __or__

    def __reduce__(self):
        return FrozenDict, (dict(self),)

    def __repr__(self):
        return f"frozendict({dict(self)!r})"


class LazyImport:
    """The value of the global `name` until its first use, when `statements` are executed."""

    __slots__ = ("name", "namespace", "statements")  # the builtin type has no __dict__ either

    def __init__(self, namespace, name, statements):
        self.namespace = namespace
        self.name = name
        self.statements = statements

    def resolve(self):
        imported_names = {}
        exec("\n".join(self.statements), self.namespace, imported_names)
        self.namespace[self.name] = imported_names[self.name]
        return imported_names[self.name]


class LazyModule(types.ModuleType):
    """A module that resolves a LazyImport on attribute access."""

    def __getattribute__(self, name):
        return resolve_import(super().__getattribute__(name))

    def __reduce__(self):
        return importlib.import_module, (self.__name__,)


def defer_import(namespace, name, statement):
    """Bind `name` in the module globals `namespace` to a LazyImport of `statement`."""
    previous_value = namespace.get(name)  # `import a.b` and `import a.c` both bind `a`
    previous_statements = previous_value.statements if isinstance(previous_value, LazyImport) else []
    namespace[name] = LazyImport(namespace, name, [*previous_statements, statement])
    sys.modules[namespace["__name__"]].__class__ = LazyModule


def resolve_import(value):
    """Return the imported object if `value` is a LazyImport, and otherwise `value`."""
    return value.resolve() if type(value) is LazyImport else value


vars(_winapi).pop("CopyFile2", None)  # Wine 8 does not implement it; shutil falls back to read and write
os.symlink = raise_privilege_error

if not hasattr(builtins, "frozendict"):  # Python 3.14
    builtins.frozendict = FrozenDict
    builtins._defer_import = defer_import
    builtins._resolve_import = resolve_import
    types.LazyImportType = LazyImport
