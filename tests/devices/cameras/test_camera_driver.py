"""CameraDriver on video files and on an emulated V4L2 device."""

import errno
import time
from contextlib import ExitStack

import av
import cv2
import numpy as np
import pytest
import videodev2

from clapboard.devices.cameras.driver import CameraDriver
from clapboard.devices.cameras.v4l2 import device, source
from clapboard.devices.health import ConnectionState, HealthLevel
from clapboard.rig.devices import CameraDevice
from tests.support.emulators.cameras import V4l2Emulator, build_test_image, build_test_jpeg, write_mjpeg
from tests.support.emulators.drivers import wait_for_health
from tests.support.ros import wait_until

PERIOD_NS = 33_333_000
# So that a busy test machine does not cause a timeout.
LONG_TIMEOUT_S = 60
V4L2_PATH = "video0"


class CameraFixture:
    """A driver for a 64x48 camera, and the frames that it has published."""

    def __init__(self, directory, path, **settings):
        self.frames = []
        camera = CameraDevice(**{"type": "camera", "path": path, "topic": "cam", "width": 64, "height": 48, **settings})
        self.driver = CameraDriver(camera, directory, self.frames.append)

    def wait_for_frames(self, frame_count):
        """Return the first `frame_count` frames."""
        wait_until(lambda: self.driver.frame_count >= frame_count, "frames")
        return self.frames[:frame_count]

    def wait_for_health(self, text):
        return wait_for_health(self.driver, text)


@pytest.fixture
def start_camera(tmp_path):
    with ExitStack() as stack:

        def start_camera(path, use_default_timeout=False, **settings):
            camera = CameraFixture(tmp_path, str(path), **settings)
            if not use_default_timeout:
                camera.driver.data_timeout_s = LONG_TIMEOUT_S
            stack.enter_context(camera.driver.run_in_background())
            return camera

        yield start_camera


@pytest.fixture
def v4l2(start_camera, monkeypatch, tmp_path):
    """The camera at V4L2_PATH. It depends on `start_camera`, so that it unblocks the driver before that stops."""
    emulator = V4l2Emulator(tmp_path / V4L2_PATH)
    # A busy test machine may read a frame long after it was sent.
    monkeypatch.setattr(source, "MAX_STAMP_AGE_NS", 100 * 10**9)
    monkeypatch.setattr(source, "FRAME_TIMEOUT_S", LONG_TIMEOUT_S)
    monkeypatch.setattr(device, "ioctl", emulator.handle_ioctl)
    monkeypatch.setattr(device, "mmap", emulator.map_buffer)
    yield emulator
    emulator.unplug()


def test_mjpeg_file_loops_unmodified_without_corrupt_frames(start_camera, tmp_path):
    jpegs = [build_test_jpeg(index) for index in range(5)]
    camera = start_camera(write_mjpeg(tmp_path / "take.avi", [*jpegs[:2], jpegs[2][:-30], *jpegs[2:]]), fps=100)
    frames = camera.wait_for_frames(10)
    assert [frame.data for frame in frames] == jpegs * 2
    assert np.all(np.diff([frame.stamp_ns for frame in frames]) > 0)
    assert camera.driver.corrupt_count >= 2
    assert camera.driver.get_health().values["stamp"] == "file"


@pytest.mark.parametrize("image_format", ["mjpeg", "uncompressed"])
def test_mp4_file_plays_with_correct_colors(start_camera, tmp_path, image_format):
    with av.open(str(tmp_path / "take.mp4"), "w") as container:
        stream = container.add_stream("mpeg4", rate=30, width=64, height=48)
        for index in range(3):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(build_test_image(index), "bgr24")))
        container.mux(stream.encode())
    frame = start_camera("take.mp4", format=image_format, fps=100).wait_for_frames(4)[3]
    data = np.frombuffer(frame.data, np.uint8)
    if image_format == "mjpeg":
        pixels = cv2.imdecode(data, cv2.IMREAD_COLOR)
    else:
        pixels = data.reshape(frame.height, frame.width, 3)
    assert pixels[24, 40].tolist() == pytest.approx([0, 0, 200], abs=12)


@pytest.mark.parametrize(
    ("path", "message"),
    [("notes.txt", "contains no video"), ("video9", "does not exist"), ("/dev/null", "provides no video")],
)
def test_path_that_is_not_a_camera_is_an_error(start_camera, tmp_path, path, message):
    (tmp_path / "notes.txt").write_text("no video")
    camera = start_camera(path)
    assert camera.wait_for_health(message).level == HealthLevel.ERROR
    assert camera.driver.connection_state is ConnectionState.FAILED


def test_connection_state_changes_with_first_frame(start_camera, v4l2):
    camera = start_camera(V4L2_PATH)
    assert camera.driver.connection_state is ConnectionState.CONNECTING
    v4l2.send_frame(build_test_jpeg(0))
    camera.wait_for_health("Streaming")
    assert camera.driver.connection_state is ConnectionState.CONNECTED


@pytest.mark.parametrize("read_clock_ns", [time.monotonic_ns, time.time_ns])
def test_frames_have_driver_timestamps_and_losses_are_counted(start_camera, v4l2, read_clock_ns):
    camera = start_camera(V4L2_PATH)
    first_driver_ns, first_wall_ns = read_clock_ns() - 400_000_000, time.time_ns() - 400_000_000
    for index in (0, 1, 2, 5, 6, 7):
        data = build_test_jpeg(index)[:-40] if index == 6 else build_test_jpeg(index) + bytes(64)
        v4l2.send_frame(data, first_driver_ns + index * PERIOD_NS, skipped_count=2 if index == 5 else 0)
    valid_indexes = (0, 1, 2, 5, 7)
    frames = camera.wait_for_frames(5)
    assert [frame.data for frame in frames] == [build_test_jpeg(index) for index in valid_indexes]
    # The tolerance allows a pause between the two clock reads above. Arrival times would be 400 ms off.
    expected_ns = [index * PERIOD_NS for index in valid_indexes]
    assert [frame.stamp_ns - first_wall_ns for frame in frames] == pytest.approx(expected_ns, abs=100e6)
    wait_until(lambda: camera.driver.lost_count == 3)
    assert camera.wait_for_health("Streaming").values["damaged"] == "1"
    assert camera.driver.get_health().values["stamp"] in ("kernel", "camera")


def test_frames_without_driver_timestamp_are_stamped_on_arrival(start_camera, v4l2):
    camera, sent_ns = start_camera(V4L2_PATH), time.time_ns()
    v4l2.send_frame(build_test_jpeg(0), stamp_ns=0)
    assert sent_ns <= camera.wait_for_frames(1)[0].stamp_ns <= time.time_ns()
    assert camera.wait_for_health("stamped on arrival").values["stamp"] == "arrival"


def test_frame_with_future_timestamp_is_dropped(start_camera, v4l2):
    camera = start_camera(V4L2_PATH)
    for index, offset_s in enumerate((0, 1000, 0)):
        v4l2.send_frame(build_test_jpeg(index), time.monotonic_ns() + offset_s * 10**9)
    assert [frame.data for frame in camera.wait_for_frames(2)] == [build_test_jpeg(0), build_test_jpeg(2)]


def test_controls_are_applied_and_mismatches_are_warnings(start_camera, v4l2):
    camera = start_camera(V4L2_PATH, exposure_ms=30, white_balance_k=4500, focus=0)
    v4l2.send_frame(build_test_jpeg(0))
    health = camera.wait_for_health("exposure_ms is 20, not 30; focus cannot be set")
    assert health.level == HealthLevel.WARN
    assert health.values["white_balance_k"] == "4500.0"
    assert v4l2.controls[videodev2.V4L2_CID_AUTO_WHITE_BALANCE] == 0


def test_frame_with_error_flag_is_dropped_although_its_jpeg_is_complete(start_camera, v4l2):
    camera = start_camera(V4L2_PATH)
    v4l2.send_frame(build_test_jpeg(0), stamp_ns=0, has_error=True)
    for index in (1, 2, 3):
        v4l2.send_frame(build_test_jpeg(index), has_error=index == 2)
    assert [frame.data for frame in camera.wait_for_frames(2)] == [build_test_jpeg(1), build_test_jpeg(3)]
    assert camera.wait_for_health("Streaming").values["damaged"] == "2"


@pytest.mark.parametrize(
    ("fourcc", "ffmpeg_format", "padding_bytes"),
    [
        ("YUYV", "yuyv422", 0),
        ("YUYV", "yuyv422", 32),
        ("RGB3", "rgb24", 0),
        ("NV12", "nv12", 16),
        ("YU12", "yuv420p", 0),
        ("XR24", "bgra", 0),
    ],
)
def test_uncompressed_frame_becomes_bgr_unless_it_is_short(start_camera, v4l2, fourcc, ffmpeg_format, padding_bytes):
    pixels = av.VideoFrame.from_ndarray(build_test_image(0), "bgr24").to_ndarray(format=ffmpeg_format)
    rows = np.pad(pixels.reshape(len(pixels), -1), [(0, 0), (0, padding_bytes)])
    v4l2.fourccs, v4l2.stride_bytes = [videodev2.v4l2_fourcc(*fourcc)], rows.shape[1]
    camera = start_camera(V4L2_PATH, format="uncompressed")
    v4l2.send_frame(rows.tobytes()[:-100])
    v4l2.send_frame(rows.tobytes())
    bgr = np.frombuffer(camera.wait_for_frames(1)[0].data, np.uint8).reshape(48, 64, 3)
    assert np.abs(bgr[:, 8:].astype(int) - [0, 0, 200]).max() <= 4
    assert camera.driver.corrupt_count == 1


@pytest.mark.parametrize(("fourcc", "plane_order"), [("YU12", (0, 1, 2)), ("YV12", (0, 2, 1))])
def test_planar_frame_with_padded_rows_keeps_its_colors(start_camera, v4l2, fourcc, plane_order):
    pixels = av.VideoFrame.from_ndarray(build_test_image(0), "bgr24").to_ndarray(format="yuv420p")
    planes = [pixels[:48], *pixels[48:].reshape(2, 24, 32)]
    padded_planes = [np.pad(plane, [(0, 0), (0, plane.shape[1] // 2)]) for plane in planes]
    v4l2.fourccs, v4l2.stride_bytes = [videodev2.v4l2_fourcc(*fourcc)], 96
    camera = start_camera(V4L2_PATH, format="uncompressed")
    v4l2.send_frame(b"".join(padded_planes[index].tobytes() for index in plane_order))
    bgr = np.frombuffer(camera.wait_for_frames(1)[0].data, np.uint8).reshape(48, 64, 3)
    assert np.abs(bgr[:, 8:].astype(int) - [0, 0, 200]).max() <= 4


def test_camera_with_only_mjpeg_provides_uncompressed_frames(start_camera, v4l2):
    v4l2.fourccs = [videodev2.V4L2_PIX_FMT_MJPEG]
    camera = start_camera(V4L2_PATH, format="uncompressed")
    v4l2.send_frame(build_test_jpeg(0))
    assert len(camera.wait_for_frames(1)[0].data) == 64 * 48 * 3


@pytest.mark.parametrize(("error_number", "message"), [(errno.ENOSPC, "USB bandwidth"), (errno.EBUSY, "is in use")])
def test_stream_that_does_not_start_is_an_error_that_names_the_cause(start_camera, v4l2, error_number, message):
    v4l2.start_errno = error_number
    assert start_camera(V4L2_PATH).wait_for_health(message).level == HealthLevel.ERROR


def test_unsupported_size_is_an_error_that_names_the_nearest(start_camera, v4l2):
    camera = start_camera(V4L2_PATH, width=640, height=480)
    assert camera.wait_for_health("no 640x480 mode; its nearest is 64x48").level == HealthLevel.ERROR


def test_low_frame_rate_suggests_manual_exposure(start_camera, v4l2):
    camera, first_ns = start_camera(V4L2_PATH, fps=2), time.monotonic_ns() - 3 * 10**9
    for index in range(5):
        v4l2.send_frame(build_test_jpeg(index), first_ns + index * 700_000_000)
    assert camera.wait_for_health("set 'exposure_ms'").values["rate_hz"] == "1.4"
    assert camera.driver.lost_count == 0


@pytest.mark.slow
def test_blocked_capture_times_out_and_reconnects(start_camera, v4l2):
    camera = start_camera(V4L2_PATH, use_default_timeout=True)
    v4l2.send_frame(build_test_jpeg(0))
    assert camera.wait_for_health("No data for more than 0.5 s").level == HealthLevel.ERROR
    v4l2.unplug()
    camera.wait_for_health("was disconnected")
    camera.driver.data_timeout_s = LONG_TIMEOUT_S
    v4l2.send_frame(build_test_jpeg(1))
    assert camera.wait_for_health("Streaming").values["connections"] == "2"


def test_repeated_frame_is_an_error(start_camera, v4l2):
    camera, jpeg = start_camera(V4L2_PATH, use_default_timeout=True), build_test_jpeg(0)

    def send_frame_and_find_health():
        v4l2.send_frame(jpeg)
        health = camera.driver.get_health()
        return health if "repeats one frame" in health.message else None

    assert wait_until(send_frame_and_find_health).level == HealthLevel.ERROR
