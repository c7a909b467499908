"""The recorder node, `clapboard record` and `clapboard mark`, as processes over real DDS."""

import json
import os
import pty
import resource
import signal
import struct
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest
from rosbags.typesys import Stores, get_typestore

pytest.importorskip("rclpy")

from action_msgs.msg import GoalStatus, GoalStatusArray
from rclpy.qos import DurabilityPolicy, QoSProfile
from sensor_msgs.msg import CameraInfo, JointState
from std_msgs.msg import Bool, String
from type_description_interfaces.msg import Field, FieldType, IndividualTypeDescription, TypeDescription
from type_description_interfaces.srv import GetTypeDescription

from clapboard.messages.protocol.marks import parse_marks
from clapboard.messages.protocol.recorder_status import RecorderFault, parse_recorder_status
from clapboard.messages.protocol.topics import RECORDER_STATUS_TOPIC
from clapboard.messages.serializer import serialize_message
from clapboard.nodes.support.middleware.type_support import build_opaque_message_class
from clapboard.nodes.support.runtime import open_node
from clapboard.recording.reader import open_recording
from tests.support.command import run_clapboard, run_clapboard_process
from tests.support.recorder_load.harness import (
    count_missing_messages,
    count_stop_marks,
    start_load,
    start_program,
    stop_load,
    write_load_rig,
)
from tests.support.recorder_load.programs import MARKS_TOPIC
from tests.support.ros import Process, kill_process, wait_until

pytestmark = pytest.mark.ros
TF_TYPE, FEEDBACK_TYPE = "tf2_msgs/msg/TFMessage", "acme_msgs/action/Grip_FeedbackMessage"
# YAML syntax, quotes, a backslash, an emoji, shell syntax and a terminal escape sequence.
SPECIAL_CHARACTER_TASK = 'no: "pick" \\ the 🧊 $(cube)\x1b[2J'


class StatusMonitor:
    """Collects the statuses of the recorder in `namespace`."""

    def __init__(self, ros, namespace=""):
        self._ros, self._messages = ros, ros.collect_messages(String, f"{namespace}/{RECORDER_STATUS_TOPIC}")

    def wait_for_status(self, condition=lambda status: True):
        """Return the next status that satisfies `condition`, discarding those before it."""

        def find_status():
            while self._messages:
                if condition(status := parse_recorder_status(self._messages.pop(0).data)):
                    return status
            return None

        return self._ros.spin_until(find_status, "a status of the recorder")

    def wait_for_fault(self, fault):
        return self.wait_for_status(lambda status: fault in status.faults)


class SimSession(NamedTuple):
    process: Process
    monitor: StatusMonitor
    recording_directory: Path


def start_reliable_load(ros, **parameters):
    # Reliable, so that an overloaded test machine delays messages but loses none.
    return start_load(ros, reliable=True, **parameters)


def start_sim_session(ros, output_directory, **process_options):
    """Start `clapboard record --rig sim`, and wait until all streams are being written."""
    monitor = StatusMonitor(ros, "/sim")
    process = ros.start_clapboard("record", "--rig", "sim", "--out", output_directory, **process_options)
    status = monitor.wait_for_status(
        lambda status: not status.timed_out_topics and status.written_counts.get("/sim/joint_states")
    )
    return SimSession(process, monitor, Path(status.directory))


def build_timeout_fault(topic):
    return RecorderFault(code="timed_out", topic=topic, message=f"{topic} has stopped sending.")


def has_exited(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def find_node_process(parent, module):
    return next(process for process in parent.list_process_tree() if f"clapboard.nodes.{module}" in process.cmdline())


def stall_disk_temporarily(monitor, stall_file):
    """Stall the recorder's writes for five statuses, and wait until it has recovered and written 12 MB."""
    stall_file.touch()
    stalled = monitor.wait_for_status(lambda status: any(fault.code == "disk_stalled" for fault in status.faults))
    assert "The disk has stalled" in str(stalled.fault_messages)
    for _ in range(4):
        assert monitor.wait_for_status().written_counts == stalled.written_counts
    stall_file.unlink()
    monitor.wait_for_status(
        lambda status: status.written_bytes > max(stalled.written_bytes, 12e6) and not status.faults
    )


def test_recorder_under_full_load_and_disk_stall_loses_nothing(ros, tmp_path):
    stall_file, directory, monitor = tmp_path / "stall", tmp_path / "recording", StatusMonitor(ros)
    rig_path = write_load_rig(tmp_path, "recorder: {split_gb: 0.004}\n")
    publish_latched(ros.node, CameraInfo, "/cam/a/camera_info", CameraInfo(width=640))
    recorder = start_program(ros, "record_with_disk_stalls", rig=rig_path, folder=directory, stall_file=stall_file)
    # Before the load starts, so that the latched message is in the first file.
    monitor.wait_for_status(lambda status: status.written_counts.get("/cam/a/camera_info"))
    publisher = start_reliable_load(ros)
    monitor.wait_for_status(lambda status: status.written_counts.get("/cam/a") and not status.timed_out_topics)

    stall_disk_temporarily(monitor, stall_file)
    sent_counts = stop_load(publisher).sent_counts
    monitor.wait_for_fault(build_timeout_fault("/cam/a"))
    assert "Saved" in recorder.stop(signal.SIGTERM)

    assert set(count_missing_messages(directory, sent_counts).values()) == {0}
    recording = open_recording(directory)
    assert recording.rig_text == rig_path.read_text()
    assert not recording.warnings
    assert len(recording.clock_pairs) > 2
    times = recording.topics["/joint_states"].times
    assert (times.receive_ns >= times.stamp_ns).all()
    # Receive times are the middleware's, and not one per poll.
    assert len(set(times.receive_ns)) > len(times) / 2
    assert len(recording.files) > 1
    for path in recording.files:
        assert next(open_recording(path).iter_messages("/cam/a/camera_info"))[1].width == 640


def publish_latched(node, message_class, topic, message):
    qos = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
    node.create_publisher(message_class, topic, qos).publish(message)


def describe_feedback_type(request, response):
    """Serve the description of acme_msgs/action/Grip's feedback, and of no other type."""

    def describe(type_name, **field_types):
        fields = [Field(name=name, type=field_type) for name, field_type in field_types.items()]
        return IndividualTypeDescription(type_name=type_name, fields=fields)

    def nest(type_name):
        return FieldType(type_id=FieldType.FIELD_TYPE_NESTED_TYPE, nested_type_name=type_name)

    goal_id_type, feedback_type = "unique_identifier_msgs/msg/UUID", "acme_msgs/action/Grip_Feedback"
    response.successful = request.type_name == FEEDBACK_TYPE
    response.type_description = TypeDescription(
        type_description=describe(FEEDBACK_TYPE, goal_id=nest(goal_id_type), feedback=nest(feedback_type)),
        referenced_type_descriptions=[
            describe(feedback_type, position=FieldType(type_id=FieldType.FIELD_TYPE_DOUBLE)),
            describe(goal_id_type, uuid=FieldType(type_id=FieldType.FIELD_TYPE_UINT8_ARRAY, capacity=16)),
        ],
    )
    return response


def test_recorder_without_message_packages_records_transforms_and_actions(ros, tmp_path):
    directory, monitor = tmp_path / "recording", StatusMonitor(ros)
    rig_path = write_load_rig(tmp_path, "record: [/grip/_action/*, /late]\n")
    recorder = ros.start_node("recorder", rig=rig_path, folder=directory)
    transform_hash = bytes.fromhex(get_typestore(Stores.ROS2_JAZZY).hash_rihs01(TF_TYPE).removeprefix("RIHS01_"))
    transforms = serialize_message(TF_TYPE, {"transforms": [{"child_frame_id": "tool"}]})
    feedback = b"\0\1\0\0" + bytes(16) + struct.pack("<d", 0.25)
    messages = {
        "/tf": (build_opaque_message_class(TF_TYPE, transform_hash), transforms),
        "/robot_description": (String, String(data="<robot/>")),
        "/grip/_action/feedback": (build_opaque_message_class(FEEDBACK_TYPE, b"1" * 32), feedback),
        "/grip/_action/status": (GoalStatusArray, GoalStatusArray(status_list=[GoalStatus(status=2)])),
    }
    ros.node.create_service(GetTypeDescription, "/robot/get_type_description", describe_feedback_type)
    with open_node("robot", arguments=["--ros-args", "-p", "start_type_description_service:=false"]) as robot:
        for topic, (message_class, message) in messages.items():
            publish_latched(robot, message_class, topic, message)
        monitor.wait_for_status(lambda status: all(map(status.written_counts.get, messages)))
        # After a mark, a topic that cannot be recorded no longer stops the recorder.
        ros.create_publisher(String, MARKS_TOPIC).publish(String(data='{"event": "start"}'))
        monitor.wait_for_status(lambda status: status.written_counts[MARKS_TOPIC])
        robot.create_publisher(build_opaque_message_class("acme_msgs/msg/Secret", b"2" * 32), "/late", 1)
        second_recorder = ros.start_node("recorder", "second", rig=rig_path, folder=tmp_path / "second")
        monitor.wait_for_status(lambda status: "not_recordable" in [fault.code for fault in status.faults])
        ros.spin_until(second_recorder.poll)
    assert "cannot start. /late: The message type acme_msgs/msg/Secret" in second_recorder.finish(2)
    recorder.stop()

    recording = open_recording(directory)
    recorded = {topic: next(recording.iter_messages(topic))[1] for topic in messages}
    assert recorded["/tf"].transforms[0].child_frame_id == "tool"
    assert recorded["/robot_description"].data == "<robot/>"
    assert recorded["/grip/_action/feedback"].feedback.position == 0.25
    assert recorded["/grip/_action/status"].status_list[0].status == 2
    [warning] = recording.warnings
    assert "/late" in warning
    assert recording.session_records["clapboard_middleware"]["name"] == os.environ["RMW_IMPLEMENTATION"]


def test_recorder_after_sigkill_has_reported_messages_and_exports(ros, tmp_path):
    directory, monitor = tmp_path / "recording", StatusMonitor(ros)
    recorder = ros.start_node("recorder", rig=write_load_rig(tmp_path), folder=directory)
    publisher = start_reliable_load(ros, marks=True, joint_hz=100)
    status = monitor.wait_for_status(lambda status: status.written_counts.get(MARKS_TOPIC, 0) >= 4)
    kill_process(recorder.pid)
    publisher.stop()
    assert max(count_missing_messages(directory, status.written_counts).values()) <= 0
    take_count = count_stop_marks(directory)
    assert take_count >= 2
    run_clapboard("export", directory, "--out", tmp_path / "dataset", "--workers", 1)
    assert json.loads((tmp_path / "dataset/meta/info.json").read_text())["total_episodes"] == take_count


def test_record_after_failed_write_stops_with_readable_recording(ros, tmp_path):
    monitor = StatusMonitor(ros)
    record = ros.start_clapboard("record", "--rig", write_load_rig(tmp_path), "--out", tmp_path / "out")
    start_reliable_load(ros, joint_hz=100)
    status = monitor.wait_for_status(lambda status: status.written_counts.get("/cam/a"))
    processes = record.list_process_tree()
    # The kernel now truncates one write and rejects the next, as on a full disk.
    find_node_process(record, "recorder").rlimit(resource.RLIMIT_FSIZE, (status.written_bytes + 3_000_000,) * 2)
    output = record.finish(2)
    assert "RECORDING HAS STOPPED" in output
    assert "File too large" in output
    assert "Saved" not in output
    assert max(count_missing_messages(Path(status.directory), status.written_counts).values()) <= 0
    assert all(map(has_exited, processes))


def assert_start_is_rejected(ros, monitor):
    """Check `clapboard mark start` against a recorder in /left whose topics have no publisher."""
    mark_in_root_namespace = ros.start_clapboard("mark", "start")
    assert "Nothing arrives on /cam/a" in run_clapboard_process("mark", "start", "--namespace", "left", status=2).stderr
    assert "Add --namespace /left" in mark_in_root_namespace.finish(2)
    message = "Nothing publishes /cam/a. Start its driver, or correct the rig."
    monitor.wait_for_fault(RecorderFault(code="no_publisher", topic="/cam/a", message=message))


def test_record_in_namespace_stores_marks_from_every_source(ros, tmp_path):
    options = ["--task", SPECIAL_CHARACTER_TASK, "--operator", "007", "--robot-id", "null", "--namespace", "left"]
    record = ros.start_clapboard("record", "--rig", write_load_rig(tmp_path), "--out", tmp_path / "out", *options)
    monitor = StatusMonitor(ros, "/left")
    directory = monitor.wait_for_status().directory
    assert_start_is_rejected(ros, monitor)

    for arguments in (["start", "wave", "--force"], ["fail"]):
        run_clapboard_process("mark", *arguments, "--namespace", "/left/", "--timeout", 60)
    publisher = ros.node.create_publisher(String, "/left/clapboard/marks", 10)
    ros.spin_until(lambda: publisher.get_subscription_count() == ros.node.count_subscribers(publisher.topic) > 0)
    publisher.publish(String(data='{"event": "discard"}'))
    monitor.wait_for_status(lambda status: status.written_counts[MARKS_TOPIC] == 5)

    output = record.stop()
    assert output.splitlines()[-1] == directory
    assert "\x1b[2J" not in output
    marks = parse_marks(open_recording(directory).read_marks()).marks
    assert [(mark.event, mark.task, mark.success, mark.meta) for mark in marks] == [
        ("task", SPECIAL_CHARACTER_TASK, True, {}),
        ("meta", None, True, {"operator": "007", "robot_id": "null"}),
        ("start", "wave", True, {}),
        ("stop", None, False, {}),
        ("discard", None, True, {}),
    ]


def test_mark_with_console_but_no_recorder_fails(ros):
    with open_node("clapboard_console") as console:
        console.create_subscription(String, MARKS_TOPIC, lambda _: None, 10)
        result = run_clapboard_process("mark", "stop", "--timeout", 0.5, status=2)
    assert "No recorder subscribes to /clapboard/marks" in result.stderr


def test_recorder_without_rig_parameter_names_it(ros):
    assert "Add: --ros-args -p rig:=" in ros.start_node("recorder").finish(2)


def test_recorder_outlives_killed_device_and_closes_when_orphaned(ros, tmp_path):
    record, monitor, directory = start_sim_session(ros, tmp_path)
    processes = record.list_process_tree()
    kill_process(find_node_process(record, "sim").pid)
    record.wait_for_output("Recording continues without it")
    assert monitor.wait_for_fault(build_timeout_fault("/sim/joint_states")).is_recording

    record.kill()
    wait_until(lambda: all(map(has_exited, processes)), "the orphans to exit")
    assert (directory / "metadata.yaml").exists()
    assert not open_recording(directory).warnings


def test_recorder_during_slow_shutdown_reports_no_timeout_fault(ros, tmp_path):
    record, monitor, _ = start_sim_session(ros, tmp_path)
    synchronizer, sim = find_node_process(record, "synchronizer"), find_node_process(record, "sim")
    synchronizer.suspend()
    record.send_signal(signal.SIGINT)
    wait_until(lambda: has_exited(sim), "the simulator to exit")
    sim_exit_ns = time.time_ns()
    status = monitor.wait_for_status(
        lambda status: (status.timed_out_topics and status.flushed_ns > sim_exit_ns) or not status.is_recording
    )
    with suppress(psutil.NoSuchProcess):
        synchronizer.resume()
    assert "timed_out" not in [fault.code for fault in status.faults]
    record.finish()


def test_recorder_after_simulator_finishes_reports_no_timeout_fault(ros, tmp_path):
    monitor, topic = StatusMonitor(ros, "/sim"), "/sim/joint_states"
    recorder = ros.start_node("recorder", "/sim", rig="sim", folder=tmp_path / "recording")
    monitor.wait_for_status()
    finished_publisher = ros.create_publisher(Bool, "/sim/finished")
    finished_publisher.publish(Bool(data=True))
    assert finished_publisher.wait_for_all_acked()
    ros.create_publisher(JointState, topic).publish(JointState())
    monitor.wait_for_status(lambda status: status.written_counts.get(topic) and topic in status.timed_out_topics)
    assert "stopped sending" not in recorder.stop()


def test_record_after_recorder_is_killed_stops_with_error(ros, tmp_path):
    record = start_sim_session(ros, tmp_path).process
    processes = record.list_process_tree()
    kill_process(find_node_process(record, "recorder").pid)
    assert "RECORDING HAS STOPPED" in record.finish(2)
    assert all(map(has_exited, processes))


def test_record_after_terminal_hangup_closes_recording(ros, tmp_path):
    master, slave = pty.openpty()
    os.set_blocking(master, False)

    def acquire_controlling_terminal():
        os.close(os.open(os.ttyname(0), os.O_RDWR))
        signal.signal(signal.SIGHUP, signal.SIG_DFL)

    streams = dict.fromkeys(("stdin", "stdout", "stderr"), slave)
    record, _, directory = start_sim_session(ros, tmp_path, preexec_fn=acquire_controlling_terminal, **streams)
    processes = record.list_process_tree()
    os.close(slave)
    os.close(master)
    record.wait(90)
    assert all(map(has_exited, processes))
    assert (directory / "metadata.yaml").exists()


def test_exporter_node_ignores_ros_arguments(ros):
    exporter = ros.start(sys.executable, "-m", "clapboard.nodes.exporter", "--ros-args", "-r", "a:=b", "--", "--help")
    assert "--out" in exporter.finish()
