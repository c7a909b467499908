"""Poses for tests: as homogeneous matrices, as message fields, and as the rows of a timeline."""

import numpy as np
from scipy.spatial.transform import Rotation

from tests.support.bags import BagBuilder, make_sample_times, to_timestamp_ns
from tests.support.timelines import build_bag_timeline

TF_MESSAGE = "tf2_msgs/msg/TFMessage"
POSE_STAMPED = "geometry_msgs/msg/PoseStamped"
# A SCARA arm with a wrist. Its tool points straight down.
SCARA_URDF = """\
<robot name="scara">
  <link name="base_link"/><link name="upper_arm"/><link name="forearm"/><link name="quill"/>
  <link name="flange"/><link name="tool0"/>
  <joint name="shoulder" type="revolute">
    <parent link="base_link"/><child link="upper_arm"/><origin xyz="0 0 0.4"/><axis xyz="0 0 1"/>
  </joint>
  <joint name="elbow" type="revolute">
    <parent link="upper_arm"/><child link="forearm"/><origin xyz="0.3 0 0"/><axis xyz="0 0 1"/>
  </joint>
  <joint name="lift" type="prismatic">
    <parent link="forearm"/><child link="quill"/><origin xyz="0.3 0 0"/><axis xyz="0 0 -1"/>
  </joint>
  <joint name="wrist" type="continuous"><parent link="quill"/><child link="flange"/><axis xyz="0 0 1"/></joint>
  <joint name="tool" type="fixed">
    <parent link="flange"/><child link="tool0"/><origin xyz="0 0 -0.1" rpy="3.141592653589793 0 0"/>
  </joint>
</robot>
"""
SCARA_JOINTS = ["shoulder", "elbow", "lift", "wrist"]


def build_matrix(position, rotation):
    """Return the 4x4 matrix of `position` and the SciPy `rotation`."""
    matrix = np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = rotation.as_matrix(), position
    return matrix


def decode_matrices(values):
    """Return the [row, 4, 4] matrices of `values`, whose columns are a position and a rotation vector."""
    return np.array([build_matrix(row[:3], Rotation.from_rotvec(row[3:6])) for row in np.asarray(values, float)])


def compute_downward_pose(time_s, yaw_rad=0.0):
    """Return the matrix of a tool that wobbles around pointing straight down."""
    angles = [np.pi + 0.1 * np.sin(5 * time_s), 0.05 * np.cos(3 * time_s), yaw_rad + 0.2 * np.sin(2 * time_s)]
    return build_matrix([0.4 + 0.1 * np.sin(time_s), 0.1 * time_s, 0.3], Rotation.from_euler("xyz", angles))


def build_pose_fields(matrix, position_key="position", rotation_key="orientation"):
    """Return the fields of a Pose, with w >= 0 as many drivers publish it."""
    quaternion = Rotation.from_matrix(matrix[:3, :3]).as_quat(canonical=True)
    return {
        position_key: dict(zip("xyz", matrix[:3, 3].tolist(), strict=True)),
        rotation_key: dict(zip("xyzw", quaternion.tolist(), strict=True)),
    }


def add_poses(bag, topic, times_s, compute_pose, frame="base_link"):
    """Add a PoseStamped at each of `times_s`. `compute_pose` maps a time to a matrix."""
    for time_s in times_s:
        header = {"stamp": to_timestamp_ns(time_s), "frame_id": frame}
        bag.add_message(
            topic, POSE_STAMPED, time_s + 0.001, {"header": header, "pose": build_pose_fields(compute_pose(time_s))}
        )
    return bag


def add_transforms(bag, time_s, matrices_by_edge, topic="/tf", delay_s=0.001):
    """Add one TFMessage that is stamped `time_s`. `matrices_by_edge` is keyed by (parent, child)."""
    transforms = [
        {
            "header": {"stamp": to_timestamp_ns(time_s), "frame_id": parent},
            "child_frame_id": child,
            "transform": build_pose_fields(matrix, "translation", "rotation"),
        }
        for (parent, child), matrix in matrices_by_edge.items()
    ]
    return bag.add_message(topic, TF_MESSAGE, time_s + delay_s, {"transforms": transforms})


def build_teleoperation_bag(compute_pose=compute_downward_pose, duration_s=2.0):
    """Return `compute_pose` on /target, and 0.1 s later on /current."""
    bag = add_poses(BagBuilder(), "/target", make_sample_times(duration_s, 25), compute_pose)
    return add_poses(bag, "/current", make_sample_times(duration_s, 50), lambda time_s: compute_pose(time_s - 0.1))


def format_rig(state, action=None, fps=30):
    """Return the text of a rig without cameras, whose features are the YAML `state` and `action`."""
    return f"fps: {fps}\nfeatures:\n  observation.state: {state}\n" + (f"  action: {action}\n" if action else "")


def build_rows(bag, directory, rig_text, start_s=0.2, end_s=1.8):
    """Return the rows of `bag` from `start_s` to `end_s`, and their times in seconds."""
    timeline = build_bag_timeline(bag, directory, rig_text)
    rows = timeline.build_rows(to_timestamp_ns(start_s), to_timestamp_ns(end_s), timeline.rig.fps)
    return rows, (rows.time_ns - to_timestamp_ns(0)) / 1e9
