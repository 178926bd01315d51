"""Controller: a user-defined control law as a policy."""

import math

import pytest
from support import ReportPage, assert_log_matches_gymnasium, needs_numba, run_episode

from polelab import Controller, LabError, Plant, Run, Settings, TestPlan, load_run
from polelab.commands.stress import stress_runs
from polelab.grading.grader import GradingConfig, grade_submissions
from polelab.lab.watch import watch_run


def test_controller_is_copied_per_episode_and_rounded_to_nearest_force_level(tmp_path):
    class Ramp:
        call_count = 0

        def __call__(self, x, x_dot, theta, theta_dot):
            self.call_count += 1
            return -14 + 3 * self.call_count

    ramp = Ramp()
    run = Run(Settings(plant=Plant(force_levels=5), test=TestPlan(episodes=2, steps=8)), tmp_path)
    run.save(Controller(ramp))
    assert run.test()["force"].dropna().tolist() == [-10, -10, -5, 0, 0, 5, 5, 10] * 2
    assert ramp.call_count == 0


@pytest.mark.parametrize(
    "control_law, code, pattern",
    [
        (lambda x: 0, "invalid_value", "def control"),
        (lambda *state: None, "invalid_force", "returned None"),
        (lambda *state: math.nan, "invalid_force", "returned nan"),
        (lambda *state: 1 / 0, "controller_exception", r"(?s)ZeroDivisionError.*test_controller.py, line \d+"),
    ],
)
def test_controller_rejects_invalid_control_law(control_law, code, pattern):
    with pytest.raises(LabError, match=pattern) as exc_info:
        run_episode(Controller(control_law), TestPlan().build_config(Plant()))
    assert exc_info.value.code == code


@needs_numba
def test_pid_example_balances_and_commands_do_not_execute_its_code(lab, monkeypatch):
    monkeypatch.setattr("polelab.evaluation.stress.TRIAL_SECONDS", 0.2)
    edits = {"STRESS": True, "WATCH": True}, ("run.watch()", "run.watch('a.gif', 0.2)")
    lab.edit_script(*edits, script="examples/pid.py").run_in_process("examples/pid.py", figures=True)
    run_directory = lab.get_newest_run()
    run = load_run(run_directory)
    assert_log_matches_gymnasium(run.test)
    assert run.summary["solved"]
    assert "Robustness" in ReportPage(run_directory / "report.html").text
    assert (run_directory / "a.gif").exists()

    grades = grade_submissions([run_directory / "report.html"], GradingConfig(TestPlan()))
    assert grades["checked"].tolist() == [False]
    assert "NOT CHECKED" in grades["note"][0]

    stress_runs([run_directory], None)  # reads the saved stress.json
    (run_directory / "stress.json").unlink()
    with pytest.raises(LabError, match=r"call run.stress\(\) or run.watch\(\)") as stress_error:
        stress_runs([run_directory], None)
    assert stress_error.value.code == "needs_user_code"
    with pytest.raises(LabError) as watch_error:
        watch_run(run)
    assert watch_error.value.code == "needs_user_code"
