"""Fit a clock model to each stream. Streams on one foreign clock are fitted together, which keeps them aligned."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from clapboard.timeline.clocks.envelope import MAX_DELIVERY_DELAY_NS, ClockMap, DelayEnvelope
from clapboard.timeline.clocks.model import ClockModel, ClockSegment, DriverSession, StreamTimestamps
from clapboard.timeline.clocks.segments import (
    DELAY_TOLERANCE_NS,
    StreamSegment,
    segment_stream,
    segment_stream_on_header_time,
)
from clapboard.timeline.clocks.smoothing import should_smooth_arrivals
from clapboard.timeline.clocks.stamp_validation import MIN_RESTART_DROPOUT_NS, find_stamp_fault

# Two segments are on different clocks if their relative drift is this many standard errors from zero.
MIN_RELATIVE_DRIFT_Z_SCORE = 6
# Receive times this close to every stamp are copies of the stamps, possibly rounded through a float.
MAX_COPIED_TIME_ERROR_NS = 1000


@dataclass
class _ForeignClock:
    """One foreign clock and the segments that it stamped. The first segment is the one that it was fitted to."""

    clock_map: ClockMap
    segments: list[StreamSegment]


# The clock of each foreign segment. A segment on the shared clock has no entry.
_ForeignClocks = Mapping[StreamSegment, _ForeignClock]


def fit_clocks(streams: Sequence[StreamTimestamps]) -> list[ClockModel]:
    """Return a model for each of `streams` that maps its stamps onto the recorder's clock."""
    segment_lists = [[] if find_stamp_fault(stream) else segment_stream(stream) for stream in streams]
    clocks = _fit_foreign_clocks(segment_lists, _fit_offset_and_drift)
    return [
        replace(_build_model(stream, segments, clocks), driver_sessions=_find_driver_sessions(stream, segments, clocks))
        for stream, segments in zip(streams, segment_lists, strict=True)
    ]


def fit_clocks_on_header_time(streams: Sequence[StreamTimestamps]) -> list[ClockModel]:
    """Return a model for each of `streams`, whose arrival times were mapped onto header time.

    Mapped arrival times are too imprecise to show drift or driver restarts, so only large offsets are corrected.
    """
    segment_lists = [[] if find_stamp_fault(stream) else segment_stream_on_header_time(stream) for stream in streams]
    clocks = _fit_foreign_clocks(segment_lists, _fit_offset)
    return [_build_model(stream, segments, clocks) for stream, segments in zip(streams, segment_lists, strict=True)]


def _fit_offset(segment: StreamSegment) -> ClockMap:
    return ClockMap.from_knots(segment.stamp_ns[:1], np.array([segment.envelope.min_delay_ns]))


def _fit_offset_and_drift(segment: StreamSegment) -> ClockMap:
    slope = segment.envelope.fit_trend().slope
    return DelayEnvelope.from_timestamps(segment.stamp_ns, segment.arrival_ns, slope=slope).fit_clock_map()


def _fit_foreign_clocks(
    segment_lists: Sequence[Sequence[StreamSegment]], fit_clock_map: Callable[[StreamSegment], ClockMap]
) -> _ForeignClocks:
    """Group the foreign segments by clock, and fit each clock once.

    The segment with the most messages determines the drift. The offset is then chosen so that the fastest segment has
    no delay beyond its `known_delay_ns`.
    """
    foreign_segments = [segment for segments in segment_lists for segment in segments if segment.is_foreign]
    clocks: list[_ForeignClock] = []
    for segment in sorted(foreign_segments, key=len, reverse=True):
        if clock := next((clock for clock in clocks if _is_on_clock(segment, clock)), None):
            clock.segments.append(segment)
        else:
            clocks.append(_ForeignClock(fit_clock_map(segment), [segment]))
    for clock in clocks:
        excess_delay_ns = min(
            segment.compute_residual_envelope(clock.clock_map).min_delay_ns - segment.known_delay_ns
            for segment in clock.segments
        )
        clock.clock_map = clock.clock_map.with_offset(excess_delay_ns)
    return {segment: clock for clock in clocks for segment in clock.segments}


def _is_on_clock(segment: StreamSegment, clock: _ForeignClock) -> bool:
    """Return whether `segment` overlaps `clock` in time, and has a small, constant delay once corrected by it."""
    reference = clock.segments[0]
    separation_ns = max(
        segment.arrival_ns[0] - reference.arrival_ns[-1], reference.arrival_ns[0] - segment.arrival_ns[-1]
    )
    # Consecutive segments of one topic are separated by a step, so they are on different clocks.
    if separation_ns > (0 if segment.topic == reference.topic else MAX_DELIVERY_DELAY_NS):
        return False
    residual = segment.compute_residual_envelope(clock.clock_map)
    trend = residual.fit_trend()
    if trend.change_ns > DELAY_TOLERANCE_NS and residual.is_significant_trend(trend, MIN_RELATIVE_DRIFT_Z_SCORE):
        return False
    return abs(residual.min_delay_ns) <= MAX_DELIVERY_DELAY_NS


def _compute_delay_ns(segment: StreamSegment, clocks: _ForeignClocks) -> int:
    """Return the time from the segment's fitted times to its earliest arrivals."""
    clock = clocks.get(segment)
    return (segment.compute_residual_envelope(clock.clock_map) if clock else segment.envelope).min_delay_ns


def _build_model(stream: StreamTimestamps, segments: Sequence[StreamSegment], clocks: _ForeignClocks) -> ClockModel:
    """Return the model of `stream`. `segments` is empty if its stamps are unusable."""
    topic = stream.config.topic
    if not segments:
        is_smoothed = stream.is_sampled and should_smooth_arrivals(stream.arrival_ns)
        return ClockModel(topic, "receive", is_smoothed=is_smoothed, stamp_fault=find_stamp_fault(stream))
    longest = max(segments, key=len)
    delay_ns = _compute_delay_ns(longest, clocks)
    foreign_segments = [segment for segment in segments if segment.is_foreign]
    if not foreign_segments:
        are_times_copied = np.abs(longest.arrival_ns - longest.stamp_ns).max() <= MAX_COPIED_TIME_ERROR_NS
        return ClockModel(topic, delay_ns=delay_ns, has_valid_arrivals=not are_times_copied)
    # The reported offset and drift are those of the first foreign segment.
    end_stamps_ns = foreign_segments[0].stamp_ns[[0, -1]]
    end_offsets_ns = end_stamps_ns - clocks[foreign_segments[0]].clock_map(end_stamps_ns)
    span_ns = max(int(end_stamps_ns[1] - end_stamps_ns[0]), 1)
    topics = {member.topic for segment in foreign_segments for member in clocks[segment].segments}
    return ClockModel(
        topic,
        "foreign",
        segments=tuple(
            ClockSegment(int(segment.arrival_ns[0]), clocks[segment].clock_map if segment.is_foreign else None)
            for segment in segments
        ),
        delay_ns=delay_ns,
        offset_ns=int(end_offsets_ns[0]),
        drift_ms_per_s=1000 * float(end_offsets_ns[1] - end_offsets_ns[0]) / span_ns,
        shared_with=tuple(sorted(topics - {topic})),
    )


def _find_driver_sessions(
    stream: StreamTimestamps, segments: Sequence[StreamSegment], clocks: _ForeignClocks
) -> tuple[DriverSession, ...]:
    """Return a camera's sessions if its delay changed across a long dropout, or else an empty tuple.

    A driver that restarts with a new stamp offset cannot be distinguished here from a change in transport, so the
    shifts are only recorded. `CameraTrack.corrects_driver_restarts` decides whether they are applied.
    """
    if not stream.is_camera or stream.config.clock or len(segments) <= 1:
        return ()
    groups = [[segments[0]]]
    for before, after in pairwise(segments):
        if after.arrival_ns[0] - before.arrival_ns[-1] > MIN_RESTART_DROPOUT_NS:
            groups.append([])
        groups[-1].append(after)
    reference_delay_ns = _compute_delay_ns(max(segments, key=len), clocks)
    sessions = []
    for group in groups:
        shift_ns = _compute_delay_ns(max(group, key=len), clocks) - reference_delay_ns
        # Start well inside the dropout, so that a frame without a stamp is assigned to the correct session too.
        start_ns = int(group[0].arrival_ns[0]) - _compute_delay_ns(group[0], clocks) - MIN_RESTART_DROPOUT_NS // 2
        sessions.append(DriverSession(start_ns, shift_ns if abs(shift_ns) > DELAY_TOLERANCE_NS else 0))
    return tuple(sessions) if any(session.shift_ns for session in sessions) else ()
