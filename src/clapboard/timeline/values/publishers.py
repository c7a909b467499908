"""Detect two publishers of the same joints on one topic, from values that alternate between two series.

Bag files do not say which node published a message, and several publishers of different joints are normal. So the
evidence is in the values: a long run of abrupt jumps, each of which undoes the previous one.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from clapboard.common.arrays import NS_PER_MS, NS_PER_S, Floats, Ints

CONFLICT_SUMMARY = "has two publishers of the same joints"
CONFLICT_ADVICE = (
    "Stop the extra publisher, such as a leftover joint_state_publisher, or give each arm its own topic or joint names."
)

MIN_JUMP_COUNT = 16
# A step is a jump if it exceeds this fraction of the largest step nearby.
MIN_JUMP_FRACTION = 0.3
# A jump undoes the previous one if they cancel, or if it returns to the same value, to within this fraction of itself.
MAX_MISMATCH_FRACTION = 0.35
# Each publisher's own steps are below this fraction of a jump. In noise, steps of all sizes are common.
MAX_STEP_FRACTION = 0.15
# The slower publisher sends at least once per second.
MAX_JUMP_INTERVAL_NS = 1200 * NS_PER_MS
# The faster publisher soon overwrites the slower one. A gripper that opens and closes stays longer at both values.
MAX_DWELL_NS = 110 * NS_PER_MS
# A jump exceeds both this size in the message's units, and this fraction of the column's range.
MIN_JUMP_SIZE = 0.005
MIN_JUMP_RANGE_FRACTION = 0.01
# An encoder at rest alternates too. So a jump must span this many counts of the column's resolution. Two constant
# publishers reveal no resolution, so a jump also qualifies if it exceeds both this size in the message's units and
# this fraction of the largest value, and is not random flicker.
MIN_JUMP_ENCODER_COUNTS = 8
MAX_ENCODER_COUNT_SIZE = 0.12
MAX_ENCODER_COUNT_FRACTION = 0.02
# Flicker, as of a contact switch, affects few columns at once and has no period. A run is periodic if this fraction of
# its cycles deviates from the median duration by less than this fraction.
MAX_FLICKER_COLUMN_COUNT = 2
MIN_PERIODIC_CYCLE_FRACTION = 0.8
MAX_CYCLE_DEVIATION_FRACTION = 0.2
# The two series cannot be told apart while they are close, so conflicts within this time of each other are merged.
MAX_MERGED_INTERVAL_NS = 10 * NS_PER_S
MAX_LISTED_COLUMNS = 3
# Bounds the size of temporary arrays, so that they stay in the CPU's cache.
CHUNK_SAMPLE_COUNT = 4096


@dataclass(frozen=True)
class PublisherConflict:
    """An interval in which the samples of a topic alternate between two series."""

    start_ns: int
    end_ns: int
    # Follows the topic's name, as in "has two publishers of the same joints: ...".
    description: str


def find_publisher_conflicts(
    times_ns: Ints, values: Floats, names: Sequence[str], value_ranges: Floats, unit_factors: Floats
) -> tuple[PublisherConflict, ...]:
    """Return the disjoint conflicts in the [sample, column] positions `values`, whose angles must be unwrapped.

    `value_ranges` has each column's maximum minus its minimum, or infinity to skip the column. `unit_factors` has
    the size of the message's unit in each column.
    """
    if len(values) <= MIN_JUMP_COUNT:
        return ()
    min_jumps = np.maximum(MIN_JUMP_SIZE * unit_factors, MIN_JUMP_RANGE_FRACTION * value_ranges)
    runs = [
        run
        for column in _find_abrupt_columns(values, min_jumps)
        for run in _iter_alternating_runs(times_ns, values, column, min_jumps[column], unit_factors[column])
    ]
    conflicts: list[PublisherConflict] = []
    for jumps in sorted(runs, key=lambda jumps: int(jumps[0])):
        # The margins cover jumps at either end that were too small or too irregular to join the run.
        start_ns = int(times_ns[jumps[0]]) - MAX_JUMP_INTERVAL_NS
        end_ns = int(times_ns[jumps[-1] + 1]) + MAX_JUMP_INTERVAL_NS
        if conflicts and start_ns - conflicts[-1].end_ns <= MAX_MERGED_INTERVAL_NS:
            conflicts[-1] = replace(conflicts[-1], end_ns=max(conflicts[-1].end_ns, end_ns))
        else:
            conflicts.append(PublisherConflict(start_ns, end_ns, _describe_series(times_ns, values, names, jumps)))
    return tuple(conflicts)


def _find_abrupt_columns(values: Floats, min_jumps: Floats) -> list[int]:
    """Return the columns whose step often changes by about their entry in `min_jumps`. Smooth motion has none."""
    counts = np.zeros(len(min_jumps), np.int64)
    for start in range(0, len(values) - 2, CHUNK_SAMPLE_COUNT):
        step_changes = np.abs(np.diff(values[start : start + CHUNK_SAMPLE_COUNT + 2], n=2, axis=0))
        is_abrupt = step_changes > (1 - MAX_STEP_FRACTION) * min_jumps
        if is_abrupt.any():
            counts += is_abrupt.sum(axis=0)
    return list(np.flatnonzero(counts >= MIN_JUMP_COUNT).tolist())


def _iter_alternating_runs(
    times_ns: Ints, all_values: Floats, column: int, min_jump: float, unit_factor: float
) -> Iterator[Ints]:
    """Yield, for each run of jumps between two series in `column`, the index of the sample before each jump."""
    values = np.ascontiguousarray(all_values[:, column])
    steps = np.diff(values)
    sizes = np.abs(steps)
    jumps = np.flatnonzero(sizes > min_jump)
    if len(jumps) < MIN_JUMP_COUNT:
        return
    jumps = jumps[sizes[jumps] > MIN_JUMP_FRACTION * _compute_local_maxima(times_ns[jumps], sizes[jumps])]
    previous, following = jumps[:-1], jumps[1:]
    mismatch = np.minimum(np.abs(steps[previous] + steps[following]), np.abs(values[following + 1] - values[previous]))
    is_undone = (
        (steps[previous] * steps[following] < 0)
        & (mismatch < MAX_MISMATCH_FRACTION * sizes[following])
        & (times_ns[following] - times_ns[previous] <= MAX_JUMP_INTERVAL_NS)
    )
    bounds = np.r_[0, np.flatnonzero(~is_undone) + 1, len(jumps)]
    resolution = largest_value = None
    for index in np.flatnonzero(np.diff(bounds) >= MIN_JUMP_COUNT):
        run = jumps[bounds[index] : bounds[index + 1]]
        jump_size, dwell_ns = np.median(sizes[run]), np.diff(times_ns[run + 1])
        own_steps = np.delete(sizes[run[0] : run[-1] + 1], run - run[0])
        if min(np.median(dwell_ns[::2]), np.median(dwell_ns[1::2])) > MAX_DWELL_NS:
            continue
        if len(own_steps) and np.median(own_steps) > MAX_STEP_FRACTION * jump_size:
            continue
        if resolution is None or largest_value is None:
            resolution, largest_value = np.diff(np.unique(values)).min(), max(all_values.max(), -all_values.min())
        max_count_size = max(MAX_ENCODER_COUNT_SIZE * unit_factor, MAX_ENCODER_COUNT_FRACTION * largest_value)
        if jump_size > MIN_JUMP_ENCODER_COUNTS * resolution or (
            jump_size > max_count_size and not _is_flicker(times_ns, all_values, run)
        ):
            yield run


def _is_flicker(times_ns: Ints, values: Floats, jumps: Ints) -> bool:
    """Return whether `jumps` occur at irregular times, and few columns of `values` alternate at all of them."""
    signs = np.sign(values[jumps + 1] - values[jumps])
    if (signs[1:] * signs[:-1] < 0).all(axis=0).sum() > MAX_FLICKER_COLUMN_COUNT:
        return False
    # Every second jump lands on a message of the slower publisher.
    for cycle_ns in (np.diff(times_ns[jumps[parity::2] + 1]) for parity in (0, 1)):
        median_ns = np.median(cycle_ns)
        is_periodic = np.abs(cycle_ns - median_ns) < MAX_CYCLE_DEVIATION_FRACTION * median_ns
        if is_periodic.mean() >= MIN_PERIODIC_CYCLE_FRACTION:
            return False
    return True


def _compute_local_maxima(times_ns: Ints, sizes: Floats) -> Floats:
    """Return, for each of the sorted `times_ns`, the largest of `sizes` in its interval and the two adjacent ones."""
    buckets = (times_ns - times_ns[0]) // (MAX_JUMP_INTERVAL_NS // 2)
    is_first = np.r_[True, buckets[1:] != buckets[:-1]]
    maxima = np.maximum.reduceat(sizes, np.flatnonzero(is_first))
    is_adjacent = np.diff(buckets[is_first]) == 1
    neighbors = np.maximum(np.r_[0, maxima[:-1] * is_adjacent], np.r_[maxima[1:] * is_adjacent, 0])
    local_maxima: Floats = np.maximum(maxima, neighbors)[np.cumsum(is_first) - 1]
    return local_maxima


def _describe_series(times_ns: Ints, values: Floats, names: Sequence[str], jumps: Ints) -> str:
    """Return a phrase with the rate and the first values of each of the two series that `jumps` alternate between."""
    # An odd number of jumps gives each series the same number of intervals.
    jumps = jumps[: (len(jumps) - 1) // 2 * 2 + 1]
    duration_s = max(int(times_ns[jumps[-1]] - times_ns[jumps[0]]), 1) / NS_PER_S
    pair = values[jumps[0] : jumps[0] + 2]
    columns = np.sort(np.argsort(-np.abs(pair[1] - pair[0]), kind="stable")[:MAX_LISTED_COLUMNS])
    sample_counts = np.diff(jumps)
    first, second = (
        f"{counts.sum() / duration_s:.0f} Hz with "
        + ", ".join(f"{names[column]} = {sample[column]:.3g}" for column in columns)
        for sample, counts in zip(pair, (sample_counts[1::2], sample_counts[::2]), strict=True)
    )
    return f"{CONFLICT_SUMMARY}: it alternates between a series at {first} and one at {second}"
