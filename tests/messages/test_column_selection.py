import math

import pytest

from clapboard.errors import ClapboardError

JOINT_STATE, MULTI_ARRAY = "sensor_msgs/msg/JointState", "std_msgs/msg/Float64MultiArray"
JOY, POSE_TYPE = "sensor_msgs/msg/Joy", "geometry_msgs/msg/Pose"
XYZ = {"x": 1.0, "y": 2.0, "z": 3.0}
POSE = {"position": XYZ, "orientation": {"w": 1.0}}
POSE_NAMES = "position.x position.y position.z orientation.x orientation.y orientation.z orientation.w"
TWIST_NAMES = "linear.x linear.y linear.z angular.x angular.y angular.z"
ARM_STATE = {"name": ["elbow", "wrist"], "position": [1, 2]}


@pytest.mark.parametrize(
    ("type_name", "message", "source_keys", "expected_names", "expected_values"),
    [
        ("geometry_msgs/msg/PoseStamped", {"pose": POSE}, {}, POSE_NAMES, [1, 2, 3, 0, 0, 0, 1]),
        ("geometry_msgs/msg/Twist", {"angular": XYZ}, {}, TWIST_NAMES, [0, 0, 0, 1, 2, 3]),
        (
            "geometry_msgs/msg/WrenchStamped",
            {"wrench": {"force": XYZ}},
            {"fields": ("wrench.force.z",)},
            "wrench.force.z",
            [3],
        ),
        (
            "nav_msgs/msg/Odometry",
            {"pose": {"pose": POSE}},
            {},
            f"{POSE_NAMES} {TWIST_NAMES}",
            [1, 2, 3, 0, 0, 0, 1] + [0] * 6,
        ),
        (
            "sensor_msgs/msg/Imu",
            {"angular_velocity": XYZ},
            {"fields": ("angular_velocity",), "names": tuple("pqr")},
            "p q r",
            [1, 2, 3],
        ),
        (JOY, {"axes": [0.5], "buttons": [0, 1]}, {}, "axes[0] buttons[0] buttons[1]", [0.5, 0, 1]),
        (JOY, {"axes": [1, 2, 3]}, {"fields": ("axes.2", "axes[-3]")}, "axes.2 axes[-3]", [3, 1]),
        (
            "std_msgs/msg/Int16MultiArray",
            {"data": [-1, 2, 3]},
            {"fields": ("data[:2]",), "names": ("a", "b")},
            "a b",
            [-1, 2],
        ),
        ("std_msgs/msg/Bool", {"data": True}, {}, "arm_topic", [1]),
        (
            "std_msgs/msg/Float64",
            {"data": math.pi},
            {"convert": "rad_to_deg", "scale": 2, "offset": 1},
            "arm_topic",
            [361],
        ),
        (JOINT_STATE, {"position": [1, 2]}, {"fields": ("position",), "names": ("a", "b")}, "a b", [1, 2]),
        (JOINT_STATE, ARM_STATE, {"joints": ("wrist",), "names": ("hand",)}, "hand", [2]),
        (
            "control_msgs/msg/State",
            {"joint_names": ["a", "b"], "reference": {"positions": [1, 2]}},
            {"joints": ("b", "a"), "fields": ("reference.positions",)},
            "b a",
            [2, 1],
        ),
        (
            "control_msgs/msg/Dynamic",
            {"joint_names": ["a"], "interface_values": [{"interface_names": ["effort", "position"], "values": [1, 2]}]},
            {},
            "a",
            [2],
        ),
    ],
)
def test_source_of_common_type_gives_expected_columns(
    read_source, type_name, message, source_keys, expected_names, expected_values
):
    data = read_source(type_name, [message], **source_keys)
    assert " ".join(data.names) == expected_names
    assert data.streams[0].values.tolist() == [expected_values]
    assert data.quaternion_columns == (((3, 4, 5, 6),) if "orientation.w" in expected_names else ())


@pytest.mark.parametrize(
    ("type_name", "messages", "source_keys", "expected_error"),
    [
        (
            JOINT_STATE,
            [ARM_STATE, ARM_STATE | {"position": [1]}],
            {},
            r"/arm/topic .*message 1 at 0.500 s.*2 joint names but 1",
        ),
        (JOINT_STATE, [ARM_STATE], {"joints": ("elbo",)}, "no joint 'elbo'. Did you mean 'elbow'.*elbow, wrist"),
        (JOINT_STATE, [ARM_STATE], {"field": "effort"}, "No message of /arm/topic has the effort of elbow, wrist"),
        (JOINT_STATE, [ARM_STATE | {"position": [1, math.nan]}], {}, "'wrist' of /arm/topic is never a finite"),
        (JOINT_STATE, [ARM_STATE | {"name": ["a", "a"]}], {}, "lists the joint 'a' twice"),
        (JOINT_STATE, [ARM_STATE], {"names": ("one",)}, "2 joints, and the rig gives 1 names"),
        (JOINT_STATE, [{"position": [1, 2]}], {}, r"0 joint names.*fields: \[position\]"),
        (JOINT_STATE, [b"\0\1\0\0"], {}, "No message of /arm/topic can be read"),
        (MULTI_ARRAY, [{"data": [1, 2]}], {}, "2 values have no names"),
        (MULTI_ARRAY, [{"data": [1, 2]}], {"fields": ("data",)}, "2 values have no names"),
        (MULTI_ARRAY, [{"data": [1, 2]}], {"joints": ("a", "b")}, "Write 'names' instead"),
        (MULTI_ARRAY, [{"data": [1, 2]}, {"data": [1]}], {"names": ("a", "b")}, "1 values.*2 names"),
        (JOY, [{"axes": [1]}, {"axes": [1, 2]}], {}, "other values"),
        (JOY, [{"axes": [1]}], {"fields": ("axes[4]",)}, r"has numbers at axes\[4\]"),
        (POSE_TYPE, [POSE], {"fields": ("positon.x",)}, "Did you mean 'position'"),
        (POSE_TYPE, [POSE], {"fields": ("position.x.y",)}, "single value"),
        (POSE_TYPE, [POSE], {"fields": ("position[",)}, "not a field path"),
        ("std_msgs/msg/String", [{"data": "1"}], {"fields": ("data",)}, "text, not a number"),
    ],
)
def test_invalid_or_ambiguous_source_raises_with_cause(read_source, type_name, messages, source_keys, expected_error):
    with pytest.raises(ClapboardError, match=expected_error):
        read_source(type_name, messages, **source_keys)
