"""The synchronizer's `approximate` policy: message_filters' matching of raw stamps, with no clock correction."""

from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
from builtin_interfaces.msg import Time
from rclpy.node import Node

from clapboard.common.arrays import NS_PER_S, Floats32
from clapboard.common.names import normalize_topic
from clapboard.errors import ClapboardError
from clapboard.messages.live_decoder import LiveDecoder
from clapboard.messages.streams import MessageTimes
from clapboard.nodes.aligned import AlignedIntake
from clapboard.rig.features import Source, TopicTimingConfig
from clapboard.rig.model import Rig
from clapboard.timeline.live.camera_buffer import LiveFrame
from clapboard.timeline.live.rows import LiveRow
from clapboard.timeline.tracks import is_action_key


@dataclass(frozen=True)
class _SerializedMessage:
    """A serialized message with the `header` attribute, which is all that message_filters reads."""

    # Normalized.
    topic: str
    payload: bytes
    decoder: LiveDecoder
    stamp_ns: int
    receive_ns: int

    @property
    def header(self) -> SimpleNamespace:
        seconds, nanoseconds = divmod(max(self.stamp_ns, 0), NS_PER_S)
        return SimpleNamespace(stamp=Time(sec=seconds, nanosec=nanoseconds))


class ApproximateTimeIntake(AlignedIntake):
    """Builds rows from the sets that ApproximateTimeSynchronizer(queue_size, slop_s) matches.

    Only cameras and periodic observations are matched. Actions and on-change topics contribute their latest message.
    """

    def __init__(self, node: Node, rig: Rig, queue_size: int, slop_s: float) -> None:
        if find_spec("message_filters") is None:
            raise ClapboardError(
                "policy:=approximate needs the ROS package message_filters.", advice="Install and source it."
            )
        if any(_is_computed(source) for sources in rig.sources.values() for source in sources):
            raise ClapboardError(
                "policy:=approximate cannot compute a source with 'tf', 'rotation', 'delta', 'threshold', "
                "'samples_per_row', 'mean' or 'peak'.",
                advice="Use the synchronizer's default policy.",
            )
        super().__init__(node, rig)
        message_filters = import_module("message_filters")
        matched_configs: list[TopicTimingConfig] = list(rig.cameras.values())
        for feature, sources in rig.sources.items():
            if not is_action_key(feature):
                matched_configs += [source for source in sources if source.on_silence == "gap"]
        self._rig = rig
        self._inputs = {normalize_topic(config.topic): message_filters.SimpleFilter() for config in matched_configs}
        self._matcher = message_filters.ApproximateTimeSynchronizer(list(self._inputs.values()), queue_size, slop_s)
        self._matcher.registerCallback(self._on_match)
        self._pending_messages: list[_SerializedMessage] = []
        self._latest_messages: dict[str, _SerializedMessage] = {}
        # The row time and the message of each topic, for each match since the last poll.
        self._matches: list[tuple[int, dict[str, _SerializedMessage]]] = []

    def on_messages(self, topic: str, decoder: LiveDecoder, payloads: list[bytes], receive_ns: list[int]) -> None:
        """Queue the messages for matching. The aligner gets them too, since it reports the streams' health."""
        super().on_messages(topic, decoder, payloads, receive_ns)
        stamps_ns = decoder.read_stamps_ns(payloads).tolist()
        self._pending_messages += [
            _SerializedMessage(normalize_topic(topic), payload, decoder, stamp_ns, arrival_ns)
            for payload, stamp_ns, arrival_ns in zip(payloads, stamps_ns, receive_ns, strict=True)
        ]

    def poll(self) -> list[LiveRow]:
        """Return a row for each newly matched set. Its time is the stamp of the first matched topic."""
        super().poll()
        for message in sorted(self._pending_messages, key=lambda message: message.receive_ns):
            self._latest_messages[message.topic] = message
            if message.topic in self._inputs:
                self._inputs[message.topic].signalMessage(message)
        matches, self._matches, self._pending_messages = self._matches, [], []
        return [self._build_row(time_ns, messages) for time_ns, messages in matches]

    def _on_match(self, *matched: _SerializedMessage) -> None:
        messages = self._latest_messages | {message.topic: message for message in matched}
        self._matches.append((matched[0].stamp_ns, messages))

    def _build_row(self, time_ns: int, messages: dict[str, _SerializedMessage]) -> LiveRow:
        """Return the row at `time_ns` from one matched message per topic, without interpolation."""
        row = LiveRow(time_ns)
        for feature, camera in self._rig.cameras.items():
            message = messages[normalize_topic(camera.topic)]
            row.frames[feature] = LiveFrame(message.payload, message.decoder.read_image(message.payload))
            row.ages_ns[feature] = time_ns - message.stamp_ns
        for feature, sources in self._rig.sources.items():
            if self._rig.uses_next_state(feature):
                continue
            source_values, ages_ns = [], []
            for source in sources:
                source_message = messages.get(normalize_topic(source.topic))
                if source_message and (values := _read_values(source, source_message)) is not None:
                    source_values.append(values)
                    ages_ns.append(time_ns - (source_message.stamp_ns or source_message.receive_ns))
            if len(source_values) == len(sources):
                row.values[feature], row.ages_ns[feature] = np.concatenate(source_values), max(ages_ns, key=abs)
            elif not is_action_key(feature):
                row.stale.append(f"no single message has every value of {feature}")
        return row


def _is_computed(source: Source) -> bool:
    """Return whether the values of `source` are more than one message's numbers in another unit."""
    uses_row_period = source.samples_per_row > 1 or source.method in ("mean", "peak")
    return source.is_pose or source.threshold is not None or uses_row_period


def _read_values(source: Source, message: _SerializedMessage) -> Floats32 | None:
    """Return the first sample of `source` in `message`, or None if the message lacks some of its columns."""
    times = MessageTimes(*np.array([[message.stamp_ns], [message.receive_ns], [0]], dtype=np.int64))
    data = message.decoder.read_numeric_source(source, [message.payload], times)
    complete_streams = [stream for stream in data.streams if len(stream.columns) == len(data.names)]
    return np.asarray(complete_streams[0].values[0], dtype=np.float32) if complete_streams else None
