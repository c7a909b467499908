"""Pose actions: from exported rows, through the arbiter, to limited pose and twist messages."""

import re

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from clapboard.errors import ClapboardError
from clapboard.messages.live_decoder import LiveDecoder
from clapboard.rig.loader import parse_rig
from clapboard.rig.naming import ROTATION_NAMES
from clapboard.rollout.command_config import build_command_config
from clapboard.rollout.observations import require_same_preprocessing
from clapboard.rollout.scheduler import ActionScheduler, ScheduleSettings
from clapboard.timeline.poses.transforms import Poses
from clapboard.timeline.poses.twists import compute_step_twists, exponentiate_twists
from tests.support.poses import build_rows, build_teleoperation_bag
from tests.support.station.cartesian_robot import (
    CYCLE_S,
    POSE_POLICY,
    POSE_STATE,
    TWIST_POLICY,
    CartesianRobot,
    format_pose_rig,
)

ABSOLUTE_ACTION = "{topic: /target, rotation: rotation_vector}"
TWIST_ACTION = "{topic: /target, rotation: rotation_vector, delta: tool}"
START_POSE = [0.4, 0, 0.3, 1, 0, 0, 0]


def build_robot(action=ABSOLUTE_ACTION, policy=POSE_POLICY, pose=START_POSE):
    return CartesianRobot(format_pose_rig(action, policy), pose)


@pytest.mark.parametrize("form", ROTATION_NAMES)
@pytest.mark.parametrize("options", ["", "delta: base, convert: m_to_mm", "delta: tool, convert: rad_to_deg, scale: 2"])
def test_exported_action_gives_back_the_recorded_target(tmp_path, form, options):
    bag, action = build_teleoperation_bag(duration_s=0.5), f"{{topic: /target, rotation: {form}, {options}}}"
    rows, _ = build_rows(bag, tmp_path / "form", format_pose_rig(action), 0.2, 0.3)
    expected_rows, _ = build_rows(
        bag, tmp_path / "plain", format_pose_rig(POSE_STATE.replace("current", "target")), 0.2, 0.3
    )
    robot = build_robot(action, pose=rows.values["observation.state"][0])
    robot.is_blocked = True
    command = robot.execute_action(rows.values["action"][0], 0.5)[-1]
    (payload,) = robot.config.encode_messages(command, 0)
    message = LiveDecoder("geometry_msgs/msg/PoseStamped").decode_message(payload)
    position, quaternion = message.pose.position, message.pose.orientation
    expected = expected_rows.values["action"][0]
    assert message.header.frame_id == "base_link"
    assert [position.x, position.y, position.z] == pytest.approx(expected[:3], abs=1e-6)
    assert abs(expected[3:] @ [quaternion.x, quaternion.y, quaternion.z, quaternion.w]) == pytest.approx(1, abs=1e-6)


def test_distant_target_is_approached_on_a_ramp_and_clipped_to_the_workspace():
    robot = build_robot()
    poses = Poses.from_array(robot.execute_action([9, 0.1, 0.3, 2.2, 2.2, 0], 2.5))
    assert np.linalg.norm(np.diff(poses.positions, axis=0), axis=1).max() == pytest.approx(0.2 * 1 * CYCLE_S)
    assert (poses.rotations[1:] * poses.rotations[:-1].inv()).magnitude().max() == pytest.approx(0.2 * 4 * CYCLE_S)
    assert poses.positions[-1] == pytest.approx([0.6, 0.1, 0.3])
    assert robot.arbiter.mode == "following"
    positions = robot.execute_action([0.3, -0.2, 0.2, 2.2, 2.2, 0], 0.1)[:, :3]
    assert np.linalg.norm(np.diff(positions, axis=0), axis=1) == pytest.approx(1 * CYCLE_S)


def test_pose_that_starts_outside_the_workspace_is_ramped_in():
    commands = build_robot(pose=[0.9, 0, 0.3, 1, 0, 0, 0]).execute_action([0.5, 0, 0.3, np.pi, 0, 0], 0.12)
    assert commands[-1][0] == pytest.approx(0.88)


@pytest.mark.parametrize("form", ["quaternion", "rot6d_rows"])
def test_degenerate_rotation_holds_the_robot(form):
    robot = build_robot(f"{{topic: /target, rotation: {form}}}")
    assert robot.execute_action([0.5, 0, 0.3, *[0] * len(ROTATION_NAMES[form])], 0.1)[-1] == pytest.approx(START_POSE)
    assert f"not a valid {form}" in robot.arbiter.hold_reason


def test_partial_pose_pauses_the_policy():
    robot = build_robot()
    robot.execute_action([0.4, 0, 0.3, np.pi, 0, 0], 0.05)
    robot.arbiter.on_policy_action(robot.arbiter.control_epoch, {"x": 0.5}, robot.now_s)
    assert robot.arbiter.control_source == "nobody"


@pytest.mark.parametrize("frame", ["base", "tool"])
def test_step_twists_invert_integration(frame):
    twists = np.random.default_rng(0).normal(size=(20, 6)) * np.logspace(-6, 0, 20)[:, None]
    assert compute_step_twists(exponentiate_twists(twists, 0.5, frame), 0.5, frame) == pytest.approx(twists, abs=1e-9)


def test_twist_is_limited_in_speed_acceleration_and_workspace():
    robot = build_robot(TWIST_ACTION, TWIST_POLICY)
    # The tool points down, so its z axis leads to the floor of the workspace.
    twists = robot.execute_action([0, 0, 1, 0, 0, 0], 3)
    assert np.abs(np.diff(twists[:, 2])).max() == pytest.approx(5 * CYCLE_S)
    assert 0.3 < twists[:, 2].max() <= 1
    assert 0.1 <= robot.pose.positions[0, 2] < 0.101
    assert robot.execute_action([0, 0, -0.01, 0, 0, 0], 0.2)[-1][2] == pytest.approx(-0.01 * 30)


def test_twist_without_measured_pose_stops():
    robot = build_robot(TWIST_ACTION, TWIST_POLICY)
    assert robot.execute_action([0.001, 0, 0, 0, 0, 0], 0.1)[-1].any()
    robot.is_state_published = False
    assert not robot.execute_action([0.001, 0, 0, 0, 0, 0], 0.3)[-1].any()
    assert "no recent pose for /target" in robot.arbiter.hold_reason


def test_absolute_action_on_twist_topic_reaches_its_target():
    robot = build_robot(policy=TWIST_POLICY)
    robot.execute_action([0.5, 0.1, 0.2, 3, 0.5, 0], 3)
    assert robot.pose.positions[0] == pytest.approx([0.5, 0.1, 0.2], abs=1e-3)
    assert (robot.pose.rotations[0] * Rotation.from_rotvec([3, 0.5, 0]).inv()).magnitude() < 1e-3


def test_operator_pose_is_limited_like_the_policys():
    robot = build_robot()
    robot.publish_state()
    operator_pose = dict(zip(robot.config.sources[0].names, [9, 0, 0.3, -1, 0, 0, 0], strict=True))
    robot.arbiter.on_operator_command(operator_pose, robot.now_s)
    robot.arbiter.transfer_control("operator", robot.now_s)
    assert [robot.run_cycle() for _ in range(6)][-1] == pytest.approx([0.42, *START_POSE[1:]])


def test_chunks_on_different_branches_are_blended_without_turning():
    config, names = build_robot("{topic: /target, rotation: rpy}").config, ("x", "y", "z", "roll", "pitch", "yaw")
    scheduler = ActionScheduler(
        ScheduleSettings(0.1, 1, 0.2, 1), lambda *arguments: config.remove_rotation_jumps(names, *arguments)
    )
    scheduler.add_chunk([[0, 0, 0, 3.1, 0, 0]] * 9, 0, 0)
    scheduler.add_chunk([[0, 0, 0, -3.1, 0, 0], [0, 0, 0, 3.1, 0, 0]] * 4, 0.1, 0.2)
    assert np.abs(scheduler.plan.values[:, 3] - np.pi).max() < 0.05


@pytest.mark.parametrize(
    ("action", "policy", "state", "expected_error"),
    [
        (ABSOLUTE_ACTION, "stale_s: 1", POSE_STATE, "policy.poses lacks the limits of a pose"),
        (TWIST_ACTION, "stale_s: 1", POSE_STATE, "can be a pose or a twist"),
        ("{tf: {parent: a, child: b}}", "stale_s: 1", POSE_STATE, "command topic is unknown"),
        (ABSOLUTE_ACTION, POSE_POLICY.replace("PoseS", "TwistS"), POSE_STATE, "lacks the limits of a twist"),
        (ABSOLUTE_ACTION, POSE_POLICY.replace("PoseS", "PointS"), POSE_STATE, "exactly one pose or twist"),
        (ABSOLUTE_ACTION, POSE_POLICY.replace("base_link", "''"), POSE_STATE, "frame of the commands"),
        (ABSOLUTE_ACTION, POSE_POLICY.replace("0.6", "0"), POSE_STATE, "along x"),
        (ABSOLUTE_ACTION, POSE_POLICY, "{topic: /joints, joints: [a]}", "needs the measured pose"),
        (ABSOLUTE_ACTION, POSE_POLICY, "{tf: {parent: world, child: tool}}", "measures that pose with 'world'"),
        (ABSOLUTE_ACTION, POSE_POLICY, f"[{POSE_STATE}, {{topic: /cup, rotation: rpy}}]", "which pose"),
    ],
)
def test_unsafe_pose_rig_is_rejected(action, policy, state, expected_error):
    with pytest.raises(ClapboardError, match=re.escape(expected_error)):
        build_command_config(parse_rig(format_pose_rig(action, policy, state), "rig.yaml"))


def test_pose_and_gripper_in_one_array_are_encoded_in_the_messages_unit():
    paths = [f"data[{index}]" for index in range(8)]
    action = (
        f"[{{topic: /target, fields: {paths[:7]}, rotation: rpy, convert: mm_to_m}},"
        f" {{topic: /target, fields: {paths[7:]}, names: [grip], initial: 0}}]"
    )
    policy = POSE_POLICY.replace("geometry_msgs/PoseStamped", "std_msgs/Float64MultiArray")
    robot = build_robot(action, policy + ", limits: {grip: {min: 0, max: 1, max_speed: 1}}")
    (payload,) = robot.config.encode_messages([*START_POSE, 0.5], 0)
    message = LiveDecoder("std_msgs/msg/Float64MultiArray").decode_message(payload)
    assert message.data == pytest.approx([400, 0, 300, 1, 0, 0, 0, 0.5])


@pytest.mark.parametrize("exported_action", [TWIST_ACTION.replace("tool", "base"), "{from: next_state, delta: base}"])
def test_rig_with_another_delta_frame_than_the_dataset_is_rejected(exported_action):
    export_rig, rig = (parse_rig(format_pose_rig(action), "rig.yaml") for action in (exported_action, TWIST_ACTION))
    with pytest.raises(ClapboardError, match="another 'rotation', 'delta' or unit"):
        require_same_preprocessing([export_rig], rig, "dataset")
