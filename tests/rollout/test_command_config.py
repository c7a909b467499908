"""Encoding of actions as command messages, and rejection of rigs that cannot be controlled safely."""

import re

import numpy as np
import pytest

from clapboard.errors import ClapboardError
from clapboard.messages.live_decoder import LiveDecoder
from clapboard.messages.streams import MessageTimes
from clapboard.rig.loader import load_rig, parse_rig
from clapboard.rollout.command_config import build_command_config

STAMP_NS = 1_750_000_000_123_456_789
POSITION_LIMIT = "{min: -9, max: 9, max_speed: 1}"
VELOCITY_LIMIT = "{min: -9, max: 9, max_acceleration: 1}"
POSITION_LIMITS = f"limits: {{a: {POSITION_LIMIT}, b: {POSITION_LIMIT}}}"
VELOCITY_LIMITS = f"limits: {{a: {VELOCITY_LIMIT}, b: {VELOCITY_LIMIT}}}"
LIMITS_WITH_STATE = (
    "limits: {a: {min: -9, max: 9, max_speed: 1, state: a}, b: {min: -9, max: 9, max_speed: 1, state: b}}"
)
STATE_SOURCE = "{topic: /state, joints: [a, b]}"
JOINT_ACTION = "{topic: /cmd, joints: [a, b]}"
CUSTOM_SCHEMAS = {"my_msgs/msg/Drive": "uint8 mode\nfloat32[2] wheels\n"}


def build_config(action, policy, state=STATE_SOURCE):
    """Return the command config of a rig with these YAML snippets."""
    text = f"features:\n  observation.state: {state}\n  action: {action}\npolicy: {{{policy}}}\n"
    return build_command_config(parse_rig(text, "rig.yaml"), lambda type_name: CUSTOM_SCHEMAS.get(type_name, ""))


def format_policy(type_name, limits=POSITION_LIMITS):
    return f"{limits}, messages: {{/cmd: {{type: {type_name}, frame_id: base}}}}"


def encode_and_decode(config, command):
    """Return the decoded message of each topic for `command`, and the columns that export would read from them."""
    messages, columns = [], {}
    times = MessageTimes(*np.zeros((3, 1), np.int64))
    for encoder, payload in zip(config.encoders, config.encode_messages(command, STAMP_NS), strict=True):
        decoder = LiveDecoder(encoder.type_name, CUSTOM_SCHEMAS.get(encoder.type_name, ""))
        messages.append(decoder.decode_message(payload))
        for source in (source for source in config.sources if source.topic == encoder.topic):
            data = decoder.read_numeric_source(source, [payload], times, is_complete=True)
            columns |= dict(zip(data.names, data.streams[0].values[0], strict=True))
    return messages, columns


def test_so101_action_is_one_message_in_radians_and_a_fraction():
    (message,), _ = encode_and_decode(build_command_config(load_rig("so101").rig), [180, 90, 0, -90, 45, 25])
    assert message.name == ["shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper"]
    assert message.position == pytest.approx([np.pi, np.pi / 2, 0, -np.pi / 2, np.pi / 4, 0.25])
    assert message.header.stamp.sec * 10**9 + message.header.stamp.nanosec == STAMP_NS


@pytest.mark.parametrize(
    ("action", "policy", "is_expected_message"),
    [
        (
            "{topic: /cmd, joints: [a, b]}",
            POSITION_LIMITS,
            lambda message: [*message.position] == [2, 3] and not len(message.velocity),
        ),
        (
            "{topic: /cmd, joints: [a, b], field: velocity}",
            VELOCITY_LIMITS,
            lambda message: [*message.velocity] == [2, 3],
        ),
        ("{topic: /cmd, fields: [data], names: [a, b]}", POSITION_LIMITS, lambda message: [*message.data] == [2, 3]),
        (
            "{topic: /cmd, fields: ['data[1]', 'data[0]'], names: [a, b]}",
            POSITION_LIMITS,
            lambda message: [*message.data] == [3, 2],
        ),
        (
            "{topic: /cmd, fields: ['data[1:3]'], names: [a, b]}",
            VELOCITY_LIMITS,
            lambda message: [*message.data] == [0, 2, 3],
        ),
        (
            "{topic: /cmd, fields: [data], names: [a, b], scale: [2, -1], offset: 1}",
            LIMITS_WITH_STATE,
            lambda message: [*message.data] == [0.5, -2],
        ),
        (
            "[{topic: /cmd, fields: [data], names: [a]}, {topic: /other, joints: [b]}]",
            format_policy("std_msgs/Int32"),
            lambda message: message.data == 2,
        ),
        (
            "{topic: /cmd, joints: [a, b]}",
            format_policy("trajectory_msgs/JointTrajectory"),
            lambda message: (
                (message.joint_names, [*message.points[0].positions], message.header.stamp.sec)
                == (["a", "b"], [2, 3], 0)
            ),
        ),
        (
            "{topic: /cmd, fields: [twist.linear.x, twist.angular.z], names: [a, b]}",
            format_policy("geometry_msgs/msg/TwistStamped", VELOCITY_LIMITS),
            lambda message: (
                (message.header.frame_id, message.twist.linear.x, message.twist.linear.y, message.twist.angular.z)
                == ("base", 2, 0, 3)
            ),
        ),
        (
            "{topic: /cmd, fields: [wheels], names: [a, b]}",
            format_policy("my_msgs/msg/Drive", VELOCITY_LIMITS),
            lambda message: [*message.wheels] == [2, 3],
        ),
        (
            "{from: next_state}",
            POSITION_LIMITS + ", commands: [{topic: /cmd, fields: [data], names: [a, b]}]",
            lambda message: [*message.data] == [2, 3],
        ),
    ],
)
def test_encoded_command_round_trips_through_the_rigs_sources(action, policy, is_expected_message):
    messages, columns = encode_and_decode(build_config(action, policy), [2, 3])
    assert is_expected_message(messages[0])
    assert columns == {"a": 2, "b": 3}


def test_velocity_rest_value_encodes_as_zero():
    config = build_config("{topic: /cmd, joints: [a, b], field: velocity, offset: [1, 0]}", VELOCITY_LIMITS)
    (message,), _ = encode_and_decode(config, [axis.rest_value for axis in config.axes])
    assert [*message.velocity] == [0, 0]


@pytest.mark.parametrize(
    ("action", "policy", "expected_error"),
    [
        (JOINT_ACTION, f"limits: {{a: {POSITION_LIMIT}}}", "limits lacks b"),
        (JOINT_ACTION, f"limits: {{a: {POSITION_LIMIT}, b: {POSITION_LIMIT}, bb: {POSITION_LIMIT}}}", "no column 'bb'"),
        (JOINT_ACTION, "limits: {a: {min: 1, max: 0, max_speed: 1}}", "Make 'min' the smaller"),
        (JOINT_ACTION, "limits: {a: {min: 0, max: 1}}", "either 'max_speed'"),
        (JOINT_ACTION, "limits: {a: {min: 0, max: .inf, max_speed: 1}}", "finite"),
        (JOINT_ACTION, VELOCITY_LIMITS.replace("-9", "1"), "could never stop"),
        (JOINT_ACTION, POSITION_LIMITS + ", messages: {/cnd: {frame_id: x}}", "Did you mean '/cmd'"),
        (JOINT_ACTION, format_policy("std_msgs/Float64"), "do not name their joints"),
        ("{topic: /cmd, joints: [a, b], field: velocity}", POSITION_LIMITS, "is a velocity"),
        ("{topic: /cmd, joints: [a, b], field: effort}", VELOCITY_LIMITS, "is a force"),
        ("{topic: /cmd, joints: [a, b], convert: rad_to_deg}", POSITION_LIMITS, "converted differently"),
        ("{topic: /cmd, joints: [a, b], scale: 0}", LIMITS_WITH_STATE, "cannot be inverted"),
        ("{topic: /cmd, joints: [a, c]}", POSITION_LIMITS.replace("b:", "c:"), "has no column 'c'"),
        ("{topic: /cmd, fields: ['data[1:3]'], names: [a, b]}", POSITION_LIMITS, "omits data[0]"),
        ("{topic: /cmd, fields: [linear.x, angular.z], names: [a, b]}", VELOCITY_LIMITS, "cannot be inferred"),
        (
            "{topic: /cmd, fields: [linear.x, linear.y], names: [a, b]}",
            format_policy("geometry_msgs/Twist"),
            "is a velocity",
        ),
        ("{topic: /cmd, fields: [lineal.x]}", format_policy("geometry_msgs/Twist"), "Did you mean 'linear'"),
        ("{topic: /cmd}", format_policy("geometry_msgs/Pose"), "quaternion"),
        ("{topic: /cmd}", format_policy("sensor_msgs/JointState"), "does not list its values"),
        ("{from: next_state}", POSITION_LIMITS, "policy.commands"),
    ],
)
def test_unsafe_rig_is_rejected(action, policy, expected_error):
    with pytest.raises(ClapboardError, match=re.escape(expected_error)):
        build_config(action, policy)


@pytest.mark.parametrize(
    "state", ["{topic: /state, joints: [a, b], field: velocity}", "{topic: /state, field: effort}"]
)
def test_ramp_start_must_be_a_position(state):
    with pytest.raises(ClapboardError, match="add the joint's position"):
        build_config(JOINT_ACTION, POSITION_LIMITS, state)
    assert build_config(
        JOINT_ACTION,
        POSITION_LIMITS,
        f"[{STATE_SOURCE}, {{topic: /state, joints: [a], field: velocity, names: [a.vel]}}]",
    )


def test_rig_without_limits_is_rejected():
    with pytest.raises(ClapboardError, match="has no limits"):
        build_command_config(load_rig("ros2_control").rig)


def test_command_config_with_pose_state_ramps_only_from_joints():
    pose_source = "{topic: /pose, rotation: rpy, names: [a, b, c, d, e, f]}"
    with pytest.raises(ClapboardError, match="A ramp starts from the position of 'a'"):
        build_config(JOINT_ACTION, POSITION_LIMITS, state=pose_source)
    config = build_config(JOINT_ACTION, POSITION_LIMITS, state=f"[{{tf: {{parent: p, child: c}}}}, {STATE_SOURCE}]")
    assert [axis.name for axis in config.axes] == ["a", "b"]
