"""Comparisons of a script that trains a torch module, and whose compare() call has a guard other than COMPARE."""

from polelab import load_run
from polelab.runs.reader import list_variant_runs

SCRIPT = """
import sys
from pathlib import Path

import gymnasium as gym
import torch

from polelab import CartPoleLab, Run, Settings, TestPlan, compare

SEED = 0
WIDTH = 4
STUDY = True
if STUDY:
    compare(__file__, {"WIDTH": [2, 8]}, 2)
    sys.exit()

torch.manual_seed(SEED)
network = torch.nn.Sequential(torch.nn.Linear(4, WIDTH), torch.nn.LayerNorm(WIDTH), torch.nn.Linear(WIDTH, 2))
env = CartPoleLab(gym.make("CartPole-v1"))
run = Run(Settings(test=TestPlan(steps=20)), Path(__file__).parent / "logs", __file__)
with run.training(network, env=env, total_steps=20, seed=SEED) as log:
    env.reset(seed=SEED)
    for step in range(20):
        _, reward, terminated, truncated, _ = env.step(step % 2)
        log.record_step(reward, terminated or truncated)
run.save(network)
run.test()
"""


def test_comparison_of_modules_shows_only_the_users_edits(lab):
    (lab.root / "study.py").write_text(SCRIPT)
    comparison = lab.compare({"WIDTH": [2, 8]}, 2, "study.py")

    assert comparison.runs["status"].tolist() == ["ok"] * 4
    assert comparison.runs["engine"].tolist() == ["torch"] * 4
    assert comparison.runs["fingerprint"].nunique() == 4
    for width, directory in zip([2, 8], list_variant_runs(comparison.folder), strict=True):
        run = load_run(directory)
        expected = SCRIPT.replace("WIDTH = 4", f"WIDTH = {width}").replace("SEED = 0", f"SEED = {run.settings['seed']}")
        assert run.script == expected
        assert "+if STUDY:" in run.edits_diff
        assert f"out_features={width}" in run.settings["agent"]["policy_kwargs"]["layers"][0]
    assert "if False" not in (comparison.folder / "settings.json").read_text()
