"""Read a saved run from its directory, a zip archive or a report. Nothing in it is ever executed."""

import contextlib
import functools
import io
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

lazy import numpy as np
lazy import pandas as pd

from polelab.agents.policy import Policy
from polelab.agents.policy_file import MAX_POLICY_BYTES, load_policy
from polelab.errors import LabError
from polelab.evaluation.metrics import STATE_COLUMNS, EpisodeMetrics
from polelab.evaluation.plan import TestPlan
from polelab.evaluation.stress import StressResult
from polelab.plant import kernels
from polelab.plant.parameters import Disturbance, Plant, StartAt, Starts
from polelab.plant.reference import SineReference, StepReference
from polelab.runs.archives import ReadablePath, read_with_limit
from polelab.runs.edits import summarize_diff
from polelab.runs.settings import Json
from polelab.runs.writer import FORMAT_VERSION, get_module_file
from polelab.sb3.modifications import Modification, ModificationKind, describe_modifications
from polelab.validation import Between
lazy from polelab.csv_logs.loaders import MAX_PLAUSIBLE_THETA_RAD, read_log
lazy from polelab.csv_logs.reader import MAX_CSV_FILE_BYTES

_NORMALIZER_NAMES = ("VecNormalize", "NormalizeObservation", "NormalizeReward")
_REFERENCE_CLASSES = frozendict(StepReference=StepReference, SineReference=SineReference)
MAX_JSON_BYTES = 10_000_000
_RUN_FILES = """settings.json summary.json report.html notes.txt edits.diff model.zip model.pt policy.npz
vecnormalize.pkl checkpoints.json test.csv train.csv progress.csv theta_t.png states.png policy.png training.png
bode_nyquist.png table_growth.png stress.png stress.csv stress.json model_weights.h""".split()
_COMPARISON_FILES = """settings.json summary.json report.html notes.txt edits.diff runs.csv summary.csv .lock
differences.csv episodes.csv search.csv comparison.png results.jsonl key.txt""".split()


class SavedRun:
    """A saved run. `test`, `train` and `progress` are pandas tables; `settings` and `summary` are dicts.

    Each file is read on first access, which raises LabError if the file is missing or damaged.
    """

    def __init__(self, directory: ReadablePath, name: str = "") -> None:
        self.folder = directory
        self.name = name or directory.name

    def __repr__(self) -> str:
        return f"SavedRun({self.name!r}: .test .train .progress .settings .summary .policy)"

    def _read_file(self, file_name: str, max_bytes: int) -> bytes:
        path = self.folder / file_name
        if not path.is_file():
            raise LabError(f"{self.name} has no {file_name}. Give a complete run directory.", code="missing_run_file")
        return read_with_limit(path, max_bytes)

    def _make_damaged_file_error(self, file_name: str, cause: str) -> LabError:
        return LabError(f"{file_name} of {self.name} is damaged: {cause}", code="damaged_run_file")

    def _read_json(self, file_name: str) -> Json:
        encoded = self._read_file(file_name, MAX_JSON_BYTES)
        try:
            content = json.loads(encoded)
        except (ValueError, RecursionError) as error:
            raise self._make_damaged_file_error(file_name, str(error)) from None
        if not isinstance(content, dict):
            raise self._make_damaged_file_error(file_name, f"expected a JSON object, found {type(content).__name__}.")
        return content

    def _get_string_list(self, key: str) -> list[str]:
        """Return the entries of `settings[key]` as strings, or [] if the key is absent."""
        return list(map(str, self.settings.get(key) or []))

    @functools.cached_property
    def settings(self) -> Json:
        """The content of settings.json."""
        settings = self._read_json("settings.json")
        format_version = settings.get("format")
        if format_version is None:
            raise LabError(f"{self.name} is not a run of this lab: its settings.json has no format.", code="not_a_run")
        if format_version not in range(1, FORMAT_VERSION + 1):
            raise LabError(
                f"{self.name} has format {str(format_version)[:20]}, and this lab reads "
                f"formats up to {FORMAT_VERSION}. Use the newest version of the lab.",
                code="unsupported_format",
                parameter="format",
                value=format_version,
            )
        return settings

    @functools.cached_property
    def summary(self) -> Json:
        """The content of summary.json."""
        return self._read_json("summary.json")

    @functools.cached_property
    def episodes(self) -> list[EpisodeMetrics]:
        """The metrics of each test episode, from summary.json."""
        try:
            return [EpisodeMetrics.from_json(entry, self.plant.swings_freely) for entry in self.summary["episodes"]]
        except LabError:
            raise
        except (KeyError, TypeError, ValueError) as error:
            raise self._make_damaged_file_error("summary.json", repr(error)) from None

    @functools.cached_property
    def conditions(self) -> tuple[Plant, TestPlan]:
        """The run's plant and test plan, from settings.json."""
        try:
            plan_fields = dict(self.settings["test"])
            start_fields = dict(plan_fields["starts"])
            starts_class = StartAt if start_fields.pop("kind") == "StartAt" else Starts
            plan_fields["starts"] = starts_class(**start_fields)
            disturbance_fields = dict(plan_fields["disturbance"])
            ranges = {name: Between(*value) for name, value in disturbance_fields.items() if isinstance(value, list)}
            plan_fields["disturbance"] = Disturbance(**disturbance_fields | ranges)
            if plan_fields.get("reference"):
                reference_fields = dict(plan_fields["reference"])
                plan_fields["reference"] = _REFERENCE_CLASSES[reference_fields.pop("kind")](**reference_fields)
            return Plant(**self.settings["plant"]), TestPlan(**plan_fields)
        except LabError:
            raise
        except (KeyError, TypeError, ValueError) as error:
            raise self._make_damaged_file_error("settings.json", repr(error)) from None

    @functools.cached_property
    def env_modifications(self) -> tuple[Modification, ...]:
        """The modifications of the run's env. The commands cannot reproduce them, because they run no user code."""
        if "env_modifications" in self.settings:
            try:
                modifications = [
                    Modification(ModificationKind(entry["kind"]), str(entry["name"]))
                    for entry in self.settings["env_modifications"]
                ]
            except (KeyError, TypeError, ValueError) as error:
                raise self._make_damaged_file_error("settings.json", repr(error)) from None
        else:
            modifications = self._migrate_env_changes()
        varying = [name for name in self._get_string_list("varying") if name in vars(Plant())]
        return *modifications, *(Modification(ModificationKind.VARYING_PARAMETER, name) for name in varying)

    def _migrate_env_changes(self) -> list[Modification]:
        """Return the modifications of a run from before version 4.0, which saved only their descriptions.

        Before format 3, changes of the plant were listed with those of the model, in `changed_in_training`.
        """
        changes = self._get_string_list("changed_in_training")
        plant_changes = [change for change in changes if change.split(" ")[0] in vars(Plant())]
        return [
            Modification(ModificationKind.NORMALIZER if name in _NORMALIZER_NAMES else ModificationKind.OTHER, name)
            for name in (*self._get_string_list("env_changes"), *plant_changes)
        ]

    @property
    def env_description(self) -> str:
        """`env_modifications` as text for display."""
        return describe_modifications(self.env_modifications)[:300]

    @functools.cached_property
    def needs_user_code(self) -> bool:
        """Whether policy.npz alone fails to reproduce the forces of the run's test.

        The test saves this flag. For a run from before version 4.0, or one with no test, it is derived from the log.
        """
        if not self.has_policy:
            return bool(self.user_code_description)
        saved_flag = self.settings.get("needs_user_code")
        if saved_flag is not None:
            return bool(saved_flag)
        if not self.env_modifications:
            return False
        varying = self._get_string_list("varying") + self._get_string_list("varying_in_test")
        return "force_n" in varying or not self._can_reproduce_logged_actions()

    @property
    def user_code_description(self) -> str:
        """The user code that took part in the test, as text for display. Empty if there was none."""
        controller = "a Controller" if self.settings.get("method") == "controller" else ""
        parts = [controller, self.env_description, *self._get_string_list("model_changes")]
        return ", ".join(filter(None, parts))[:300]

    @property
    def has_policy(self) -> bool:
        """Whether `policy_file` exists."""
        return (self.folder / self.policy_file).is_file()

    @property
    def script_file(self) -> str:
        """The file name of the script's copy in the run directory."""
        return PurePosixPath(str(self.settings.get("script"))).name

    @functools.cached_property
    def script(self) -> str:
        """The script's source text, which must never be executed. Empty if the run has no script."""
        return self._read_source(self.script_file or "?")

    @property
    def module_files(self) -> dict[str, str]:
        """The file name of each user module's copy in the run directory, by the module's path in the lab."""
        return {module_path: get_module_file(module_path) for module_path in self._get_string_list("modules")}

    @functools.cached_property
    def modules(self) -> dict[str, str]:
        """The source text of each user module that the script imported, by its path in the lab."""
        return {module_path: self._read_source(file_name) for module_path, file_name in self.module_files.items()}

    def _read_source(self, file_name: str) -> str:
        path = self.folder / file_name
        content = read_with_limit(path, MAX_JSON_BYTES) if path.is_file() else b""
        return content.decode("utf-8-sig", "replace")

    @functools.cached_property
    def edits_diff(self) -> str | None:
        """The content of edits.diff. None for a run from before version 4.0, or one without a script."""
        if not (self.folder / "edits.diff").is_file():
            return None
        return self._read_file("edits.diff", MAX_JSON_BYTES).decode("utf-8", "replace")

    def describe_edits(self, max_length: int = 160) -> str:
        """Return one line of at most `max_length` characters that names the run's edits."""
        if self.edits_diff is None:
            return "edits not recorded" if self.settings.get("script") else "no script"
        return summarize_diff(self.edits_diff, max_length)

    def is_output_file(self, file_name: str) -> bool:
        """Return True if the lab itself writes a file called `file_name` to this directory."""
        with contextlib.suppress(LabError):
            if file_name in (self.script_file, *self.module_files.values()):
                return True
        return file_name in (_COMPARISON_FILES if is_comparison(self) else _RUN_FILES)

    @functools.cached_property
    def saved_stress(self) -> StressResult | None:
        """The result that `run.stress()` saved in stress.json, or None."""
        if not (self.folder / "stress.json").is_file():
            return None
        content = self._read_json("stress.json")
        try:
            return StressResult.from_json(content)
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise self._make_damaged_file_error("stress.json", str(error)) from None

    @property
    def plant(self) -> Plant:
        """The run's plant, from settings.json."""
        return self.conditions[0]

    @property
    def policy_file(self) -> str:
        """The relative path of the tested policy: the final one, unless the test plan selects the best checkpoint."""
        _, test_plan = self.conditions
        best_file = "best/policy.npz" if self.settings.get("steps_trained") else None  # only training makes one
        return test_plan.select_model("policy.npz", best_file)

    @functools.cached_property
    def policy(self) -> Policy:
        """The tested policy. Raises LabError if it exists only as user code."""
        file_name = self.policy_file
        if self.settings.get("method") == "controller":
            raise LabError(
                f"The controller of {self.name} is code in its script, and commands run no code. "
                "Its own test is in its report. In the script, call run.stress() or run.watch().",
                code="needs_user_code",
            )
        if self.user_code_description and not self.has_policy:
            raise LabError(
                f"The policy of {self.name} needs its script's own code "
                f"({self.user_code_description}), and commands run no code. "
                "Its own test is in its report. In the script, call run.stress() or run.watch().",
                code="needs_user_code",
            )
        policy = load_policy(io.BytesIO(self._read_file(file_name, MAX_POLICY_BYTES)))
        if policy.force_levels != self.plant.force_levels:
            raise LabError(
                f"{file_name} has {policy.force_levels} force levels, "
                f"but settings.json has force_levels = {self.plant.force_levels}.",
                code="force_levels_mismatch",
                parameter="force_levels",
                value=policy.force_levels,
            )
        return policy

    def _can_reproduce_logged_actions(self) -> bool:
        """Return True if the saved policy selects the actions in test.csv, so that no wrapper altered them."""
        policy = self.policy
        if not isinstance(self.folder, Path) or not (self.folder / "test.csv").is_file():
            return False
        rows = self.test.dropna(subset="action").head(2_000)
        observation = np.zeros(kernels.get_observation_size(policy.memory_steps))
        observations = []
        previous_action = 0
        for step, *state, action in rows[["step", *STATE_COLUMNS, "action"]].to_numpy(float).tolist():
            if step:
                kernels.push_observation(observation, previous_action, policy.force_levels, tuple(state))
            else:
                kernels.reset_observation(observation, tuple(state))
            observations.append(observation.copy())
            previous_action = int(action)
        greedy_actions = policy.compute_values(np.array(observations)).argmax(axis=1)
        return bool((greedy_actions == rows["action"].to_numpy(int)).mean() > 0.98)

    def read_test(self, rename: Mapping[str, str] | None = None, requested_columns: Sequence[str] = ()) -> pd.DataFrame:
        """Read test.csv with `read_log`, which defines `rename` and `requested_columns`.

        Raises:
            LabError: The run is inside a report or a zip archive, or the file is invalid.
        """
        if not isinstance(self.folder, Path):
            raise LabError(f"Download test.csv from {self.name}, and give that file.", code="log_in_archive")
        theta_limit_rad = math.inf if self.env_modifications else self.plant.theta_limit_rad
        max_theta_rad = max(MAX_PLAUSIBLE_THETA_RAD, theta_limit_rad)
        return read_log(self.folder / "test.csv", self.plant.time_step_s, rename, max_theta_rad, requested_columns)

    @functools.cached_property
    def test(self) -> pd.DataFrame:
        """The contents of test.csv: one row per test step."""
        return self.read_test()

    @functools.cached_property
    def train(self) -> pd.DataFrame:
        """The contents of train.csv: one row per training episode."""
        return pd.read_csv(io.BytesIO(self._read_file("train.csv", MAX_CSV_FILE_BYTES)))

    @functools.cached_property
    def progress(self) -> pd.DataFrame:
        """The contents of progress.csv: one row per evaluation."""
        return pd.read_csv(io.BytesIO(self._read_file("progress.csv", MAX_CSV_FILE_BYTES)))


def is_comparison(source: Path | SavedRun) -> bool:
    """Return True if `source` has the settings.json of a comparison."""
    run = source if isinstance(source, SavedRun) else SavedRun(source)
    with contextlib.suppress(LabError):
        return "compare" in run.settings
    return False


def list_variant_runs(comparison_directory: Path) -> list[Path]:
    """Return the run directory of each variant's median seed, in the order of the variants."""
    directories = [path.parent for path in comparison_directory.glob("[0-9]*/settings.json")]
    return sorted(directories, key=lambda directory: directory.name.partition("-")[0].zfill(9))
