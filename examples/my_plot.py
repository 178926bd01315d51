"""Your own theta-t plot: copy this file, and change it.  Run:  python examples/my_plot.py"""

import sys
from pathlib import Path

assert "__file__" in globals(), "In a notebook, write: %run examples/my_plot.py"
HERE = Path(__file__).resolve()
LAB = HERE.parent.parent if HERE.parent.name == "examples" else HERE.parent
sys.path.insert(0, str(LAB))

from polelab.bootstrap import prepare

prepare(LAB)  # goes on in the lab's own Python, which has pandas and matplotlib

import matplotlib.pyplot as plt
import numpy as np

from polelab import load_run

plt.switch_backend("Agg")  # opens no window. To use plt.show(), delete this line

run = load_run()  # the newest run; or choose one: load_run("logs/20270102-103000")
log = run.test  # its test.csv, as a pandas table. docs/files.md explains each column

for episode_number, episode in log.groupby("episode"):  # a line for each: t restarts at 0
    plt.plot(episode["t"], np.degrees(episode["theta"]), label=f"episode {episode_number}")

plt.xlabel("t (s)")
plt.ylabel("theta (deg)")
plt.grid()
plt.legend()
image_name = f"{HERE.stem}.png"  # named after this script
plt.savefig(LAB / image_name, dpi=150)  # your own plt lines go above this one
print(f"Wrote {image_name} in the lab's directory, from the run {run.name}.")
