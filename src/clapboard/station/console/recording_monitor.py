"""Reads a recording while it is being written: its marks, the status of each stream, and the validity of each take.

It reads only files, so it adds no subscriber to any stream and no load to the recorder. Old messages are evicted, so
the cost of a poll depends on the length of a take and not on that of the recording.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from clapboard.common.arrays import NS_PER_MS, NS_PER_S
from clapboard.common.limits import MAX_EPISODE_DURATION_S
from clapboard.common.names import normalize_topic
from clapboard.episodes.segmentation.marks import TakeLog, build_take_log
from clapboard.episodes.take import Take
from clapboard.messages.protocol.marks import Mark, parse_marks
from clapboard.messages.protocol.topics import MARKS_TOPIC
from clapboard.recording.tail_reader import TailReader
from clapboard.rig.model import Rig
from clapboard.station.console.publisher_monitor import PublisherMonitor
from clapboard.station.console.stream_monitor import StreamMonitor, StreamStatus
from clapboard.station.console.take_validation import TakeValidation, validate_takes
from clapboard.station.recorded_topics import get_continuous_topics
from clapboard.station.views.monitor import ViewMonitor, ViewStatus

# Messages are retained for this long before a take, to fit clocks to.
CLOCK_FIT_CONTEXT_NS = 20 * NS_PER_S
# The last images of a take are still in transit when its stop mark is written.
FIRST_VALIDATION_DELAY_NS = 300 * NS_PER_MS
# A dropout or a freeze that starts just before the stop mark exceeds its timeout only later.
FINAL_VALIDATION_DELAY_NS = 3 * NS_PER_S
EVICTION_PERIOD_NS = 5 * NS_PER_S
MAX_EPISODE_NS = round(MAX_EPISODE_DURATION_S * NS_PER_S)
# The number of index records per topic that each poll examines.
RECENT_RECORD_COUNT = 1000
RECORDED_MARKS_TOPIC = normalize_topic(MARKS_TOPIC)

MarkKey = tuple[object, ...]


def get_mark_key(mark: Mark) -> MarkKey:
    """Return a hashable value that is equal for a published mark and for the same mark read from the recording."""
    return mark.stamp_ns, mark.event, mark.task, mark.success, mark.subtask, *mark.meta.items()


@dataclass(frozen=True)
class MonitorUpdate:
    """The result of one poll of the recording."""

    # The marks written since the previous poll.
    new_marks: list[Mark] = field(default_factory=list)
    # By the topic's name in the recording.
    streams: dict[str, StreamStatus] = field(default_factory=dict)
    # By the timestamp of the take's start mark. A later validation of the same take replaces the earlier one.
    validations: dict[int, TakeValidation] = field(default_factory=dict)
    # Whether an ended take has not had its first validation yet.
    is_validation_pending: bool = False
    # None if the views were not compared in this poll.
    view_status: ViewStatus | None = None


class RecordingMonitor:
    """Polls the recording in `directory`. Each successful take is validated soon after its end, and again later.

    Between takes, the cameras are compared with the views file `views_path`, unless that is None.
    """

    def __init__(self, directory: Path, rig: Rig, views_path: Path | None = None) -> None:
        self._view_monitor = ViewMonitor(rig.cameras, views_path) if views_path else None
        self._reader = TailReader(directory)
        self._rig = rig
        max_gaps_s = {
            topic: rig.gaps.compute_timeout_ns(config) / NS_PER_S
            for topic, config in get_continuous_topics(rig).items()
        }
        feature_topics = [normalize_topic(topic) for topic in rig.feature_topics]
        self._continuous_topics = set(max_gaps_s)
        self._stream_monitors = {
            topic: StreamMonitor(max_gaps_s.get(topic, MAX_EPISODE_DURATION_S)) for topic in feature_topics
        }
        self._publisher_monitor = PublisherMonitor(rig, self._reader)
        # Topics that are published on change, whose old messages remain valid.
        self._held_topics = {
            RECORDED_MARKS_TOPIC,
            *map(normalize_topic, (*rig.episodes.get_topics(), *rig.description_topics)),
            *(topic for topic in feature_topics if topic not in max_gaps_s),
        }
        self._marks: dict[MarkKey, Mark] = {}
        self._mark_receive_times = b""
        self._take_log = TakeLog()
        # Successful takes that have not had their final validation, by start time.
        self._pending_takes: dict[int, Take] = {}
        # Start times of the takes that have been validated at least once.
        self._validated_starts_ns: set[int] = set()
        self._last_eviction_ns = 0

    def poll_recording(self, flushed_ns: int) -> MonitorUpdate:
        """Read what is new. `flushed_ns` is the receive time up to which the recorder reports having written."""
        self._reader.poll_files()
        new_marks = self._read_new_marks()
        records_by_topic = {
            topic: self._reader.get_latest_records(topic, RECENT_RECORD_COUNT) for topic in self._stream_monitors
        }
        # The recorder may have written more since its report.
        end_ns = max(
            [flushed_ns, *(int(records["receive_ns"][-1]) for records in records_by_topic.values() if len(records))]
        )
        streams = {
            topic: self._stream_monitors[topic].update_status(records, end_ns)
            for topic, records in records_by_topic.items()
        }
        for topic in self._publisher_monitor.find_conflicting_topics(end_ns):
            streams[topic] = replace(streams[topic], has_publisher_conflict=True)
        validations = self._validate_due_takes(end_ns, streams)
        view_status = self._update_views(end_ns, validations)
        if abs(end_ns - self._last_eviction_ns) > EVICTION_PERIOD_NS:
            self._evict_old_messages(end_ns, streams)
        is_validation_pending = not self._validated_starts_ns.issuperset(self._pending_takes)
        return MonitorUpdate(new_marks, streams, validations, is_validation_pending, view_status)

    def _update_views(self, end_ns: int, validations: Mapping[int, TakeValidation]) -> ViewStatus | None:
        """Offer each accepted take as the reference at its first validation, and compare the views between takes."""
        if not self._view_monitor:
            return None
        build_recording = partial(self._reader.build_recording, detect_repeats=False)
        for start_ns, validation in validations.items():
            if not validation.exclusion_reason and (take := self._pending_takes.get(start_ns)):
                self._view_monitor.store_missing_references(build_recording(), take)
        return None if self._take_log.open_take else self._view_monitor.compare_if_due(build_recording, end_ns)

    def _read_new_marks(self) -> list[Mark]:
        """Return the marks that were written since the last call, and queue newly ended takes for validation."""
        receive_times = self._reader.get_latest_records(RECORDED_MARKS_TOPIC, RECENT_RECORD_COUNT)["receive_ns"]
        if receive_times.tobytes() == self._mark_receive_times:
            return []
        self._mark_receive_times = receive_times.tobytes()
        marks, _ = parse_marks(self._reader.build_recording(detect_repeats=False).read_marks())
        new_marks = {get_mark_key(mark): mark for mark in marks if get_mark_key(mark) not in self._marks}
        if new_marks:
            self._marks |= new_marks
            self._take_log = build_take_log(self._marks.values())
            final_starts_ns = self._validated_starts_ns - self._pending_takes.keys()
            self._pending_takes = {
                take.start_ns: take
                for take in self._take_log.takes
                if take.outcome == "success" and take.start_ns not in final_starts_ns
            }
        return list(new_marks.values())

    def _validate_due_takes(self, end_ns: int, streams: Mapping[str, StreamStatus]) -> dict[int, TakeValidation]:
        """Run each first or final validation that is due, given that the recording is written up to `end_ns`."""
        common_end_ns = min((streams[topic].last_receive_ns or 0 for topic in self._continuous_topics), default=end_ns)
        post_roll_ns = round(self._rig.episodes.post_roll_s * NS_PER_S)
        due_starts_ns = set()
        for start_ns, take in list(self._pending_takes.items()):
            take_end_ns = take.end_ns + post_roll_ns
            # The second condition ends the wait for a stream that never resumes.
            if common_end_ns > take_end_ns + FINAL_VALIDATION_DELAY_NS or end_ns > take_end_ns + MAX_EPISODE_NS:
                due_starts_ns.add(start_ns)
                del self._pending_takes[start_ns]
            elif end_ns > take_end_ns + FIRST_VALIDATION_DELAY_NS and start_ns not in self._validated_starts_ns:
                due_starts_ns.add(start_ns)
        if not due_starts_ns:
            return {}
        self._validated_starts_ns |= due_starts_ns
        return validate_takes(self._reader.build_recording(), self._rig, due_starts_ns)

    def _evict_old_messages(self, end_ns: int, streams: Mapping[str, StreamStatus]) -> None:
        """Release the messages that no open or pending take needs for its validation."""
        self._last_eviction_ns = end_ns
        required_times_ns = [end_ns, *self._pending_takes]
        if self._take_log.open_take:
            required_times_ns.append(self._take_log.open_take.start_ns)
        # Export detects a frozen camera only if it has images from before the freeze.
        required_times_ns += [stream.frozen_since_ns for stream in streams.values() if stream.frozen_since_ns]
        oldest_required_ns = max(min(required_times_ns), end_ns - 2 * MAX_EPISODE_NS)
        pre_roll_ns = round(self._rig.episodes.pre_roll_s * NS_PER_S)
        self._reader.evict_messages(oldest_required_ns - CLOCK_FIT_CONTEXT_NS - pre_roll_ns, self._held_topics)
