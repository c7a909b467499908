"""Small SVG plots for the report. They use the page's CSS colors, and contain no text from the dataset."""

import io
import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import matplotlib.style
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from clapboard.common.arrays import Floats, Ints
from clapboard.timeline.latency.plot import MotionCurves

# Placeholders that are replaced in the SVG by the CSS variable of the same name.
COLORS = {"state": "#000001", "action": "#000002", "muted": "#000003", "line": "#000004", "warning": "#000005"}
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "clapboard", "font.size": 8, "path.simplify_threshold": 0.2}
MAX_POINT_COUNT = 400
HISTOGRAM_BIN_COUNT = 40
# Widens a highlight on both sides, as a fraction of the duration, so that an instant is visible.
HIGHLIGHT_MARGIN_FRACTION = 1 / 150
# The lag axis always covers this much on either side of zero.
MIN_LAG_AXIS_MS = 10


class Panel(NamedTuple):
    """A plot with the two texts that the template shows above it."""

    title: str
    svg: Markup
    subtitle: str = ""


def plot_joint(
    state: Floats | None,
    action: Floats | None,
    fps: float,
    highlights_s: Sequence[tuple[float, float]],
    min_y_range: float,
) -> Markup:
    """Plot one joint's `state` and `action` over time, and shade the (start, end) intervals in `highlights_s`.

    The y axis covers at least `min_y_range`, so that noise does not look like motion.
    """
    lines = {name: values for name, values in (("action", action), ("state", state)) if values is not None}
    duration_s = max(map(len, lines.values())) / fps
    all_values = np.concatenate(list(lines.values()))
    min_y_limits = np.mean(_compute_axis_limits(all_values, 0)) + np.array([-0.5, 0.5]) * min_y_range

    def draw_lines(axes: Axes) -> None:
        margin_s = HIGHLIGHT_MARGIN_FRACTION * duration_s
        for start_s, end_s in highlights_s:
            axes.axvspan(start_s - margin_s, end_s + margin_s, color=COLORS["warning"], alpha=0.16, linewidth=0)
        for name, values in lines.items():
            rows = _select_extreme_rows(values)
            _draw_line(axes, rows / fps, values[rows], name)

    return _render_svg(draw_lines, np.array([0, duration_s]), np.r_[all_values, min_y_limits])


def plot_distribution(values: Floats, band_low: float, band_high: float) -> Markup:
    """Plot a histogram of `values`, and shade the range from `band_low` to `band_high`."""
    limits = _compute_axis_limits(np.r_[values, band_low, band_high], 0.02)
    counts, edges = np.histogram(values, HISTOGRAM_BIN_COUNT, limits)

    def draw_histogram(axes: Axes) -> None:
        axes.axvspan(band_low, band_high, color=COLORS["state"], alpha=0.1, linewidth=0)
        axes.stairs(counts, edges, fill=True, color=COLORS["state"], alpha=0.8)

    return _render_svg(draw_histogram, edges, np.array([0, 1.1 * counts.max()]), has_y_axis=False)


def plot_lags(episode_indices: Ints, lags_ms: Floats, standard_errors_ms: Floats, episode_count: int) -> Markup:
    """Plot `lags_ms` against `episode_indices`, with error bars of two standard errors."""
    low_ms, high_ms = lags_ms - 2 * standard_errors_ms, lags_ms + 2 * standard_errors_ms

    def draw_points(axes: Axes) -> None:
        axes.vlines(episode_indices, low_ms, high_ms, color=COLORS["state"], linewidth=1, alpha=0.5)
        axes.scatter(episode_indices, lags_ms, 10, color=COLORS["state"], linewidths=0)

    x_extent = np.array([-0.5, max(episode_count, 3) - 0.5])
    return _render_svg(draw_points, x_extent, np.r_[low_ms, high_ms, -MIN_LAG_AXIS_MS, MIN_LAG_AXIS_MS])


def plot_motion(curves: MotionCurves, lag_ms: float) -> Markup:
    """Plot the joints of `curves` in the style of a state, and the image `lag_ms` later in the style of an action."""

    def draw_lines(axes: Axes) -> None:
        _draw_line(axes, curves.times_s, curves.joints, "state")
        _draw_line(axes, curves.times_s + lag_ms / 1000, curves.image, "action")

    return _render_svg(draw_lines, curves.times_s, np.r_[curves.joints, curves.image])


def _draw_line(axes: Axes, times_s: Floats, values: Floats, style_name: str) -> None:
    """Draw a line in the style that the legend gives to "state" or "action"."""
    line_style = (0, (3, 1.5)) if style_name == "action" else "-"
    axes.plot(times_s, values, color=COLORS[style_name], linewidth=1.2, linestyle=line_style)


def _render_svg(draw: Callable[[Axes], None], x_extent: Floats, y_extent: Floats, *, has_y_axis: bool = True) -> Markup:
    """Call `draw` on axes that cover the finite values of `x_extent` and `y_extent`, and return them as inline SVG."""
    buffer = io.StringIO()
    with matplotlib.style.context(["default", STYLE]):
        axes = _get_shared_axes(has_y_axis)
        y_margin = 0.08 if has_y_axis else 0
        axes.set(xlim=_compute_axis_limits(x_extent, 0.01), ylim=_compute_axis_limits(y_extent, y_margin))
        draw(axes)
        figure = axes.figure
        assert isinstance(figure, Figure)
        no_metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(buffer, format="svg", transparent=True, metadata=no_metadata)
    for artist in (*axes.lines, *axes.patches, *axes.collections):
        artist.remove()
    return _convert_to_inline_svg(buffer.getvalue())


def _convert_to_inline_svg(document: str) -> Markup:
    """Make Matplotlib's SVG `document` scale with its container and use the page's font and colors, and shorten it."""
    svg = document[document.index("<svg") :]
    svg = re.sub(r'<svg [^>]*(viewBox="[^"]*")[^>]*>', r'<svg role="img" aria-label="plot" \1>', svg)
    # Group ids, font families, and the digits of coordinates beyond two decimals.
    svg = re.sub(r'(?<=<g) id="[^"]*"|font-family:[^;"]*;?|(?<=\.\d\d)\d+(?=\s)', "", svg)
    for name, color in COLORS.items():
        svg = svg.replace(color, f"var(--{name})")
    return Markup(re.sub(r"\s+", " ", svg))


@cache
def _get_shared_axes(has_y_axis: bool) -> Axes:
    """Return axes that every plot reuses, because creating axes takes longer than drawing on them."""
    if has_y_axis:
        axes = Figure(figsize=(3.3, 1.5)).add_axes((0.14, 0.15, 0.83, 0.8))
    else:
        axes = Figure(figsize=(3.3, 1.1)).add_axes((0.05, 0.2, 0.9, 0.78))
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_color(COLORS["line"])
    axes.tick_params(length=0, labelcolor=COLORS["muted"], pad=4)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter("{x:.4g}")
    axes.yaxis.set_visible(has_y_axis)
    axes.grid(axis="y", color=COLORS["line"], linewidth=0.6)
    axes.set_axisbelow(True)
    # Fixed positions stop each save from measuring every tick label to lay out the empty titles.
    axes.set_title("", y=1)
    axes.xaxis.set_label_coords(0, 0)
    axes.yaxis.set_label_coords(0, 0)
    return axes


def _compute_axis_limits(values: Floats, margin_fraction: float) -> tuple[float, float]:
    """Return limits around the finite `values`, widened by `margin_fraction` of their range and never equal."""
    finite_values = values[np.isfinite(values)]
    low, high = (float(finite_values.min()), float(finite_values.max())) if finite_values.size else (0.0, 0.0)
    is_constant = high - low <= 1e-5 * abs(high)
    margin = max(0.1 * abs(high), 0.1) if is_constant else margin_fraction * (high - low)
    return low - margin, high + margin


def _select_extreme_rows(values: Floats) -> Ints:
    """Decimate to about MAX_POINT_COUNT rows, keeping the minimum and maximum of each block so that spikes remain."""
    block_size = -(-2 * len(values) // MAX_POINT_COUNT)
    blocks = np.pad(values, (0, -len(values) % block_size), "edge").reshape(-1, block_size)
    return np.unique(block_size * np.arange(len(blocks)) + [blocks.argmin(axis=1), blocks.argmax(axis=1)])
