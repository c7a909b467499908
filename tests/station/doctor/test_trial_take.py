"""The evaluation of the observed messages as one take."""

import pytest

from clapboard.messages.serializer import generate_schema_text, serialize_message
from clapboard.messages.streams import ReceivedMessage
from clapboard.rig.loader import load_rig
from clapboard.station.doctor.topics import check_topics
from clapboard.station.doctor.trial_take import check_trial_take
from clapboard.station.graph_snapshot import GraphSnapshot, TrialRecording, TrialTopic

START_NS, PERIOD_NS, MESSAGE_COUNT = 1_800_000_000 * 10**9, 20_000_000, 100
URDF = """<robot name="arm"><link name="base"/><link name="tool"/><joint name="pan" type="continuous">
<parent link="base"/><child link="tool"/><axis xyz="0 0 1"/></joint></robot>"""


def build_topic(type_name, build_fields, ticks=range(MESSAGE_COUNT)):
    times_ns = [START_NS + tick * PERIOD_NS for tick in ticks]
    messages = [
        ReceivedMessage(serialize_message(type_name, build_fields(time_ns)), time_ns, time_ns, 0)
        for time_ns in times_ns
    ]
    return TrialTopic(type_name, generate_schema_text(type_name), messages)


def build_transforms(time_ns):
    header = {"stamp": time_ns, "frame_id": "base"}
    return {"transforms": [{"header": header, "child_frame_id": "tool", "transform": {"rotation": {"w": 1.0}}}]}


def build_joint_state(time_ns):
    return {"header": {"stamp": time_ns}, "name": ["pan"], "position": [0.0]}


def load_state_rig(directory, source_text):
    path = directory / "rig.yaml"
    path.write_text(
        f"fps: 30\nfeatures:\n  observation.state: {source_text}\n  action: {{topic: /idle, joints: [pan]}}\n"
    )
    return load_rig(path).rig


@pytest.mark.parametrize(
    ("source_text", "severity", "expected_text"),
    [
        ("{tf: {parent: base, child: tool}}", "ok", "without action"),
        ("{tf: {parent: base, child: tol}}", "error", "tol"),
        ("{tf: {parent: base, child: tool}, urdf: /robot_description}", "ok", "accept"),
        ("{tf: {parent: base, child: hand}, urdf: /robot_description}", "error", "hand"),
        ("{topic: /pausing, joints: [pan]}", "error", "/pausing"),
    ],
)
def test_trial_take_is_evaluated_as_export_would(tmp_path, source_text, severity, expected_text):
    topics = {
        "/tf": build_topic("tf2_msgs/msg/TFMessage", build_transforms),
        "/joint_states": build_topic("sensor_msgs/msg/JointState", build_joint_state),
        "/pausing": build_topic("sensor_msgs/msg/JointState", build_joint_state, [*range(30), *range(70, 100)]),
        "/robot_description": build_topic("std_msgs/msg/String", lambda _: {"data": URDF}, [0]),
    }
    snapshot = GraphSnapshot(trial_recording=TrialRecording(START_NS, START_NS + MESSAGE_COUNT * PERIOD_NS, topics))
    [finding] = check_trial_take(load_state_rig(tmp_path, source_text), snapshot)
    assert finding.severity == severity
    assert expected_text in finding.message


def test_check_topics_without_urdf_or_message_type_reports_errors(tmp_path):
    rig = load_state_rig(tmp_path, "{tf: {parent: base, child: tool}, urdf: /robot_description}")
    findings = check_topics(rig, GraphSnapshot(subscription_errors={"/tactile": "Its type is not installed."}))
    assert {finding.subject for finding in findings if finding.severity == "error"} >= {
        "/robot_description",
        "/tactile",
    }
