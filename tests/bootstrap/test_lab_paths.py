"""The lab's root, and ignored files."""

import pytest

from polelab.bootstrap.paths import is_ignored_file, is_lab_root


@pytest.mark.parametrize("name", [".DS_Store", "._run.zip", "__MACOSX", "__pycache__", "Thumbs.db", ".mypy_cache"])
def test_is_ignored_file_matches_generated_files(name):
    assert is_ignored_file(name)


@pytest.mark.parametrize("name", [".hand_in.html", "thumbs.db.html", "__init__.py"])
def test_is_ignored_file_keeps_user_files(name):
    assert not is_ignored_file(name)


def test_is_lab_root_accepts_renamed_script(tmp_path):
    (tmp_path / "requirements.txt").touch()
    assert not is_lab_root(tmp_path)
    (tmp_path / "polelab").mkdir()
    assert is_lab_root(tmp_path)
