"""The arm, camera and pedal nodes and `clapboard arm`, as processes over real DDS."""

import json
import time

import pytest

pytest.importorskip("rclpy")

from sensor_msgs.msg import CameraInfo, Image, JointState, Joy
from std_msgs.msg import Empty, String

from clapboard import open_dataset
from clapboard.episodes.segmentation.marks import replay_marks
from clapboard.messages.protocol.marks import parse_marks
from clapboard.recording.reader import open_recording
from tests.support.command import run_clapboard, run_clapboard_process
from tests.support.emulators.cameras import build_test_jpeg, write_mjpeg
from tests.support.emulators.pedals import KEY_A, KEY_B, KEY_C
from tests.support.emulators.servos import JOINTS
from tests.support.emulators.so101 import EmulatedSo101
from tests.support.station.devices import ERROR, OK, WARN, DiagnosticsMonitor, run_arm_command

pytestmark = pytest.mark.ros

# So that a busy test machine causes neither a fault nor a gap.
LONG_TIMEOUT = {"stale_s": 10}
LENIENT_GAPS = "gaps: {camera_s: 10, stream_s: 10, lost_fraction: 1}\n"
SO101_TOPICS = (
    "/front/image_raw/compressed",
    "/wrist/image_raw/compressed",
    "/follower/joint_states",
    "/leader/joint_states",
    "/clapboard/marks",
)
# The gripper is in the middle of its range.
LEADER_TICKS = [2100, 1900, 2050, 2000, 1950, 2003]
RAW_CAMERA_AND_JOY_RIG = """
features: {observation.images.top: {topic: /top/image_raw}}
devices:
  top: {type: camera, path: video.avi, topic: /top/image_raw, format: uncompressed}
  pad: {type: pedal, kind: joy, buttons: {1: start}}
"""
LENS_CALIBRATION = """
camera_info:
  observation.images.top:
    image_width: 64
    image_height: 48
    camera_matrix: {rows: 3, cols: 3, data: [50, 0, 32, 0, 51, 24, 0, 0, 1]}
    distortion_coefficients: {rows: 1, cols: 5, data: [0.1, 0, 0, 0, 0]}
"""


def wait_for_recorder(ros):
    """Wait until the recorder subscribes to SO101_TOPICS and receives every stream."""

    def is_subscribed(topic):
        return any("recorder" in endpoint.node_name for endpoint in ros.node.get_subscriptions_info_by_topic(topic))

    ros.spin_until(lambda: all(map(is_subscribed, SO101_TOPICS)), "the recorder")
    statuses = ros.collect_messages(String, "clapboard/recorder")
    ros.spin_until(lambda: statuses and not json.loads(statuses[-1].data)["silent"], "every stream")


def reconnect_devices(so101, diagnostics):
    """Unplug the wrist camera, both arms and the pedal, wait for their errors, and plug them in again."""
    video_path, devices = so101.videos["wrist"], (so101.leader, so101.follower, so101.pedal)
    moved_video_path = video_path.rename(video_path.with_name("unplugged"))
    for device in devices:
        device.unplug()
    for device_name in ("wrist", "leader", "follower", "pedal"):
        diagnostics.wait_for_status(device_name, ERROR)
    moved_video_path.rename(video_path)
    for device in devices:
        device.plug()
    diagnostics.wait_for_disarmed_station("wrist", "leader", "pedal")


def record_so101_session(ros, so101, output_directory):
    """Arm the follower and record two takes, reconnecting the devices in the second. Returns the four press times."""
    diagnostics, marks = DiagnosticsMonitor(ros), ros.collect_messages(String, "clapboard/marks")

    def press_pedal():
        mark_count, press_ns = len(marks), so101.pedal.press(held_s=0.001)
        ros.spin_until(lambda: len(marks) > mark_count, "a mark")
        return press_ns

    record = ros.start_clapboard("record", "--rig", so101.rig_path, "--out", output_directory, "--task", "wave")
    diagnostics.wait_for_disarmed_station("front", "wrist", "leader", "pedal")
    assert so101.follower.torques == [0] * 6
    so101.leader.move_to(LEADER_TICKS)
    wait_for_recorder(ros)
    assert "follower: Armed." in run_arm_command(ros)
    diagnostics.wait_for_status("follower", OK, "Following")

    press_times_ns, states = [press_pedal()], ros.collect_messages(JointState, "follower/joint_states")
    ros.spin_until(lambda: len(states) > 100, "one second of the take")
    press_times_ns += [press_pedal(), press_pedal()]
    reconnect_devices(so101, diagnostics)
    press_times_ns.append(press_pedal())
    record.stop()
    return press_times_ns


def assert_dataset_has_leader_pose(dataset_directory):
    info = json.loads((dataset_directory / "meta/info.json").read_text())
    assert info["robot_type"] == "so_follower"
    values = open_dataset(dataset_directory).values(0)
    # The emulated leader's range is 1000 to 3000 + id.
    degrees = [(ticks - (4000 + servo_id) / 2) * 360 / 4095 for servo_id, ticks in enumerate(LEADER_TICKS[:5], 1)]
    for feature in ("action", "observation.state"):
        assert info["features"][feature]["names"] == [f"{joint}.pos" for joint in JOINTS]
        assert values[feature][-1].tolist() == pytest.approx([*degrees, 50], abs=0.06)


def test_so101_session_with_reconnected_devices_records_and_exports(ros, tmp_path):
    with EmulatedSo101(tmp_path, follower=LONG_TIMEOUT, leader=LONG_TIMEOUT) as so101:
        so101.rig_path.write_text(so101.rig_path.read_text() + LENIENT_GAPS)
        press_times_ns = record_so101_session(ros, so101, tmp_path / "out")
        assert so101.follower.torques == [1] * 6
        assert so101.leader.torques == [0] * 6

    [recording_directory] = (tmp_path / "out").iterdir()
    recording = open_recording(recording_directory)
    takes = replay_marks(parse_marks(recording.read_marks()).marks, recording.start_ns, recording.end_ns).takes
    assert [stamp_ns for take in takes for stamp_ns in (take.start_ns, take.end_ns)] == press_times_ns
    recorded_jpegs = {bytes(message.data) for _, message in recording.iter_messages("front/image_raw/compressed")}
    assert recorded_jpegs == set(so101.jpegs)

    run_clapboard("export", recording_directory, "--out", tmp_path / "dataset", "--workers", 1)
    assert_dataset_has_leader_pose(tmp_path / "dataset")


def test_follower_node_follows_only_one_publisher_in_its_namespace(ros, tmp_path):
    arguments = ("follower", "--namespace", "left", "--timeout", 60)
    with EmulatedSo101(tmp_path, follower=LONG_TIMEOUT) as so101:
        diagnostics = DiagnosticsMonitor(ros)
        node = ros.start_node("arm", "/left", rig=so101.rig_path, device="follower")
        assert diagnostics.wait_for_status("follower", WARN, "Disarmed").name == "/left/clapboard/follower"
        assert "No follower arm is running" in run_clapboard_process("arm", "--timeout", 0.2, status=2).stderr
        assert "no command has arrived" in run_clapboard_process("arm", *arguments, status=2).stderr

        leader = ros.create_publisher(JointState, "/left/leader/joint_states")
        ros.node.create_timer(0.02, lambda: leader.publish(JointState(name=JOINTS, position=[0.0] * 5 + [0.5])))
        run_arm_command(ros, *arguments)
        diagnostics.wait_for_status("follower", OK, "Following")
        range_centers = [1980 + servo_id / 2 for servo_id in range(1, 7)]
        assert so101.follower.positions == pytest.approx(range_centers, abs=0.5)

        ros.create_publisher(JointState, "/left/leader/joint_states")
        diagnostics.wait_for_status("follower", ERROR, "2 nodes publish commands")
        assert "Disarmed" in run_arm_command(ros, *arguments, "--off")
        node.stop()
        assert so101.follower.torques == [1] * 6


def test_pedal_node_tracks_external_marks_and_publishes_handover(ros, tmp_path):
    with EmulatedSo101(tmp_path, pedal={"buttons": {"a": "start_stop", "b": "fail", "c": "handover"}}) as so101:
        marks = ros.collect_messages(String, "clapboard/marks")
        handovers = ros.collect_messages(Empty, "clapboard/handover")
        diagnostics = DiagnosticsMonitor(ros)
        node = ros.start_node("pedal", rig=so101.rig_path, device="pedal")
        mark_publisher = ros.create_publisher(String, "clapboard/marks", subscriber_count=2)
        # Two reports, so that the node has had time to discover this test's publisher and subscriptions.
        for _ in range(2):
            diagnostics.wait_for_status("pedal", OK, "Ready")
        for text in ("not a mark", '{"event": "start"}'):
            mark_publisher.publish(String(data=text))
        assert mark_publisher.wait_for_all_acked()

        press_times_ns = [so101.pedal.press(key) for key in (KEY_A, KEY_B, KEY_A, KEY_B, KEY_C)]
        ros.spin_until(lambda: handovers and len(marks) == 5, "the marks")
        assert [json.loads(mark.data) for mark in marks[2:]] == [
            {"event": "stop", "success": True, "stamp_ns": press_times_ns[0]},
            {"event": "start", "stamp_ns": press_times_ns[2]},
            {"event": "stop", "success": False, "stamp_ns": press_times_ns[3]},
        ]
        assert "Ignored 'fail': no take is open" in node.stop()


def test_pedal_node_with_joy_press_publishes_mark(ros, tmp_path):
    (tmp_path / "rig.yaml").write_text(RAW_CAMERA_AND_JOY_RIG)
    marks, diagnostics = ros.collect_messages(String, "clapboard/marks"), DiagnosticsMonitor(ros)
    start_ns, node = time.time_ns(), ros.start_node("pedal", rig=tmp_path / "rig.yaml", device="pad")
    joy_publisher, buttons = ros.create_publisher(Joy, "joy"), [0, 0]
    ros.node.create_timer(0.05, lambda: joy_publisher.publish(Joy(buttons=buttons)))
    diagnostics.wait_for_status("pad", OK, "Ready")
    buttons[1] = 1
    mark = json.loads(ros.spin_until(lambda: marks, "a mark")[0].data)
    assert mark["event"] == "start"
    assert start_ns < mark["stamp_ns"] < time.time_ns()
    node.stop()


def test_camera_node_with_lens_calibration_publishes_image_and_info(ros, tmp_path):
    write_mjpeg(tmp_path / "video.avi", [build_test_jpeg(0)])
    (tmp_path / "rig.yaml").write_text(RAW_CAMERA_AND_JOY_RIG)
    (tmp_path / "rig.calibration.yaml").write_text(LENS_CALIBRATION)
    images, infos = ros.collect_messages(Image, "/top/image_raw"), ros.collect_messages(CameraInfo, "/top/camera_info")
    node = ros.start_node("camera", rig=tmp_path / "rig.yaml", device="top")
    ros.spin_until(lambda: images and infos, "an image and its info")
    image, info = images[0], infos[0]
    assert image.encoding == "bgr8"
    assert image.step == 64 * 3
    assert len(image.data) == 64 * 3 * 48
    assert info.header.frame_id == "top"
    assert info.width == 64
    assert info.k[4] == 51
    assert info.p[5] == 51
    assert info.d[0] == 0.1
    node.stop()
