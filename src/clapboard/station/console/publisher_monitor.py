"""Detects two publishers of the same joints in the latest messages of a growing recording."""

from contextlib import suppress

import numpy as np

from clapboard.common.arrays import NS_PER_S
from clapboard.common.names import normalize_topic
from clapboard.errors import ClapboardError
from clapboard.messages.numeric_reader import NumericSourceReader
from clapboard.recording.tail_reader import TailReader
from clapboard.recording.topic import Topic
from clapboard.rig.features import Source
from clapboard.rig.model import Rig
from clapboard.timeline.values.series_builder import describe_publisher_conflict

CHECK_PERIOD_NS = NS_PER_S
# Long enough to reveal a second publisher at 3 Hz. A slower one is found when the take is validated.
WINDOW_NS = 3 * NS_PER_S


class PublisherMonitor:
    """Checks the rig's numeric sources in the recording that `reader` follows, once per CHECK_PERIOD_NS."""

    def __init__(self, rig: Rig, reader: TailReader) -> None:
        self._reader = reader
        self._sources = [source for sources in rig.sources.values() for source in sources if not source.is_pose]
        self._last_check_ns = 0
        self._conflicting_topics: set[str] = set()

    def find_conflicting_topics(self, end_ns: int) -> set[str]:
        """Return the normalized topics that had two publishers just before the receive time `end_ns`."""
        if abs(end_ns - self._last_check_ns) >= CHECK_PERIOD_NS:
            self._last_check_ns = end_ns
            recording = self._reader.build_recording(detect_repeats=False)
            self._conflicting_topics = {
                normalize_topic(source.topic)
                for source in self._sources
                if (topic := recording.find_topic(source.topic)) and _has_conflict(topic, source, end_ns - WINDOW_NS)
            }
        return self._conflicting_topics


def _has_conflict(topic: Topic, source: Source, start_ns: int) -> bool:
    """Return whether the messages of `topic` that were received after `start_ns` have two publishers."""
    # Take validation reports a topic that cannot be read.
    with suppress(ClapboardError):
        batches = topic.iter_batches(np.flatnonzero(topic.times.receive_ns > start_ns))
        data = NumericSourceReader(topic.codec, source).read_batches(batches, topic.times, is_complete=False)
        return describe_publisher_conflict(source, data, topic.type_name) is not None
    return False
