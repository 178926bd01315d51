"""requirements.txt as the only list of packages and versions."""

import ast
import sys

import pytest
from support import ROOT

from polelab import LabError
from polelab.bootstrap.cures import need
from polelab.bootstrap.requirements import has_essentials, parse_requirement, read_requirements


def test_parse_requirement_reads_bounds_module_and_feature():
    requirement = parse_requirement("pygame-ce>=2.5.9,<3  # for the window; import pygame")
    assert requirement == ("pygame-ce", "pygame", (2, 5, 9), (3,), False, "the window")
    assert requirement.is_too_old("2.5.8")
    assert not requirement.is_too_old("2.10.0+cpu")
    assert requirement.is_too_new("3.0.0rc1")
    assert not requirement.is_too_new("2.99")


def test_parse_requirement_accepts_comments_options_and_markers():
    assert [parse_requirement(line) for line in ("", "# numpy>=1", "--no-index")] == [None] * 3
    assert parse_requirement('my-tool; python_version < "3.16"') == ("my-tool", "my_tool", (), (), False, "")


def test_read_requirements_marks_essential_packages():
    essential = {module for module, requirement in read_requirements().items() if requirement.is_essential}
    assert essential == {"numpy", "torch", "cloudpickle", "matplotlib", "pandas"}


def test_requirements_list_every_imported_package():
    imported = set()
    for path in (ROOT / "polelab").rglob("*.py"):
        if "template" in path.relative_to(ROOT).parts:
            continue
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                imported.update(alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.partition(".")[0])
    third_party = imported - sys.stdlib_module_names - {"polelab", "gymnasium", "stable_baselines3"}
    assert "llvmlite" in third_party
    assert third_party <= set(read_requirements())


@pytest.mark.parametrize("outdated, expected", [("torch", False), ("matplotlib", False), ("scipy", True)])
def test_has_essentials_rejects_outdated_essential_package(monkeypatch, outdated, expected):
    monkeypatch.setattr("importlib.metadata.version", lambda name: "1.0" if name == outdated else "99.0")
    assert has_essentials() == expected


def test_need_rejects_outdated_package(monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda name: "0.9.4")
    with pytest.raises(LabError, match=r"LQR needs control \(version 0.9.4 is too old\).*pip install -r"):
        need("control", "LQR")


def test_need_gives_install_command_for_unlisted_package():
    with pytest.raises(LabError, match="pip install absent_package$"):
        need("absent_package", "The search")
