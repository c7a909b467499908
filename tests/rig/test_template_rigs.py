"""The template rigs for robots with their own ROS drivers, on bags with the topics that those drivers publish."""

import numpy as np
import pytest

from clapboard.recording.reader import open_recording
from clapboard.rig.loader import load_rig
from clapboard.timeline.builder import build_timeline
from tests.support.bags import BagBuilder, make_sample_times, to_timestamp_ns

TIMES_S = make_sample_times(1, 100)


def build_timeline_with_cameras(bag, rig, directory):
    """Add one second of images for each camera of `rig` to `bag`, write it, and return its timeline."""
    for camera in rig.cameras.values():
        bag.add_images(camera.topic, make_sample_times(1, 30))
    return build_timeline(open_recording(bag.write_external_mcap(directory / "robot.mcap")), rig)


def test_ros2_control_rig_aligns_reordered_states_with_unnamed_commands(tmp_path):
    rig, bag = load_rig("ros2_control").rig, BagBuilder()
    pose = {joint: index for index, joint in enumerate(rig.sources["observation.state"][0].joints)}
    pose["finger_joint"] = 0.5
    bag.add_joint_states("/joint_states", TIMES_S, sorted(pose), lambda _: [pose[joint] for joint in sorted(pose)])
    for time_s in TIMES_S:
        bag.add_message(
            "/forward_position_controller/commands", "std_msgs/msg/Float64MultiArray", time_s, {"data": [*range(6)]}
        )
    timeline = build_timeline_with_cameras(bag, rig, tmp_path)
    rows = timeline.build_rows(to_timestamp_ns(0.2), to_timestamp_ns(0.8), 30)
    assert timeline.get_column_names("action") == timeline.get_column_names("observation.state")
    assert rows.values["observation.state"][0].tolist() == [*pose.values()]
    assert rows.values["action"][0].tolist() == [*range(6), 0.5]


def test_humanoid_rig_state_is_positions_then_velocities(tmp_path):
    rig, bag = load_rig("humanoid").rig, BagBuilder()
    joints, position = list(rig.sources["action"][0].joints), np.arange(32.0)
    for time_s in TIMES_S:
        state = {"name": joints, "position": position, "velocity": position + 32}
        bag.add_stamped_message("/joint_states", "sensor_msgs/msg/JointState", time_s, state)
    bag.add_joint_states("/joint_commands", TIMES_S, joints, lambda _: -position)
    timeline = build_timeline_with_cameras(bag, rig, tmp_path)
    times_ns = np.array([to_timestamp_ns(0.5)])
    assert timeline.sample_feature("observation.state", times_ns)[0] == pytest.approx(np.arange(64))
    assert timeline.sample_feature("action", times_ns)[0] == pytest.approx(-position)
