"""The state and action that are chosen for common robots."""

import numpy as np
import pytest

from clapboard.common.names import ACTION, STATE
from clapboard.rig.features import InitialCommand
from clapboard.rig.loader import parse_rig
from clapboard.station.rig_generator.generator import generate_rig
from clapboard.station.rig_generator.yaml_writer import format_choices_summary, format_rig_yaml
from tests.support.bags import BagBuilder, make_sample_times
from tests.support.station.graph import build_snapshot

TIMES_S = make_sample_times(3, 15)
ARM = ["pan", "lift", "elbow"]
MULTI_ARRAY_TYPE, POSE_TYPE = "std_msgs/msg/Float64MultiArray", "geometry_msgs/msg/PoseStamped"
DOWNWARD = {"x": 1.0, "w": 0.0}
DEFINITIONS = {
    "acme/msg/Motor": "uint8 mode\nfloat32 q",
    "acme/msg/LowState": "acme/Motor[6] motor_state",
    "acme/msg/LowCmd": "acme/Motor[6] motor_cmd",
    "acme/msg/GroupCommand": "string name\nfloat32[] cmd",
    "acme/msg/SingleCommand": "string name\nfloat32 cmd",
}


def compute_arm(time_s):
    return np.array([np.sin(2 * time_s), 1 + 0.5 * np.cos(3 * time_s), -1 + 0.3 * np.sin(5 * time_s)])


def compute_opening(time_s):
    return 0.008 if 1 <= time_s < 2 else 0.04


def build_robot_bag(topic="/joint_states", fingers=("finger",)):
    """Return a bag with the joints ARM and `fingers` on `topic`."""
    return BagBuilder(DEFINITIONS).add_joint_states(
        topic, TIMES_S, [*ARM, *fingers], lambda t: [*compute_arm(t), *[compute_opening(t)] * len(fingers)]
    )


def add_stream(bag, topic, type_name, compute_fields):
    for time_s in TIMES_S:
        bag.add_message(topic, type_name, time_s, compute_fields(time_s))
    return bag


def add_poses(bag, topic, frame="base_link"):
    def compute_fields(time_s):
        pose = {"position": dict(zip("xyz", compute_arm(time_s), strict=True)), "orientation": DOWNWARD}
        return {"header": {"frame_id": frame}, "pose": pose}

    return add_stream(bag, topic, POSE_TYPE, compute_fields)


def build_transform(parent, child, position):
    transform = {"translation": dict(zip("xyz", position, strict=True)), "rotation": {"w": 1.0}}
    return {"header": {"frame_id": parent}, "child_frame_id": child, "transform": transform}


def generate(bag, is_live=False):
    """Return the generated rig for `bag`, after asserting that its text is a valid rig."""
    rig = generate_rig(list(build_snapshot(bag).samples.values()), "test", is_live)
    parse_rig(format_rig_yaml(rig), "generated")
    return rig


def get_sources(rig, key):
    return [entry.settings for entry in rig.features[key]]


def test_each_joint_comes_from_the_topic_on_which_it_moves():
    bag = BagBuilder().add_joint_states(
        "/joint_states", make_sample_times(3, 30), [*ARM, "finger"], lambda _: [0.0] * 4
    )
    bag.add_joint_states("/arm/joint_states", TIMES_S, ARM, compute_arm)
    bag.add_joint_states("/gripper/joint_states", TIMES_S, ["finger"], lambda time_s: [compute_opening(time_s)])
    rig = generate(bag)
    assert [source["topic"] for source in get_sources(rig, STATE)] == ["/arm/joint_states", "/gripper/joint_states"]
    assert "they are constant on /joint_states" in format_choices_summary(rig)


def test_fastest_copy_is_the_state():
    rig = generate(
        build_robot_bag().add_joint_states("/franka/joint_states", make_sample_times(3, 40), ARM, compute_arm)
    )
    assert get_sources(rig, STATE) == [
        {"topic": "/franka/joint_states", "joints": ARM},
        {"topic": "/joint_states", "joints": ["finger"]},
    ]


def test_robots_with_equal_joint_names_and_different_motion_are_both_used():
    bag = BagBuilder().add_joint_states("/alice/joint_states", TIMES_S, ARM, compute_arm)
    bag.add_joint_states("/bob/joint_states", TIMES_S, ARM, lambda time_s: compute_arm(2.3 * time_s))
    assert [source["names"][0] for source in get_sources(generate(bag), STATE)] == ["alice_pan", "bob_pan"]


@pytest.mark.parametrize("scale", [1, 180 / np.pi])
def test_unnamed_array_is_reordered_by_the_joints_that_follow_it(scale):
    bag = build_robot_bag(fingers=())
    add_stream(bag, "/forward/commands", MULTI_ARRAY_TYPE, lambda t: {"data": scale * compute_arm(t + 0.03)[[2, 0, 1]]})
    assert get_sources(generate(bag), ACTION) == [
        {"topic": "/forward/commands", "fields": ["data[1:3]", "data[0]"], "names": ARM}
    ]


def test_nameless_velocities_are_in_the_states_order():
    bag = build_robot_bag(fingers=()).add_joint_states("/joint_cmd", TIMES_S, [], compute_arm, field="velocity")
    assert get_sources(generate(bag), ACTION) == [{"topic": "/joint_cmd", "fields": ["velocity"], "names": ARM}]


def test_nameless_state_gets_the_names_of_its_command():
    bag = BagBuilder().add_joint_states("/joint_states", TIMES_S, [], compute_arm)
    assert (
        get_sources(generate(bag.add_joint_states("/joint_cmd", TIMES_S, ARM, compute_arm)), STATE)[0]["names"] == ARM
    )


def test_mobile_manipulator_has_its_wheels_and_base_velocity_last():
    bag = BagBuilder().add_joint_states("/joint_states", TIMES_S, ["wheel", *ARM], lambda t: [t, *compute_arm(t)])
    rig = generate(add_stream(bag, "/cmd_vel", "geometry_msgs/msg/Twist", lambda _: {"linear": {"x": 0.2}}))
    assert get_sources(rig, STATE)[0]["joints"] == [*ARM, "wheel"]
    assert get_sources(rig, ACTION) == [{"from": "next_state", "joints": ARM}, {"topic": "/cmd_vel"}]


def test_command_that_the_state_does_not_follow_gives_a_warning():
    bag = build_robot_bag().add_joint_states("/command", TIMES_S, ARM, lambda time_s: compute_arm(3.3 * time_s))
    assert "does not follow /command" in generate(bag).warnings[0]


def test_true_commands_outrank_a_leader_and_commands_to_the_leader():
    bag = build_robot_bag("/follower/joint_states", ("gripper", "left_finger"))
    bag.add_joint_states("/leader/joint_states", TIMES_S, [*ARM, "gripper"], lambda t: [*compute_arm(t), t])
    bag.add_message("/leader/commands/group", "acme/msg/GroupCommand", 0, {"name": "arm", "cmd": compute_arm(0)})
    add_stream(bag, "/follower/group", "acme/msg/GroupCommand", lambda t: {"name": "arm", "cmd": compute_arm(t)})
    add_stream(bag, "/follower/one", "acme/msg/SingleCommand", lambda t: {"name": "gripper", "cmd": compute_opening(t)})
    rig = generate(bag)
    assert get_sources(rig, STATE)[0]["joints"] == [*ARM, "gripper"]
    assert get_sources(rig, ACTION) == [
        {"topic": "/follower/group", "fields": ["cmd"], "names": ARM},
        {"topic": "/follower/one", "fields": ["cmd"], "names": ["gripper"]},
    ]


def test_leader_with_other_joint_names_is_matched_by_value():
    bag = build_robot_bag(fingers=()).add_joint_states("/gello/joint_states", TIMES_S, "abc", compute_arm)
    assert get_sources(generate(bag), ACTION) == [{"topic": "/gello/joint_states", "joints": list("abc"), "names": ARM}]


def test_constant_command_of_a_moving_arm_is_not_the_action():
    rig = generate(build_robot_bag().add_joint_states("/joint_command", TIMES_S, ARM, lambda _: compute_arm(0)))
    assert get_sources(rig, ACTION) == [{"from": "next_state"}]
    assert rig.unused_topics == {"/joint_command": "it is constant while the robot moves"}


def test_gripper_without_a_command_gets_its_next_state():
    bag = build_robot_bag(fingers=("finger_1", "finger_2")).add_joint_states("/command", TIMES_S, ARM, compute_arm)
    assert get_sources(generate(bag), ACTION)[1:] == [{"from": "next_state", "joints": ["finger_1"]}]


def test_second_gripper_on_the_same_topic_is_not_a_mimic_joint():
    bag = build_robot_bag(fingers=("arm1_finger", "arm2_finger"))
    bag.add_joint_states("/command", TIMES_S, [*ARM, "arm1_finger"], lambda t: [*compute_arm(t), compute_opening(t)])
    assert get_sources(generate(bag), ACTION)[1:] == [{"from": "next_state", "joints": ["arm2_finger"]}]


def test_hand_guided_arm_with_a_gripper_command_gets_both():
    bag = build_robot_bag().add_scalar("/gripper/command", 1, 0.008).add_scalar("/gripper/command", 2, 0.04)
    arm, gripper = get_sources(generate(bag), ACTION)
    assert arm == {"from": "next_state", "joints": ARM}
    assert (gripper["names"], gripper["on_silence"], gripper["initial"]) == (["finger"], "hold", "state")


@pytest.mark.parametrize(
    ("commands", "expected_initial"), [({1: 255.0, 2: 0.0}, 0), ({1: False, 2: True}, 1), ({1: 1.0, 2: 0.0}, 0)]
)
def test_quiet_gripper_command_in_other_units_starts_from_the_matching_command(commands, expected_initial):
    bag = build_robot_bag()
    for time_s, value in commands.items():
        bag.add_scalar("/gripper/command", time_s, value)
    gripper = get_sources(generate(bag), ACTION)[1]
    initial = InitialCommand(**gripper["initial"])
    assert (gripper["names"], initial.joint) == (["finger_command"], "finger")
    assert [initial.select_command(position) for position in (0.04, 0.008, 1)] == [expected_initial, commands[1], None]


def test_each_gripper_command_drives_the_gripper_on_its_side():
    bag = build_robot_bag(fingers=("left_gripper", "right_gripper"))
    add_stream(bag, "/right_gripper/cmd", "std_msgs/msg/Float64", lambda time_s: {"data": compute_opening(time_s)})
    rig = generate(bag)
    assert get_sources(rig, STATE)[0]["joints"] == [*ARM, "left_gripper", "right_gripper"]
    assert get_sources(rig, ACTION) == [
        {"from": "next_state", "joints": [*ARM, "left_gripper"]},
        {"topic": "/right_gripper/cmd", "fields": ["data"], "names": ["right_gripper"]},
    ]


@pytest.mark.parametrize(("is_live", "expected_slice"), [(False, "2:5"), (True, "1:5")])
def test_motor_array_is_restricted_to_the_motors_in_use(is_live, expected_slice):
    bag = BagBuilder(DEFINITIONS)
    for topic, type_name, key in (("/lowstate", "LowState", "motor_state"), ("/lowcmd", "LowCmd", "motor_cmd")):
        add_stream(
            bag,
            topic,
            f"acme/msg/{type_name}",
            lambda t, key=key: {key: [{"q": q} for q in (0, 1, *compute_arm(t), 0)]},
        )
    rig = generate(bag, is_live)
    assert get_sources(rig, STATE)[0]["fields"] == [f"motor_state[{expected_slice}].q"]
    assert get_sources(rig, ACTION)[0]["fields"] == [f"motor_cmd[{expected_slice}].q"]


def test_target_pose_gives_an_end_effector_rig_despite_joint_commands():
    bag = build_robot_bag().add_joint_states("/ik/joint_command", TIMES_S, ARM, compute_arm)
    for topic in ("/cube/pose", "/current_pose", "/equilibrium_pose"):
        add_poses(bag, topic)
    add_stream(bag, "/wrench", "geometry_msgs/msg/WrenchStamped", lambda t: {"wrench": {"force": {"z": t}}})
    rig = generate(bag)
    assert {key: [source.get("topic") for source in get_sources(rig, key)] for key in rig.features} == {
        STATE: ["/current_pose", "/joint_states"],
        "observation.joints": ["/joint_states"],
        "observation.wrench": ["/wrench"],
        ACTION: ["/equilibrium_pose", None],
    }
    assert get_sources(rig, STATE)[0]["rotation_reference"] == [1, 0, 0, 0]


def test_tf_frame_that_follows_the_target_pose_is_the_state():
    bag = add_poses(build_robot_bag(fingers=()), "/target_pose", frame="base")
    static_transforms = [
        build_transform("base_link", "base", (1, 0, 0)),
        build_transform("wrist", "tool0", (0, 0, 0)),
        build_transform("tool0", "tcp", (0, 0, 0.1)),
    ]
    bag.add_message("/tf_static", "tf2_msgs/msg/TFMessage", 0, {"transforms": static_transforms})
    add_stream(
        bag,
        "/tf",
        "tf2_msgs/msg/TFMessage",
        lambda time_s: {"transforms": [build_transform("base_link", "wrist", compute_arm(time_s) + np.eye(3)[0])]},
    )
    assert get_sources(generate(bag), STATE)[0]["tf"] == {"parent": "base", "child": "tool0"}


def test_two_cartesian_arms_get_prefixed_columns():
    bag = BagBuilder()
    for topic in ("/right/target_pose", "/right/tcp_pose", "/left/target_pose", "/left/tcp_pose"):
        add_poses(bag, topic)
    rig = generate(bag)
    for key in (STATE, ACTION):
        assert [source["names"][::6] for source in get_sources(rig, key)] == [
            ["left_x", "left_qw"],
            ["right_x", "right_qw"],
        ]


def test_joint_space_robot_gets_its_tool_pose_as_a_further_observation():
    rig = generate(add_poses(build_robot_bag().add_joint_states("/command", TIMES_S, ARM, compute_arm), "/tcp_pose"))
    assert get_sources(rig, STATE)[0]["topic"] == "/joint_states"
    assert get_sources(rig, "observation.pose")[0]["topic"] == "/tcp_pose"


def test_silent_live_commands_are_used_or_recorded_with_a_warning():
    bag = build_robot_bag()
    bag.types |= {"/gripper/command": "std_msgs/msg/Float64", "/arm/commands": MULTI_ARRAY_TYPE}
    rig = generate(bag, is_live=True)
    assert get_sources(rig, ACTION)[1]["topic"] == "/gripper/command"
    assert rig.recorded_topics == ["/arm/commands"]
    assert "no command arrived on /arm/commands" in rig.warnings[0]


@pytest.mark.parametrize(
    ("topic", "fields", "expected_buttons"),
    [
        ("/joy", {"buttons": [0]}, {"0": "start_stop"}),
        ("/foot_pedal", {"buttons": [0, 0, 0]}, {"0": "start_stop", "1": "fail", "2": "discard"}),
        ("/pedal", {"buttons": [0, 0, 0, 0, 1], "axes": [1.0]}, {"4": "start_stop"}),
        ("/joy", {"buttons": [0] * 11, "axes": [0.5] * 6}, None),
    ],
)
def test_joy_topic_is_a_pedal_unless_it_is_a_gamepad(topic, fields, expected_buttons):
    pedal = generate(build_robot_bag().add_message(topic, "sensor_msgs/msg/Joy", 0, fields)).devices.get("pedal")
    assert (pedal and pedal.settings["buttons"]) == expected_buttons


@pytest.mark.parametrize(
    ("presses_s", "expected_reason"), [([(0.5, 2.5)], "like a clutch"), ([(1, 1.1), (2, 2.1)], "close the gripper")]
)
def test_pedal_that_controls_the_robot_does_not_mark_takes(presses_s, expected_reason):
    def compute_fields(time_s):
        return {"buttons": [int(any(start_s <= time_s < end_s for start_s, end_s in presses_s))]}

    rig = generate(add_stream(build_robot_bag(), "/pedal", "sensor_msgs/msg/Joy", compute_fields))
    assert not rig.devices
    assert expected_reason in rig.unused_topics["/pedal"]
