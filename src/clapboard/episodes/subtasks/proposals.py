"""Propose the times at which a take's subtask changes: where a gripper has closed or opened, or a pause ends."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from clapboard.common.arrays import NS_PER_MS, Floats
from clapboard.common.names import ACTION, STATE
from clapboard.episodes.segmentation.idle import GRID_PERIOD_NS, Activity
from clapboard.episodes.take import Take
from clapboard.rig.naming import is_gripper_name
from clapboard.timeline.timeline import Timeline

MIN_PAUSE_NS = 400 * NS_PER_MS
# No proposal is closer than this to another, or to an end of its take.
MIN_SUBTASK_NS = 500 * NS_PER_MS
# A gripper is at one of its two levels when it is within this fraction of its range in the take.
LEVEL_TOLERANCE_FRACTION = 0.25
# A gripper rests unless its range in the take is this many times its median change per sample, which is its noise.
MIN_RANGE_TO_NOISE_RATIO = 20
# It must also exceed this fraction of its range in the recording, which an encoder that flips by one count does not.
MIN_RECORDING_RANGE_FRACTION = 0.2
# A column that moves between two levels spends at least this fraction of the take at them.
MIN_LEVEL_TIME_FRACTION = 0.5


class BoundaryProposal(NamedTuple):
    """A capture time at which a subtask probably starts, and the event that suggests it."""

    capture_ns: int
    kind: Literal["gripper", "pause"]


def propose_boundaries(timeline: Timeline, take: Take, activity: Activity | None) -> list[BoundaryProposal]:
    """Return the proposals for `take` in time order. Without the timeline's `activity`, pauses are not proposed."""
    candidates = [BoundaryProposal(capture_ns, "gripper") for capture_ns in find_gripper_events(timeline, take)]
    if activity is not None:
        ends_ns, starts_ns = activity.motion_intervals_ns[:-1, 1], activity.motion_intervals_ns[1:, 0]
        is_pause = (starts_ns - ends_ns >= MIN_PAUSE_NS) & (ends_ns > take.start_ns) & (starts_ns < take.end_ns)
        candidates += [BoundaryProposal(capture_ns, "pause") for capture_ns in starts_ns[is_pause].tolist()]
    proposals: list[BoundaryProposal] = []
    for candidate in candidates:
        occupied_ns = [take.start_ns, take.end_ns, *(proposal.capture_ns for proposal in proposals)]
        if all(abs(candidate.capture_ns - time_ns) >= MIN_SUBTASK_NS for time_ns in occupied_ns):
            proposals.append(candidate)
    return sorted(proposals)


def find_gripper_events(timeline: Timeline, take: Take) -> list[int]:
    """Return the sorted capture times within `take` at which a gripper arrives at its other level.

    Grippers are recognized by their column names. The action's are preferred, since an object stops the state short.
    """
    times_ns = np.arange(max(take.start_ns, timeline.start_ns), min(take.end_ns, timeline.end_ns), GRID_PERIOD_NS)
    for feature in (ACTION, STATE):
        if feature not in timeline.rig.sources or len(times_ns) < 2:
            continue
        if ranges := dict(_iter_gripper_ranges(timeline, feature)):
            values = timeline.sample_feature(feature, times_ns)
            indexes = {index for item in ranges.items() for index in _find_level_changes(values[:, item[0]], item[1])}
            return [int(times_ns[index]) for index in sorted(indexes)]
    return []


def _iter_gripper_ranges(timeline: Timeline, feature: str) -> Iterator[tuple[int, float]]:
    """Yield the index of each gripper column of `feature`, and the range of its values over the recording."""
    names = timeline.get_column_names(feature)
    for series in timeline.get_series(feature):
        for column, values in zip(series.columns, series.values.T, strict=False):
            finite_values = values[np.isfinite(values)]
            if len(finite_values) and (is_gripper_name(names[column]) or is_gripper_name(series.topic)):
                yield column, float(np.ptp(finite_values))


def _find_level_changes(values: Floats, recording_range: float) -> list[int]:
    """Return the indexes at which `values` reach their low level after the high one, or the reverse."""
    low, value_range = values.min(), np.ptp(values)
    noise = np.median(np.abs(np.diff(values)))
    if not value_range > max(MIN_RANGE_TO_NOISE_RATIO * noise, MIN_RECORDING_RANGE_FRACTION * recording_range):
        return []
    fractions = (values - low) / value_range
    is_high = fractions >= 1 - LEVEL_TOLERANCE_FRACTION
    is_at_level = is_high | (fractions <= LEVEL_TOLERANCE_FRACTION)
    if is_at_level.mean() < MIN_LEVEL_TIME_FRACTION:
        return []
    indexes = np.flatnonzero(is_at_level)
    return [int(index) for index in indexes[1:][np.diff(is_high[indexes])]]
