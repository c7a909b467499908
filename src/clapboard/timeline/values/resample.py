"""Resample a series at arbitrary times.

Each result depends only on the samples around its time, so a live buffer gives the same values as a recording.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from clapboard.common.arrays import Bools, Floats, Ints
from clapboard.timeline.rows import NO_MESSAGE_INDEX, Provenance
from clapboard.timeline.tracks import STEPWISE_METHODS, Series
from clapboard.timeline.values.angles import interpolate_angles, interpolate_quaternions

# A wideband signal is averaged by default if its rate exceeds this multiple of the rows' rate.
MIN_AVERAGED_RATE_RATIO = 1.15


def find_neighbors(capture_ns: Ints, times_ns: Ints) -> tuple[Ints, Ints]:
    """Return the indexes of the last sample at or before, and of the first sample after, each of `times_ns`.

    Outside the range of `capture_ns`, both are the index of the sample at that end.
    """
    after = np.searchsorted(capture_ns, times_ns, side="right")
    return np.maximum(after - 1, 0), np.minimum(after, len(capture_ns) - 1)


def find_nearest(capture_ns: Ints, times_ns: Ints) -> Ints:
    """Return the index of the sample in `capture_ns` nearest to each of `times_ns`. A tie gives the earlier one."""
    before, after = find_neighbors(capture_ns, times_ns)
    return np.where(capture_ns[after] - times_ns < times_ns - capture_ns[before], after, before)


def resample_series(series: Series, times_ns: Ints, period_ns: float = 0) -> tuple[Floats, Provenance]:
    """Return the [time, column] values of `series` at `times_ns`, and the messages that they come from.

    `mean` and `peak` cover the `period_ns` that ends at each time. If that is 0, they give the value at the time.
    Values are never interpolated across a dropout or extrapolated. The adjacent sample is held instead.
    """
    if series.derivation:
        return series.derivation.resample(times_ns)
    values, provenance, is_configured = _sample_instants(series, times_ns)
    if len(series.capture_ns) and len(times_ns) and (columns := select_window_columns(series, period_ns)):
        start_ns = times_ns - max(round(period_ns), 1)
        reduce_windows = _find_peaks if series.method == "peak" else _compute_means
        values[:, columns] = reduce_windows(series, start_ns, times_ns)[:, columns]
        first_index = series.message_index[find_neighbors(series.capture_ns, start_ns)[0]]
        provenance = replace(provenance, before_index=np.minimum(provenance.before_index, first_index))
    if series.threshold is not None:
        values = np.where(is_configured[:, None], values, series.threshold.convert_values(values))
    return values, provenance


def resample_feature(feature_series: Sequence[Series], times_ns: Ints) -> Floats:
    """Return the [time, column] values at the instants `times_ns` of all series of one feature."""
    values = np.empty((len(times_ns), sum(len(series.columns) for series in feature_series)))
    for series in feature_series:
        values[:, series.columns] = resample_series(series, times_ns)[0]
    return values


def _sample_instants(series: Series, times_ns: Ints) -> tuple[Floats, Provenance, Bools]:
    """Return the values at `times_ns`, their provenance, and a mask of those set by `initial` or `on_silence: zero`."""
    capture_ns, message_index, method = series.capture_ns, series.message_index, series.instant_method
    initial_values = series.initial if series.initial is not None else np.zeros(len(series.names))
    if not len(capture_ns):
        no_messages = np.full(len(times_ns), NO_MESSAGE_INDEX)
        provenance = Provenance(series.feature, series.topic, no_messages, no_messages, times_ns)
        return np.tile(initial_values, (len(times_ns), 1)), provenance, np.ones(len(times_ns), np.bool_)
    before, after = find_neighbors(capture_ns, times_ns)
    elapsed_ns, interval_ns = times_ns - capture_ns[before], capture_ns[after] - capture_ns[before]
    is_ramp = np.zeros(len(before), np.bool_) if series.is_ramp is None else series.is_ramp[before] & (after > before)
    is_continuous = (interval_ns <= series.dropout_timeout_ns) | is_ramp
    selected = before
    if method != "previous":
        selected = np.where(is_continuous & (2 * elapsed_ns > interval_ns), after, before)
    # A controller interpolates along a trajectory, so it is interpolated even in an action.
    if method == "linear" or (is_ramp.any() and series.source.method not in STEPWISE_METHODS):
        can_interpolate = is_continuous if method == "linear" else is_ramp
        after = np.where(can_interpolate & (elapsed_ns > 0), after, before)
        weight = np.where(after > before, elapsed_ns / np.maximum(interval_ns, 1), 0.0)
        values = _interpolate(series, series.values[before], series.values[after], weight[:, None])
        if series.spline and (is_curved := is_ramp & (after > before)).any():
            first = before[is_curved]
            steps = _remove_turns(series, series.values[first + 1] - series.values[first])
            values[is_curved] += series.spline.compute_deviations(
                first, steps, interval_ns[is_curved], weight[is_curved]
            )
    else:
        before = after = selected
        values = series.values[selected]
    is_configured = np.zeros(len(times_ns), np.bool_)
    if series.source.on_silence == "zero":
        is_configured = (elapsed_ns > series.dropout_timeout_ns) & ~(is_continuous & (interval_ns > 0))
        values[is_configured] = 0
    before_index, after_index, selected_ns = message_index[before], message_index[after], capture_ns[selected]
    if series.has_initial_value and (is_before_first := elapsed_ns < 0).any():
        values[is_before_first] = initial_values
        before_index[is_before_first] = after_index[is_before_first] = NO_MESSAGE_INDEX
        selected_ns[is_before_first] = times_ns[is_before_first]
        is_configured |= is_before_first
    return values, Provenance(series.feature, series.topic, before_index, after_index, selected_ns), is_configured


def _interpolate(series: Series, start: Floats, end: Floats, weight: Floats) -> Floats:
    """Interpolate from `start` (weight 0) to `end` (weight 1), with the wrapped angles and quaternions of `series`."""
    values = start + (end - start) * weight
    if series.wrap is not None:
        for column in np.flatnonzero(series.wrap):
            period = abs(series.wrap[column])
            values[:, column] = interpolate_angles(start[:, column], end[:, column], weight[:, 0], period)
    for columns in series.quaternions:
        values[:, columns] = interpolate_quaternions(start[:, columns], end[:, columns], weight)
    return values


def _remove_turns(series: Series, differences: Floats) -> Floats:
    """Reduce the [time, column] `differences` of the wrapped angles of `series` to the shorter arc, in place."""
    if series.wrap is not None:
        columns = np.flatnonzero(series.wrap)
        differences[:, columns] -= np.rint(differences[:, columns] / series.wrap[columns]) * series.wrap[columns]
    return differences


def select_window_columns(series: Series, period_ns: float) -> list[int]:
    """Return the indexes into `series.names` of the columns to reduce over each `period_ns`. Quaternions never are."""
    columns: Sequence[int] = ()
    if period_ns and series.method in ("mean", "peak"):
        columns = range(len(series.names))
    elif series.averaged_columns and 0 < MIN_AVERAGED_RATE_RATIO * series.period_ns < period_ns:
        columns = series.averaged_columns
    return [column for column in columns if not any(column in quaternion for quaternion in series.quaternions)]


def _split_windows(capture_ns: Ints, start_ns: Ints, end_ns: Ints) -> tuple[Ints, Ints, Ints]:
    """Split each window from `start_ns` to `end_ns` at the samples inside it, into at least one segment.

    Returns each segment's start and end, and the index of each window's first segment.
    """
    first_inside = np.searchsorted(capture_ns, start_ns, side="right")
    counts = np.searchsorted(capture_ns, end_ns, side="left") - first_inside + 1
    first_segments = np.cumsum(counts) - counts
    sample_indexes = np.arange(counts.sum()) + np.repeat(first_inside - first_segments, counts)
    segment_end_ns = capture_ns.take(sample_indexes, mode="clip")
    segment_end_ns[first_segments + counts - 1] = end_ns
    segment_start_ns = np.roll(segment_end_ns, 1)
    segment_start_ns[first_segments] = start_ns
    return segment_start_ns, segment_end_ns, first_segments


def _compute_means(series: Series, start_ns: Ints, end_ns: Ints) -> Floats:
    """Return the time-weighted mean of `series` over each window, so that jitter and bursts do not bias it."""
    segment_start_ns, segment_end_ns, first_segments = _split_windows(series.capture_ns, start_ns, end_ns)
    durations_ns, counts = segment_end_ns - segment_start_ns, np.diff(first_segments, append=len(segment_end_ns))
    # The value at a segment's midpoint is its mean, whether it is interpolated or held.
    values = _sample_instants(series, segment_start_ns + durations_ns // 2)[0]
    # Averaging deviations keeps a constant exact, and an angle on the same side of its seam as the reference.
    references = values[first_segments + counts // 2]
    deviations = _remove_turns(series, values - np.repeat(references, counts, axis=0))
    integrals = np.add.reduceat(deviations * durations_ns[:, None], first_segments)
    means: Floats = references + integrals / (end_ns - start_ns)[:, None]
    return means


def _find_peaks(series: Series, start_ns: Ints, end_ns: Ints) -> Floats:
    """Return each column's value of largest magnitude, with its sign, after `start_ns` and up to `end_ns`."""
    _, segment_end_ns, first_segments = _split_windows(series.capture_ns, start_ns, end_ns)
    values = _sample_instants(series, segment_end_ns)[0]
    last_segments = np.r_[first_segments[1:], len(values)] - 1
    # A value that is interpolated at the window's end would leak part of the next window's peak into this one.
    latest_samples = find_neighbors(series.capture_ns, end_ns)[0]
    is_inside = (series.capture_ns[latest_samples] > start_ns) & (series.capture_ns[latest_samples] <= end_ns)
    values[last_segments[is_inside]] = series.values[latest_samples[is_inside]]
    maxima, minima = np.maximum.reduceat(values, first_segments), np.minimum.reduceat(values, first_segments)
    return np.where(maxima >= -minima, maxima, minima)
