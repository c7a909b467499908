import av
import numpy as np
import pytest

import clapboard
from clapboard.errors import ClapboardError
from clapboard.recording.image_reader import read_images
from clapboard.recording.reader import open_recording
from clapboard.recording.topic import TopicKind
from clapboard.rig.features import Source
from tests.support.bags import (
    encode_jpeg,
    make_numbered_image,
    make_sample_times,
    read_image_number,
    to_timestamp_ns,
)
from tests.support.command import run_clapboard
from tests.support.protobuf import define_class, load_foxglove_class, make_timestamp, write_protobuf_mcap

STAMP = make_timestamp(0.5)
POSITION, ROTATION = {"x": 1, "y": 0, "z": 3}, {"x": 0, "y": 0.6, "z": 0, "w": 0.8}
POSE = {"position": POSITION, "orientation": ROTATION}
POSE_VALUES = [*POSITION.values(), *ROTATION.values()]
TRANSFORM = {"timestamp": STAMP, "parent_frame_id": "base", "child_frame_id": "tool", "rotation": ROTATION}
ABC_FIELDS = "google.protobuf.Timestamp timestamp; repeated double position; repeated double torque"
RobotState, GripperState = define_class("abc", RobotState=ABC_FIELDS), define_class("abc", GripperState=ABC_FIELDS)
Instruction = define_class("abc", Instruction="google.protobuf.Timestamp timestamp; string data")
TrossenJointState = define_class(
    "trossen_sdk.msg",
    Timestamp="google.protobuf.Timestamp monotonic; google.protobuf.Timestamp realtime",
    JointState="Timestamp ts; uint64 seq; repeated float positions; repeated float velocities; repeated float efforts",
)


def record_message(tmp_path, message):
    return open_recording(write_protobuf_mcap(tmp_path / "a.mcap", [(1, "/a", message)]))


def export_generated_rig(path):
    """Run `init` and `export` on `path`. Returns row 30, and the time at which its numbered image was captured."""
    rig_path, output_directory = path.with_name("rig.yaml"), path.with_name("dataset")
    run_clapboard("init", path, "--out", rig_path)
    run_clapboard("export", path, "--rig", rig_path, "--out", output_directory, "--workers", 1)
    frame = clapboard.open_dataset(output_directory).frame(0, 30)
    (image,) = (value for key, value in frame.items() if key.startswith("observation.images."))
    return frame, read_image_number(image) / 30


def read_columns(recording, **source_keys):
    data = recording.read_numeric_source(Source(topic="/a", **source_keys))
    return dict(zip(data.names, data.streams[0].values[0].tolist(), strict=True))


@pytest.mark.parametrize(
    ("name", "fields", "expected_type", "path"),
    [
        ("PoseInFrame", {"pose": POSE}, "geometry_msgs/msg/PoseStamped", "pose"),
        ("PosesInFrame", {"poses": [POSE]}, "geometry_msgs/msg/PoseArray", "poses[0]"),
        ("Odometry", {"pose": POSE}, "nav_msgs/msg/Odometry", "pose.pose"),
    ],
)
def test_foxglove_pose_reads_as_ros_type(tmp_path, name, fields, expected_type, path):
    recording = record_message(tmp_path, load_foxglove_class(name)(timestamp=STAMP, frame_id="base", **fields))
    topic = recording.get_topic("/a")
    assert (topic.type_name, topic.times.stamp_ns.tolist()) == (expected_type, [to_timestamp_ns(0.5)])
    assert list(read_columns(recording, fields=(path,)).values()) == POSE_VALUES
    assert next(recording.iter_messages("/a"))[1].header.frame_id == "base"


@pytest.mark.parametrize(
    ("name", "fields"), [("FrameTransform", TRANSFORM), ("FrameTransforms", {"transforms": [TRANSFORM]})]
)
def test_foxglove_transform_without_translation_reads_as_tf_rotation(tmp_path, name, fields):
    recording = record_message(tmp_path, load_foxglove_class(name)(**fields))
    assert recording.get_topic("/a").type_name == "tf2_msgs/msg/TFMessage"
    (transform,) = next(recording.iter_messages("/a"))[1].transforms
    assert (transform.header.frame_id, transform.header.stamp.nanosec) == ("base", 500_000_000)
    assert list(read_columns(recording, fields=("transforms[tool].transform",)).values()) == [0, 0, 0, *POSE_VALUES[3:]]


def test_foxglove_joint_states_select_by_name_and_never_invent_an_unset_quantity(tmp_path):
    joints = [{"name": "a", "position": 0, "velocity": 2}, {"name": "b", "position": 1}]
    recording = record_message(tmp_path, load_foxglove_class("JointStates")(timestamp=STAMP, joints=joints))
    assert read_columns(recording, joints=("b", "a")) == {"b": 1, "a": 0}
    assert read_columns(recording, joints=("a",), field="velocity") == {"a": 2}
    with pytest.raises(ClapboardError, match="'b' of /a is never a finite number"):
        read_columns(recording, field="velocity")
    with pytest.raises(ClapboardError, match="has the effort of a, b"):
        read_columns(recording, field="effort")


def test_trossen_joint_state_has_numbered_joints_and_wall_clock_stamp(tmp_path):
    stamps = {"monotonic": {"seconds": 7}, "realtime": STAMP}
    recording = record_message(tmp_path, TrossenJointState(ts=stamps, positions=[1, 2], efforts=[3, 4]))
    assert recording.get_topic("/a").times.stamp_ns.tolist() == [to_timestamp_ns(0.5)]
    assert read_columns(recording) == {"joint_0": 1, "joint_1": 2}
    assert read_columns(recording, field="effort") == {"joint_0": 3, "joint_1": 4}
    assert read_columns(recording, fields=("positions",), names=("a", "b")) == {"a": 1, "b": 2}


def test_custom_type_with_position_array_is_not_joints(tmp_path):
    recording = record_message(tmp_path, define_class("acme", Marker3="repeated double position")(position=[1, 2, 3]))
    assert recording.get_topic("/a").type_name == "acme.Marker3"


@pytest.mark.parametrize("name", ["Log", "CameraCalibration", "SceneUpdate", "PointCloud"])
def test_foxglove_visualization_type_is_not_a_signal(tmp_path, name):
    topic = record_message(tmp_path, load_foxglove_class(name)()).get_topic("/a")
    assert (topic.kind, topic.decode_error) == (TopicKind.OTHER, None)


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("RawImage", {"width": 2, "height": 2, "step": 6, "encoding": "rgb8", "data": bytes(range(12))}),
        ("CompressedImage", {"format": "jpeg", "data": encode_jpeg(make_numbered_image(3))}),
        ("CompressedVideo", {"format": "h264", "data": b"\0\0\0\1\x65"}),
    ],
)
def test_foxglove_image_has_its_data_and_stamp(tmp_path, name, fields):
    stream = record_message(tmp_path, load_foxglove_class(name)(timestamp=STAMP, **fields)).get_image_stream("/a")
    (image,) = read_images(stream.refs)
    assert (bytes(image.data), image.width) == (fields["data"], fields.get("width", 0))
    assert stream.times.stamp_ns.tolist() == [to_timestamp_ns(0.5)]


@pytest.mark.slow
def test_init_and_export_abc_layout_give_states_actions_images_and_task(tmp_path):
    image_class, messages = load_foxglove_class("CompressedImage"), [(0, "/instruction", Instruction(data="fold"))]
    for frame, time_s in enumerate(make_sample_times(2, 30)):
        data = encode_jpeg(make_numbered_image(frame))
        messages.append(
            (time_s, "/top-camera", image_class(timestamp=make_timestamp(time_s), data=data, format="jpeg"))
        )
    for time_s in make_sample_times(2, 120):
        for side, side_offset in (("left", 0), ("right", 0.5)):
            for role, role_offset in (("state", 0), ("action", 0.05)):
                stamp, value = make_timestamp(time_s), time_s / 4 + side_offset + role_offset
                arm = RobotState(timestamp=stamp, position=[value, -value], torque=[0, 0])
                messages.append((time_s, f"/{side}-arm-{role}", arm))
                messages.append((time_s, f"/{side}-ee-{role}", GripperState(timestamp=stamp, position=[value / 2])))
    frame, time_s = export_generated_rig(write_protobuf_mcap(tmp_path / "episode.mcap", messages))
    assert frame["task"] == "fold"
    for key, role_offset in (("observation.state", 0), ("action", 0.05)):
        left = time_s / 4 + role_offset
        expected = [value * factor for value in (left, left + 0.5) for factor in (1, -1, 0.5)]
        np.testing.assert_allclose(frame[key], expected, atol=0.003)


@pytest.mark.slow
def test_init_and_export_trossen_layout_give_follower_state_leader_action_video_and_task(tmp_path):
    video_class, frame_times_s = load_foxglove_class("CompressedVideo"), make_sample_times(2, 30)
    encoder = av.CodecContext.create("libx264", "w")
    encoder.width, encoder.height, encoder.pix_fmt, encoder.options = 64, 48, "yuv420p", {"tune": "zerolatency"}
    messages = []
    for frame, time_s in enumerate(frame_times_s):
        (packet,) = encoder.encode(av.VideoFrame.from_ndarray(make_numbered_image(frame), "rgb24"))
        video = video_class(timestamp=make_timestamp(time_s), data=bytes(packet), format="h264")
        messages.append((time_s, "/cameras/camera_high/image", video))
    for sequence, time_s in enumerate(make_sample_times(2, 120)):
        for role, offset in (("follower", 0), ("leader", 0.05)):
            stamps, value = {"realtime": make_timestamp(time_s)}, time_s / 4 + offset
            joints = TrossenJointState(ts=stamps, seq=sequence, positions=[value, -value])
            messages.append((time_s, f"{role}_left/joints/state", joints))
    metadata = {"trossen_sdk_recording": {"task_description": "stack"}}
    frame, time_s = export_generated_rig(write_protobuf_mcap(tmp_path / "episode.mcap", messages, metadata))
    assert frame["task"] == "stack"
    for key, offset in (("observation.state", 0), ("action", 0.05)):
        np.testing.assert_allclose(frame[key], np.array([1, -1]) * (time_s / 4 + offset), atol=0.003)


@pytest.mark.slow
def test_export_tf_chain_of_foxglove_transforms_gives_composed_pose(tmp_path):
    transform_class, messages = load_foxglove_class("FrameTransform"), []
    for time_s in make_sample_times(1, 60):
        for parent, child, translation in (("base", "arm", {"x": 1}), ("arm", "tool", {"y": 2})):
            fields = {"parent_frame_id": parent, "child_frame_id": child, "translation": translation}
            messages.append(
                (time_s, "/tf", transform_class(timestamp=make_timestamp(time_s), rotation={"w": 1}, **fields))
            )
    path = write_protobuf_mcap(tmp_path / "a.mcap", messages)
    features = "{observation.state: {tf: {parent: base, child: tool}}, action: {from: next_state}}"
    (tmp_path / "rig.yaml").write_text(f"fps: 30\nfeatures: {features}")
    run_clapboard("export", path, "--rig", tmp_path / "rig.yaml", "--task", "hold", "--out", tmp_path / "dataset")
    assert clapboard.open_dataset(tmp_path / "dataset").frame(0, 5)["observation.state"].tolist() == [
        1,
        2,
        0,
        0,
        0,
        0,
        1,
    ]
