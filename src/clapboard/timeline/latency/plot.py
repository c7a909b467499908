"""The diagnostic plot of `clapboard calibrate latency`, and the motion curves that the HTML report also draws."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from clapboard.common.arrays import Floats
from clapboard.common.files.operations import create_atomically
from clapboard.common.files.output_guard import FileKind
from clapboard.rig.calibration import Latency
from clapboard.timeline.latency.result import CameraMeasurement, LagEstimate

# The number of colors in matplotlib's default cycle.
MAX_PLOTTED_RECORDING_COUNT = 10
# The plot's name is derived from the calibration file's, so the metadata that Matplotlib writes is specific enough.
PLOT_FILE = FileKind(rb"Software\0Matplotlib", "a plot of `clapboard calibrate latency`")
# Over a longer time, a lag of one frame would be too narrow to see.
CURVE_DURATION_S = 3.0
# A curve is interrupted between samples that are this multiple of the shortest interval apart.
MAX_SAMPLE_INTERVAL_RATIO = 3.5


class MotionCurves(NamedTuple):
    """Image motion and its prediction from the joints, at unit RMS. Both are NaN where the image was not tracked."""

    # The joints' times. The image's timestamps are later by the lag.
    times_s: Floats
    image: Floats
    joints: Floats


def select_motion_curves(estimate: LagEstimate) -> MotionCurves:
    """Return the CURVE_DURATION_S of the non-empty `estimate.motion_trace` in which the joints' speed changes most."""
    samples = np.array([(sample.time_s, sample.image, sample.joints_after) for sample in estimate.motion_trace])
    times_s, intervals_s = samples[:, 0], np.diff(samples[:, 0])
    is_gap = intervals_s > MAX_SAMPLE_INTERVAL_RATIO * intervals_s.min()
    # The square root favors sustained motion over one spike.
    cumulative_change = np.r_[0, np.cumsum(np.sqrt(np.abs(np.diff(samples[:, 2]))) * ~is_gap)]
    ends = np.searchsorted(times_s, times_s + CURVE_DURATION_S, side="right")
    start = int(np.argmax(cumulative_change[ends - 1] - cumulative_change))
    window = np.insert(
        samples[start : ends[start]], np.flatnonzero(is_gap[start : ends[start] - 1]) + 1, np.nan, axis=0
    )
    return MotionCurves(window[:, 0] - estimate.lag_ms / 1000, window[:, 1], window[:, 2])


def plot_measurements(
    measurements: Mapping[str, Sequence[CameraMeasurement]], latencies: Mapping[str, Latency], output_path: Path
) -> None:
    """Save a figure with one row per camera.

    A row has the score of each searched lag, with one color per recording. Beside it are the image motion and the
    joint motion of the most precise recording, before and after its lag is removed.
    """
    figure = Figure(figsize=(13, 3.2 * len(measurements)), layout="constrained")
    rows = figure.subfigures(len(measurements), squeeze=False)[:, 0]
    for row, (feature, camera_measurements) in zip(rows, measurements.items(), strict=True):
        row.suptitle(f"{feature}: {latencies[feature].note}", parse_math=False, fontsize="medium", wrap=True)
        search_axes, before_axes, after_axes = row.subplots(1, 3)
        estimates = [measurement.estimate for measurement in camera_measurements if measurement.estimate.search_curve]
        for estimate in estimates[:MAX_PLOTTED_RECORDING_COUNT]:
            search_axes.plot(*np.transpose(estimate.search_curve))
        search_axes.set(xlabel="searched lag (ms)", ylabel="score")
        if traced := [estimate for estimate in estimates if estimate.motion_trace]:
            best = min(traced, key=lambda estimate: (estimate.status != "found", estimate.standard_error_ms))
            curves = select_motion_curves(best)
            _draw_motion_curves(before_axes, curves, best.lag_ms, "as recorded")
            _draw_motion_curves(after_axes, curves, 0, f"with a lag of {best.lag_ms:.0f} ms removed")
            before_axes.set_ylabel("relative velocity")
            after_axes.legend()
        else:
            before_axes.set_axis_off()
            after_axes.set_axis_off()
    with create_atomically(output_path) as temporary_path:
        figure.savefig(temporary_path)


def _draw_motion_curves(axes: Axes, curves: MotionCurves, lag_ms: float, description: str) -> None:
    """Draw `curves`, with the image `lag_ms` behind the joints."""
    axes.plot(curves.times_s, curves.joints, label="joints")
    axes.plot(curves.times_s + lag_ms / 1000, curves.image, "--", label="image")
    axes.set(xlabel=f"time (s), {description}", xlim=(curves.times_s[0], curves.times_s[0] + CURVE_DURATION_S))
