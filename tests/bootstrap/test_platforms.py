"""Systems for which torch has no build."""

from pathlib import Path

import pytest

from polelab import LabError
from polelab.bootstrap import launcher, platforms


def simulate_system(patch, system, machine, detail):
    """`detail` is the macOS version, or the platform tag of a Python on Windows."""
    patch.setattr("platform.machine", lambda: machine)
    patch.setattr("platform.mac_ver", lambda: (detail, ("", "", ""), machine))
    patch.setattr("sysconfig.get_platform", lambda: detail)
    patch.setattr(platforms, "sys", type("FakeSys", (), {"platform": system}))


@pytest.mark.parametrize(
    "system, machine, detail, expected_code",
    [
        ("darwin", "x86_64", "15.2", "unsupported_mac_processor"),
        ("darwin", "arm64", "13.6.1", "unsupported_macos_version"),
        ("win32", "ARM64", "win-arm64", "unsupported_python_platform"),
        ("win32", "AMD64", "win32", "unsupported_python_platform"),
    ],
)
def test_ensure_environment_rejects_unsupported_platform(monkeypatch, tmp_path, system, machine, detail, expected_code):
    monkeypatch.setattr(launcher, "has_essentials", lambda: False)
    simulate_system(monkeypatch, system, machine, detail)
    with pytest.raises(LabError) as raised:
        launcher.ensure_environment(tmp_path, ["Pole_cart.py"])
    assert raised.value.code == expected_code
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "system, machine, detail",
    [("darwin", "arm64", "14.0"), ("win32", "ARM64", "win-amd64"), ("linux", "x86_64", "linux-x86_64")],
)
def test_check_platform_support_accepts_supported_platform(monkeypatch, system, machine, detail):
    simulate_system(monkeypatch, system, machine, detail)
    assert platforms.check_platform_support(Path("lab")) is None


def test_check_platform_support_rejects_long_windows_path(monkeypatch):
    simulate_system(monkeypatch, "win32", "AMD64", "win-amd64")
    with pytest.raises(LabError) as raised:
        platforms.check_platform_support(Path("deep" * 30))
    assert raised.value.code == "path_too_long"


@pytest.mark.parametrize(
    "system, machine, detail, expected_message",
    [
        ("darwin", "arm64", "13.6.1", "torch has no build for macOS 13.6.1. Update to macOS 14"),
        ("win32", "ARM64", "win-arm64", "Arm Python on Windows. Install the x64 Python"),
        ("win32", "AMD64", "win32", "32-bit Python on Windows. Install the x64 Python"),
    ],
)
def test_check_platform_support_message_names_platform(monkeypatch, system, machine, detail, expected_message):
    simulate_system(monkeypatch, system, machine, detail)
    with pytest.raises(LabError, match=expected_message):
        platforms.check_platform_support(Path("lab"))
