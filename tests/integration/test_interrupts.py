"""SIGINT can arrive at any point, including in Python code that Numba's or torch's C code has called."""

from support import ROOT, needs_numba

# Repeats `learn()`, raising SIGINT at one new call site each time, until no call site is left. Prints their count.
INTERRUPT_SCRIPT = """
import gc, itertools, signal, sys
from pathlib import Path
from support import compute_centered_reward, make_lab_env, make_model
from polelab import QTable, Settings
from polelab.lab.logger import TrainingLogger
from polelab.runs.adapter_factory import create_adapter

MODULES_THAT_CALL_C = (".jit", ".struct_pointer", "torch.serialization")
interrupted_sites = set()


def make_dqn():
    return make_model(env=make_lab_env(reward=compute_centered_reward), learning_starts=4, buffer_size=50)


def make_q_table():
    return QTable(Settings(method="q_table"))


def interrupt_at_new_call_site(frame, event, _):
    caller = frame.f_back
    if event == "call" and not frame.f_code.co_name.startswith("<"):
        call_site = caller.f_code, caller.f_lineno, frame.f_code
        if caller.f_globals["__name__"].endswith(MODULES_THAT_CALL_C) and call_site not in interrupted_sites:
            interrupted_sites.add(call_site)
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)


signal.signal(signal.SIGINT, signal.default_int_handler)
for model_factory, step_count in ((make_dqn, 4), (make_q_table, 1)):
    for attempt in itertools.count():
        model = model_factory()
        previous_site_count = len(interrupted_sites)
        logger = TrainingLogger(create_adapter(model, Settings()), Path.cwd)
        sys.setprofile(interrupt_at_new_call_site if attempt else None)  # attempt 0 may compile the kernels
        try:
            model.learn(step_count, logger)
        except KeyboardInterrupt:
            assert logger.serialize_files()
            continue
        finally:
            sys.setprofile(None)
        assert len(interrupted_sites) == previous_site_count, "SIGINT did not raise KeyboardInterrupt"
        if attempt:
            break
gc.collect()
print(len(interrupted_sites))
"""


@needs_numba
def test_sigint_at_any_call_site_raises_keyboard_interrupt_without_crash(lab):
    tests_directory = str(ROOT / "tests")
    process = lab.run_python("-c", f"import sys; sys.path.append({tests_directory!a})\n{INTERRUPT_SCRIPT}")
    assert process.returncode == 0, process.stderr
    assert int(process.stdout.split()[-1]) > 10
