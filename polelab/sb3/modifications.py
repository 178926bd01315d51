"""Detects how an env or a model differs from the unmodified library classes."""

import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from types import FunctionType

_LIBRARY_PACKAGES = ("polelab", "gymnasium", "stable_baselines3")


class ModificationKind(StrEnum):
    """The category of a Modification."""

    CLASS = "class"  # a wrapper or a subclass
    NORMALIZER = "normalizer"  # a wrapper that scales observations with statistics from training
    REPLACED_METHOD = "replaced_method"
    VARYING_PARAMETER = "varying_parameter"
    OTHER = "other"  # its name is a description, such as "an edited gymnasium/core.py"


@dataclass(frozen=True)
class Modification:
    """One difference between an env or a model and the unmodified library classes."""

    kind: ModificationKind
    name: str

    def __str__(self) -> str:
        if self.kind == ModificationKind.REPLACED_METHOD:
            return f"a replaced {self.name}()"
        if self.kind == ModificationKind.VARYING_PARAMETER:
            return f"a varying {self.name}"
        return self.name


NON_IDENTICAL_ENVS = Modification(ModificationKind.OTHER, "envs that differ from each other")


def describe_modifications(modifications: Iterable[Modification]) -> str:
    """Return `modifications` as comma-separated text."""
    return ", ".join(map(str, modifications))


def find_modifications(instance: object, *expected_types: type) -> list[Modification]:
    """Return the modifications of `instance`: a class not in `expected_types`, and any monkey-patched methods."""
    modifications = []
    if type(instance) not in expected_types:
        modifications.append(Modification(ModificationKind.CLASS, type(instance).__name__))
    modifications.extend(find_replaced_methods(instance))
    return modifications


def is_original(function: object, package: str, name: str) -> bool:
    """Return True if `function` is named `name` and is defined in the source files of `package`."""
    package_directory = os.path.dirname(str(sys.modules[package].__file__))
    if not isinstance(function, FunctionType):
        return False
    return function.__name__ == name and function.__code__.co_filename.startswith(package_directory)


def find_replaced_methods(instance: object) -> Iterator[Modification]:
    """Yield the methods that were monkey-patched on `instance` or on a library class that it inherits from."""
    cls = type(instance)
    for name in vars(instance):
        if isinstance(getattr(cls, name, None), FunctionType):
            yield Modification(ModificationKind.REPLACED_METHOD, f"{cls.__name__}.{name}")
    for base in cls.__mro__:
        package = base.__module__.partition(".")[0]
        if package in _LIBRARY_PACKAGES:
            package_directory = os.path.dirname(str(sys.modules[package].__file__))
            for name, method in vars(base).items():
                if isinstance(method, FunctionType) and not name.startswith("__"):
                    if not method.__code__.co_filename.startswith(package_directory):
                        yield Modification(ModificationKind.REPLACED_METHOD, f"{base.__name__}.{name}")


def find_overridden_methods(instance: object, base: type, interface: type) -> Iterator[str]:
    """Yield a description of each method of `interface` that a user subclass of `base` overrides for `instance`."""
    for cls in type(instance).__mro__:
        if cls not in base.__mro__ and not cls.__module__.startswith("polelab."):
            for name, value in vars(cls).items():
                is_method = callable(value) or isinstance(value, property)
                if is_method and not name.startswith("__") and hasattr(interface, name):
                    yield f"{cls.__name__}, which overrides {name}()"
