"""Render a policy as a single C99 header for a microcontroller."""

import functools
import itertools
import json
import textwrap
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2
import numpy as np

from polelab.agents.policy import LEAKY_RELU_SLOPE, Policy
from polelab.errors import LabError
from polelab.evaluation.plan import TestPlan
from polelab.plant.kernels import get_observation_size
from polelab.plant.parameters import Plant

_FLOAT_BYTES = 4
_CODE_BYTES = 3_200  # an upper bound for avr-gcc -Os, with its floating-point routines
_CALL_FRAME_BYTES = 100  # likewise
_AVR_SECONDS_PER_WEIGHT = 16e-6  # at 16 MHz, where floating point is done in software
_MAX_AVR_ARRAY_BYTES = 32_767  # avr-gcc's limit for one object
_MAX_AVR_FLASH_BYTES = 65_536  # pgm_read_float takes a 16-bit address
_SIGMOID = "(0.5f + 0.5f * tanhf(0.5f * z))"
_SOFTPLUS = "(fmaxf(z, 0.0f) + logf(1.0f + expf(-fabsf(z))))"
ACTIVATION_EXPRESSIONS = frozendict(
    {  # ACTIVATIONS of agents/policy.py in C, without the functions that avr-libc lacks: expm1f, log1pf, erff
        "ReLU": "z > 0.0f ? z : 0.0f",
        "Tanh": "tanhf(z)",
        "LeakyReLU": f"z > 0.0f ? z : {LEAKY_RELU_SLOPE}f * z",
        "ELU": "z > 0.0f ? z : expf(z) - 1.0f",
        "Sigmoid": _SIGMOID,
        "SiLU": f"z * {_SIGMOID}",
        "GELU": "0.5f * z * (1.0f + {prefix}policy_compute_erf(0.70710678f * z))",
        "Softplus": _SOFTPLUS,
        "Mish": f"z * tanhf{_SOFTPLUS}",
        "Identity": "z",
    }
)


class MemoryUsage(NamedTuple):
    """The memory that a header needs on a microcontroller."""

    flash_bytes: int
    ram_bytes: int  # the stack included
    largest_array_bytes: int

    @property
    def is_addressable_on_avr(self) -> bool:
        """Whether an AVR with enough flash could read all of the arrays."""
        return self.largest_array_bytes <= _MAX_AVR_ARRAY_BYTES and self.flash_bytes <= _MAX_AVR_FLASH_BYTES


def _format_array(values: np.ndarray) -> str:
    """Return `values` as the body of a C array initializer. Nine significant digits round-trip a float32."""
    values = np.ravel(values)
    if values.dtype.kind == "f":
        with np.errstate(over="ignore"):
            values = values.astype(np.float32)
        if not np.isfinite(values).all():
            raise LabError("Its training diverged: some of its weights are not finite.", code="non_finite_weights")
        literals = [f"{value:.8e}f" for value in values.tolist()]
        literals_per_line = 5
    else:
        literals = [str(value) for value in values.tolist()]
        literals_per_line = 24
    lines = (", ".join(batch) for batch in itertools.batched(literals, literals_per_line, strict=False))
    return textwrap.indent(",\n".join(lines), "    ")


def _escape_comment(text: str) -> str:
    """Return `text` as one ASCII line that cannot end a C comment or form a trigraph."""
    return json.dumps(text[:200]).replace("*", "\\x2a").replace("?", "\\x3f")


def _get_layers(arrays: Mapping[str, np.ndarray]) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the (weights, biases) of each layer in a policy's `arrays`. A table has none."""
    layer_count = sum(key.startswith("bias_") for key in arrays)
    return [(arrays[f"weight_{index}"], arrays[f"bias_{index}"]) for index in range(layer_count)]


def estimate_memory_usage(policy: Policy) -> MemoryUsage:
    """Return the memory that the header of `policy` needs: its arrays, plus an allowance for code and call frames."""
    arrays = policy.to_arrays()
    layers = _get_layers(arrays)
    if layers:
        array_bytes = [_FLOAT_BYTES * array.size for layer in layers for array in layer]
    else:
        array_bytes = [arrays["q"].size // policy.force_levels, 4 * _FLOAT_BYTES, 4 * _FLOAT_BYTES]
    activation_count = 2 * max((len(biases) for _, biases in layers), default=0)
    ram_float_count = policy.force_levels + get_observation_size(policy.memory_steps) + activation_count
    return MemoryUsage(
        flash_bytes=sum(array_bytes) + _FLOAT_BYTES * policy.force_levels + _CODE_BYTES,
        ram_bytes=_FLOAT_BYTES * ram_float_count + _CALL_FRAME_BYTES,
        largest_array_bytes=max(array_bytes),
    )


def estimate_avr_step_time_s(policy: Policy) -> float:
    """Return the time that a 16 MHz AVR needs for the multiplications of one policy_step call."""
    return _AVR_SECONDS_PER_WEIGHT * sum(weights.size for weights, _ in _get_layers(policy.to_arrays()))


def render_c_header(
    name: str, policy: Policy, plant: Plant, test_plan: TestPlan, prefix: str = "", omitted_code: Sequence[str] = ()
) -> str:
    """Return the source of a header that implements `policy`.

    Args:
        name: The run's name, for the top comment.
        policy: The tested policy.
        plant: The plant that it was tested on, which defines the forces.
        test_plan: The run's test plan.
        prefix: The text before every C name, such as "left_".
        omitted_code: The run's wrappers and other user code, for the top comment.

    Raises:
        LabError: A weight is not finite as a float32.
    """
    arrays = policy.to_arrays()
    layers = _get_layers(arrays)
    template_source = Path(__file__).with_name("policy.h.jinja").read_text()
    render_template = functools.partial(
        jinja2.Template(template_source, trim_blocks=True, keep_trailing_newline=True).render,
        prefix=prefix,
        name=_escape_comment(name),
        method=_escape_comment(policy.kind),
        omitted_code=list(map(_escape_comment, omitted_code)),
        plant=plant,
        target_x_m=test_plan.target_x_m,
        memory=estimate_memory_usage(policy),
        memory_steps=policy.memory_steps,
        observation_size=get_observation_size(policy.memory_steps),
        layers=layers,
        max_layer_size=max((len(bias) for _, bias in layers), default=0),
        activation=ACTIVATION_EXPRESSIONS.get(str(arrays.get("activation")), "").format(prefix=prefix),
        table=arrays.get("q"),
        bounds=arrays.get("bounds"),
        format_array=_format_array,
    )
    checksum = zlib.crc32(render_template(checksum="").encode())
    return render_template(checksum=f"0x{checksum:08x}")
