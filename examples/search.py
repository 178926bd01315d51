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


def suggest_hyperparameters(trial):
    """Any name that COMPARE can vary."""
    return dict(
        learning_rate=float(f"{trial.suggest_float('learning_rate', 3e-4, 1e-2, log=True):.2g}"),
        n_steps=trial.suggest_int("n_steps", 1, 20),
        target_update_interval=trial.suggest_int("target_update_interval", 250, 2_000, step=250),
    )


def compute_mean_steps(result):
    """For each setting, the mean of "solved from" over its seeds. Less is better."""
    runs = result.runs
    steps = runs["solved_from_step"].where(runs["held"]).fillna(NEVER)
    return steps.groupby(runs["setting"]).mean()


optuna.logging.set_verbosity(optuna.logging.WARNING)
sampler = optuna.samplers.TPESampler(seed=SEED, n_startup_trials=TRIES, constant_liar=True)
study = optuna.create_study(sampler=sampler)
all_cases = {"the slide": {}}
for round_number in range(1, ROUNDS + 1):
    new_trials = [study.ask() for _ in range(TRIES)]
    trials = {f"try {trial.number}": trial for trial in new_trials}
    cases = {name: suggest_hyperparameters(trial) for name, trial in trials.items()}
    if round_number == 1:
        cases.update(all_cases)
    steps = compute_mean_steps(compare(SCRIPT, {"case": cases}, SEARCH_SEEDS, report=False))
    for name, trial in trials.items():
        study.tell(trial, steps[name])
    if round_number == 1:
        slide_in_search = steps["the slide"]
    all_cases.update(cases)
    print(f"Round {round_number} of {ROUNDS}: the best so far takes {study.best_value:,.0f} steps.")

winner = all_cases[f"try {study.best_trial.number}"]
print(f"\nThe winner is {winner}.\nNow it meets the slide on seeds that the search never used.")
finalists = {"the slide": {}, "the winner": winner}
validation = compare(SCRIPT, {"case": finalists}, FRESH_SEEDS)
fresh = compute_mean_steps(validation)
notes = f"""Optuna tried {ROUNDS * TRIES} settings, which search.csv lists.
The winner is {winner}.

The mean of "solved from", with {NEVER:,} for a run that does not stay solved:
- on the search's seeds: the winner {study.best_value:,.0f}, the slide {slide_in_search:,.0f}
- on fresh seeds: the winner {fresh["the winner"]:,.0f}, the slide {fresh["the slide"]:,.0f}

Luck on the search's seeds helps a setting to win there. So report the fresh seeds.
"""
print(f"\n{notes}")
table = study.trials_dataframe(attrs=("number", "params", "value"))
table.to_csv(validation.folder / "search.csv", index=False)
(validation.folder / "notes.txt").write_text(notes)
rebuild(validation.folder)
