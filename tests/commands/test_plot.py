"""The `plot` command's overlay of several runs."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

from polelab import LabError
from polelab.commands.plot import plot_logs


@pytest.fixture
def run_directories(tmp_path, default_run):
    """Two copies of the default run: one with a NAME, and one with an edit."""
    named, edited = (shutil.copytree(default_run[0], tmp_path / name) for name in ("first", "second"))
    settings = json.loads((named / "settings.json").read_text())
    (named / "settings.json").write_text(json.dumps(settings | {"name": "baseline"}))
    (edited / "edits.diff").write_text("--- a/Pole_cart.py\n+++ b/Pole_cart.py\n@@ -1 +1 @@\n-SEED = 0\n+SEED = 4\n")
    return [named, edited]


@pytest.mark.parametrize("episodes, expected_row_count", [((), 501), ((1, 2), 2 * 501)])
def test_plot_overlay_labels_runs_and_draws_one_episode(run_directories, monkeypatch, episodes, expected_row_count):
    figures = []
    monkeypatch.setattr("polelab.display.style.save_figure", lambda figure, _: figures.append(figure))
    plot_logs(run_directories, episodes=episodes)
    (figure,) = figures
    assert [text.get_text().partition(",")[0] for text in figure.legends[0].get_texts()] == ["baseline", "SEED = 4"]
    assert sum(len(line.get_xdata()) for line in figure.axes[0].lines) == 2 * expected_row_count


def test_plot_rename_selects_run_by_directory_name(run_directories, tmp_path):
    log_path = run_directories[1] / "test.csv"
    log = pd.read_csv(log_path)
    log.assign(theta=np.degrees(log["theta"])).to_csv(log_path, index=False)
    with pytest.raises(LabError, match="--rename second:theta=theta_deg"):
        plot_logs(run_directories, out=tmp_path / "a.png")
    plot_logs(run_directories, out=tmp_path / "a.png", rename=["second:theta=theta_deg"])
    assert (tmp_path / "a.png").exists()
