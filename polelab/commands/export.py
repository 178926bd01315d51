"""The `export` command: write a policy as a C header."""

import re
from pathlib import Path

from polelab.agents.policy import Policy
from polelab.bootstrap.paths import format_shell_path
from polelab.display.c_header import estimate_avr_step_time_s, estimate_memory_usage, render_c_header
from polelab.display.tables import escape_control_characters
from polelab.errors import LabError
from polelab.file_io import write_text
from polelab.runs.reader import SavedRun
from polelab.validation import raise_invalid_value

UNO_FLASH_BYTES = 32_256  # an ATmega328P, without the Arduino bootloader
UNO_RAM_BYTES = 2_048


def export_header(run: SavedRun, output_path: Path | None, prefix: str = "") -> None:
    """Write the policy of `run` to `output_path`, by default model_weights.h in the run directory.

    `prefix` starts every C name: "left" gives left_policy_step and left_POLICY_FORCES.

    Raises:
        LabError: The policy depends on user code, `output_path` does not end in .h, or `prefix` is not a C name.
    """
    if prefix and not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", prefix):
        raise_invalid_value("--prefix", prefix, "use ASCII letters, digits and _, and start with a letter, as in left.")
    if prefix and not prefix.endswith("_"):
        prefix += "_"
    if run.settings.get("method") == "controller":
        raise LabError(
            f"The controller of {run.name} is your own Python. Write it in C yourself.",
            code="controller_not_exportable",
        )
    if run.needs_user_code:
        hint = "Train it in an unmodified CartPoleLab."
        if run.settings.get("model_changes") and not run.has_policy:
            hint = "Use a network of Linear layers with one activation, in an unmodified CartPoleLab."
        raise LabError(
            f"The forces in the test of {run.name} came from its script's code ({run.user_code_description}), "
            f"which a header cannot hold. {hint}",
            code="user_code_not_exportable",
            value=run.user_code_description,
        )
    default_directory = run.folder if isinstance(run.folder, Path) else Path()  # a run in an archive is read-only
    output_path = output_path or default_directory / "model_weights.h"
    if output_path.suffix.lower() != ".h":
        raise LabError(
            f"--out = {output_path.name!r}: a header's name must end in .h, such as model_weights.h.",
            code="invalid_value",
            parameter="--out",
            value=output_path.name,
        )
    name = str(run.settings.get("name") or run.name)
    omitted_code = [*map(str, run.env_modifications), *map(str, run.settings.get("model_changes") or [])]
    write_text(output_path, render_c_header(name, run.policy, *run.conditions, prefix, omitted_code))
    print(f"Wrote {format_shell_path(output_path)}. Its first lines say how to call it.")
    if omitted_code:
        print(escape_control_characters(f"Note: the header leaves out {', '.join(omitted_code)}."))
        print("That code changed no action in the test, but it may act in other states. If so, write it in C yourself.")
    _print_requirements(run.policy, run.plant.time_step_s)


def _print_requirements(policy: Policy, time_step_s: float) -> None:
    """Print the header's flash and RAM, and any limit of an AVR's memory or speed that it exceeds."""
    memory = estimate_memory_usage(policy)
    avr_step_time_s = estimate_avr_step_time_s(policy)
    print(f"It needs about {memory.flash_bytes:,} bytes of flash and {memory.ram_bytes:,} bytes of RAM.")
    if not memory.is_addressable_on_avr:
        print(
            "That does not fit any AVR, such as an Arduino Uno or Mega: the limits are 64 KB in all and 32 KB for "
            f"one array, and its largest has {memory.largest_array_bytes:,} bytes. "
            "Use a smaller network or table, or a 32-bit board."
        )
    elif memory.flash_bytes > UNO_FLASH_BYTES or memory.ram_bytes > UNO_RAM_BYTES:
        print(
            f"That does not fit an Arduino Uno or Nano (ATmega328P), which has {UNO_FLASH_BYTES:,} bytes of flash "
            f"and {UNO_RAM_BYTES:,} of RAM. Use a smaller network or table, or a larger board."
        )
    if memory.is_addressable_on_avr and avr_step_time_s > time_step_s:
        print(
            f"A 16 MHz AVR, such as an Arduino Uno, needs at least {1000 * avr_step_time_s:.0f} ms for a step, but "
            f"the time step is {1000 * time_step_s:g} ms. On that board, use a smaller network."
        )
