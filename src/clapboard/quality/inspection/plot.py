"""Plot the signal that `--segment idle` uses, with its threshold and the takes that it finds."""

from math import ceil
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from clapboard.common.arrays import NS_PER_S
from clapboard.common.files.operations import create_atomically
from clapboard.common.files.output_guard import FileKind, validate_output_file
from clapboard.episodes.segmentation.idle import compute_activity
from clapboard.errors import ClapboardError
from clapboard.timeline.timeline import Timeline

PLOT_SUFFIXES = (".png", ".svg", ".pdf")
MAX_POINT_COUNT = 4000
# Stored in each plot's metadata, so that a later plot may replace it.
PLOT_TITLE = "clapboard inspect plot"
PLOT_FILE = FileKind(PLOT_TITLE.encode(), "a plot of `clapboard inspect`")


def plot_activity(timeline: Timeline, output_path: Path) -> int:
    """Save the plot to `output_path`, in the format of its suffix, and return the number of takes in it."""
    if output_path.suffix.lower() not in PLOT_SUFFIXES:
        raise ClapboardError(f"--plot is {output_path}, but must end in one of {', '.join(PLOT_SUFFIXES)}.")
    validate_output_file(output_path, PLOT_FILE)
    activity = compute_activity(timeline)
    origin_ns = timeline.map_receive_times(timeline.recording.start_ns)
    # Downsample to each bucket's maximum, so that no motion is hidden.
    bucket_starts = np.arange(0, len(activity.speed), ceil(len(activity.speed) / MAX_POINT_COUNT))
    times_s = (activity.time_ns[bucket_starts] - origin_ns) / NS_PER_S
    intervals_s = ((activity.take_intervals_ns - origin_ns) / NS_PER_S).tolist()

    figure = Figure(figsize=(12, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(times_s, np.maximum.reduceat(activity.speed, bucket_starts), linewidth=0.8, label="signal")
    axes.axhline(activity.threshold, color="tab:red", linewidth=0.8, label=f"threshold {activity.threshold:.3g}")
    axes.broken_barh(
        [(start_s, end_s - start_s) for start_s, end_s in intervals_s],
        (0, 1),
        transform=axes.get_xaxis_transform(),
        color="tab:green",
        alpha=0.2,
        label=f"takes: {len(intervals_s)}",
    )
    axes.set_yscale("symlog", linthresh=activity.threshold)
    axes.set_ylim(bottom=0)
    axes.set_xlabel("seconds from the first message")
    axes.set_ylabel(activity.label, parse_math=False)
    axes.set_title(timeline.recording.name, parse_math=False)
    figure.legend(loc="outside right upper")
    with create_atomically(output_path) as temporary_path:
        figure.savefig(temporary_path, metadata={"Title": PLOT_TITLE})
    return len(intervals_s)
