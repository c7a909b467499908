"""The buffer of a live camera's recent frames, which stay serialized."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from clapboard.common.arrays import NS_PER_MS, Ints
from clapboard.common.names import normalize_topic
from clapboard.errors import ClapboardError
from clapboard.messages.deserializer import Buffer
from clapboard.messages.image_message import find_corruption
from clapboard.messages.live_decoder import LiveDecoder
from clapboard.messages.streams import ImageMessage, MessageTimes
from clapboard.rig.calibration import Latency
from clapboard.rig.features import Camera
from clapboard.timeline.clocks.model import transfer_latency_ms
from clapboard.timeline.image_age import estimate_image_age_ms
from clapboard.timeline.live.buffers import TimestampBuffer
from clapboard.timeline.tracks import clamp_camera_latency_ns, compute_capture_order


@dataclass(frozen=True)
class LiveFrame:
    """One camera message: its serialized bytes, and the undecoded image within them."""

    payload: Buffer
    image: ImageMessage


class FrameTimes(NamedTuple):
    """The times of a camera's retained frames, strictly increasing, and each one's index on the topic."""

    # The exposure times plus the camera's image age.
    capture_ns: Ints
    message_index: Ints


class CameraBuffer(TimestampBuffer):
    """One camera's recent valid frames. `latency` is a calibration, used if the rig has no `latency_ms`."""

    def __init__(self, camera: Camera, latency: Latency | None) -> None:
        super().__init__(camera, is_camera=True)
        self.camera, self._latency = camera, latency
        self.normalized_topic = normalize_topic(camera.topic)
        self.dropout_timeout_ns = 0
        # The time from an exposure to the row that shows it. Call `invalidate_frame_times` after changing it.
        self.image_age_ns = 0
        # Keyed by message index, in arrival order.
        self._frames: dict[int, LiveFrame] = {}
        self._cached_frame_times: FrameTimes | None = None

    @property
    def latency_ns(self) -> int:
        """The latency to subtract from the fitted times, under the current clock model."""
        if self.camera.latency_ms is not None or self._latency is None or self._latency.source == "none":
            return clamp_camera_latency_ns(self.camera, self.clock)
        return round(transfer_latency_ms(self._latency, self.clock) * NS_PER_MS)

    def add_messages(self, decoder: LiveDecoder, payloads: Sequence[Buffer], times: MessageTimes) -> None:
        """Append the serialized `payloads`, which were received at `times`. Corrupt frames are discarded."""
        if not decoder.is_image:
            raise ClapboardError(f"{self.camera.topic} is not an image topic.", advice="Name a camera's topic.")
        frames = [LiveFrame(payload, decoder.read_image(payload)) for payload in payloads]
        is_valid = np.array([find_corruption(frame.image) is None for frame in frames])
        if not is_valid.any():
            return
        self.append_times(times.select_samples(is_valid))
        for message_index, frame, is_frame_valid in zip(times.message_index.tolist(), frames, is_valid, strict=True):
            if is_frame_valid:
                self._frames[message_index] = frame
        self.release_frames(int(self.times.message_index[0]))
        self.invalidate_frame_times()

    def estimate_image_age_ms(self) -> float:
        """Return the image age that `arrival` timing gives the retained frames."""
        fit = self.apply_clock()
        return estimate_image_age_ms(fit.fitted_ns - self.latency_ns, fit.arrival_ns)

    def invalidate_frame_times(self) -> None:
        """Discard the cached result of `get_frame_times`. Call it when the clock model changes."""
        self._cached_frame_times = None

    def get_frame_times(self) -> FrameTimes:
        """Return the times of the frames of the last RETENTION_NS, including frames whose bytes were released."""
        if self._cached_frame_times is None:
            capture_ns = self.apply_clock().fitted_ns + (self.image_age_ns - self.latency_ns)
            order = compute_capture_order(capture_ns)
            self._cached_frame_times = FrameTimes(capture_ns[order], self.times.message_index[order])
        return self._cached_frame_times

    def find_frame(self, message_index: int) -> LiveFrame | None:
        """Return the frame with `message_index`, or None if it was released."""
        return self._frames.get(message_index)

    def release_frames(self, before_index: int) -> None:
        """Free the frames whose message index is below `before_index`, which must not exceed the newest frame's."""
        while (oldest_index := next(iter(self._frames))) < before_index:
            del self._frames[oldest_index]
