"""Adjust the start and end times of takes."""

from bisect import bisect_left
from dataclasses import replace
from itertools import zip_longest

import numpy as np

from clapboard.common.arrays import NS_PER_S, Ints
from clapboard.episodes.take import Take
from clapboard.timeline.timeline import Timeline

# `convert_to_receive_ns` searches this far beyond both ends of the recording.
RECEIVE_SEARCH_MARGIN_NS = 3600 * NS_PER_S


def clamp_to_timeline(take: Take, timeline: Timeline) -> Take:
    """Move a boundary that is at most the rig's `gaps.camera_s` outside the timeline onto the timeline's edge.

    Streams start and stop slightly apart, so such a boundary is harmless. One that is further out stays, and is a gap.
    """
    tolerance_ns = timeline.rig.gaps.camera_s * NS_PER_S

    def should_clamp(boundary_ns: int, excess_ns: int) -> bool:
        if not 0 < excess_ns <= tolerance_ns:
            return False
        # An annotated frame is retained if the other streams are close enough to give it a row.
        is_on_frame = timeline.lead_camera is not None and boundary_ns in timeline.lead_camera.capture_ns
        return not is_on_frame or bool(timeline.find_gaps(boundary_ns, boundary_ns))

    start_ns = timeline.start_ns if should_clamp(take.start_ns, timeline.start_ns - take.start_ns) else take.start_ns
    end_ns = timeline.end_ns if should_clamp(take.end_ns, take.end_ns - timeline.end_ns) else take.end_ns
    return replace(take, start_ns=start_ns, end_ns=end_ns) if start_ns <= end_ns else take


def trim_idle_ends(take: Take, motion_intervals_ns: Ints) -> Take | None:
    """Return `take` from its first motion to its last, or None if no row of `motion_intervals_ns` overlaps it."""
    starts_ns, ends_ns = motion_intervals_ns.T
    overlapping = np.flatnonzero((ends_ns > take.start_ns) & (starts_ns < take.end_ns))
    if not len(overlapping):
        return None
    start_ns, end_ns = int(starts_ns[overlapping[0]]), int(ends_ns[overlapping[-1]])
    return replace(take, start_ns=max(take.start_ns, start_ns), end_ns=min(take.end_ns, end_ns))


def add_pre_and_post_roll(takes: list[Take], timeline: Timeline, pre_roll_s: float, post_roll_s: float) -> list[Take]:
    """Extend each of the sorted `takes` by up to `pre_roll_s` and `post_roll_s`, within the timeline.

    Adjacent takes divide the time between them in the ratio of the two rolls, so that no row is in both.
    """
    if not takes or not pre_roll_s + post_roll_s:
        return takes
    starts_ns, ends_ns = np.array([(take.start_ns, take.end_ns) for take in takes]).T
    free_ns = np.maximum(starts_ns[1:] - ends_ns[:-1] - 1, 0)
    free_before_ns = (free_ns * (pre_roll_s / (pre_roll_s + post_roll_s))).astype(np.int64)
    free_after_ns = free_ns - free_before_ns
    pre_rolls_ns = np.clip(np.r_[starts_ns[0] - timeline.start_ns, free_before_ns], 0, round(pre_roll_s * NS_PER_S))
    post_rolls_ns = np.clip(np.r_[free_after_ns, timeline.end_ns - ends_ns[-1]], 0, round(post_roll_s * NS_PER_S))
    return [
        replace(
            take,
            start_ns=take.start_ns - pre_roll_ns,
            end_ns=take.end_ns + post_roll_ns,
            core_start_ns=take.start_ns if pre_roll_ns else None,
            core_end_ns=take.end_ns if post_roll_ns else None,
        )
        for take, pre_roll_ns, post_roll_ns in zip(takes, pre_rolls_ns.tolist(), post_rolls_ns.tolist(), strict=True)
    ]


def separate_adjacent_takes(takes: list[Take]) -> list[Take]:
    """Shorten by 1 ns each of the sorted `takes` that ends where the next starts, since both ends are included."""
    return [
        replace(take, end_ns=take.end_ns - 1)
        if next_take and take.start_ns < take.end_ns == next_take.start_ns
        else take
        for take, next_take in zip_longest(takes, takes[1:])
    ]


def convert_to_receive_ns(timeline: Timeline, capture_ns: int) -> int:
    """Return the time on the recorder's clock that `timeline.map_receive_times` maps to `capture_ns`."""
    if timeline.map_receive_times(capture_ns) == capture_ns:
        return capture_ns
    recording = timeline.recording
    candidates_ns = range(recording.start_ns - RECEIVE_SEARCH_MARGIN_NS, recording.end_ns + RECEIVE_SEARCH_MARGIN_NS)
    return candidates_ns.start + bisect_left(candidates_ns, capture_ns, key=timeline.map_receive_times)
