"""Detect faults in a stream's header stamps: missing, repeated or decreasing stamps, outliers, and clock steps."""

from dataclasses import replace

import numpy as np

from clapboard.common.arrays import NS_PER_MS, NS_PER_S, Bools, Ints
from clapboard.timeline.clocks.envelope import MAX_DELIVERY_DELAY_NS, DelayEnvelope, compute_window_size
from clapboard.timeline.clocks.model import StampFault, StreamTimestamps
from clapboard.timeline.clocks.statistics import estimate_median

# Stamps are unusable if less than this fraction of messages have one.
MIN_STAMPED_FRACTION = 1 / 2
# Stamps are unusable if they change in less than this fraction of intervals.
MIN_CHANGING_FRACTION = 1 / 3
# Stamps are unusable if they jump backward in more than this fraction of intervals.
MAX_DECREASING_FRACTION = 1 / 3
# With fewer intervals, one clock step would look like decreasing stamps.
MIN_DIRECTION_INTERVAL_COUNT = 4

# A stamp is an outlier if its delay differs by more than this from the median within OUTLIER_WINDOW_RADIUS messages.
MIN_OUTLIER_ERROR_NS = 2 * MAX_DELIVERY_DELAY_NS
OUTLIER_WINDOW_RADIUS = 2
# The first and the last stamp have only one neighbor, so they need a larger error.
MIN_END_OUTLIER_ERROR_NS = 10 * NS_PER_S

MIN_CLOCK_STEP_NS = 4 * NS_PER_MS
# A step must exceed this multiple of the median change between adjacent envelope points.
MIN_STEP_NOISE_RATIO = 6
# A step needs this many messages on each side. With fewer, they are treated as outliers.
MIN_SEGMENT_MESSAGE_COUNT = 3
# After a longer dropout, the driver may have restarted with any offset.
MIN_RESTART_DROPOUT_NS = NS_PER_S


def find_stamp_fault(stream: StreamTimestamps) -> StampFault | None:
    """Return the reason that `stream` must be aligned by receive time, or None if its stamps are usable."""
    if stream.config.stamp == "receive":
        return StampFault.DISABLED
    stamp_ns = stream.stamp_ns[stream.stamp_ns != 0]
    if not len(stamp_ns) or len(stamp_ns) / len(stream.stamp_ns) < MIN_STAMPED_FRACTION:
        return StampFault.MISSING
    if stream.config.stamp == "header" or len(stamp_ns) < 2:
        return None
    intervals_ns = np.diff(stamp_ns)
    if np.count_nonzero(intervals_ns) / len(intervals_ns) < MIN_CHANGING_FRACTION:
        return StampFault.REPEATED
    if len(intervals_ns) >= MIN_DIRECTION_INTERVAL_COUNT:
        decreasing_fraction = np.count_nonzero(intervals_ns < -MAX_DELIVERY_DELAY_NS) / len(intervals_ns)
        if estimate_median(intervals_ns) < 0 or decreasing_fraction > MAX_DECREASING_FRACTION:
            return StampFault.DECREASING
    return None


def remove_outlier_stamps(stream: StreamTimestamps) -> StreamTimestamps:
    """Return `stream` with its outlier stamps set to 0, so that those messages are timed by their arrival."""
    if find_stamp_fault(stream):
        return stream
    is_outlier = find_outlier_stamps(stream.stamp_ns, stream.arrival_ns)
    return replace(stream, stamp_ns=np.where(is_outlier, 0, stream.stamp_ns)) if is_outlier.any() else stream


def find_outlier_stamps(stamp_ns: Ints, arrival_ns: Ints) -> Bools:
    """Return a mask of isolated stamps that are far from their neighbors. A late delivery is not an outlier."""
    is_outlier = np.zeros(len(stamp_ns), dtype=np.bool_)
    # An interior outlier makes the stamps jump backward, either to it or from it.
    for jump_index in np.flatnonzero(np.diff(stamp_ns) < -MIN_OUTLIER_ERROR_NS):
        for index in (jump_index, jump_index + 1):
            window = slice(max(index - OUTLIER_WINDOW_RADIUS, 0), index + OUTLIER_WINDOW_RADIUS + 1)
            delays_ns = np.sort(arrival_ns[window] - stamp_ns[window])
            error_ns = arrival_ns[index] - stamp_ns[index] - delays_ns[len(delays_ns) // 2]
            is_outlier[index] = abs(error_ns) > MIN_OUTLIER_ERROR_NS
    # The first and the last stamp can be outliers without being out of order.
    if len(stamp_ns) > MIN_SEGMENT_MESSAGE_COUNT:
        for end, neighbor in ((0, 1), (-1, -2)):
            change_ns = int(arrival_ns[end] - stamp_ns[end]) - int(arrival_ns[neighbor] - stamp_ns[neighbor])
            is_neighbor_valid = not is_outlier[neighbor] and stamp_ns[neighbor] != 0
            is_outlier[end] |= is_neighbor_valid and abs(change_ns) > MIN_END_OUTLIER_ERROR_NS
    return is_outlier


def select_distinct_stamps(stream: StreamTimestamps) -> tuple[Ints, Ints]:
    """Return (stamp_ns, arrival_ns) of the messages whose stamp is neither 0 nor a repeat of the previous one."""
    stamp_ns, arrival_ns = stream.stamp_ns, stream.arrival_ns
    is_distinct = (stamp_ns != 0) & np.r_[True, stamp_ns[1:] != stamp_ns[:-1]]
    return (stamp_ns, arrival_ns) if is_distinct.all() else (stamp_ns[is_distinct], arrival_ns[is_distinct])


def find_clock_steps(stamp_ns: Ints, arrival_ns: Ints, min_step_ns: int = MIN_CLOCK_STEP_NS) -> Ints:
    """Return the index of the first message after each step of the stream's clock.

    A step is a jump in the stamps of more than `min_step_ns` that changes the minimum delay persistently.
    """
    intervals_ns = np.diff(stamp_ns)
    stamp_jumps_ns = intervals_ns - estimate_median(intervals_ns)
    delay_ns = arrival_ns - stamp_ns
    delay_jumps_ns = np.diff(delay_ns)
    # A step moves the stamps and the delay in opposite directions. A stall in delivery changes only the delay.
    is_stamp_jump = (np.abs(stamp_jumps_ns) > min_step_ns) & (np.sign(stamp_jumps_ns) == -np.sign(delay_jumps_ns))
    is_candidate = (is_stamp_jump | (intervals_ns > MIN_RESTART_DROPOUT_NS)) & (np.abs(delay_jumps_ns) > min_step_ns)
    indexes = np.flatnonzero(is_candidate) + 1
    indexes = indexes[(indexes >= MIN_SEGMENT_MESSAGE_COUNT) & (indexes <= len(stamp_ns) - MIN_SEGMENT_MESSAGE_COUNT)]
    if not len(indexes):
        return indexes
    window_size = compute_window_size(stamp_ns)
    changes_ns = _compute_min_delay_changes_ns(delay_ns, indexes, window_size)
    # The jump at this one message must account for more than half of the persistent change.
    half_changes_ns = np.abs(changes_ns) / 2
    is_explained = np.abs(stamp_jumps_ns[indexes - 1]) > half_changes_ns
    is_explained &= delay_jumps_ns[indexes - 1] * np.sign(changes_ns) > half_changes_ns
    noise_ns = estimate_median(np.abs(np.diff(DelayEnvelope.from_timestamps(stamp_ns, arrival_ns).delay_ns)))
    is_step = is_explained & (np.abs(changes_ns) > max(min_step_ns, MIN_STEP_NOISE_RATIO * noise_ns))
    # One or two messages with too short a delay, as around a step of the recorder's clock, also change a minimum.
    for candidate in np.flatnonzero(is_step):
        index = indexes[candidate]
        before_ns, after_ns = (
            np.sort(window)[min(MIN_SEGMENT_MESSAGE_COUNT, len(window)) - 1]
            for window in (delay_ns[max(index - window_size, 0) : index], delay_ns[index : index + window_size])
        )
        is_step[candidate] = (after_ns - before_ns) * np.sign(changes_ns[candidate]) > half_changes_ns[candidate]
    step_indexes: Ints = indexes[is_step]
    return step_indexes


def _compute_min_delay_changes_ns(delay_ns: Ints, indexes: Ints, window_size: int) -> Ints:
    """Return the minimum delay of the `window_size` messages from each index, minus that of the messages before it."""
    starts, stops = np.maximum(indexes - window_size, 0), np.minimum(indexes + window_size, len(delay_ns) - 1)
    minima_ns = np.minimum.reduceat(delay_ns, np.stack([starts, indexes, stops], axis=1).ravel()).reshape(-1, 3)
    changes_ns: Ints = minima_ns[:, 1] - minima_ns[:, 0]
    return changes_ns
