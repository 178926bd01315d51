"""The style and layout that all figures share. Figures are created without pyplot, so they need no display."""

import functools
import math
import re
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.gridspec import GridSpec
from matplotlib.lines import Line2D
from matplotlib.text import Text

from polelab.display.tables import escape_control_characters, get_display_width
from polelab.errors import LabError
from polelab.file_io import write_atomically

FIGURE_SUFFIXES = (".png", ".pdf", ".svg")
COLORS = "#0072b2 #e69f00 #009e73 #cc79a7 #56b4e9 #d55e00 #6a3d9a #8c6d31 #666666 #b2b200".split()
type LineStyle = dict[str, Any]  # matplotlib keyword arguments for a line or a patch
type Legend = list[tuple[str, str | LineStyle]]  # (label, color or line style) pairs
LIMIT_STYLE: LineStyle = {"color": "#b00020", "linestyle": "--", "linewidth": 1.0}
DPI = 130
FIGURE_WIDTH_INCHES = 7.6  # about the width of a printed page, so labels print at their nominal size
_CJK_FONTS = (
    "Microsoft YaHei",
    "SimHei",
    "PingFang SC",
    "Hiragino Sans GB",
    "Arial Unicode MS",
    "Noto Sans CJK SC",
    "Noto Sans CJK JP",
    "Source Han Sans SC",
    "WenQuanYi Micro Hei",
    "WenQuanYi Zen Hei",
    "Noto Serif CJK SC",
    "Noto Serif CJK JP",
)
_MISSING_GLYPH_PATTERN = r"Glyph (\d+) .*missing"  # matplotlib's warning, with the code point

_RC_PARAMS: Any = {
    "font.family": ["DejaVu Sans"],
    "font.size": 9,
    "text.parse_math": False,  # a $ in a user's label is literal text
    "axes.grid": True,
    "axes.titlelocation": "left",
    "axes.titlesize": 9.5,
    "axes.titley": 1.0,  # automatic title positioning needs an extra draw pass
    "axes.formatter.useoffset": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.alpha": 0.3,
    "lines.linewidth": 1.1,
    "legend.frameon": False,
}


@functools.cache
def _find_cjk_font() -> list[str]:
    """Return a list with the first installed font of _CJK_FONTS, or an empty list."""
    installed_fonts = font_manager.get_font_names()
    return [name for name in _CJK_FONTS if name in installed_fonts][:1]


def apply_style[**Parameters, Result](function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Decorate `function` to run with the lab's rcParams. The user's plots are not affected."""

    @functools.wraps(function)
    def call_with_style(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        with matplotlib.rc_context(_RC_PARAMS):
            return function(*args, **kwargs)

    return call_with_style


def add_cjk_font(*texts: Text) -> None:
    """Add a fallback font to each non-ASCII text, because matplotlib's default font has no Chinese glyphs."""
    for text in texts:
        if not text.get_text().isascii():
            text.set_fontfamily([*text.get_fontfamily(), *_find_cjk_font()])


def get_color(index: int) -> str:
    """Return the color of the series at `index`. The palette repeats."""
    return COLORS[index % len(COLORS)]


def truncate_label(label: str, max_width: int) -> str:
    """Replace the middle of `label` with "..." to fit about `max_width` columns. A CJK character takes two."""
    label = " ".join(label.split())
    if get_display_width(label) <= max_width:
        return label
    half_length = len(label) * max_width // get_display_width(label) // 2 - 1
    return f"{label[:half_length]}...{label[-half_length:]}"


def create_figure(
    height_inches: float,
    row_count: int,
    column_count: int,
    legend: Sequence[tuple[str, str | LineStyle]],
    title: str = "",
    **grid_options: Any,
) -> tuple[Figure, GridSpec]:
    """Return a figure and its grid of panels, with `title` and `legend` above the grid.

    `height_inches` excludes the title and the legend. `grid_options` are passed to `Figure.add_gridspec`.
    The margins are fixed, because matplotlib's automatic layout would double the rendering time.
    """
    labels = [truncate_label(label, 92) for label, _ in legend]
    max_label_width = max(map(get_display_width, labels), default=0)
    legend_column_count = max(1, min(6, 98 // (max_label_width + 8)))
    legend_inches = 0.2 * math.ceil(len(labels) / legend_column_count) + 0.38
    title_inches = 0.3 if title else 0.0
    total_inches = height_inches + legend_inches + title_inches
    figure = Figure(figsize=(FIGURE_WIDTH_INCHES, total_inches))
    if title:
        add_cjk_font(figure.suptitle(truncate_label(title, 80), y=1 - 0.08 / total_inches, fontsize=11))
    if legend:
        styles = [style if isinstance(style, dict) else {"color": style, "lw": 2} for _, style in legend]
        handles = [Line2D([], [], **style) for style in styles]
        legend_artist = figure.legend(handles, ["-"] * len(handles), loc="upper center", ncols=legend_column_count)
        legend_artist.set_bbox_to_anchor((0.5, (height_inches + legend_inches) / total_inches))
        for text, label in zip(legend_artist.get_texts(), labels, strict=True):
            text.set_text(label)  # legend() would hide a label that starts with "_"
            add_cjk_font(text)
    margins = {"left": 0.1, "right": 0.975, "bottom": 0.48 / total_inches, "top": height_inches / total_inches}
    return figure, figure.add_gridspec(row_count, column_count, **(margins | grid_options))


def validate_figure_format(path: Path) -> None:
    """Raise LabError unless the suffix of `path` is in FIGURE_SUFFIXES."""
    if path.suffix.lower() not in FIGURE_SUFFIXES:
        raise LabError(
            f"{path.name}: a figure's name must end in {', '.join(FIGURE_SUFFIXES)}.",
            code="invalid_suffix",
            parameter="path",
            value=path,
        )


@apply_style
def save_figure(figure: Figure, path: Path) -> None:
    """Write `figure` to `path` atomically, in the format of its suffix. Raise LabError for another suffix."""
    validate_figure_format(path)
    with write_atomically(path) as temporary_path, warnings.catch_warnings(record=True) as caught_warnings:
        warnings.filterwarnings("always", _MISSING_GLYPH_PATTERN)
        figure.savefig(temporary_path, dpi=DPI)
    missing_characters = []
    for warning in caught_warnings:
        if match := re.match(_MISSING_GLYPH_PATTERN, str(warning.message)):
            missing_characters.append(chr(int(match[1])))
        else:
            warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
    if missing_characters:
        characters = escape_control_characters("".join(dict.fromkeys(missing_characters))[:10])
        print(
            f'Note: {path.name} shows boxes for "{characters}", because matplotlib knows no font with these '
            "characters. Write the name in English. Or, for Chinese, install the font Noto Sans CJK SC, "
            f"and delete matplotlib's font list in {matplotlib.get_cachedir()}."
        )
