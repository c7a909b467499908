"""Data for the joint plots: any interval of the numeric streams, downsampled to the plot's width."""

from typing import NamedTuple, TypedDict

import numpy as np

from clapboard.common.arrays import NS_PER_S, Floats, Ints
from clapboard.timeline.timeline import Timeline
from clapboard.timeline.tracks import Series
from clapboard.timeline.values.resample import resample_series

# Over all columns. A browser draws this many points within a few display frames.
MAX_POINT_COUNT = 24_000
MIN_BUCKET_COUNT = 100
# The minimum and the maximum.
POINTS_PER_BUCKET = 2


class PlotSeries(TypedDict):
    """The JSON form of one series of a feature."""

    feature: str
    # For each of its columns: the name, and the index within the feature.
    names: list[str]
    columns: list[int]
    # Whether each value holds until the next, instead of being interpolated.
    is_stepped: bool
    times_s: list[float]
    # [columns, points]
    values: list[list[float]]
    # The index of each point that follows a dropout.
    break_indexes: list[int]


class _Points(NamedTuple):
    times_ns: Ints
    # [points, columns]
    values: Floats
    break_indexes: Ints


def build_plot_series(
    timeline: Timeline, start_ns: int, end_ns: int, width_px: int, origin_ns: int
) -> list[PlotSeries]:
    """Return each numeric series from `start_ns` to `end_ns`, with at most about two points per pixel.

    Times in the result are seconds from `origin_ns`.
    """
    all_series = [series for feature in timeline.numeric for series in timeline.get_series(feature)]
    column_count = sum(len(series.names) for series in all_series)
    bucket_count = min(width_px, max(MIN_BUCKET_COUNT, MAX_POINT_COUNT // max(POINTS_PER_BUCKET * column_count, 1)))
    results = []
    for series in all_series:
        points = _select_points(series, start_ns, end_ns)
        is_downsampled = len(points.times_ns) > POINTS_PER_BUCKET * bucket_count
        if is_downsampled:
            points = _downsample_points(points, start_ns, end_ns, bucket_count)
        is_trajectory = series.is_ramp is not None and series.source.method != "previous"
        results.append(
            PlotSeries(
                feature=series.feature,
                names=list(series.names),
                columns=list(series.columns),
                is_stepped=series.instant_method == "previous" and not is_trajectory and not is_downsampled,
                times_s=((points.times_ns - origin_ns) / NS_PER_S).round(4).tolist(),
                values=points.values.T.round(6).tolist(),
                break_indexes=points.break_indexes.tolist(),
            )
        )
    return results


def sample_plotted_features(timeline: Timeline, capture_ns: int) -> dict[str, list[float]]:
    """Return each plotted feature's values at `capture_ns`, resampled as for a dataset row."""
    times_ns = np.array([capture_ns])
    return {key: timeline.sample_feature(key, times_ns)[0].tolist() for key in timeline.numeric}


def _select_points(series: Series, start_ns: int, end_ns: int) -> _Points:
    """Return the samples in an interval and one beyond each end, so that the line reaches the plot's edges."""
    first, last = np.searchsorted(series.capture_ns, (start_ns, end_ns))
    selected = slice(max(first - 1, 0), last + 1)
    times_ns = series.capture_ns[selected]
    if series.source.on_silence == "gap":
        is_break = np.diff(times_ns) > series.dropout_timeout_ns
        if series.is_ramp is not None:
            is_break &= ~series.is_ramp[selected][:-1]
        values = series.values[selected] if series.threshold is None else resample_series(series, times_ns)[0]
        return _Points(times_ns, values, np.flatnonzero(is_break) + 1)
    # A command that is held or zeroed also has a value between its messages, which can change at each timeout.
    precedes_timeout = np.diff(times_ns, append=end_ns) > series.dropout_timeout_ns
    timeouts_ns = times_ns[precedes_timeout] + series.dropout_timeout_ns + 1
    times_ns = np.unique(np.r_[start_ns, times_ns, timeouts_ns, end_ns])
    return _Points(times_ns, resample_series(series, times_ns)[0], np.empty(0, np.int64))


def _downsample_points(points: _Points, start_ns: int, end_ns: int, bucket_count: int) -> _Points:
    """Reduce each of `bucket_count` equal intervals to its minimum and maximum, which preserves one-sample spikes."""
    times_ns, values, break_indexes = points
    is_visible_break = times_ns[break_indexes] - times_ns[break_indexes - 1] > (end_ns - start_ns) / bucket_count
    break_indexes = break_indexes[is_visible_break]
    edges = np.searchsorted(times_ns, np.linspace(start_ns, end_ns, bucket_count, endpoint=False).astype(np.int64))
    first_indexes = np.unique(np.r_[0, edges[edges < len(times_ns)], break_indexes])
    last_indexes = np.r_[first_indexes[1:], len(times_ns)] - 1
    minima, maxima = np.minimum.reduceat(values, first_indexes), np.maximum.reduceat(values, first_indexes)
    is_rising = values[first_indexes] <= values[last_indexes]
    value_pairs = np.stack([np.where(is_rising, minima, maxima), np.where(is_rising, maxima, minima)], axis=1)
    return _Points(
        np.stack([times_ns[first_indexes], times_ns[last_indexes]], axis=1).ravel(),
        value_pairs.reshape(-1, values.shape[1]),
        POINTS_PER_BUCKET * np.searchsorted(first_indexes, break_indexes),
    )
