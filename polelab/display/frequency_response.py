"""Show measured frequency responses: the Bode panels of stress.png, and the rows of the stress table."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from polelab.display.style import LIMIT_STYLE, LineStyle
from polelab.display.tables import TextTable
from polelab.evaluation.frequency_response import BANDWIDTH_GAIN_DB, FREQUENCIES_HZ, FrequencyResponse

_FAILURE_ROW_HEIGHT = 0.06  # as a fraction of the panel's height


def draw_bode_panels(
    gain_axes: Axes, phase_axes: Axes, responses: Sequence[FrequencyResponse | None], styles: Sequence[LineStyle]
) -> None:
    """Draw the gain and the phase of each of `responses`. Its failed frequencies get a row of crosses below."""
    measured = [(response, style) for response, style in zip(responses, styles, strict=True) if response]
    failures = [(response, style) for response, style in measured if response.failed.any()]
    for response, style in measured:
        gain_axes.plot(response.frequencies_hz, response.gain_db, marker=".", markersize=3, **style)
        phase_axes.plot(response.frequencies_hz, response.phase_deg, marker=".", markersize=3, **style)
    gain_axes.axhline(BANDWIDTH_GAIN_DB, **LIMIT_STYLE)
    label_position = FREQUENCIES_HZ[-1], BANDWIDTH_GAIN_DB
    gain_axes.text(*label_position, f"{BANDWIDTH_GAIN_DB:g} dB", color=LIMIT_STYLE["color"], ha="right", va="bottom")

    amplitudes = " or ".join(dict.fromkeys(f"{response.amplitude_m:.3g}" for response, _ in measured))
    gain_axes.set(title=f"Bode plot: x / reference, a sine of {amplitudes} m", ylabel="gain (dB)")
    phase_axes.set(title="Its phase", ylabel="phase (deg)")
    phase_axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 1.8, 3.6, 4.5, 9, 10]))
    for axes in (gain_axes, phase_axes):
        axes.set(xscale="log", xlabel="frequency (Hz)", xlim=(FREQUENCIES_HZ[0] / 1.15, FREQUENCIES_HZ[-1] * 1.15))
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
        _mark_failures(axes, failures)


def _mark_failures(axes: Axes, failures: Sequence[tuple[FrequencyResponse, LineStyle]]) -> None:
    """Extend `axes` downward by one row for each of `failures`, and draw a cross at each failed frequency."""
    bottom, top = axes.get_ylim()
    row_height = _FAILURE_ROW_HEIGHT * (top - bottom)
    for row_number, (response, style) in enumerate(failures, 1):
        frequencies_hz = response.frequencies_hz[response.failed]
        heights = np.full(len(frequencies_hz), bottom - row_number * row_height)
        axes.plot(frequencies_hz, heights, "x", markersize=4, color=style["color"])
    if failures:
        axes.set_ylim(bottom - (len(failures) + 1) * row_height, top)
        axes.axhspan(axes.get_ylim()[0], bottom, color="#eeeeee", lw=0, zorder=0)
        axes.annotate("x: failed", (0.01, bottom), xycoords=axes.get_yaxis_transform(), va="bottom", fontsize=8)


def format_bandwidth(response: FrequencyResponse) -> str:
    """Return the bandwidth in Hz or, if it was not found, the bound or the failure that prevented that."""
    if bandwidth_hz := response.find_bandwidth_hz():
        return f"{bandwidth_hz:.2f}"
    index = response.count_passband_frequencies()
    if index == len(response.frequencies_hz):
        return f"over {response.frequencies_hz.max(initial=0):.2f}"
    prefix = "fails at" if response.failed[index] else "under"
    return f"{prefix} {response.frequencies_hz[index]:.2f}"


def build_frequency_response_rows(responses: Sequence[FrequencyResponse | None]) -> TextTable:
    """Return rows of the stress table, without a header. A response that was not measured gets "-"."""
    formatters = {
        "bandwidth (Hz)": format_bandwidth,
        "amplitude of the sine (m)": lambda response: f"{response.amplitude_m:.3g}",
        "frequencies survived": lambda response: f"{(~response.failed).sum()} of {len(response.failed)}",
    }
    return [
        [label, *(format_cell(response) if response else "-" for response in responses)]
        for label, format_cell in formatters.items()
    ]
