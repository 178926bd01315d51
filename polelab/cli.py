"""The `polelab` command line: the argument parser, and one handler per command.

Like `bootstrap`, this module must load without third-party packages. Its imports are lazy: most need packages
that exist only after setup, and a user's random.py would break others before it can be reported.
"""

import os
import sys
from collections.abc import Callable
from pathlib import Path
lazy import argparse
lazy import dataclasses
lazy import glob
lazy from importlib.util import find_spec

from polelab.bootstrap.paths import find_lab_root, format_shell_path
from polelab.bootstrap.script_checks import check_shadowing_files
from polelab.errors import LabError
lazy from polelab.bootstrap import distribution, doctor, launcher, signals, vendored
lazy from polelab.bootstrap.cures import need
lazy from polelab.commands import play
lazy from polelab.commands.evaluate import evaluate_runs
lazy from polelab.commands.export import export_header
lazy from polelab.commands.list import list_runs
lazy from polelab.commands.plot import plot_logs
lazy from polelab.commands.report import write_hand_in
lazy from polelab.commands.stress import stress_runs
lazy from polelab.evaluation.plan import MAX_TEST_STEPS, TestPlan
lazy from polelab.grading.grader import DEFAULT_EPISODE_COUNT, GradingConfig
lazy from polelab.lab import watch
lazy from polelab.lab.reporting import rebuild
lazy from polelab.runs.lookup import find_newest_run, load_run
lazy from polelab.validation import make_float_validator

type Handler = Callable[[argparse.Namespace, Path | None], int]  # returns the exit status


def build_parser() -> argparse.ArgumentParser:
    """Return the parser. Each command sets `handler`, which takes the options and the lab root."""
    parser = argparse.ArgumentParser("polelab", description="The CartPole DQN lab. To train: python Pole_cart.py")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")

    def add_command(name: str, handler: Handler, description: str, nargs: str = "") -> Callable[..., object]:
        """Add a command that takes no run, one (`nargs` "?") or many ("*"). Return its `add_argument`."""
        subparser = subparsers.add_parser(name, help=description, description=description)
        subparser.set_defaults(handler=handler)
        if nargs:
            subparser.add_argument("runs", nargs=nargs, metavar="RUN", help="default: the newest run")
        return subparser.add_argument

    add_option = add_command("list", _handle_list, "show each run and comparison in logs/, with its result and edits")
    add_option("--csv", type=Path, metavar="FILE", help="also write the table here")

    add_option = add_command(
        "evaluate", _handle_evaluate, "retest reports, run directories, zips, or a directory of them", "*"
    )
    add_option("--like", type=Path, metavar="RUN", help="use that run's plant and test for everyone")
    add_option("--episodes", type=float, metavar="N", help="default: 100")
    add_option("--steps", type=float, metavar="N", help="in an episode; default: 500, or as in that run")
    add_option("--seed", type=int, default=0, metavar="N", help="choose another set of episodes")
    add_option("--own-plant", action="store_true", help="use each run's plant, not the standard one")
    add_option("--csv", type=Path, metavar="FILE", help="write a row for each run")
    add_option("--students", type=Path, metavar="FILE", help="write a CSV row for each hand-in, from its final run")
    add_option("--answers", type=Path, metavar="FILE", help="write one HTML page of all answers, by question")
    add_option("--questions", type=Path, metavar="FILE", help="for those two; default: the handed-out hand_in.md")
    add_option("--zip-encoding", default="gbk", metavar="NAME", help="of names in zips from Windows")

    add_option = add_command("plot", _handle_plot, "overlay the logs of runs, comparisons or CSV files", "*")
    add_option("--rename", action="append", default=[], metavar="OLD=NEW", help="say what a column is")
    add_option("--time-step", type=float, default=0.02, metavar="S", help="of a column named as step")
    add_option("--labels", nargs="+", default=[], metavar="TEXT", help="one for each run or file")
    add_option("--title", default="", metavar="TEXT")
    add_option("--columns", nargs="+", default=[], metavar="NAME", help="such as: x theta action")
    add_option("--episodes", nargs="+", type=int, default=[], metavar="N", help="such as: 1 3")
    add_option("--time", nargs=2, type=float, metavar=("FROM", "TO"), help="in seconds")
    add_option("--out", type=Path, metavar="FILE", help=".png, .pdf or .svg; default: plot.png")

    add_option = add_command("stress", _handle_stress, "measure robustness beside LQR", "*")
    add_option("--out", type=Path, metavar="FILE", help=".png, .pdf or .svg")

    add_option = add_command("watch", _handle_watch, "see a policy balance, and push it", "?")
    add_option("--gif", type=Path, metavar="FILE", help="write a GIF; needs no display")
    add_option("--seconds", type=float, default=10, metavar="S", help="the GIF's length; default: 10")

    add_option = add_command("export", _handle_export, "write a policy as a C header, for a microcontroller", "?")
    add_option("--out", type=Path, metavar="FILE", help="default: model_weights.h in the run directory")
    add_option("--prefix", default="", metavar="NAME", help="start every C name with this, to include two headers")

    add_command("report", _handle_report, "make hand_in.html from hand_in.md, or rebuild a run's own report", "?")
    add_command("play", _handle_play, "balance the pole yourself, against a run", "?")
    add_command("doctor", _handle_doctor, "check the installation, and give a hint for each problem")
    add_command("selftest", _handle_selftest, "set up if needed, then run the tests; other options go to pytest")

    add_option = add_command("new", _handle_new, "create a new lab directory")
    add_option("directory", type=Path, metavar="DIR")

    add_option = add_command("package", _handle_package, "build the zip for the class")
    add_option("--out", type=Path, default=Path("class5.zip"), metavar="FILE", help="default: class5.zip")
    return parser


def main() -> int:
    """Run the command in `sys.argv`, and return its exit status."""
    lab_root = find_lab_root()
    try:
        if lab_root:
            check_shadowing_files(lab_root)
    except LabError as error:  # printed here, before any import that the shadowing file could break
        print(f"Error: {error}", file=sys.stderr)
        return 1
    parser = build_parser()
    options, extra_arguments = parser.parse_known_args()
    if options.command == "selftest":
        options.pytest_arguments = extra_arguments
    elif extra_arguments:
        parser.error(f"unrecognized arguments: {' '.join(extra_arguments)}")
    if options.command is None:
        parser.print_help()
        return 0
    signals.install_handlers()
    if lab_root and options.command not in ("new", "doctor", "package"):  # these need no third-party packages
        _enter_environment(lab_root)
    handler: Handler = options.handler
    return handler(options, lab_root)


def _enter_environment(lab_root: Path) -> None:
    """Set up the lab's environment and, if necessary, re-execute this command in it."""
    entry_code = f"import sys; sys.path[0] = {ascii(str(lab_root))}; import polelab.__main__"
    launcher.ensure_environment(lab_root, ["-c", entry_code, *sys.argv[1:]])


def _require_lab_root(lab_root: Path | None) -> Path:
    if lab_root is None:
        raise LabError(
            "Run this in the directory that has Pole_cart.py. `polelab new DIR` creates one.", code="missing_lab_root"
        )
    return lab_root


def _get_logs_directory(lab_root: Path | None) -> Path:
    return (lab_root or Path.cwd()) / "logs"


def _resolve_run_paths(
    options: argparse.Namespace, lab_root: Path | None, required_file: str = "train.csv"
) -> list[Path]:
    """Return the RUN arguments with wildcards expanded, or else the newest run that has `required_file`."""
    patterns = [options.runs] if isinstance(options.runs, str) else options.runs or []
    paths: list[Path] = []
    for pattern in patterns:  # Windows shells do not expand wildcards
        matches = [] if os.path.exists(pattern) else sorted(glob.glob(pattern))
        paths += map(Path, matches or [pattern])
    if paths:
        return paths
    logs_directory = _get_logs_directory(lab_root)
    newest_run = find_newest_run(logs_directory, required_file)
    return [newest_run.relative_to(Path.cwd()) if logs_directory.parent == Path.cwd() else newest_run]


def _resolve_policy_paths(options: argparse.Namespace, lab_root: Path | None) -> list[Path]:
    """Return the RUN arguments, or else the newest run that has a policy, whose path is printed."""
    paths = _resolve_run_paths(options, lab_root, "policy.npz")
    if not options.runs:
        print(f"Using {format_shell_path(paths[0])}, the newest run that has a policy.")
    return paths


def _handle_list(options: argparse.Namespace, lab_root: Path | None) -> int:
    list_runs(_get_logs_directory(lab_root), options.csv)
    return 0


def _handle_evaluate(options: argparse.Namespace, lab_root: Path | None) -> int:
    paths = _resolve_run_paths(options, lab_root)
    reference = load_run(options.like) if options.like else None
    test_plan = reference.conditions[1] if reference else TestPlan()
    if options.steps is not None:
        test_plan = dataclasses.replace(test_plan, episodes=1, steps=options.steps)
    if reference:
        test_plan.validate_reference(reference.plant)
    default_episode_count = min(DEFAULT_EPISODE_COUNT, MAX_TEST_STEPS // test_plan.steps)
    episode_count = default_episode_count if options.episodes is None else options.episodes
    test_plan = dataclasses.replace(test_plan, episodes=episode_count)
    return evaluate_runs(
        paths,
        GradingConfig(test_plan, options.seed, options.own_plant, reference),
        options.csv,
        options.zip_encoding,
        students_path=options.students,
        answers_path=options.answers,
        questions_path=options.questions,
    )


def _handle_plot(options: argparse.Namespace, lab_root: Path | None) -> int:
    plot_logs(
        _resolve_run_paths(options, lab_root, "test.csv"),
        columns=options.columns,
        episodes=options.episodes,
        times=options.time,
        out=options.out,
        rename=options.rename,
        labels=options.labels,
        title=options.title,
        time_step_s=options.time_step,
    )
    return 0


def _handle_stress(options: argparse.Namespace, lab_root: Path | None) -> int:
    stress_runs(_resolve_policy_paths(options, lab_root), options.out)
    return 0


def _handle_watch(options: argparse.Namespace, lab_root: Path | None) -> int:
    run = load_run(_resolve_policy_paths(options, lab_root)[0])
    seconds = make_float_validator(0.1, 60)("--seconds", options.seconds)
    watch.watch_run(run, options.gif, seconds)
    return 0


def _handle_export(options: argparse.Namespace, lab_root: Path | None) -> int:
    run = load_run(_resolve_policy_paths(options, lab_root)[0])
    export_header(run, options.out, options.prefix)
    return 0


def _handle_report(options: argparse.Namespace, lab_root: Path | None) -> int:
    path = _resolve_run_paths(options, lab_root, "summary.json")[0]
    if path.suffix.lower() in (".md", ".txt"):
        write_hand_in(path)
    else:
        rebuild(path)
    return 0


def _handle_play(options: argparse.Namespace, lab_root: Path | None) -> int:
    try:
        opponent = load_run(_resolve_policy_paths(options, lab_root)[0])
    except LabError as error:
        if error.code != "no_runs":
            raise
        opponent = None
    play.play_game(opponent, _get_logs_directory(lab_root))
    return 0


def _handle_doctor(options: argparse.Namespace, lab_root: Path | None) -> int:
    report = doctor.InstallationReport(_require_lab_root(lab_root))
    print("Paste all of this when you ask for help.\n")
    print("\n".join(f"  {name:<19} {fact}" for name, fact in report.facts.items()) + "\n")
    print("\n".join(f"Fault: {problem}" for problem in report.problems) or "No fault found.")
    return 1 if report.problems else 0


def _handle_selftest(options: argparse.Namespace, lab_root: Path | None) -> int:
    os.chdir(_require_lab_root(lab_root))
    pytest = need("pytest", "selftest")
    xdist_arguments = ["--numprocesses=logical", "--maxprocesses=4", "--dist=worksteal"] if find_spec("xdist") else []
    return int(pytest.main([*xdist_arguments, *options.pytest_arguments]))


def _handle_new(options: argparse.Namespace, lab_root: Path | None) -> int:
    distribution.create_lab(options.directory)
    print(f"Made a new lab. Run it with: python {format_shell_path(options.directory / 'Pole_cart.py')}")
    return 0


def _handle_package(options: argparse.Namespace, lab_root: Path | None) -> int:
    lab_root = _require_lab_root(lab_root)
    if vendored.find_missing_libraries(lab_root):
        launcher.unpack_libraries(lab_root, Path(sys.executable))
    distribution.build_zip(lab_root, options.out)
    print(f"Wrote {format_shell_path(options.out)} ({options.out.stat().st_size / 1e6:.1f} MB)")
    if missing_lines := distribution.find_missing_exercise_lines(lab_root):
        print("Note: docs/exercises.md names lines that your scripts lack. Edit it, and run `package` again.")
        print("\n".join(f"  {description}" for description in missing_lines))
    return 0
