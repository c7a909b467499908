"""A video file that stands in for a camera."""

import time
from pathlib import Path

import cv2

from clapboard.common.clock_pair import read_clock_pair
from clapboard.devices.cameras.capture import BUFFER_COUNT, CameraFrame, StampKind
from clapboard.devices.cameras.jpeg import extract_complete_jpeg
from clapboard.errors import ClapboardError
from clapboard.rig.devices import CameraDevice

MJPG_FOURCC = cv2.VideoWriter.fourcc(*"MJPG")
FILE_JPEG_QUALITY = 90


class VideoFileSource:
    """Plays the file `path` in a loop, at `camera.fps` and the file's own size. Deleting it acts as an unplug."""

    stamp_kind: StampKind = "file"

    def __init__(self, path: Path, camera: CameraDevice) -> None:
        self._path, self._camera = path, camera
        self._period_ns = round(1e9 / camera.fps)
        self.actual_settings: dict[str, float] = {}
        self.setting_errors: list[str] = []
        self._open_file()
        self._frame_due_ns = time.monotonic_ns()

    def close(self) -> None:
        """Close the file."""
        self._capture.release()

    def capture_frame(self) -> CameraFrame | None:
        """Block until the next frame is due, and return it with that time as its timestamp, or None if corrupt."""
        if not self._path.is_file():
            raise ClapboardError(f"{self._path} no longer exists. Restore the file.")
        has_frame, array = self._capture.read()
        if not has_frame:
            self.close()
            self._open_file()
            has_frame, array = self._capture.read()
        if not has_frame:
            raise ClapboardError(f"{self._path} contains no video that OpenCV can read. Use a video file or a camera.")
        if self._camera.format == "mjpeg" and not self._is_passthrough:
            array = cv2.imencode(".jpg", array, [cv2.IMWRITE_JPEG_QUALITY, FILE_JPEG_QUALITY])[1]
        # As with a camera, the frame times are fixed, and a reader can be BUFFER_COUNT frames late without a loss.
        late_period_count = (time.monotonic_ns() - self._frame_due_ns) // self._period_ns
        self._frame_due_ns += self._period_ns * max(1, late_period_count - BUFFER_COUNT)
        time.sleep(max(0, self._frame_due_ns - time.monotonic_ns()) / 1e9)
        monotonic_ns, wall_ns = read_clock_pair()
        stamp_ns, sequence_number = self._frame_due_ns + wall_ns - monotonic_ns, self._frame_due_ns // self._period_ns
        if self._camera.format == "uncompressed":
            return CameraFrame(stamp_ns, array.tobytes(), array.shape[1], array.shape[0], sequence_number)
        jpeg = extract_complete_jpeg(array.tobytes())
        return CameraFrame(stamp_ns, jpeg.data, jpeg.width, jpeg.height, sequence_number) if jpeg else None

    def _open_file(self) -> None:
        self._capture = cv2.VideoCapture(str(self._path.absolute()), cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])
        is_mjpeg = int(self._capture.get(cv2.CAP_PROP_FOURCC)) == MJPG_FOURCC
        self._is_passthrough = self._camera.format == "mjpeg" and is_mjpeg
        if self._is_passthrough:
            # With this format, OpenCV returns each packet undecoded.
            self._capture.set(cv2.CAP_PROP_FORMAT, -1)
