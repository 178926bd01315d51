"""Describe one variant for the report's appendix, from its own script and its own tested run."""

import ast
import contextlib
from collections.abc import Iterator

import numpy as np

from polelab.agents.policy import get_method
from polelab.redaction import redact_paths
from polelab.runs.settings import Json, flatten_dict


def build_variant_facts(metadata: Json, source: bytes, describes_script: bool) -> Json:
    """Return {"facts": [[name, text], ...], "sources": [code, ...]} for the variant with the edited script `source`.

    A diff shows nothing of an unedited script. So `describes_script` adds the method, its
    hyperparameters, the script's numeric constants, and the code of the reward and the controller.
    """
    facts = {}
    sources = []
    if describes_script:
        facts["Method"] = get_method(metadata["method"]).title
        if metadata["total_steps"]:
            facts["Training steps"] = f"{metadata['total_steps']:,}"
        if metadata["total_steps"] != 0:  # None for a loop of unknown length
            sources.append(metadata["reward_source"])
        parameters = [f"{name}={value}" for name, value in flatten_dict(metadata["agent"]) if value is not None]
        facts["Parameters"] = ", ".join(parameters)
        facts["The script's constants"] = ", ".join(_find_numeric_constants(source))
        sources.append(metadata["controller_source"])
    facts["The env had"] = ", ".join(metadata["env_changes"])
    facts["The model had"] = ", ".join(metadata["model_changes"])
    facts["It began with the weights of"] = metadata["start_from"]
    return {
        "facts": [[name, redact_paths(text)] for name, text in facts.items() if text],
        "sources": [redact_paths(code) for code in sources if code],
    }


def _find_numeric_constants(source: bytes) -> Iterator[str]:
    """Yield each top-level assignment of a number or an array literal. The comparison sets the seeds itself."""
    for statement in ast.parse(source).body:
        if isinstance(statement, ast.Assign) and "SEED" not in ast.unparse(statement.targets[0]).upper():
            with contextlib.suppress(ValueError, TypeError):  # not a literal, or a ragged list
                value = np.asarray(ast.literal_eval(statement.value))
                if value.size and np.issubdtype(value.dtype, np.number):
                    yield ast.unparse(statement)
