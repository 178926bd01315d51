"""Reads requirements.txt, the only list of the lab's packages and their versions."""

import functools
import importlib.util
import re
from typing import NamedTuple
lazy import importlib.metadata

from polelab.bootstrap.paths import get_original_path

type Version = tuple[int, ...]


class Requirement(NamedTuple):
    """One line of requirements.txt. A bound that the line does not give is an empty tuple."""

    package: str
    module: str
    minimum_version: Version
    upper_bound: Version  # exclusive
    is_essential: bool
    feature: str

    def is_too_old(self, version: str) -> bool:
        """Return True if `version` is below `minimum_version`."""
        return parse_version(version) < self.minimum_version

    def is_too_new(self, version: str) -> bool:
        """Return True if `version` is at or above `upper_bound`."""
        return bool(self.upper_bound) and parse_version(version) >= self.upper_bound

    def find_outdated_version(self) -> str | None:
        """Return the installed version if it is below `minimum_version`, or else None."""
        try:
            version = importlib.metadata.version(self.package)
        except importlib.metadata.PackageNotFoundError:  # no installer has recorded a version
            return None
        return version if self.is_too_old(version) else None


def parse_version(version: str) -> Version:
    """Return the integers in a version string: (2, 10, 0) for "2.10.0+cpu"."""
    return tuple(map(int, re.findall(r"\d+", version)))


def _extract_group(pattern: str, text: str) -> str:
    match = re.search(pattern, text)
    return match[1] if match else ""


def parse_requirement(line: str) -> Requirement | None:
    """Parse one line of requirements.txt. Return None for a blank line, a comment or a pip option."""
    specifier, _, comment = line.partition("#")
    specifier = specifier.partition(";")[0]  # an environment marker has comparisons of its own
    package = _extract_group(r"^\s*(\w[\w.-]*)", specifier)
    if not package:
        return None
    return Requirement(
        package=package,
        module=_extract_group(r"; import (\w+)", comment) or package.replace("-", "_"),
        minimum_version=parse_version(_extract_group(r">=\s*([\d.]+)", specifier)),
        upper_bound=parse_version(_extract_group(r"<\s*([\d.]+)", specifier)),
        is_essential=comment.strip().startswith("essential"),
        feature=_extract_group(r"^\s*for ([^;]+)", comment).strip(),
    )


@functools.cache
def read_requirements() -> frozendict[str, Requirement]:
    """Return the requirements, keyed by import name."""
    lines = get_original_path("requirements.txt").read_text(encoding="utf-8-sig").splitlines()
    requirements = filter(None, map(parse_requirement, lines))
    return frozendict({requirement.module: requirement for requirement in requirements})


def has_essentials() -> bool:
    """Return True if this interpreter has every essential package, in a version that is not too old."""
    return all(_is_satisfied(requirement) for requirement in read_requirements().values() if requirement.is_essential)


def _is_satisfied(requirement: Requirement) -> bool:
    spec = importlib.util.find_spec(requirement.module)
    return bool(spec and spec.origin) and not requirement.find_outdated_version()
