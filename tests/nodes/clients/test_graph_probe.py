"""`init` and `doctor` on a live ROS graph."""

import json
import threading

import pytest

from clapboard.rig.loader import load_rig
from tests.support.bags import JOINT_NAMES
from tests.support.emulators.cameras import build_test_jpeg

pytestmark = pytest.mark.ros

CAMERA_TOPIC, STATE_TOPIC, COMMAND_TOPIC = "/front/compressed", "/joint_states", "/teleop/command"
MAX_ATTEMPTS = 4


def start_publishing(ros):
    """Publish a best-effort camera and two joint topics while `ros` spins. Returns the topics that get messages."""
    from rclpy.qos import qos_profile_sensor_data
    from sensor_msgs.msg import CompressedImage, JointState

    image = CompressedImage(format="jpeg", data=build_test_jpeg(0))
    joint_state = JointState(name=JOINT_NAMES, position=[0.0, 1.0])
    publishers = {topic: ros.node.create_publisher(JointState, topic, 100) for topic in (STATE_TOPIC, COMMAND_TOPIC)}
    publishers[CAMERA_TOPIC] = ros.node.create_publisher(CompressedImage, CAMERA_TOPIC, qos_profile_sensor_data)
    active_topics = set(publishers)

    def publish_messages():
        for topic in active_topics:
            publishers[topic].publish(image if topic == CAMERA_TOPIC else joint_state)

    ros.node.create_timer(1 / 30, publish_messages)
    return active_topics


def run_until_output_contains(ros, expected_texts, *arguments):
    """Run the command, and retry if needed: it samples for a fixed time, which a loaded test machine can miss."""
    for _ in range(MAX_ATTEMPTS):
        process = ros.start_clapboard(*arguments, "--seconds", 1.5)
        ros.spin_until(lambda process=process: process.poll() is not None, arguments[0])
        if all(text in process.output for text in expected_texts):
            return process
    raise AssertionError(process.output)


def test_init_generates_rig_that_doctor_checks_on_live_graph(ros, tmp_path):
    from sensor_msgs.msg import CompressedImage

    from clapboard.nodes.clients.graph_probe import probe_rig_topics

    active_topics, rig_path = start_publishing(ros), tmp_path / "rig.yaml"
    output = run_until_output_contains(
        ros, [f"topic: {topic}" for topic in active_topics], "init", "--out", "-"
    ).finish()
    rig_path.write_text(output[output.index("# Generated") :])
    assert load_rig(rig_path).rig.feature_topics == (CAMERA_TOPIC, STATE_TOPIC, COMMAND_TOPIC)

    snapshots = []
    probe = threading.Thread(target=lambda: snapshots.append(probe_rig_topics(load_rig(rig_path).rig, "", 0.5)))
    probe.start()
    ros.spin_until(lambda: not probe.is_alive())
    assert snapshots[0].trial_recording.topics.keys() == active_topics
    assert snapshots[0].trial_recording.end_ns > snapshots[0].trial_recording.start_ns > 0

    active_topics.remove(STATE_TOPIC)
    # A reliable subscriber, which the best-effort camera cannot serve.
    ros.collect_messages(CompressedImage, CAMERA_TOPIC)
    arguments = ["doctor", "--rig", rig_path, "--out", tmp_path, "--json"]
    output = run_until_output_contains(ros, ["requests reliable"], *arguments).finish(1)
    report, _ = json.JSONDecoder().raw_decode(output[output.index("{") :])
    findings = {(finding["check"], finding["subject"], finding["severity"]) for finding in report["findings"]}
    assert findings >= {("silent", STATE_TOPIC, "error"), ("qos", CAMERA_TOPIC, "warning"), ("disk", "disk", "ok")}
