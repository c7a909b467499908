"""The synchronizer node over real DDS, compared with an export of the same messages."""

import time

import cv2
import numpy as np
import pytest

from clapboard.common.names import ACTION, STATE
from clapboard.episodes.settings import SegmentationSettings
from clapboard.export.pipeline import export_dataset
from clapboard.export.settings import ExportSettings
from clapboard.rig.loader import parse_calibration
from clapboard.timeline.latency.measure import measure_latencies
from clapboard.timeline.latency.selection import select_latencies
from tests.support.bags import (
    JOINT_NAMES,
    RIG_TEXT,
    build_simple_bag,
    encode_jpeg,
    make_numbered_image,
    read_image_number,
)
from tests.support.timelines import CAMERA, compute_wave, load_timeline

pytestmark = pytest.mark.ros

RESIZED_CAMERA = "observation.images.small"
# These keys stop a loaded machine from being mistaken for a foreign clock or a dropout.
LOAD_TOLERANT_KEYS = "clock: shared, max_gap_s: 60"
NUMERIC_FEATURES = f"""\
  {STATE}: {{topic: /joint_states, joints: [a, b], {LOAD_TOLERANT_KEYS}}}
  {ACTION}: {{topic: /command, joints: [a, b], {LOAD_TOLERANT_KEYS}}}
"""
TWO_CAMERA_RIG_TEXT = f"""\
features:
  {CAMERA}: {{topic: /cam/compressed, {LOAD_TOLERANT_KEYS}}}
  {RESIZED_CAMERA}: {{topic: /cam/compressed, resize: {{width: 32, height: 24}}, {LOAD_TOLERANT_KEYS}}}
{NUMERIC_FEATURES}"""
DETECTED_CLOCK_RIG_TEXT = f"features:\n  {CAMERA}: {{topic: /cam/compressed, max_gap_s: 60}}\n{NUMERIC_FEATURES}"
CALIBRATION_TEXT = f"latency: {{{CAMERA}: {{latency_ms: 20}}, {RESIZED_CAMERA}: {{latency_ms: 20}}}}"
TICK_NS = 10**7


def get_stamp_ns(message):
    return message.header.stamp.sec * 10**9 + message.header.stamp.nanosec


def read_frame_number(message):
    """Return the frame number, modulo 256, that the CompressedImage `message` shows."""
    return read_image_number(cv2.imdecode(np.frombuffer(message.data, np.uint8), cv2.IMREAD_COLOR))


class FakeRobot:
    """Publishes the rig's topics in real time, and collects the synchronizer's output for `features`."""

    def __init__(self, ros, subscriber_count, features=(CAMERA, RESIZED_CAMERA, STATE, ACTION)):
        from sensor_msgs.msg import CompressedImage, Image, JointState

        outputs = {
            CAMERA: (CompressedImage, "/clapboard/aligned/observation/images/world/compressed"),
            RESIZED_CAMERA: (Image, "/clapboard/aligned/observation/images/small"),
            STATE: (JointState, "/clapboard/aligned/observation/state"),
            ACTION: (JointState, "/clapboard/aligned/action"),
        }
        self.ros = ros
        self.message_classes = {"/cam/compressed": CompressedImage, "/joint_states": JointState, "/command": JointState}
        self.received = {feature: ros.collect_messages(*outputs[feature]) for feature in features}
        self.publishers = {
            topic: ros.create_publisher(message_class, topic, subscriber_count=subscriber_count)
            for topic, message_class in self.message_classes.items()
        }
        self.start_ns, self.tick_index, self.frame_index = time.time_ns(), 0, 0

    @property
    def next_frame_ns(self):
        return self.start_ns + self.frame_index * 10**9 // 30

    def publish(self, topic, stamp_ns, **fields):
        message = self.message_classes[topic](**fields)
        message.header.stamp.sec, message.header.stamp.nanosec = divmod(stamp_ns, 10**9)
        self.publishers[topic].publish(message)

    def publish_frame(self, stamp_ns):
        jpeg = encode_jpeg(make_numbered_image(self.frame_index % 256))
        self.publish("/cam/compressed", stamp_ns, format="jpeg", data=jpeg)
        self.frame_index += 1

    def publish_due_messages(self):
        while (tick_ns := self.start_ns + self.tick_index * TICK_NS) < time.time_ns():
            # A live row does not wait for its action, so commands are published 0.3 s before their stamps.
            self.publish(
                "/command", tick_ns + 300_000_000, name=JOINT_NAMES, position=compute_wave(self.tick_index / 70)
            )
            self.publish("/joint_states", tick_ns, name=JOINT_NAMES, position=compute_wave(self.tick_index / 100))
            self.tick_index += 1
            if (frame_ns := self.next_frame_ns + 1_000_000) < tick_ns:
                self.publish_frame(frame_ns)

    def get_complete_rows(self):
        """Return {stamp_ns: {feature: message}} for each stamp that was received on every output."""
        by_feature = {
            feature: {get_stamp_ns(message): message for message in messages}
            for feature, messages in self.received.items()
        }
        stamps_ns = sorted(set.intersection(*map(set, by_feature.values())))
        return {ns: {feature: messages[ns] for feature, messages in by_feature.items()} for ns in stamps_ns}

    def publish_until(self, condition, description):
        """Keep publishing until `condition()` is true, and return its value."""
        return self.ros.spin_until(lambda: self.publish_due_messages() or condition(), description)

    def collect_rows(self, row_count):
        self.publish_until(lambda: len(self.get_complete_rows()) >= row_count, "aligned rows")
        return self.get_complete_rows()


class EarlyStampingRobot(FakeRobot):
    """Frames are 60 ms old when published, and stamped 0.6 s before exposure. The first joint is the elapsed time."""

    def publish_due_messages(self):
        # Sleeping until the frame is due keeps the minimum delay small on a loaded machine.
        time.sleep(max(self.next_frame_ns - time.time_ns(), 0) / 1e9)
        while self.next_frame_ns <= time.time_ns():
            self.publish_frame(self.next_frame_ns - 660_000_000)
        for topic in ("/command", "/joint_states"):
            now_ns = time.time_ns()
            self.publish(topic, now_ns, name=JOINT_NAMES, position=[(now_ns - self.start_ns) / 1e9, 0.0])


@pytest.fixture
def rig_path(tmp_path):
    (tmp_path / "rig.yaml").write_text(TWO_CAMERA_RIG_TEXT)
    return tmp_path / "rig.yaml"


def find_camera_diagnostics(reports):
    """Return the values of the first diagnostic status of CAMERA that covers a row, or None."""
    for report in reports:
        for status in report.status:
            values = {entry.key: entry.value for entry in status.values}
            if CAMERA in status.name and "skew_ms" in values:
                return values
    return None


def assert_rows_equal_export(live_rows, timeline, fps):
    rows = timeline.build_rows(min(live_rows), max(live_rows), fps)
    row_indexes = {time_ns: index for index, time_ns in enumerate(rows.time_ns.tolist())}
    assert set(live_rows) <= set(row_indexes)
    for time_ns, messages in live_rows.items():
        index = row_indexes[time_ns]
        resized_image = np.frombuffer(messages[RESIZED_CAMERA].data, np.uint8).reshape(24, 32, 3)
        assert read_frame_number(messages[CAMERA]) == rows.frames[CAMERA][index] % 256
        assert read_image_number(resized_image) == rows.frames[CAMERA][index] % 256
        assert list(messages[STATE].name) == JOINT_NAMES
        for feature in (STATE, ACTION):
            assert list(messages[feature].position) == rows.values[feature][index].tolist()


@pytest.mark.parametrize("fps", [30, 100])
def test_synchronizer_rows_equal_exported_rows(ros, rig_path, tmp_path, fps):
    from diagnostic_msgs.msg import DiagnosticArray

    (tmp_path / "calibration.yaml").write_text(CALIBRATION_TEXT)
    recorder = ros.start_node("recorder", rig=rig_path, folder=tmp_path / "bag")
    synchronizer = ros.start_node("synchronizer", rig=rig_path, fps=fps, calibration=tmp_path / "calibration.yaml")
    reports, robot = ros.collect_messages(DiagnosticArray, "/diagnostics"), FakeRobot(ros, subscriber_count=2)
    live_rows = robot.collect_rows(fps)
    assert robot.publish_until(lambda: find_camera_diagnostics(reports), "diagnostics")["latency_ms"] == "20.0"
    synchronizer.stop()
    recorder.stop()

    latencies = parse_calibration(CALIBRATION_TEXT, "calibration").latency
    timeline = load_timeline(tmp_path / "bag", TWO_CAMERA_RIG_TEXT).with_latencies(latencies)
    assert_rows_equal_export(live_rows, timeline, fps)


def export_calibration(directory):
    """Export a dataset whose camera has 60 ms from exposure to arrival, and return the calibration file it saves."""
    rig_text = RIG_TEXT.replace("compressed}", "compressed, latency_ms: 59}")
    recording = build_simple_bag(1).write_recording(directory / "previous", rig_text=rig_text)
    segmentation = SegmentationSettings(segment="whole", task="wave")
    export_dataset([recording], ExportSettings(directory / "dataset", segmentation=segmentation))
    return directory / "dataset/meta/clapboard/calibration.yaml"


def compute_time_error_s(timeline, time_ns, messages):
    """Return the live row's first joint minus its exported value at the exposure of the row's frame."""
    capture_ns, frame_number = timeline.lead_camera.capture_ns, read_frame_number(messages[CAMERA])
    frame_index = frame_number + 256 * round((np.searchsorted(capture_ns, time_ns) - frame_number) / 256)
    return messages[STATE].position[0] - timeline.sample_feature(STATE, capture_ns[[frame_index]])[0, 0]


def test_synchronizer_with_dataset_calibration_matches_export_within_5_ms(ros, tmp_path):
    calibration_path, rig_path = export_calibration(tmp_path), tmp_path / "rig.yaml"
    rig_path.write_text(DETECTED_CLOCK_RIG_TEXT)
    recorder = ros.start_node("recorder", rig=rig_path, folder=tmp_path / "bag")
    synchronizer = ros.start_node("synchronizer", rig=rig_path, calibration=calibration_path)
    live_rows = EarlyStampingRobot(ros, subscriber_count=2, features=(CAMERA, STATE)).collect_rows(120)
    synchronizer.stop()
    recorder.stop()

    timeline = load_timeline(tmp_path / "bag", DETECTED_CLOCK_RIG_TEXT)
    calibration = parse_calibration(calibration_path.read_text(), "calibration")
    (latencies,) = select_latencies([measure_latencies(timeline)], [timeline.rig], [calibration])
    assert latencies[CAMERA].source == "calibration"
    assert latencies[CAMERA].latency_ms == pytest.approx(60, abs=1)
    timeline = timeline.with_latencies(latencies)
    errors_s = [compute_time_error_s(timeline, *row) for row in list(live_rows.items())[-60:]]
    assert np.median(np.abs(errors_s)) < 0.005


def test_synchronizer_approximate_policy_publishes_raw_samples(ros, rig_path):
    pytest.importorskip("message_filters")
    synchronizer = ros.start_node("synchronizer", rig=rig_path, policy="approximate")
    robot = FakeRobot(ros, subscriber_count=1)
    for time_ns, messages in robot.collect_rows(10).items():
        tick_index = (time_ns - robot.start_ns) // TICK_NS
        nearby_samples = np.array([compute_wave(index / 100) for index in range(tick_index - 2, tick_index + 4)])
        assert np.abs(nearby_samples - messages[STATE].position).max(axis=1).min() < 1e-6
    synchronizer.stop()


def test_synchronizer_with_unknown_policy_exits_with_suggestion(ros, rig_path):
    assert "Did you mean 'approximate'" in ros.start_node("synchronizer", rig=rig_path, policy="aproximate").finish(2)
