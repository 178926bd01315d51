"""Tune the hyperparameters of Pole_cart.py with Optuna, then see how much of the gain was luck.

Run:  python examples/search.py      Allow two minutes on two cores.
"""

import sys
from pathlib import Path

assert "__file__" in globals(), "In a notebook, write: %run examples/search.py"
LAB = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(LAB))

from polelab.bootstrap import prepare

prepare(LAB)

from polelab import compare
from polelab.bootstrap.cures import need
from polelab.lab.reporting import rebuild

optuna = need("optuna", "The search")

SCRIPT = "Pole_cart.py"
SEED = 0
ROUNDS = 4  # Optuna learns from each round before it chooses the next
TRIES = 8  # settings in a round
SEARCH_SEEDS = range(SEED, SEED + 5)
FRESH_SEEDS = range(SEED + 1_000, SEED + 1_020)  # the search never sees these
NEVER = 200_000  # what a run counts as if it does not stay solved


def suggest(trial):
    """Any name that COMPARE can vary."""
    return dict(
        learning_rate=float(f"{trial.suggest_float('learning_rate', 3e-4, 1e-2, log=True):.2g}"),
        n_steps=trial.suggest_int("n_steps", 1, 20),
        target_update_interval=trial.suggest_int("target_update_interval", 250, 2_000, step=250),
    )


def mean_steps(result):
    """For each setting, the mean of "solved from" over its seeds. Less is better."""
    runs = result.runs
    steps = runs["solved_from_step"].where(runs["held"]).fillna(NEVER)
    return steps.groupby(runs["setting"]).mean()


optuna.logging.set_verbosity(optuna.logging.WARNING)
sampler = optuna.samplers.TPESampler(seed=SEED, n_startup_trials=TRIES, constant_liar=True)
study = optuna.create_study(sampler=sampler)
tried = {"the slide": {}}
for round_number in range(1, ROUNDS + 1):
    trials = {f"try {trial.number}": trial for trial in (study.ask() for _ in range(TRIES))}
    cases = {name: suggest(trial) for name, trial in trials.items()}
    if round_number == 1:
        cases.update(tried)
    steps = mean_steps(compare(SCRIPT, {"case": cases}, SEARCH_SEEDS, report=False))
    for name, trial in trials.items():
        study.tell(trial, steps[name])
    if round_number == 1:
        slide_in_search = steps["the slide"]
    tried.update(cases)
    print(f"Round {round_number} of {ROUNDS}: the best so far takes {study.best_value:,.0f} steps.")

winner = tried[f"try {study.best_trial.number}"]
print(f"\nThe winner is {winner}.\nNow it meets the slide on seeds that the search never used.")
check = compare(SCRIPT, {"case": {"the slide": {}, "the winner": winner}}, FRESH_SEEDS)
fresh = mean_steps(check)
story = f"""Optuna tried {ROUNDS * TRIES} settings, which search.csv lists.
The winner is {winner}.

The mean of "solved from", with {NEVER:,} for a run that does not stay solved:
- on the search's seeds: the winner {study.best_value:,.0f}, the slide {slide_in_search:,.0f}
- on fresh seeds: the winner {fresh["the winner"]:,.0f}, the slide {fresh["the slide"]:,.0f}

Luck on the search's seeds helps a setting to win there. So report the fresh seeds.
"""
print(f"\n{story}")
table = study.trials_dataframe(attrs=("number", "params", "value"))
table.to_csv(check.folder / "search.csv", index=False)
(check.folder / "notes.txt").write_text(story, encoding="utf-8")
rebuild(check.folder)
