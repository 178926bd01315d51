"""Tests of the source edits that a COMPARE grid produces, and of the errors for invalid keys."""

import ast
import random
import sys

import numpy as np
import pytest
from stable_baselines3.common.utils import LinearSchedule
from support import STANDARD_SCRIPTS, apply_edits
from torch import nn

from polelab import Disturbance, LabError, Plant, Starts, plus_one
from polelab.comparison.grid import expand_grid

SCRIPT = (STANDARD_SCRIPTS / "Pole_cart.py").read_text()


RUN_SUFFIX = "\nlambda: Run()"  # passes the check for a Run, and does nothing
GUARD = "if COMPARE:\n  compare(__file__, COMPARE, SEEDS)\n"


def build_variants(directory, grid, text=SCRIPT, suffix=RUN_SUFFIX):
    source = text if isinstance(text, bytes) else text.encode()
    (directory / "script.py").write_bytes(source + suffix.encode())
    return expand_grid(directory / "script.py", directory, grid, 1, sys._getframe(1))


def execute_variant(variant):
    namespace = {}
    exec(variant.script.text, namespace)
    return namespace


def get_changed_lines(directory, grid, text=SCRIPT):
    """Return the lines that `grid` changes in `text`, without comments."""
    (variant,) = build_variants(directory, grid, text)
    lines = variant.script.text.decode().removesuffix(RUN_SUFFIX).splitlines()
    original_lines = set(text.splitlines())
    assert len(lines) == len(text.splitlines())
    return [line.partition("  #")[0].strip() for line in lines if line not in original_lines]


@pytest.mark.parametrize(
    "key, value, lines",
    [
        ("gamma", np.float64(0.5), ["gamma=0.5,"]),
        ("total_steps", 30_000, ["TOTAL_STEPS = 30000"]),
        ("episode_steps", 9, ["EPISODE_STEPS = 9"]),
        ("fast", False, ["FAST = False"]),
        ("net_arch", (8,), ["net_arch=(8,),"]),
        ("activation_fn", nn.Tanh, ["import torch.nn", "activation_fn=torch.nn.Tanh,"]),
        ("starts", Starts(x_m=1), ["STARTS = Starts(x_m=1.0)"]),
        ("plant", Plant(force_n=5), ["PLANT = Plant(force_n=5.0)"]),
        ("disturbance", Disturbance(delay_steps=1), ["DISTURBANCE = Disturbance(delay_steps=1)"]),
        ("force_levels", 3, ["force_levels=3,"]),
        ("integrator", "semi-implicit", ["theta_limit_deg=12.0, integrator='semi-implicit',"]),
        ("double", True, ["seed=SEED, double=True,"]),
        ("max_grad_norm", np.inf, ['seed=SEED, max_grad_norm=float("inf"),']),
        ("TEST.steps", 9, ["steps=9,"]),
        ("test.model", "best", ["model='best',"]),
        ("TEST.disturbance.delay_steps", 2, ["disturbance=Disturbance(delay_steps=2),"]),
        ("TEST.delay_steps", 2, ["disturbance=Disturbance(delay_steps=2),"]),
        ("DISTURBANCE.push_n", 2, ["DISTURBANCE = Disturbance(push_n=2)"]),
        ("DQN.gamma", 0.5, ["gamma=0.5,"]),
        ("DQN.net_arch", [8], ["net_arch=[8],"]),
        ("activation_fn", "nn.Tanh", ["activation_fn=nn.Tanh,"]),
        ("name", "plus_one", ["NAME = 'plus_one'"]),
        ("reward", "reward", []),
    ],
)
def test_expand_grid_edits_standard_script(tmp_path, key, value, lines):
    assert get_changed_lines(tmp_path, {key: [value]}) == lines


@pytest.mark.parametrize(
    "text, grid, lines",
    [
        ("def f(x, weight=2.0): pass", {"weight": [3]}, ["def f(x, weight=3): pass"]),
        ("KP, KD = 1, 2\nKD", {"kd": [3]}, ["KP, KD = 1, 3"]),
        ("Q = 1\nq = 2\nq, Q", {"q": [3]}, ["q = 3"]),
        ("if __name__:\n  K: float = 1\nK", {"K": [3]}, ["K: float = 3"]),
        ("class W:\n  GAIN = 1", {"GAIN": [3]}, ["GAIN = 3"]),
        ("def f(self):\n  self.gain = 1", {"gain": [3]}, ["self.gain = 3"]),
        ("f({'a': 1})", {"a": ["\u89d2"]}, ["f({'a': '\u89d2'})"]),
        ("f('\u89d2\u5ea6', a=(1 + 1))", {"a": [3]}, ["f('\u89d2\u5ea6', a=(3))"]),
        ("GAMMA = 1\nf(gamma=2)", {"gamma": [3]}, ["f(gamma=3)"]),
        ("Plant()", {"force_n": [3]}, ["Plant(force_n=3)"]),
        ("DQN('MlpPolicy', env,)", {"tau": [1]}, ["DQN('MlpPolicy', env,tau=1)"]),
        (
            "DQN('MlpPolicy', env)",
            {"net_arch": [[8]]},
            ["DQN('MlpPolicy', env, policy_kwargs=dict(net_arch=[8]))"],
        ),
        ("C = dict(a=1)\nB = {'x': C}\nf(a=2)", {"a": [3]}, ["f(a=3)"]),
        ("K = 1\nK\nif GRID:\n  compare(f, GRID)", {"K": [3]}, ["K = 3"]),
    ],
)
def test_expand_grid_edits_any_variable_or_keyword(tmp_path, text, grid, lines):
    assert get_changed_lines(tmp_path, grid, text) == lines


def test_expand_grid_applies_keyword_inside_replaced_variable(tmp_path):
    (variant,) = build_variants(tmp_path, {"half_length_m": [1], "p": [Plant()]}, "P = Plant(\n force_n=1)\nP")
    assert b"P = polelab.Plant(half_length_m=1)" in variant.script.text


REWARD_SOURCE = """
import math

def reward(*call): return 1.0
def shaped(*call): return reward(*call) - 3
def scaled(reward): return 2 * reward(0)
RESULT = scaled(reward)
"""


def constant_reward(*call):
    return 7.0


def test_expand_grid_replaces_function_references(tmp_path):
    def get_result(variant):
        namespace = execute_variant(variant)
        return namespace["RESULT"]

    grid = {"reward": ["reward", "shaped", "plus_one", constant_reward, lambda *_: math.pi]}  # noqa: F821
    text = REWARD_SOURCE.replace("reward(0)", "reward(*[0] * 6)")
    variants = expand_grid_from_caller(tmp_path, text, grid)
    assert list(map(get_result, variants)) == [2, -4, 2, 14, 2 * np.pi]
    assert variants[-1].edits == {"reward": "lambda *_: math.pi"}
    assert get_result(build_variants(tmp_path, {"reward": [plus_one]}, text)[0]) == 2


def expand_grid_from_caller(directory, text, grid):
    """Expand `grid` from a generated compare() call, because a lambda's source is copied from that call."""

    def compare(*_):
        variants.extend(expand_grid(script, directory, grid, 1, sys._getframe(1)))

    variants = []
    script = directory / "script.py"
    script.write_text(text + RUN_SUFFIX)
    caller = directory / "caller.py"
    code = "compare(0, {'reward': [0, 0, 0, 0, lambda *_: math.pi]})"
    caller.write_text(code)
    namespace = {"__name__": __name__, "constant_reward": constant_reward, "compare": compare}
    exec(compile(code, str(caller), "exec"), namespace)
    return variants


def test_serializer_writes_schedule_and_array(tmp_path):
    (variant,) = build_variants(tmp_path, {"A": [LinearSchedule(1, 2, 0.5)], "B": [np.eye(2)]}, "A=1\nB=1\nA, B")
    namespace = execute_variant(variant)
    assert namespace["A"](0.75) == 1.5
    assert namespace["B"].trace() == 2


@pytest.mark.parametrize(
    "grid, code, parameter, pattern",
    [
        ({"gama": [0.9]}, "unknown_name", "gama", "has no 'gama'. Did you mean 'gamma'"),
        ({"TEST.step": [9]}, "unknown_name", "TEST.step", "'TEST.steps'"),
        ({"SEED.x": [9]}, "invalid_qualifier", "SEED", "SEED = ..."),
        ({"sb3.K": [9]}, "key_in_imported_module", "sb3", "script.py"),
        ({"gamma": 0.9}, "invalid_value", "COMPARE['gamma']", "as a list"),
        ({"gamma": [0.9, 0.9]}, "invalid_value", "COMPARE['gamma']", "twice"),
        ({"net_arch": [64, 64]}, "invalid_value", "COMPARE['net_arch']", "twice"),
        ({"reward": ["rewrad"]}, "unknown_name", "rewrad", "'reward'"),
        ({"seed": [1, 2]}, "seed_in_grid", "seed", "COMPARE_SEEDS"),
        ({"steps": [1], "TEST.steps": [2]}, "duplicate_key", "TEST.steps", "'steps' and 'TEST.steps'"),
        ({"script": ["absent.py"]}, "script_not_found", "script", "absent.py"),
        ({"reward": [lambda *_: 0]}, "unserializable_value", "reward", "script.py"),
        ({"batch_size": range(1, 10**9), "gamma": [0.9]}, "too_many_runs", "COMPARE", "100,000"),
        (
            {"delay_steps": [1]},
            "ambiguous_key",
            "delay_steps",
            r'(?s)line \d+: DISTURBANCE = .*line \d+: disturbance=.*"DISTURBANCE.delay_steps" or',
        ),
    ],
)
def test_expand_grid_rejects_invalid_grid(tmp_path, grid, code, parameter, pattern):
    with pytest.raises(LabError, match=pattern) as error:
        build_variants(tmp_path, grid)
    assert error.value.code == code
    assert error.value.parameter == parameter


@pytest.mark.parametrize(
    "text, code, pattern",
    [
        ("K = 1", "unused_variable", "script.py uses K"),
        ("K = 1\nK = 2\nK", "ambiguous_key", "(?s)occurs more than once.*line 1: K = 1\n  line 2: K = 2"),
        ("def f(K=1): g(K=K)", "ambiguous_key", "line 1: def f"),
        ("for K in (1, 2): K", "unsupported_assignment", "line 1: for K in"),
        ("K = (", "syntax_error", "script.py, line 1"),
    ],
)
def test_expand_grid_reports_uneditable_lines(tmp_path, text, code, pattern):
    with pytest.raises(LabError, match=pattern) as error:
        build_variants(tmp_path, {"K": [3]}, text)
    assert error.value.code == code


def test_expand_grid_rejects_caret_power(tmp_path):
    with pytest.raises(LabError, match=r"\^ is not a power"):
        build_variants(tmp_path, {"K": [3]}, "K = 10^5")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "gbk"])
def test_expand_grid_reads_windows_encodings(tmp_path, encoding):
    declaration = "# coding: gbk\n" if encoding == "gbk" else ""
    text = declaration + "A = '\u89d2'; K = 1  # \u5ea6\nK"
    (variant,) = build_variants(tmp_path, {"K": [2]}, text.replace("\n", "\r\n").encode(encoding))
    namespace = execute_variant(variant)
    assert (namespace["A"], namespace["K"]) == ("\u89d2", 2)


def test_apply_edit_changes_only_target_values():
    def get_constants(text):
        return [node.value for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Constant)]

    keys = "SEED TOTAL_STEPS gamma batch_size force_n episodes TEST.steps n_envs verbose".split()
    rng = random.Random(0)
    for _ in range(20):
        edits = {key: rng.random() for key in rng.sample(keys, 3)}
        pairs = zip(get_constants(SCRIPT), get_constants(apply_edits(SCRIPT, [edits])), strict=True)
        assert {new for old, new in pairs if new != old} == set(edits.values())


VALUE_TEMPLATES = [
    "{name} = {value}  # {name} = 0\nVALUES['{name}'] = {name}",
    "unused_{name}, {name} = '\u89d2', {value}\nVALUES['{name}'] = {name}",
    "VALUES.update(\n    {name}={value},\n)",
    "VALUES.update({{'{name}': {value}}})",
    "def get_{name}({name}={value}): return {name}\nVALUES['{name}'] = get_{name}()",
    "class Has_{name}:\n    {name} = {value}\nVALUES['{name}'] = Has_{name}.{name}",
]


@pytest.mark.parametrize("seed", range(5))
def test_key_changes_exactly_one_value(tmp_path, seed):
    rng = random.Random(seed)
    values = [None, 0, -2.5, "", "centre", "math.pi", "VALUES", "a  # b", "it's\n", [1, [2]], (3,)]
    for _ in range(20):
        original_values = {f"key_{index}": rng.choice(values) for index in range(6)}
        blocks = [
            rng.choice(VALUE_TEMPLATES).format(name=name, value=repr(value)) for name, value in original_values.items()
        ]
        text = "\n".join(["import math", "def centre(): pass", "VALUES = {}", *blocks])
        key = rng.choice(list(original_values))
        value = rng.choice([value for value in values if value != original_values[key]])
        (variant,) = build_variants(tmp_path, {key: [value]}, text)
        assert execute_variant(variant)["VALUES"] == original_values | {key: value}
        line_pairs = zip((text + RUN_SUFFIX).split("\n"), variant.script.text.decode().split("\n"), strict=True)
        (line_number,) = [number for number, (old, new) in enumerate(line_pairs, 1) if old != new]
        (line,) = variant.lines
        assert line.startswith(f"line {line_number}: ")
        assert repr(value) in line


@pytest.mark.parametrize(
    "text, expected",
    [
        ("K = None", "'centre'"),
        ("K = 0", "'centre'"),
        ("from my_module import TEXT\nK = TEXT", "'centre'"),
        ("import math\nK = math.pi", "'centre'"),
        ("K = edge", "centre"),
        ("K = lambda: 0", "centre"),
        ("A = edge\nK = A", "centre"),
        ("K = edge if A else centre", "centre"),
        ("from torch import nn\nK = nn.ELU", "centre"),
        ("import my_module\nK = my_module.shape", "centre"),
        ("K = create(2)\nK()", "centre"),
        ("K = create(2)\nf(reward=K)", "centre"),
    ],
)
def test_string_names_function_only_if_it_replaces_function(tmp_path, text, expected):
    (tmp_path / "my_module.py").write_text("TEXT = 'edge'\ndef shape(): pass\nraise SystemExit")
    (variant,) = build_variants(tmp_path, {"K": ["centre"]}, f"def centre(): pass\ndef edge(): pass\n{text}\nK")
    assert variant.edits == {"K": expected}


def test_string_names_function_for_omitted_keyword(tmp_path):
    text = "from torch import nn\nDQN('MlpPolicy', CartPoleLab(env))"
    (variant,) = build_variants(tmp_path, {"activation_fn": ["nn.Tanh"], "reward": ["plus_one"]}, text)
    assert variant.edits == {"activation_fn": "nn.Tanh", "reward": "plus_one"}


SHARED_SCRIPT = SCRIPT.replace("disturbance=Disturbance(),", "disturbance=DISTURBANCE,")
SHARED_PATTERN = r"also change:\n  line \d+: return CartPoleLab.*write in line \d+: disturbance=Disturbance\(\),"


@pytest.mark.parametrize(
    "text, key, value, code, pattern",
    [
        ("def f(): pass\nK = g()\nK", "K", "f", "ambiguous_value", r"line 2: K = g\(\)"),
        (SCRIPT, "activation_fn", "Tanh", "unknown_name", "has no 'Tanh'"),
        (SCRIPT, "model", "best", "ambiguous_key", r'model="final",.*model = DQN\(.*Write "TEST.model"'),
        ("T = TestPlan()\nmodel = f()\nmodel", "model", "best", "ambiguous_key", 'Write "T.model"'),
        (SHARED_SCRIPT, "TEST.disturbance.delay_steps", 3, "shared_variable", SHARED_PATTERN),
        (SHARED_SCRIPT, "TEST.delay_steps", 3, "shared_variable", SHARED_PATTERN),
    ],
    ids=["unknown type", "unknown function", "model", "omitted model", "shared", "shared, short key"],
)
def test_expand_grid_rejects_edit_with_other_meaning(tmp_path, text, key, value, code, pattern):
    with pytest.raises(LabError, match=f"(?s){pattern}") as error:
        build_variants(tmp_path, {key: [value]}, text)
    assert error.value.code == code


@pytest.mark.parametrize("key", ["T.disturbance.delay_steps", "T.delay_steps"])
def test_qualified_key_edits_variable_with_one_use(tmp_path, key):
    text = "D = Disturbance()\nT = TestPlan(disturbance=D)\nprint(D)\nT"
    assert get_changed_lines(tmp_path, {key: [3]}, text) == ["D = Disturbance(delay_steps=3)"]


@pytest.mark.parametrize(
    "text, code, line_number",
    [
        ("COMPARE = {'K': [3]}\nN = 2 if COMPARE else 4\n" + GUARD, "grid_referenced", 2),
        ("COMPARE = {'K': [3]}\nN = 4\nif COMPARE: N = 2\n" + GUARD, "grid_referenced", 3),
        ("COMPARE = {'K': [3]}\nN = 4\nif COMPARE:\n  N = 2\n  compare(f, COMPARE)\n", "assignment_in_guard", 4),
        ("COMPARE = {}\nCOMPARE['K'] = [3]\n" + GUARD, "grid_modified", 2),
        ("COMPARE = {}\nCOMPARE.update(K=[3])\n" + GUARD, "grid_modified", 2),
        ("COMPARE = {}\nCOMPARE |= {'K': [3]}\n" + GUARD, "grid_modified", 2),
    ],
)
def test_expand_grid_rejects_dependence_on_grid(tmp_path, text, code, line_number):
    with pytest.raises(LabError) as error:
        build_variants(tmp_path, {"K": [3]}, text + "K = 1\nf(K, N)")
    assert (error.value.code, error.value.line) == (code, line_number)
    assert f"line {line_number}: {text.splitlines()[line_number - 1].strip()}" in str(error.value)


@pytest.mark.parametrize(
    "text",
    [
        "COMPARE = {'K': [3]}\nSEEDS = 30 // len(COMPARE)\nprint(COMPARE)\n" + GUARD,
        "COMPARE = {'K': [3]}\n" + GUARD + "run.test()\nif not COMPARE: run.watch()",
        "COMPARE = {'K': [3]}\ndef start(): compare(f, COMPARE)\nif COMPARE: start()",
        "COMPARE = {'K': [3]}\nif not COMPARE: train()\nelse: compare(f, COMPARE)",
        "COMPARE = {}\nN = 2 if COMPARE else 4\n" + GUARD + "f(N)",
    ],
)
def test_expand_grid_accepts_grid_reference_without_effect(tmp_path, text):
    (variant,) = build_variants(tmp_path, {"K": [3]}, "K = 1\nK\n" + text)
    assert variant.lines == ["line 1: K = 3"]


@pytest.mark.parametrize(
    "imports", ["import time, torch, stable_baselines3", "from polelab import Run", "import without_run"]
)
def test_expand_grid_rejects_script_without_run(tmp_path, imports):
    (tmp_path / "without_run.py").write_text("import without_run")
    with pytest.raises(LabError, match=r"(?s)creates no Run.*run = Run\(.*run.test_and_report") as error:
        build_variants(tmp_path, {"K": [3]}, f"{imports}\nf(K=1)", suffix="")
    assert error.value.code == "script_without_run"


@pytest.mark.parametrize(
    "imports",
    [
        "import indirect",
        "def f():\n  from my_package import training",
        "from polelab import Run as Experiment",
        "import module_on_extended_path",
        "importlib.import_module(name)",
    ],
)
def test_expand_grid_accepts_run_in_user_module(tmp_path, imports):
    (tmp_path / "my_package").mkdir()
    (tmp_path / "my_package" / "training.py").write_text("import polelab\npolelab.Run()")
    (tmp_path / "indirect.py").write_text("import my_package.training")
    (variant,) = build_variants(tmp_path, {"K": [3]}, f"f(K=1)\n{imports}", suffix="")
    assert variant.lines == ["line 1: f(K=3)"]


def test_variant_lists_every_changed_line(tmp_path):
    text = "import math\nA = f(\n  n=1,\n)\nB = f(\n  n=2,\n)\nC = f(\n  1,\n)\nA, B, C"
    (variant,) = build_variants(tmp_path, {"A.n": [2], "B.n": [1], "C": [nn.Tanh]}, text)
    assert variant.lines == ["added: import torch.nn", "line 3: n=2,", "line 6: n=1,", "line 8: C = torch.nn.Tanh"]


def test_label_omits_key_with_one_value(tmp_path):
    variants = build_variants(tmp_path, {"gamma": [0.5, 0.9], "TOTAL_STEPS": [9], "case": {"short": {"steps": 9}}})
    assert [variant.label for variant in variants] == ["gamma=0.5", "gamma=0.9"]
    assert variants[0].values == {"gamma": 0.5, "TOTAL_STEPS": 9, "case": "short"}
    assert build_variants(tmp_path, {"gamma": [0.5], "TOTAL_STEPS": [9]})[0].label == "gamma=0.5, TOTAL_STEPS=9"
