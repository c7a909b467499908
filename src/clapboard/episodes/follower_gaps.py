"""Find the intervals in which a follower arm reported that it was not following the recorded action."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import cache
from typing import NamedTuple, TypeVar

import numpy as np

from clapboard.common.arrays import NS_PER_MS, NS_PER_S
from clapboard.common.names import ACTION
from clapboard.errors import ClapboardError
from clapboard.messages.deserializer import MalformedMessageError
from clapboard.messages.protocol.control import ControlState, parse_control_state
from clapboard.messages.protocol.follower_status import FollowerStatus, parse_follower_status
from clapboard.messages.protocol.topics import CONTROL_TOPIC, FOLLOWER_STATUS_TOPIC
from clapboard.rig.features import Source
from clapboard.timeline.rows import Gap, GapKind
from clapboard.timeline.timeline import Timeline
from clapboard.timeline.values.features import list_feature_names

Message = TypeVar("Message")

# A follower publishes its status at this period, so a mode may have begun this long before its first message.
STATUS_PERIOD_NS = 100 * NS_PER_MS
# A shorter interval is only a late status message, as when a take starts just after arming.
MIN_FOLLOWER_GAP_NS = 250 * NS_PER_MS
# Messages from this long before an interval determine the mode at its start.
LOOKBACK_NS = 2 * NS_PER_S
MODE_DESCRIPTIONS = {"disarmed": "disarmed", "holding": "holding still", "ramping": "catching up"}

# (capture_ns, message)
_StatusEvent = tuple[int, FollowerStatus | ControlState]


class _ModeInterval(NamedTuple):
    start_ns: int
    end_ns: int
    initial_mode: str


def find_all_gaps(
    timeline: Timeline, start_ns: int, end_ns: int, action_columns: Collection[int] | None = None
) -> list[Gap]:
    """Return the stream gaps and the follower gaps between `start_ns` and `end_ns`, sorted by start time.

    A follower counts only if its command topic provides one of `action_columns`; None means all of the action's.
    """
    gaps = timeline.find_gaps(start_ns, end_ns) + _find_follower_gaps(timeline, start_ns, end_ns, action_columns)
    return sorted(gaps, key=lambda gap: gap.start_ns)


def _find_follower_gaps(
    timeline: Timeline, start_ns: int, end_ns: int, action_columns: Collection[int] | None
) -> list[Gap]:
    """Return follower gaps, clipped to the interval. Only Clapboard's own follower nodes publish a status."""
    recording, window_ns = timeline.recording, (start_ns - LOOKBACK_NS, end_ns + STATUS_PERIOD_NS)
    events_by_arm: dict[tuple[str, str], list[_StatusEvent]] = defaultdict(list)
    for capture_ns, status in _iter_messages(timeline, FOLLOWER_STATUS_TOPIC, parse_follower_status, *window_ns):
        events_by_arm[status.arm_name, status.command_topic].append((capture_ns, status))
    if not events_by_arm:
        return []
    action_topics = {recording.find_topic(topic) for topic in _list_action_topics(timeline, action_columns)} - {None}
    control_events: list[_StatusEvent] = list(_iter_messages(timeline, CONTROL_TOPIC, parse_control_state, *window_ns))
    gaps = []
    for (arm_name, command_topic), status_events in events_by_arm.items():
        if recording.find_topic(command_topic) not in action_topics:
            continue
        events = sorted(status_events + control_events, key=lambda event: event[0])
        for interval in _iter_non_following_intervals(events, end_ns):
            gap_start_ns, gap_end_ns = max(interval.start_ns, start_ns), min(interval.end_ns, end_ns)
            if gap_end_ns - gap_start_ns > MIN_FOLLOWER_GAP_NS:
                reason = (
                    f"{arm_name} was {MODE_DESCRIPTIONS[interval.initial_mode]} for "
                    f"{(gap_end_ns - gap_start_ns) / NS_PER_S:.1f} s, so the state does not follow the action"
                )
                gaps.append(Gap(ACTION, command_topic, gap_start_ns, gap_end_ns, reason, GapKind.FROZEN))
    return gaps


def _iter_non_following_intervals(events: list[_StatusEvent], end_ns: int) -> Iterator[_ModeInterval]:
    """Yield the intervals in which one arm is not in the mode `following`. An open one ends at `end_ns`.

    Time in which a rollout has no control source does not count: the arms are then disarmed on purpose.
    """
    mode, is_paused = "following", False
    open_interval: _ModeInterval | None = None
    for capture_ns, message in events:
        if isinstance(message, ControlState):
            is_paused, changed_ns = message.control_source == "nobody", capture_ns
        else:
            mode, changed_ns = message.mode, capture_ns - STATUS_PERIOD_NS
        if mode != "following" and not is_paused:
            open_interval = open_interval or _ModeInterval(changed_ns, end_ns, mode)
        elif open_interval:
            yield open_interval._replace(end_ns=capture_ns)
            open_interval = None
    if open_interval:
        yield open_interval


def _list_action_topics(timeline: Timeline, action_columns: Collection[int] | None) -> list[str]:
    """Return the topics that the dataset's `action_columns` are read from. None selects all columns."""
    if ACTION not in timeline.numeric:
        return []
    parts, names_by_part = timeline.rig.get_parts(ACTION), list_feature_names(timeline.rig, timeline.numeric, ACTION)
    column_parts = [part for part, names in zip(parts, names_by_part, strict=True) for _ in names]
    return [
        part.topic
        for column, part in enumerate(column_parts)
        if isinstance(part, Source) and (action_columns is None or column in action_columns)
    ]


def _iter_messages(
    timeline: Timeline, topic_name: str, parse_text: Callable[[str], Message | None], start_ns: int, end_ns: int
) -> Iterator[tuple[int, Message]]:
    """Yield (capture_ns, message) for each valid message of a String topic between `start_ns` and `end_ns`.

    No other payload is read, so the cost of evaluating a take does not grow with the recording's length.
    """
    topic = timeline.recording.find_topic(topic_name)
    if not topic or topic.decode_error:
        return

    @cache
    def parse_payload(payload: bytes) -> Message | None:
        with suppress(MalformedMessageError, ClapboardError):
            return parse_text(str(topic.codec.read_values(payload).get("data")))
        return None

    times_ns = timeline.map_receive_times(topic.times.receive_ns)
    indexes = np.flatnonzero((times_ns >= start_ns) & (times_ns <= end_ns))
    for capture_ns, (_, payload) in zip(times_ns[indexes].tolist(), topic.iter_payloads(indexes), strict=True):
        if (message := parse_payload(bytes(payload))) is not None:
            yield capture_ns, message
