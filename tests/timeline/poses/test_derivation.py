"""Pose sources that read messages: rotation forms, branches, deltas and twists."""

import numpy as np
import pyarrow.parquet as pq
import pytest
from scipy.linalg import expm
from scipy.spatial.transform import Rotation

from clapboard.common.names import ACTION, STATE
from clapboard.errors import ClapboardError
from clapboard.rig.loader import parse_rig
from tests.support.bags import BagBuilder, make_sample_times, to_timestamp_ns
from tests.support.command import run_clapboard
from tests.support.poses import (
    POSE_STAMPED,
    add_poses,
    build_matrix,
    build_pose_fields,
    build_rows,
    build_teleoperation_bag,
    compute_downward_pose,
    decode_matrices,
    format_rig,
)
from tests.support.timelines import build_bag_timeline

STATE_SOURCE = "{topic: /current, rotation: rotation_vector}"
TILTED = build_matrix([1, 2, 3], Rotation.from_euler("xyz", [0.1, 0.2, 0.3]))


@pytest.fixture(scope="module")
def bag():
    return build_teleoperation_bag()


def compute_turning_pose(time_s):
    return compute_downward_pose(0, yaw_rad=2 * np.pi * time_s)


@pytest.mark.parametrize(
    ("type_name", "fields", "settings"),
    [
        ("geometry_msgs/msg/Pose", build_pose_fields(TILTED), ""),
        ("geometry_msgs/msg/TransformStamped", {"transform": build_pose_fields(TILTED, "translation", "rotation")}, ""),
        ("nav_msgs/msg/Odometry", {"pose": {"pose": build_pose_fields(TILTED)}}, ""),
        ("geometry_msgs/msg/PoseArray", {"poses": [{}, build_pose_fields(TILTED)]}, "fields: ['poses[1]']"),
    ],
)
def test_pose_source_of_each_message_type_gives_position_and_rotation(tmp_path, type_name, fields, settings):
    bag = BagBuilder()
    for time_s in make_sample_times(2, 10):
        bag.add_message("/pose", type_name, time_s, fields)
    timeline = build_bag_timeline(bag, tmp_path, format_rig(f"{{topic: /pose, rotation: rpy, {settings}}}"))
    assert timeline.get_column_names(STATE) == ("x", "y", "z", "roll", "pitch", "yaw")
    assert timeline.sample_feature(STATE, [to_timestamp_ns(1)])[0] == pytest.approx([1, 2, 3, 0.1, 0.2, 0.3])


def test_pose_source_of_imu_gives_only_rotation_in_degrees(tmp_path):
    bag = BagBuilder()
    for time_s in make_sample_times(2, 10):
        fields = {"orientation": build_pose_fields(TILTED)["orientation"]}
        bag.add_stamped_message("/imu", "sensor_msgs/msg/Imu", time_s, fields)
    rows, _ = build_rows(bag, tmp_path, format_rig("{topic: /imu, rotation: rpy, convert: rad_to_deg}"))
    assert rows.values[STATE][0] == pytest.approx(np.degrees([0.1, 0.2, 0.3]))


def test_pose_source_between_messages_interpolates_on_sphere(tmp_path):
    def compute_pose(time_s):
        return TILTED @ build_matrix([0, 0, 0], Rotation.from_rotvec([0, 6 * time_s, 8 * time_s]))

    bag = add_poses(BagBuilder(), "/current", make_sample_times(2, 7), compute_pose)
    rows, times_s = build_rows(bag, tmp_path, format_rig(STATE_SOURCE))
    assert abs(decode_matrices(rows.values[STATE]) - [*map(compute_pose, times_s)]).max() < 2e-6


@pytest.mark.parametrize("settings", ["", "rotation: quaternion", "rotation: rotation_vector", "rotation: rpy"])
def test_downward_tool_in_state_action_and_episodes_has_one_branch(tmp_path, bag, settings):
    rig_text = format_rig(f"{{topic: /current, {settings}}}", f"{{topic: /target, {settings}}}")
    timeline = build_bag_timeline(bag, tmp_path, rig_text)
    episodes = [timeline.build_rows(*map(to_timestamp_ns, (start_s, start_s + 0.7)), 30) for start_s in (0.3, 0.7, 1)]
    rotations = np.vstack([rows.values[feature][:, 3:] for rows in episodes for feature in (STATE, ACTION)])
    assert np.ptp(rotations, axis=0).max() < 0.8


@pytest.mark.parametrize("settings", ["", "rotation: rotation_vector", "rotation: rpy"])
def test_episode_after_full_turn_starts_on_first_branch(tmp_path, settings):
    rig_text = format_rig(f"{{topic: /current, {settings}}}", f"{{topic: /target, {settings}}}")
    timeline = build_bag_timeline(build_teleoperation_bag(compute_turning_pose), tmp_path, rig_text)
    first, second = (timeline.build_rows(*map(to_timestamp_ns, span_s), 30) for span_s in ((0, 1), (1, 2)))
    assert abs(np.diff(first.values[STATE], axis=0)).max() < 0.4
    assert second.values[STATE] == pytest.approx(first.values[STATE], abs=1e-5)
    assert abs(second.values[ACTION] - second.values[STATE]).max() < 1.2


def test_rotation_reference_with_negative_sign_selects_that_branch(tmp_path, bag):
    rig_text = format_rig(
        "{topic: /current, rotation: rotation_vector, rotation_reference: [-1, 0, 0, 0]}", "{from: next_state}"
    )
    rows, _ = build_rows(bag, tmp_path, rig_text)
    assert np.vstack([rows.values[STATE], rows.values[ACTION]])[:, 3] == pytest.approx(-np.pi, abs=0.2)


@pytest.mark.parametrize("frame", ["base", "tool"])
def test_delta_applied_to_state_gives_target(tmp_path, bag, frame):
    action = f"{{topic: /target, rotation: rotation_vector, delta: {frame}, scale: [20, 20, 20, 2, 2, 2]}}"
    rows, times_s = build_rows(bag, tmp_path, format_rig(STATE_SOURCE, action))
    states, steps = decode_matrices(rows.values[STATE]), decode_matrices(rows.values[ACTION] / np.repeat([20, 2], 3))
    targets = states @ steps if frame == "tool" else steps @ states
    if frame == "base":
        targets[:, :3, 3] = states[:, :3, 3] + steps[:, :3, 3]
    assert abs(targets - [compute_downward_pose(time_s) for time_s in np.floor(times_s * 25 + 1e-9) / 25]).max() < 1e-6


def test_next_state_delta_with_gripper_integrates_back(tmp_path):
    bag = build_teleoperation_bag().add_joint_states("/gripper", make_sample_times(2, 20), ["finger"], lambda t: [t])
    rig_text = format_rig(f"[{STATE_SOURCE}, {{topic: /gripper}}]", "{from: next_state, delta: tool}")
    rows, _ = build_rows(bag, tmp_path, rig_text)
    states, steps = decode_matrices(rows.values[STATE]), decode_matrices(rows.values[ACTION])
    assert abs(np.linalg.multi_dot([states[0], *steps[:-1]]) - states[-1]).max() < 1e-6
    assert rows.values[ACTION][:-1, 6] == pytest.approx(rows.values[STATE][1:, 6])


@pytest.mark.parametrize("frame", ["base", "tool"])
def test_twist_that_changes_within_rows_is_integrated_exactly(tmp_path, frame):
    twists, times_s = np.random.default_rng(0).normal(0, 2, (101, 6)), make_sample_times(1, 100)
    bag = add_poses(BagBuilder(), "/current", make_sample_times(2, 50), compute_downward_pose)
    expected = np.eye(4)
    for time_s, twist in zip(times_s, twists, strict=True):
        linear, angular = (dict(zip("xyz", part, strict=True)) for part in (twist[:3], twist[3:]))
        bag.add_message("/twist", "geometry_msgs/msg/Twist", time_s, {"linear": linear, "angular": angular})
        # The last twist lasts until its timeout.
        duration_s = 0.01 if time_s < 1 else 0.25
        generator = np.vstack([np.c_[np.cross(np.eye(3), twist[3:]), twist[:3]], np.zeros(4)])
        if frame == "tool":
            expected = expected @ expm(generator * duration_s)
        else:
            expected[:3, :3] = expm(generator[:3, :3] * duration_s) @ expected[:3, :3]
            expected[:3, 3] += twist[:3] * duration_s
    action = f"{{topic: /twist, delta: {frame}, rotation: rotation_vector, on_silence: zero, max_gap_s: 0.25}}"
    rows, _ = build_rows(bag, tmp_path, format_rig(STATE_SOURCE, action), start_s=0)
    steps = decode_matrices(rows.values[ACTION])
    actual = np.linalg.multi_dot(steps if frame == "tool" else steps[::-1])
    if frame == "base":
        actual[:3, 3] = steps[:, :3, 3].sum(axis=0)
    assert abs(actual - expected).max() < 1e-6


@pytest.mark.parametrize("action", ["{topic: /target, rotation: rpy, delta: base}", "{from: next_state, delta: base}"])
def test_delta_without_names_gets_names_unlike_state(tmp_path, bag, action):
    timeline = build_bag_timeline(bag, tmp_path, format_rig("{topic: /current, rotation: rpy}", action))
    assert timeline.get_column_names(ACTION) == ("dx", "dy", "dz", "droll", "dpitch", "dyaw")


def test_two_poses_without_names_get_distinct_names(tmp_path, bag):
    rig_text = format_rig("[{topic: /current, rotation: rpy}, {topic: /target, rotation: rot6d_rows}]")
    names = build_bag_timeline(bag, tmp_path, rig_text).get_column_names(STATE)
    assert (len(names), names[5:7], names[-1]) == (15, ("current.yaw", "target.x"), "target.r12")


def test_zero_quaternion_is_excluded_with_warning(tmp_path):
    bag = build_teleoperation_bag()
    bag.add_stamped_message("/current", POSE_STAMPED, 1.01, {"pose": {"orientation": {"w": 0}}})
    timeline = build_bag_timeline(bag, tmp_path, format_rig(STATE_SOURCE))
    assert timeline.sample_feature(STATE, [to_timestamp_ns(1.01)])[0, 2] == pytest.approx(0.3)
    assert "/current: excluded 1 samples whose quaternion is not of unit length." in timeline.warnings


@pytest.mark.parametrize(
    ("state", "action", "message"),
    [
        ("{topic: /joints, rotation: rpy}", None, r"/joints has no pose.*values are: a"),
        ("{topic: /current, rotation: rpy, names: [a]}", None, "has 6 columns, and the rig gives 1 names"),
        ("{topic: /current, rotation: rpy, on_silence: zero}", None, "cannot be zero"),
        ("{topic: /joints}", "{topic: /target, delta: base}", "that has 0 poses and action has 1"),
        ("{topic: /other, rotation: rpy}", "{topic: /target, delta: base}", "'base_link' and .* in 'base'"),
    ],
)
def test_pose_source_that_does_not_fit_data_is_rejected(tmp_path, state, action, message):
    bag = build_teleoperation_bag(duration_s=0.2).add_joint_states("/joints", [0, 0.1], ["a"], [[0], [1]])
    add_poses(bag, "/other", [0, 0.1], compute_downward_pose, frame="base")
    with pytest.raises(ClapboardError, match=message):
        build_bag_timeline(bag, tmp_path, format_rig(state, action))


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ("{urdf: /robot_description}", "'urdf' needs two links"),
        ("{topic: /pose, delta: base}", "'delta' applies only to an action"),
        ("{topic: /pose, rotation: rpy, method: mean}", "'method: mean' does not apply to a pose"),
    ],
)
def test_rig_with_contradictory_pose_keys_is_rejected(state, message):
    with pytest.raises(ClapboardError, match=message):
        parse_rig(format_rig(state), "rig")


def test_twist_without_messages_gives_zero_steps(tmp_path):
    bag = build_teleoperation_bag()
    bag.types["/twist"] = "geometry_msgs/msg/Twist"
    rows, _ = build_rows(bag, tmp_path, format_rig(STATE_SOURCE, "{topic: /twist, delta: base, on_silence: zero}"))
    assert (rows.values[ACTION] == [0, 0, 0, 0, 0, 0, 1]).all()


def test_export_of_takes_half_turn_from_home_pose_has_one_sign(tmp_path):
    bag = build_teleoperation_bag(lambda time_s: compute_downward_pose(time_s, np.pi * np.clip(time_s - 0.3, 0, 1)), 5)
    for start_s in (2, 3.3):
        bag.add_mark(start_s, "start", task="reach").add_mark(start_s + 1, "stop", success=True)
    bag.write_recording(tmp_path / "bag", format_rig("{topic: /current, rotation: quaternion}", "{topic: /target}"))
    run_clapboard("export", tmp_path / "bag", "--out", tmp_path / "dataset", "--workers", 1)
    table = pq.read_table(tmp_path / "dataset/data")
    assert min(row[4] for key in (STATE, ACTION) for row in table[key].to_pylist()) > 0.9
