"""Select the joint series and the frames of a recording that the lag estimator compares."""

import re
from collections.abc import Sequence

import numpy as np

from clapboard.common.arrays import NS_PER_S, Bools, Floats, Ints
from clapboard.common.names import STATE
from clapboard.timeline.latency.joint_trajectory import JointSamples
from clapboard.timeline.timeline import Timeline
from clapboard.timeline.tracks import Series

# Columns with these names are out of phase with position, which would be mistaken for a lag.
NON_POSITION_PATTERN = re.compile(
    r"veloc|(?<![a-z])q?vel|twist|speed|accel|effort|force|torque|wrench|current(?![_a-z])", re.IGNORECASE
)
MIN_SERIES_SAMPLE_COUNT = 10
# A faster series is decimated to about this period.
MAX_JOINT_PERIOD_NS = NS_PER_S // 125

# Joint motion is tested once per tick. A joint moves if it covers this fraction of its range in one tick.
TICK_NS = NS_PER_S // 5
MIN_STEP_FRACTION = 0.015
# Ticks within this many of a moving one count as moving, so that a short pause does not restart corner tracking.
PAUSE_RADIUS_TICKS = 3
# A recording is scanned in batches of this many ticks, until enough motion is found.
TICKS_PER_BATCH = 300
# A joint's range is estimated from about this many samples. It is noise unless its standard deviation is this multiple
# of that of its sample-to-sample steps.
RANGE_SAMPLE_COUNT = 2000
MIN_SIGNAL_TO_STEP_RATIO = 2

# Corners cannot be tracked across a longer interval between frames.
MAX_FRAME_INTERVAL_NS = NS_PER_S // 2
MIN_WINDOW_S = 2.0
# A faster camera is subsampled. Its frame period is the median over its first frames.
MAX_FRAME_RATE_HZ = 45
PERIOD_FRAME_COUNT = 200
# Repeated frames are kept if, among the first frames, more than this fraction of the repeats start a run of three.
REPEAT_TEST_FRAME_COUNT = 1800
MAX_LONG_REPEAT_FRACTION = 0.1


def find_measured_series(timeline: Timeline) -> list[Series]:
    """Return the series of measured positions in the state or, if it has none, in any other observation."""
    observations = [feature for feature in timeline.numeric if feature.startswith("observation")]
    for features in ([STATE], observations):
        # A source that is published only on change is a command, whichever feature it fills.
        measured = [
            series
            for feature in features
            for series in timeline.numeric.get(feature, ())
            if series.source.on_silence == "gap" and _find_position_columns(series)
        ]
        if measured:
            return measured
    return []


def find_commanded_series(timeline: Timeline) -> list[Series]:
    """Return the series of commanded positions in the action features."""
    actions = [feature for feature in timeline.numeric if feature.startswith("action")]
    return [series for feature in actions for series in timeline.numeric[feature] if _find_position_columns(series)]


def extract_joint_samples(series: Series, spans_ns: Sequence[tuple[int, int]], origin_ns: int) -> JointSamples:
    """Return the positions of `series` within the sorted (start, end) `spans_ns`, timed in seconds from `origin_ns`.

    Wrapped angles are unwrapped and quaternion signs are made continuous.
    """
    row_ranges = [
        np.arange(max(start - 1, 0), min(end + 1, len(series.values)))
        for start, end in np.searchsorted(series.capture_ns, spans_ns).tolist()
    ]
    rows = np.unique(np.concatenate(row_ranges))
    rows = rows[rows % max(int(MAX_JOINT_PERIOD_NS / (series.period_ns or np.inf)), 1) == 0]
    values = series.values[rows]
    if series.wrap is not None:
        for column in np.flatnonzero(series.wrap):
            values[:, column] = np.unwrap(values[:, column], period=series.wrap[column])
    for columns in map(list, series.quaternions):
        is_sign_flip = (values[1:, columns] * values[:-1, columns]).sum(axis=1) < 0
        values[1:, columns] *= (1 - 2 * (np.cumsum(is_sign_flip) % 2))[:, None]
    return (series.capture_ns[rows] - origin_ns) / NS_PER_S, values[:, _find_position_columns(series)]


def find_newly_exposed_frames(is_repeated: Bools) -> Ints:
    """Return the indexes of the frames that were exposed at their own timestamps.

    A driver that publishes faster than its sensor sends each image two or three times, and only the first counts. A
    noiseless simulator instead gives long runs of identical frames whenever motion is slow. Those are all returned,
    because dropping them would bias the lag toward earlier timestamps.
    """
    repeats = is_repeated[:REPEAT_TEST_FRAME_COUNT]
    long_repeat_count = (repeats[:-2] & repeats[1:-1] & repeats[2:]).sum()
    if long_repeat_count > MAX_LONG_REPEAT_FRACTION * repeats.sum():
        return np.arange(len(is_repeated))
    return np.flatnonzero(~is_repeated)


def find_motion_windows(all_series: Sequence[Series], frame_times_ns: Ints, budget_s: float) -> list[Ints]:
    """Return the earliest runs of frames during which a joint moves, at most `budget_s` in total.

    Each run is an array of indexes into `frame_times_ns`, subsampled to below MAX_FRAME_RATE_HZ.
    """
    if len(frame_times_ns) < 2:
        return []
    period_s = float(np.median(np.diff(frame_times_ns[:PERIOD_FRAME_COUNT]))) / NS_PER_S
    stride = int(1 / (period_s * MAX_FRAME_RATE_HZ)) + 1
    remaining_count = round(budget_s / (period_s * stride))
    # Twice the budget, because runs shorter than MIN_WINDOW_S are discarded.
    indexes = _find_frames_in_motion(all_series, frame_times_ns, stride, min_count=2 * remaining_count)

    windows = []
    is_break = (np.diff(indexes) > stride) | (np.diff(frame_times_ns[indexes]) > MAX_FRAME_INTERVAL_NS)
    for run in np.split(indexes, np.flatnonzero(is_break) + 1):
        window = run[:remaining_count]
        if len(window) * period_s * stride >= MIN_WINDOW_S:
            windows.append(window)
            remaining_count -= len(window)
    return windows


def _find_position_columns(series: Series) -> list[int]:
    source = series.source
    if source.field != "position" or source.on_silence == "zero" or len(series.capture_ns) < MIN_SERIES_SAMPLE_COUNT:
        return []
    return [column for column, name in enumerate(series.names) if not NON_POSITION_PATTERN.search(name)]


def _find_frames_in_motion(all_series: Sequence[Series], frame_times_ns: Ints, stride: int, min_count: int) -> Ints:
    """Return the indexes, multiples of `stride`, of frames during joint motion. The scan stops at `min_count`."""
    joint_ranges = [_estimate_joint_ranges(series) for series in all_series]
    tick_offsets_ns = TICK_NS * np.arange(-PAUSE_RADIUS_TICKS, TICKS_PER_BATCH + PAUSE_RADIUS_TICKS + 1)
    batches: list[Ints] = []
    start = 0
    while start < len(frame_times_ns) and sum(map(len, batches)) < min_count:
        ticks_ns = frame_times_ns[start] + tick_offsets_ns
        indexes = np.arange(start, np.searchsorted(frame_times_ns, frame_times_ns[start] + TICK_NS * TICKS_PER_BATCH))
        is_tick_moving = _mask_moving_ticks(all_series, joint_ranges, ticks_ns)
        is_moving = is_tick_moving[np.searchsorted(ticks_ns, frame_times_ns[indexes])]
        batches.append(indexes[is_moving & (indexes % stride == 0)])
        start = int(indexes[-1]) + 1
    return np.concatenate(batches)


def _estimate_joint_ranges(series: Series) -> Floats:
    """Return each position's range, or infinity for a joint that shows only noise.

    Ranges are rounded to a power of two, so that they rarely change while a recording grows.
    """
    rows = np.arange(0, len(series.values) - 1, max(len(series.values) // RANGE_SAMPLE_COUNT, 1))
    columns = _find_position_columns(series)
    values, next_values = series.values[rows][:, columns], series.values[rows + 1][:, columns]
    is_moving = values.std(axis=0) > MIN_SIGNAL_TO_STEP_RATIO * (next_values - values).std(axis=0)
    return np.where(is_moving, 2 ** np.round(np.log2(np.ptp(values, axis=0) + 1e-300)), np.inf)


def _mask_moving_ticks(all_series: Sequence[Series], joint_ranges: Sequence[Floats], ticks_ns: Ints) -> Bools:
    """Return true for each tick near which a joint moves, unless a series with moving joints has a dropout there."""
    is_moving, has_dropout = np.zeros(len(ticks_ns), bool), np.zeros(len(ticks_ns), bool)
    for series, ranges in zip(all_series, joint_ranges, strict=True):
        rows = np.clip(np.searchsorted(series.capture_ns, ticks_ns), 1, len(series.capture_ns) - 1)
        values = series.values[rows][:, _find_position_columns(series)]
        is_moving[1:] |= (np.abs(np.diff(values, axis=0)) > MIN_STEP_FRACTION * ranges).any(axis=1)
        if np.isfinite(ranges).any():
            distances_ns = np.maximum(ticks_ns - series.capture_ns[rows - 1], series.capture_ns[rows] - ticks_ns)
            has_dropout |= distances_ns > series.dropout_timeout_ns
    nearby_counts = np.convolve(is_moving, np.ones(2 * PAUSE_RADIUS_TICKS + 1))[PAUSE_RADIUS_TICKS:-PAUSE_RADIUS_TICKS]
    return np.asarray(nearby_counts > 0) & ~has_dropout
