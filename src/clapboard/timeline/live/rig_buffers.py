"""The buffers of all of a rig's streams, with the messages that are not yet decoded and the common timebase."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from clapboard.common.arrays import NS_PER_MS
from clapboard.common.names import STATE, normalize_topic
from clapboard.messages.deserializer import Buffer
from clapboard.messages.live_decoder import LiveDecoder
from clapboard.messages.streams import MessageTimes
from clapboard.rig.calibration import Latency
from clapboard.rig.features import Source
from clapboard.rig.model import Rig
from clapboard.rig.timing import ImageTiming
from clapboard.timeline.clocks.timebase import Timebase
from clapboard.timeline.live.buffers import SourceBuffer, TimestampBuffer, refit_clocks
from clapboard.timeline.live.camera_buffer import CameraBuffer
from clapboard.timeline.poses.rows import BranchSelector, RotationReferences
from clapboard.timeline.tracks import Series, compute_dropout_timeout_ns, find_control_series, is_action_key


class _PendingMessages(NamedTuple):
    decoder: LiveDecoder
    payloads: list[Buffer]
    receive_ns: list[int]


def _create_source_buffer(rig: Rig, feature: str, source: Source, state: Sequence[SourceBuffer]) -> SourceBuffer:
    if not source.is_pose:
        return SourceBuffer(feature, source, state)
    # SciPy is slow to import, and only poses need it.
    from clapboard.timeline.poses.live import create_pose_buffer

    return create_pose_buffer(rig, feature, source, state)


class RigBuffers:
    """Queues serialized messages, and decodes them into each feature's buffers on demand."""

    def __init__(
        self,
        rig: Rig,
        latencies: Mapping[str, Latency],
        rotation_references: RotationReferences,
        image_timing: ImageTiming,
    ) -> None:
        self._image_timing = image_timing
        self.gap_limits = rig.gaps
        self.cameras = {key: CameraBuffer(camera, latencies.get(key)) for key, camera in rig.cameras.items()}
        state = [_create_source_buffer(rig, STATE, source, ()) for source in rig.sources.get(STATE, ())]
        # A feature with `next_state` columns depends on a row that does not exist yet.
        self.sources = {
            key: state if key == STATE else [_create_source_buffer(rig, key, source, state) for source in sources]
            for key, sources in rig.sources.items()
            if not rig.uses_next_state(key)
        }
        self.all_sources = [source for sources in self.sources.values() for source in sources]
        self.lead_camera = next(iter(self.cameras.values()), None)
        self._camera_topics = {camera.normalized_topic for camera in self.cameras.values()}
        self._description_topics = {normalize_topic(topic) for topic in rig.description_topics}
        self.branch_selector = BranchSelector(rotation_references)
        self._timebase = Timebase()
        # Both are keyed by normalized topic.
        self._pending: dict[str, _PendingMessages] = {}
        self._message_counts: Counter[str] = Counter()

    @property
    def has_pending_images(self) -> bool:
        """Whether any camera has queued messages."""
        return not self._camera_topics.isdisjoint(self._pending)

    def queue_messages(
        self, topic: str, decoder: LiveDecoder, payloads: Sequence[Buffer], receive_ns: Sequence[int]
    ) -> None:
        """Queue the serialized `payloads` of `topic` without decoding them."""
        pending = self._pending.setdefault(normalize_topic(topic), _PendingMessages(decoder, [], []))
        pending.payloads.extend(payloads)
        pending.receive_ns.extend(receive_ns)

    def decode_camera_messages(self) -> None:
        """Move the queued camera messages into their buffers. This parses headers, and decodes no pixels."""
        self._decode_topics(self._pending.keys() & self._camera_topics)

    def decode_all_messages(self) -> None:
        """Move all queued messages into their buffers."""
        # A URDF is decoded first, because it says which joints to read.
        self._decode_topics(sorted(self._pending, key=lambda topic: topic not in self._description_topics))

    def iter_streams(self) -> Iterator[tuple[str, TimestampBuffer]]:
        """Yield (feature, buffer) for every camera, and for every set of columns that has received a message."""
        yield from self.cameras.items()
        for source in self.all_sources:
            for buffer in source.column_buffers:
                yield source.feature, buffer

    def refit(self, shared_clock_topics: Collection[str]) -> None:
        """Refit every stream's clock model, and update its dropout timeout from its current rate."""
        self._timebase = refit_clocks([buffer for _, buffer in self.iter_streams()], shared_clock_topics)
        for feature, camera in self.cameras.items():
            if self._image_timing.timing == "arrival":
                age_ms = self._image_timing.image_ages_ms.get(feature)
                camera.image_age_ns = round((camera.estimate_image_age_ms() if age_ms is None else age_ms) * NS_PER_MS)
            camera.invalidate_frame_times()
            capture_ns = camera.get_frame_times().capture_ns
            camera.dropout_timeout_ns = compute_dropout_timeout_ns(camera.config, self.gap_limits, capture_ns)
        for source in self.all_sources:
            source.invalidate_series()
            for buffer in source.column_buffers:
                fitted_ns = buffer.apply_clock().fitted_ns
                buffer.dropout_timeout_ns = compute_dropout_timeout_ns(buffer.config, self.gap_limits, fitted_ns)

    def map_receive_time(self, receive_ns: int) -> int:
        """Return the timeline time for `receive_ns`, a reading of the clock that messages are received on."""
        return int(self._timebase.map_receive_times(np.array([receive_ns]))[0])

    def find_control_series(self) -> Series | None:
        """Return the periodic observation whose samples define the control rate, or None if there is none yet."""
        observations = {
            feature: [series for source in sources for series in source.get_series()]
            for feature, sources in self.sources.items()
            if not is_action_key(feature)
        }
        return find_control_series(observations)

    def _decode_topics(self, topics: Iterable[str]) -> None:
        """Move the pending messages of `topics` into the camera and source buffers that read them."""
        for topic in topics:
            decoder, payloads, receive_ns = self._pending.pop(topic)
            message_index = np.arange(len(payloads)) + self._message_counts[topic]
            self._message_counts[topic] += len(payloads)
            times = MessageTimes(decoder.read_stamps_ns(payloads), np.array(receive_ns, dtype=np.int64), message_index)
            for camera in self.cameras.values():
                if camera.normalized_topic == topic:
                    camera.add_messages(decoder, payloads, times)
            for source in self.all_sources:
                if normalize_topic(source.source.topic) == topic:
                    source.add_messages(decoder, payloads, times)
                elif topic in self._description_topics and topic == normalize_topic(
                    source.source.description_topic or ""
                ):
                    source.add_description(decoder, payloads, times)
