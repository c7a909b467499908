"""Find the intervals in which a stream has no valid value: dropouts, frozen images and excessive frame loss."""

from collections.abc import Iterator, Sequence

import numpy as np

from clapboard.common.arrays import NS_PER_S, Ints
from clapboard.timeline.clocks.statistics import estimate_median, estimate_period_ns
from clapboard.timeline.row_times import select_rate_samples, slice_interval
from clapboard.timeline.rows import Gap, GapKind
from clapboard.timeline.tracks import CameraTrack, Series

# Sensor noise changes every frame, or every second frame if the driver doubles its rate. A longer run of identical
# frames is a repeat.
MAX_NORMAL_RUN_LENGTH = 2
# Repeats count as freezes only in a camera with at least this count and this fraction of normal runs.
MIN_NORMAL_RUN_COUNT = 5
MIN_NORMAL_RUN_FRACTION = 0.8
# Decoded video repeats frames in static scenes. With at least MIN_SHORT_REPEAT_RUN_COUNT short runs of identical
# frames, the freeze timeout is multiplied by FREEZE_TIMEOUT_MULTIPLIER.
MIN_SHORT_REPEAT_RUN_COUNT = 5
FREEZE_TIMEOUT_MULTIPLIER = 4
# A joint has moved if its range exceeds both this multiple of its noise and this fraction of its overall range.
MIN_MOTION_NOISE_RATIO = 8
MIN_MOTION_RANGE_FRACTION = 0.02
# Longer series are subsampled to about this many samples to detect motion.
MAX_MOTION_SAMPLE_COUNT = 2000


def find_dropouts(track: CameraTrack | Series, start_ns: int, end_ns: int) -> Iterator[Gap]:
    """Yield the intervals without samples that exceed the track's timeout, clipped to [start_ns, end_ns].

    A source with `on_silence: hold` or `zero` can have a dropout only before its first message.
    """
    capture_ns, timeout_ns = track.capture_ns, track.dropout_timeout_ns
    allows_dropouts = isinstance(track, Series) and track.source.on_silence != "gap"

    def build_gap(gap_start_ns: int, gap_end_ns: int, cause: str) -> Gap:
        reason = f"{track.topic} {cause}{_format_distance_from_take(capture_ns, start_ns, end_ns)}"
        return Gap(track.feature, track.topic, max(gap_start_ns, start_ns), min(gap_end_ns, end_ns), reason)

    if not (isinstance(track, Series) and track.has_initial_value):
        advice = "; give it 'initial' in the rig" if allows_dropouts else ""
        if not len(capture_ns):
            sample_noun = "message" if isinstance(track, Series) else "image"
            yield build_gap(start_ns, end_ns, f"has no usable {sample_noun}{advice}")
        elif (first_ns := int(capture_ns[0])) - start_ns > timeout_ns:
            duration = _format_seconds(min(first_ns, end_ns) - start_ns)
            yield build_gap(start_ns, first_ns, f"silent for the first {duration}{advice}")
    if allows_dropouts or not len(capture_ns):
        return
    window = slice_interval(capture_ns, start_ns, end_ns, margin=1)
    before_ns, after_ns = capture_ns[window][:-1], capture_ns[window][1:]
    is_dropout = (after_ns - before_ns > timeout_ns) & (before_ns < end_ns) & (after_ns > start_ns)
    if isinstance(track, Series) and track.is_ramp is not None:
        # The points of a trajectory can be any distance apart.
        is_dropout &= ~track.is_ramp[window][:-1]
    for gap_start_ns, gap_end_ns in zip(before_ns[is_dropout].tolist(), after_ns[is_dropout].tolist(), strict=True):
        yield build_gap(gap_start_ns, gap_end_ns, f"silent for {_format_seconds(gap_end_ns - gap_start_ns)}")
    if end_ns - (last_ns := int(capture_ns[-1])) > timeout_ns:
        yield build_gap(last_ns, end_ns, f"silent for the last {_format_seconds(end_ns - max(last_ns, start_ns))}")


def find_conflict_gaps(series: Series, start_ns: int, end_ns: int) -> Iterator[Gap]:
    """Yield the intervals in which `series` has two publishers, clipped to [start_ns, end_ns]."""
    for conflict in series.conflicts:
        if conflict.start_ns < end_ns and conflict.end_ns > start_ns:
            bounds_ns = max(conflict.start_ns, start_ns), min(conflict.end_ns, end_ns)
            reason = f"{series.topic} {conflict.description}"
            yield Gap(series.feature, series.topic, *bounds_ns, reason, GapKind.PUBLISHER_CONFLICT)


def find_frame_loss(track: CameraTrack, start_ns: int, end_ns: int, max_lost_fraction: float) -> Iterator[Gap]:
    """Yield one gap over [start_ns, end_ns] if more than `max_lost_fraction` of its frames are missing or corrupt.

    Frames missing within a dropout are not counted, so that the take can be split around the dropout.
    """
    capture_ns = track.capture_ns[slice_interval(track.capture_ns, start_ns, end_ns)]
    period_ns = estimate_period_ns(select_rate_samples(track.capture_ns, start_ns, end_ns))
    if len(capture_ns) < 2 or not period_ns:
        return
    intervals_ns = np.diff(capture_ns)
    is_counted = intervals_ns <= track.dropout_timeout_ns
    counted_ns = intervals_ns[is_counted]
    # A frame that is only stamped late makes one long and one short interval, which cancel in the second estimate.
    expected_count = int(min(np.rint(counted_ns / period_ns).sum(), round(counted_ns.sum() / period_ns)))
    # If every second frame is corrupt, the remaining frames look like a slower camera, so count corrupt frames too.
    corrupt_counts = np.diff(np.searchsorted(track.compute_capture_ns(track.corrupt_frame_ns), capture_ns))
    lost_count = max(expected_count - len(counted_ns), int(corrupt_counts[is_counted].sum()))
    total_count = len(capture_ns) + lost_count
    if lost_count > max_lost_fraction * total_count:
        reason = f"{track.topic} lost {lost_count} of {total_count} frames ({lost_count / total_count:.0%})"
        yield Gap(track.feature, track.topic, start_ns, end_ns, reason, GapKind.LOST_FRAMES)


def find_repeated_frame_runs(track: CameraTrack) -> Ints:
    """Return [run_count, 2] first and last indexes into `track.capture_ns` of the overlong runs of identical frames.

    The result is empty for a camera whose frames rarely differ, such as one in a noiseless simulation.
    """
    is_repeated = track.stream.is_repeated[track.frame_indexes]
    if not is_repeated[1:].any():
        return np.empty((0, 2), np.int64)
    first_indexes = np.flatnonzero(np.r_[True, ~is_repeated[1:]])
    last_indexes = np.r_[first_indexes[1:], len(is_repeated)] - 1
    is_normal = last_indexes - first_indexes + 1 <= MAX_NORMAL_RUN_LENGTH
    if np.count_nonzero(is_normal) < max(MIN_NORMAL_RUN_COUNT, MIN_NORMAL_RUN_FRACTION * len(first_indexes)):
        return np.empty((0, 2), np.int64)
    durations_ns = track.fitted_ns[last_indexes] - track.fitted_ns[first_indexes]
    timeout_ns = track.dropout_timeout_ns
    if np.count_nonzero(~is_normal & (durations_ns <= timeout_ns)) >= MIN_SHORT_REPEAT_RUN_COUNT:
        timeout_ns *= FREEZE_TIMEOUT_MULTIPLIER
    runs: Ints = np.stack([first_indexes, last_indexes], axis=1)[durations_ns > timeout_ns]
    return runs


def find_freezes(track: CameraTrack, runs: Ints, state: Sequence[Series], start_ns: int, end_ns: int) -> Iterator[Gap]:
    """Yield a gap for each of `runs` that overlaps [start_ns, end_ns] and during which `state` moves.

    `runs` is the result of `find_repeated_frame_runs(track)`. A gap lasts until the first new frame.
    """
    capture_ns = track.capture_ns
    window = slice_interval(capture_ns, start_ns, end_ns)
    overlapping_runs = runs[np.searchsorted(runs[:, 1], window.start) : np.searchsorted(runs[:, 0], window.stop)]
    for first_index, last_index in overlapping_runs:
        first_ns, last_ns = int(capture_ns[first_index]), int(capture_ns[last_index])
        recovery_ns = int(capture_ns[last_index + 1]) if last_index + 1 < len(capture_ns) else end_ns
        if first_ns < end_ns and any(_has_motion(series, first_ns, min(last_ns, end_ns)) for series in state):
            reason = f"{track.topic} frozen for {_format_seconds(last_ns - first_ns)} while the robot moved"
            gap_start_ns, gap_end_ns = max(first_ns, start_ns), min(recovery_ns, end_ns)
            yield Gap(track.feature, track.topic, gap_start_ns, gap_end_ns, reason, GapKind.FROZEN)


def _has_motion(series: Series, start_ns: int, end_ns: int) -> bool:
    """Return whether any column of `series` changes by more than its noise within [start_ns, end_ns]."""
    values = series.values[slice_interval(series.capture_ns, start_ns, end_ns)]
    if len(values) < 3:
        return False
    values = values[:: len(values) // MAX_MOTION_SAMPLE_COUNT + 1]
    overall_ranges = np.ptp(series.values[:: len(series.values) // MAX_MOTION_SAMPLE_COUNT + 1], axis=0)
    # The second difference removes smooth motion, and leaves sensor noise and encoder quantization.
    for column, second_differences in enumerate(np.abs(np.diff(values, n=2, axis=0)).T):
        noise = estimate_median(second_differences[second_differences > 0])
        threshold = max(MIN_MOTION_NOISE_RATIO * noise, MIN_MOTION_RANGE_FRACTION * overall_ranges[column])
        if np.ptp(values[:, column]) > threshold:
            return True
    return False


def _format_distance_from_take(capture_ns: Ints, start_ns: int, end_ns: int) -> str:
    """Return a clause that says how far outside [start_ns, end_ns] all samples lie, or "" if they do not."""
    if len(capture_ns) and capture_ns[0] > end_ns:
        return f": it begins {_format_seconds(int(capture_ns[0] - end_ns))} after the take"
    if len(capture_ns) and capture_ns[-1] < start_ns:
        return f": it ends {_format_seconds(int(start_ns - capture_ns[-1]))} before the take"
    return ""


def _format_seconds(duration_ns: int) -> str:
    return f"{duration_ns / NS_PER_S:.2f} s"
