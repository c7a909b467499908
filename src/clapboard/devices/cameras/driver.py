"""The driver of one camera. It publishes the frames that are complete and have a plausible timestamp."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from clapboard.common.rates import compute_rate_hz
from clapboard.devices.cameras.capture import CameraFrame
from clapboard.devices.cameras.v4l2.source import V4l2Source
from clapboard.devices.cameras.video_file import VideoFileSource
from clapboard.devices.driver import DEFAULT_DATA_TIMEOUT_S, DeviceDriver, resolve_device_path
from clapboard.devices.health import HealthLevel
from clapboard.errors import ClapboardError
from clapboard.rig.devices import CameraDevice

RATE_WINDOW_S = 2
# A measured rate below this fraction of the configured `fps` is a warning.
MIN_RATE_FRACTION = 0.9
# A slow camera times out after this many frame periods, if that is longer than the default timeout.
TIMEOUT_PERIOD_COUNT = 3
# A camera that sends only corrupt frames for this long is reopened.
CORRUPT_STREAM_TIMEOUT_S = 3.0


class CameraDriver(DeviceDriver):
    """Calls `publish` with each valid frame, in the driver's thread, and counts the lost and corrupt ones."""

    def __init__(self, camera: CameraDevice, rig_directory: Path, publish: Callable[[CameraFrame], None]) -> None:
        super().__init__(max(DEFAULT_DATA_TIMEOUT_S, TIMEOUT_PERIOD_COUNT / camera.fps))
        self.camera, self._path, self._publish = camera, resolve_device_path(camera.path, rig_directory), publish
        self.frame_count = self.lost_count = self.corrupt_count = 0
        # The number of consecutive frames that were identical to their predecessor.
        self.repeat_count = 0
        # 0 until the connection has delivered RATE_WINDOW_S of frames.
        self.rate_hz = 0.0
        self._source: V4l2Source | VideoFileSource | None = None

    def run_connection(self) -> None:
        """Open the camera and publish its valid frames until stopped, counting lost, corrupt and repeated ones."""
        source: V4l2Source | VideoFileSource
        source = (VideoFileSource if self._path.is_file() else V4l2Source)(self._path, self.camera)
        with closing(source):
            self._source, self.rate_hz, self.repeat_count = source, 0.0, 0
            stamps_ns: deque[int] = deque(maxlen=RATE_WINDOW_S * self.camera.fps + 1)
            previous_frame, last_valid_s = None, time.monotonic()
            while not self.stop_event.is_set():
                frame = source.capture_frame()
                if frame is None:
                    self.corrupt_count += 1
                    if time.monotonic() - last_valid_s > CORRUPT_STREAM_TIMEOUT_S:
                        raise ClapboardError(
                            f"{self._path} sent only corrupt frames for {CORRUPT_STREAM_TIMEOUT_S:g} s. "
                            "Try another cable or port."
                        )
                    continue
                self._publish(frame)
                self.frame_count += 1
                if previous_frame:
                    self.lost_count += max(0, frame.sequence_number - previous_frame.sequence_number - 1)
                    self.repeat_count = self.repeat_count + 1 if frame.data == previous_frame.data else 0
                stamps_ns.append(frame.stamp_ns)
                if len(stamps_ns) == stamps_ns.maxlen:
                    self.rate_hz = compute_rate_hz(stamps_ns) or self.rate_hz
                previous_frame, last_valid_s = frame, time.monotonic()
                self.record_activity()

    def get_connected_status(self) -> tuple[HealthLevel, str]:
        """Return the level and message of the camera's most severe condition, or else its kind of timestamp."""
        source, rate_hz = self._source, self.rate_hz
        assert source is not None
        # Sensor noise makes all of a real camera's frames differ. A file can contain identical frames.
        if isinstance(source, V4l2Source) and self.repeat_count > self.data_timeout_s * self.camera.fps:
            return HealthLevel.ERROR, "The camera repeats one frame. Uncover its lens, or plug it in again."
        if errors := "; ".join(source.setting_errors):
            return HealthLevel.WARN, f"The camera's {errors}. Choose values that this camera supports."
        if 0 < rate_hz < MIN_RATE_FRACTION * self.camera.fps:
            advice = "Automatic exposure slows a camera in dim light: add light, or set 'exposure_ms'."
            return HealthLevel.WARN, f"The frame rate is below {self.camera.fps} fps. {advice}"
        if source.stamp_kind == "arrival":
            message = "The driver provides no usable timestamps, so frames are stamped on arrival, with more jitter."
            return HealthLevel.WARN, message
        return HealthLevel.OK, f"Streaming, with {source.stamp_kind} timestamps."

    def get_diagnostic_values(self) -> dict[str, object]:
        values: dict[str, object] = {"frames": self.frame_count, "lost": self.lost_count, "damaged": self.corrupt_count}
        if source := self._source:
            values |= {"stamp": source.stamp_kind, **source.actual_settings}
        if rate_hz := self.rate_hz:
            values["rate_hz"] = f"{rate_hz:.1f}"
        return values
