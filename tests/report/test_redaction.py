"""Tests of removing the user's name from paths."""

import pytest

from polelab.redaction import redact_paths


@pytest.mark.parametrize("user_name", ["liming", "Li Ming", "O'Neil", "李明"])
def test_redact_paths_removes_own_home_directory_in_every_notation(tmp_path, monkeypatch, user_name):
    home = tmp_path / user_name
    (home / "my data").mkdir(parents=True)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("USERPROFILE", str(home))
    path = home / "my data" / "a.csv"
    assert redact_paths(f"[a]({path.as_uri()})") == "[a](.../a.csv)"
    assert redact_paths(f"It is in {home} now.") == "It is in ... now."
    assert redact_paths(f"在{home}目录") == "在...目录"
    assert redact_paths(f"cwd:{home.as_uri()}") == "cwd:..."
    assert redact_paths(f'open("{path}")') == 'open(".../a.csv")'
    assert redact_paths(repr(f'"{path}"')) == """'".../a.csv"'"""


@pytest.mark.parametrize(
    "text, expected_text",
    [
        (r"C:\Users\Li Ming\lab\a.py", r".../lab\a.py"),
        (r"PS C:\Users\liming> python", "PS ...> python"),
        ("file:///c%3A/Users/Li%20Ming/a.png", ".../a.png"),
        ("/Users/o'neil/a.png and /home/li.", ".../a.png and ...."),
    ],
)
def test_redact_paths_removes_home_directory_of_another_computer(text, expected_text):
    assert redact_paths(text) == expected_text


@pytest.mark.parametrize(
    "text", ["https://example.org/home/li/", "a/Users/b", "x /y/ z", "</center>", "1/2/3", "--- /dev/null"]
)
def test_redact_paths_keeps_text_that_is_no_local_path(text):
    assert redact_paths(text) == text
