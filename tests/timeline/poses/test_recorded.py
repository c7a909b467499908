"""Poses from TF and from forward kinematics."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from clapboard.common.names import STATE
from clapboard.errors import ClapboardError
from clapboard.recording.embedded_rig import resolve_rig
from clapboard.recording.reader import open_recording
from clapboard.rig.loader import load_rig
from clapboard.timeline.builder import build_timeline
from tests.support.bags import BagBuilder, make_sample_times, to_timestamp_ns
from tests.support.poses import (
    SCARA_JOINTS,
    SCARA_URDF,
    add_poses,
    add_transforms,
    build_matrix,
    build_rows,
    decode_matrices,
    format_rig,
)
from tests.support.timelines import build_bag_timeline, load_timeline

IDENTITY = np.eye(4)


def format_tf(parent, child, settings=""):
    return f"{{tf: {{parent: {parent}, child: {child}}}, rotation: rotation_vector, {settings}}}"


def build_shift(x=0.0, yaw_rad=0.0):
    return build_matrix([x, 0, 0], Rotation.from_rotvec([0, 0, yaw_rad]))


def build_scara_bag(urdf=SCARA_URDF, positions=(0, np.pi / 2, 0.05, 0)):
    bag = BagBuilder().add_scalar("/robot_description", 0, urdf)
    return bag.add_joint_states("/joint_states", make_sample_times(2, 10), SCARA_JOINTS, lambda _: positions)


@pytest.mark.slow
def test_tf_and_forward_kinematics_of_ur5e_agree_with_pytransform3d(tmp_path):
    import airo_models
    from pytransform3d.urdf import UrdfTransformManager, parse_urdf

    urdf = Path(airo_models.get_urdf_path("ur5e")).read_text()
    # Unlike ROS, the reference needs every namespace to be declared.
    declared_urdf = urdf.replace("<robot ", '<robot xmlns:drake="drake" ')
    reference = UrdfTransformManager(check=False)
    reference.load_urdf(declared_urdf)
    joints = parse_urdf(declared_urdf)[2]
    names = [joint.joint_name for joint in joints if joint.joint_type != "fixed"]
    start, speeds = np.random.default_rng(0).uniform(-1, 1, (2, len(names)))

    def compute_transforms(time_s, edges):
        for name, position in zip(names, start + speeds * time_s, strict=True):
            reference.set_joint(name, position)
        return {(parent, child): reference.get_transform(child, parent) for parent, child in edges}

    edges = {joint.joint_name: (joint.parent, joint.child) for joint in joints}
    moving_edges = [edges.pop(name) for name in names]
    bag = BagBuilder().add_scalar("/robot_description", 0, urdf)
    bag.add_joint_states("/joint_states", make_sample_times(2, 50), names, lambda time_s: start + speeds * time_s)
    add_transforms(bag, 0, compute_transforms(0, edges.values()), "/tf_static")
    # Two publishers, with different rates and delays.
    for part, rate_hz, delay_s in ((moving_edges[:3], 20, 0.001), (moving_edges[3:], 13, 0.02)):
        for time_s in make_sample_times(2, rate_hz):
            add_transforms(bag, time_s, compute_transforms(time_s, part), delay_s=delay_s)

    pairs = [("base_link", "tool0"), ("tool0", "base")]
    for index, pair in enumerate(pairs):
        sources = f"[{format_tf(*pair)}, {format_tf(*pair, 'urdf: /robot_description, names: [a, b, c, d, e, f]')}]"
        rows, times_s = build_rows(bag, tmp_path / str(index), format_rig(sources))
        expected = [compute_transforms(time_s, [pair])[pair] for time_s in times_s]
        from_tf, from_joints = np.split(rows.values[STATE], 2, axis=1)
        assert abs(from_tf - from_joints).max() < 1e-6
        assert abs(decode_matrices(from_tf) - expected).max() < 1e-6
        assert abs(decode_matrices(from_joints) - expected).max() < 1e-6


def test_late_transform_by_field_path_or_tf_equals_pose_message(tmp_path):
    times_s = make_sample_times(2, 50)
    bag = add_poses(BagBuilder(), "/pose", times_s, build_shift)
    for time_s in times_s:
        add_transforms(bag, time_s, {("base", "tool"): build_shift(time_s)}, delay_s=0.06)
    path_source = "{topic: /tf, fields: ['transforms[tool].transform.translation.x']}"
    sources = f"[{{topic: /pose, fields: [pose.position.x]}}, {path_source}, {format_tf('base', 'tool')}]"
    rows, row_times_s = build_rows(bag, tmp_path, format_rig(sources))
    assert abs(rows.values[STATE][:, :3] - row_times_s[:, None]).max() < 1e-6


def test_static_transform_replaced_during_recording_applies_from_then(tmp_path):
    bag = BagBuilder()
    for time_s in make_sample_times(2, 10):
        add_transforms(bag, time_s, {("/base", "/flange"): build_shift(yaw_rad=np.pi / 2)})
    for time_s, length in ((0, 0.1), (0.5, 0.1), (1.01, 0.2)):
        add_transforms(bag, time_s, {("flange", "tool"): build_shift(length)}, "/tf_static")
    rows, times_s = build_rows(
        bag, tmp_path, format_rig(f"[{format_tf('base', 'tool')}, {format_tf('tool', 'flange')}]")
    )
    lengths = np.where(times_s < 1.011, 0.1, 0.2)
    assert rows.values[STATE][:, [1, 6]] == pytest.approx(np.c_[lengths, -lengths])


def test_dropout_of_one_edge_is_gap(tmp_path):
    bag = BagBuilder()
    for time_s in make_sample_times(3, 20):
        add_transforms(bag, time_s, {("base", "arm"): IDENTITY})
        if not 1 < time_s < 2:
            add_transforms(bag, time_s, {("arm", "tool"): IDENTITY})
    timeline = build_bag_timeline(bag, tmp_path, format_rig(format_tf("base", "tool")))
    assert [gap.reason for gap in timeline.find_gaps(timeline.start_ns, timeline.end_ns)] == ["/tf silent for 1.00 s"]


def test_edge_that_starts_after_tree_probe_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr("clapboard.timeline.poses.recorded.TREE_PROBE_MESSAGE_COUNT", 1)
    bag = add_transforms(BagBuilder(), 0, {("map", "base"): IDENTITY})
    for time_s in make_sample_times(2, 10, 0.1):
        add_transforms(bag, time_s, {("base", "tool"): build_shift(time_s)})
    rows, times_s = build_rows(bag, tmp_path, format_rig(format_tf("base", "tool")))
    assert rows.values[STATE][:, 0] == pytest.approx(times_s)


@pytest.mark.parametrize(
    ("edges", "message"),
    [
        (
            ["base tool0"],
            r"has no frame 'tool'\. Did you mean 'tool0'\? The frames are: base, tool0\. .* base -> tool0",
        ),
        (["base arm", "hand tool"], r"does not connect 'base' to 'tool'.* base -> arm, hand -> tool"),
        (["base arm", "arm tool", "tool base"], r"has a cycle: (\w+ -> ){3}\w+\..*The tree is"),
        (["base tool", "desk tool"], "gives 'tool' several parents: base, desk"),
    ],
)
def test_tf_tree_without_one_chain_is_rejected_with_its_edges(tmp_path, edges, message):
    bag = BagBuilder()
    for edge in edges:
        add_transforms(bag, 0, {tuple(edge.split()): IDENTITY})
    with pytest.raises(ClapboardError, match=message):
        build_bag_timeline(bag, tmp_path, format_rig(format_tf("base", "tool")))


def test_urdf_file_is_embedded_in_recording(tmp_path):
    (config := tmp_path / "config").mkdir()
    (config / "arm.urdf").write_text(f"<?xml version='1.0' encoding='utf-8'?>\n<!-- Größe -->\n{SCARA_URDF}")
    (config / "rig.yaml").write_text(format_rig(format_tf("base_link", "tool0", "urdf: arm.urdf")))
    directory = build_scara_bag("").write_recording(tmp_path / "bag", load_rig(config / "rig.yaml").text)
    shutil.rmtree(config)
    recording = open_recording(directory)
    values = build_timeline(recording, resolve_rig(recording).rig).sample_feature(STATE, [to_timestamp_ns(1)])
    assert values[0] == pytest.approx([0.3, 0.3, 0.25, np.pi / 2**0.5, np.pi / 2**0.5, 0])


def test_mimic_joint_follows_its_source_joint(tmp_path):
    urdf = SCARA_URDF.replace(
        '<child link="forearm"/>', '<child link="forearm"/><mimic joint="shoulder" multiplier="-1"/>'
    )
    rig_text = format_rig(format_tf("base_link", "quill", "urdf: /robot_description, convert: deg_to_rad"))
    rows, _ = build_rows(build_scara_bag(urdf, (90, 7, 0, 0)), tmp_path, rig_text)
    assert rows.values[STATE][0] == pytest.approx([0.3, 0.3, 0.4, 0, 0, 0], abs=1e-7)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("</robot>", "", "URDF on /robot_description is not valid XML: .*line"),
        ("tool0", "tcp", "has no frame 'tool0'.*The frames are: base_link, flange, forearm, quill, tcp"),
        ('<link name="quill"/>', "", "'lift' refers to the undefined link 'quill'.*The links are: base_link"),
        ('<parent link="base_link"/>', '<parent link="base_link"/>' + '<mimic joint="knee"/>', "The joints are: "),
        ('xyz="0 0 0.4"', 'xyz="0 0 ${height}"', "line 4: the joint 'shoulder' is invalid"),
        ('<parent link="quill"/>', "", "the joint 'wrist' is invalid"),
        ('xyz="0 0 -1"', 'xyz="0 0 0"', "'lift' has an invalid origin or axis"),
        ("prismatic", "floating", "'lift' is floating"),
        (
            "</robot>",
            '<joint name="j" type="fixed"><parent link="tool0"/><child link="base_link"/></joint></robot>',
            "cycle",
        ),
        ("</robot>", '<x:include xmlns:x="http://ros.org/wiki/xacro"/></robot>', "has xacro macros"),
        ('name="elbow"', 'name="knee"', "/joint_states has no joint 'knee'.*shoulder, elbow"),
    ],
)
def test_broken_urdf_is_rejected_with_cause(tmp_path, capsys, old, new, message):
    rig_text = format_rig(format_tf("base_link", "tool0", "urdf: /robot_description"))
    with pytest.raises(ClapboardError, match=message):
        build_bag_timeline(build_scara_bag(SCARA_URDF.replace(old, new)), tmp_path, rig_text)
    assert not capsys.readouterr().err


def test_urdf_that_changes_during_recording_is_rejected(tmp_path):
    bag = build_scara_bag().add_scalar("/robot_description", 1, SCARA_URDF.replace("0 0 -0.1", "0 0 -0.2"))
    with pytest.raises(ClapboardError, match="changes between 'base_link' and 'tool0'"):
        build_bag_timeline(bag, tmp_path, format_rig(format_tf("base_link", "tool0", "urdf: /robot_description")))


def test_sample_tool_pose_through_tf_equals_controller_pose(samples):
    sources = f"[{format_tf('base_link', 'tool0')}, {format_tf('base', 'tool0_controller')}]"
    timeline = load_timeline(samples / "cases/tf_tool_pose/input.mcap", format_rig(sources))
    values = timeline.build_rows(timeline.start_ns, timeline.end_ns, 30).values[STATE]
    assert abs(values[:, :6] - values[:, 6:]).max() < 5e-3


def test_pose_that_changes_frame_is_rejected_and_its_plain_columns_warn(tmp_path):
    bag = add_poses(BagBuilder(), "/pose", [0, 0.02], lambda _: IDENTITY, frame="link0")
    add_poses(bag, "/pose", [0.04, 0.06], lambda _: IDENTITY, frame="tool0")
    with pytest.raises(ClapboardError, match=r"/pose changes its frame_id \(link0, tool0\)"):
        build_bag_timeline(bag, tmp_path, format_rig("{topic: /pose, rotation: rpy}"))
    timeline = build_bag_timeline(bag, tmp_path / "plain", format_rig("{topic: /pose}"))
    assert any("changes its frame_id" in warning for warning in timeline.warnings)
