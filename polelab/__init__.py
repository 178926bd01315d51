"""The CartPole DQN lab. Each name is imported on first use, so `import polelab` needs no other package.

This file must parse on Python 3.9, so that an old Python reaches the version check.
"""

import sys

__version__ = "4.0.0"

MINIMUM_PYTHON = (3, 15)

if sys.version_info < MINIMUM_PYTHON:
    _required = ".".join(map(str, MINIMUM_PYTHON))
    sys.exit(
        f"Error: this is Python {sys.version.split()[0]}, and the lab needs Python {_required} or newer.\n"
        "Install it from https://www.python.org/downloads/ (on Windows, the x64 one), and run this with "
        f"`python{_required}`, or on Windows with `py -{_required}`."
    )

# The same as `lazy from ... import ...`, which is a syntax error before Python 3.15.
__lazy_modules__ = [
    "polelab.agents.controller",
    "polelab.agents.q_table",
    "polelab.csv_logs.loaders",
    "polelab.errors",
    "polelab.evaluation.plan",
    "polelab.fastdqn.model",
    "polelab.lab.compare",
    "polelab.lab.run",
    "polelab.plant.parameters",
    "polelab.plant.reference",
    "polelab.plant.reward",
    "polelab.plant.wrapper",
    "polelab.runs.lookup",
    "polelab.runs.settings",
    "polelab.validation",
]

from polelab import startup as startup  # not lazy: it records the state of the process
from polelab.agents.controller import Controller
from polelab.agents.q_table import QTable
from polelab.csv_logs.loaders import read_log
from polelab.errors import LabError
from polelab.evaluation.plan import TestPlan
from polelab.fastdqn.model import FastDQN, dqn_class
from polelab.lab.compare import compare
from polelab.lab.run import Run
from polelab.plant.parameters import Disturbance, Plant, StartAt, Starts
from polelab.plant.reference import SineReference, StepReference
from polelab.plant.reward import plus_one
from polelab.plant.wrapper import CartPoleLab
from polelab.runs.lookup import load_run
from polelab.runs.settings import Settings
from polelab.validation import Between

__all__ = [
    "Between",
    "CartPoleLab",
    "Controller",
    "Disturbance",
    "FastDQN",
    "LabError",
    "Plant",
    "QTable",
    "Run",
    "Settings",
    "SineReference",
    "StartAt",
    "Starts",
    "StepReference",
    "TestPlan",
    "compare",
    "dqn_class",
    "load_run",
    "plus_one",
    "read_log",
]
