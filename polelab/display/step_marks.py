"""Mark the metrics of a step response on a panel of x against time."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from polelab.display.style import LineStyle
from polelab.evaluation.rollout import EpisodeEnd
from polelab.evaluation.step_response import (
    RISE_LIMITS,
    SETTLING_BAND,
    compute_step_metrics,
    find_steady_state_index,
    format_step_metric,
)
from polelab.plant.physics import SimulationConfig

_MARK_STYLES: frozendict[str, LineStyle] = frozendict(
    rise_time_s={"color": "#e69f00", "linewidth": 5, "alpha": 0.6},
    overshoot_percent={"color": "#d55e00", "marker": "^", "linestyle": ""},
    undershoot_percent={"color": "#6a3d9a", "marker": "v", "linestyle": ""},
    x_settling_time_s={"color": "#1a1a1a", "marker": "o", "fillstyle": "none", "linestyle": ""},
    steady_state_error_m={"color": "#cc79a7", "linewidth": 5, "alpha": 0.6},
)


def mark_step_response(axes: Axes, log: pd.DataFrame, config: SimulationConfig) -> None:
    """Draw the settling band, a mark for each step metric, and a legend with their values.

    `log` has the rows of one episode, and `config` has a step reference. If rows of the response are missing, as after
    `plot --time`, draw nothing: the metrics would differ from those of the test.
    """
    step_m = config.reference_amplitude
    end = log["end"].iloc[-1] if "end" in log else ""
    title = f"Step response of episode {log['episode'].iloc[0]}"
    if end in EpisodeEnd and EpisodeEnd(end).is_failure:
        _add_legend(axes, f"{title}: none, because {EpisodeEnd(end).description}")
        return
    response = log[log["t"] > (config.reference_from - 0.5) * config.time_step]
    if end != EpisodeEnd.TIME or len(response) != config.max_steps - config.reference_from + 1:
        return
    t = response["t"].to_numpy(float)
    x = response["x"].to_numpy(float)
    metrics = compute_step_metrics(x, step_m, config.time_step)
    fraction = x / step_m
    rise_start, rise_stop = (np.argmax(fraction >= limit) for limit in RISE_LIMITS)
    sample_indices = {  # the samples that each metric marks
        "rise_time_s": np.arange(rise_start, rise_stop + 1),
        "overshoot_percent": [fraction.argmax()] if metrics.overshoot_percent else [],
        "undershoot_percent": [fraction.argmin()] if metrics.undershoot_percent else [],
        "x_settling_time_s": [round((metrics.x_settling_time_s or 0) / config.time_step)],
        "steady_state_error_m": np.arange(find_steady_state_index(len(x)), len(x)),
    }
    band = step_m * (1 - SETTLING_BAND), step_m * (1 + SETTLING_BAND)
    axes.fill_between(t[[0, -1]], *band, color="#009e73", alpha=0.15, lw=0, label=f"{SETTLING_BAND:.0%} band")
    for name, value in metrics._asdict().items():
        indices = np.array([] if value is None else sample_indices[name], int)
        style = _MARK_STYLES[name] if len(indices) else {"linestyle": ""}
        axes.plot(t[indices], x[indices], label=format_step_metric(name, value), zorder=4, **style)
    _add_legend(axes, title)


def _add_legend(axes: Axes, title: str) -> None:
    handles, labels = axes.get_legend_handles_labels()
    axes.legend(handles, labels, title=title, loc="best", fontsize=8, frameon=True, edgecolor="none", alignment="left")
