"""Imports of optional packages, with an installation hint on failure."""

import importlib
from types import ModuleType

from polelab.bootstrap.error_hints import get_install_command
from polelab.bootstrap.requirements import read_requirements
from polelab.errors import LabError


def need(module: str, feature: str) -> ModuleType:
    """Import and return the optional package `module`.

    Raise LabError, which names `feature`, if it is missing or older than requirements.txt allows.
    """
    requirement = read_requirements().get(module)
    try:
        outdated_version = requirement.find_outdated_version() if requirement else None
        if outdated_version:
            raise ImportError(f"version {outdated_version} is too old")
        return importlib.import_module(module)
    except ImportError as error:
        raise LabError(
            f"{feature} needs {module} ({error}). Run: {get_install_command(module)}",
            code="missing_package",
            value=module,
        ) from None
