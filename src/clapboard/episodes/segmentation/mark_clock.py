"""Decide whether marks that arrive steadily after their `stamp_ns` come from a clock that is behind.

A mark from a clock that is ahead needs no decision: `parse_marks` gives it its receive time.
"""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median

import numpy as np

from clapboard.common.arrays import NS_PER_MS, NS_PER_S
from clapboard.errors import ClapboardError
from clapboard.messages.protocol.marks import Mark, ParsedMarks, parse_marks
from clapboard.recording.embedded_rig import resolve_rig
from clapboard.timeline.clocks.envelope import MAX_DELIVERY_DELAY_NS
from clapboard.timeline.clocks.hypotheses import MAX_LINK_DELAY_NS
from clapboard.timeline.clocks.model import ClockModel, format_duration
from clapboard.timeline.timeline import Timeline

# Two delays are equal if they differ by at most the larger of these.
DELAY_TOLERANCE_NS = 20 * NS_PER_MS
DELAY_TOLERANCE_FRACTION = 0.1
# A mark is compared with a stream only if one of the stream's stamps is at most this far from its own.
MAX_STAMP_DISTANCE_NS = 50 * NS_PER_MS


def read_corrected_marks(timeline: Timeline) -> ParsedMarks:
    """Return the marks of the timeline's recording in arrival order, with their timestamps on the recorder's clock.

    Raises ClapboardError if they are late by a steady time that either their clock or their delivery could explain.
    """
    messages, mark_clock = timeline.recording.read_marks(), timeline.rig.episodes.mark_clock
    marks, warnings = parse_marks(messages)
    receive_ns = [message[0] for message in messages if parse_marks([message]).marks]
    if mark_clock == "foreign":
        return ParsedMarks([replace(mark, stamp_ns=ns) for mark, ns in zip(marks, receive_ns, strict=True)], warnings)
    if mark_clock == "shared":
        return ParsedMarks(marks, warnings)

    # The delay of each mark that no stream accounts for, and otherwise 0.
    delays_ns = [time_ns - (mark.stamp_ns or 0) for time_ns, mark in zip(receive_ns, marks, strict=True)]
    for index, (mark, time_ns) in enumerate(zip(marks, receive_ns, strict=True)):
        stamp_ns = mark.stamp_ns or 0
        if delays_ns[index] > MAX_DELIVERY_DELAY_NS and (clock := _find_stream_clock(timeline, stamp_ns, time_ns)):
            marks[index] = replace(mark, stamp_ns=_correct_stamp_ns(timeline, clock, stamp_ns, time_ns))
            delays_ns[index] = 0
    if (offset_ns := _find_steady_delay_ns(timeline, marks, delays_ns)) is None:
        return ParsedMarks(marks, warnings)

    tolerance_ns = _compute_tolerance_ns(offset_ns)
    is_known_clock = any(abs(clock.offset_ns + offset_ns) <= tolerance_ns for clock in timeline.clocks.values())
    if offset_ns <= MAX_LINK_DELAY_NS and not is_known_clock:
        raise ClapboardError(
            f"The marks of {timeline.recording.path} arrive a steady {format_duration(offset_ns)} after their "
            "stamp_ns. Either their sender's clock is behind or they are sent late, which gives different takes.",
            "In the rig's `episodes` section, give 'mark_clock: foreign' to use their receive times, or "
            "'mark_clock: shared' to use stamp_ns. Then export with --rig.",
        )
    # Marks from the recorder's own computer, such as the console's, are not late.
    corrected = [
        replace(mark, stamp_ns=min(time_ns, time_ns - delay_ns + offset_ns)) if delay_ns > offset_ns / 2 else mark
        for mark, time_ns, delay_ns in zip(marks, receive_ns, delays_ns, strict=True)
    ]
    warning = f"Marks are stamped by another clock ({format_duration(offset_ns)} behind); they were corrected."
    return ParsedMarks(corrected, [*warnings, warning])


def _find_stream_clock(timeline: Timeline, stamp_ns: int, receive_ns: int) -> ClockModel | None:
    """Return the clock of a stream whose messages with stamps around `stamp_ns` arrived around `receive_ns`, if any.

    A mark with those times has the stream's delay, whether from a stall, a slow link or a clock that is behind.
    """
    for topic_name, clock in timeline.clocks.items():
        if clock.kind == "receive" or not (topic := timeline.recording.find_topic(topic_name)):
            continue
        times = topic.times
        # The last message that arrived clearly before the mark, and the first that arrived clearly after it.
        indexes = np.searchsorted(times.receive_ns, [receive_ns - DELAY_TOLERANCE_NS, receive_ns + DELAY_TOLERANCE_NS])
        first_index, last_index = max(int(indexes[0]) - 1, 0), int(indexes[1])
        offsets_ns = times.stamp_ns[first_index : last_index + 1] - stamp_ns
        is_between = offsets_ns.min() <= 0 <= offsets_ns.max()
        # A stream that was silent at `stamp_ns` says nothing about it.
        if is_between and np.abs(offsets_ns).min() <= MAX_STAMP_DISTANCE_NS:
            return clock
    return None


def _correct_stamp_ns(timeline: Timeline, clock: ClockModel, stamp_ns: int, receive_ns: int) -> int:
    """Return the time on the recorder's clock of a mark that `clock` stamped."""
    if timeline.timebase.header_time_map or (clock.kind != "shared" and timeline.timebase.wall_steps):
        # `clock` maps to a timeline that is not the recorder's clock.
        return receive_ns
    return int(clock.correct_stamps(np.array([stamp_ns]), np.array([receive_ns]))[0])


def _compute_tolerance_ns(delay_ns: int) -> float:
    return max(DELAY_TOLERANCE_NS, DELAY_TOLERANCE_FRACTION * delay_ns)


def _find_steady_delay_ns(timeline: Timeline, marks: Sequence[Mark], delays_ns: Sequence[int]) -> int | None:
    """Return the delay that late start and stop marks have in common, or None if there is none.

    A stall, or a program that sends a take's marks afterwards, delays the start and the stop differently.
    """
    if max(delays_ns, default=0) <= MAX_DELIVERY_DELAY_NS:
        return None
    # A pedal's mark is stamped at the press, and may be sent at the release.
    rigs = [timeline.rig, *([resolve_rig(timeline.recording).rig] if timeline.recording.rig_text else [])]
    hold_s = max((item.hold_s for rig in rigs for item in rig.devices.values() if item.type == "pedal"), default=0)
    late_delays_ns = [
        [
            delay_ns
            for mark, delay_ns in zip(marks, delays_ns, strict=True)
            if mark.event == event and delay_ns > MAX_DELIVERY_DELAY_NS + hold_s * NS_PER_S
        ]
        for event in ("start", "stop")
    ]
    if not all(late_delays_ns):
        return None
    offset_ns = min(map(min, late_delays_ns))
    tolerance_ns = _compute_tolerance_ns(offset_ns) + (MAX_DELIVERY_DELAY_NS if hold_s else 0)
    return offset_ns if max(median(group) for group in late_delays_ns) - offset_ns <= tolerance_ns else None
