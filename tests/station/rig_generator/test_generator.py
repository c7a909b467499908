"""Rigs generated from bags."""

import json
import math
from pathlib import Path

import numpy as np
import pytest

from clapboard.errors import ClapboardError
from clapboard.recording.reader import open_recording
from clapboard.rig.features import NextState
from clapboard.rig.loader import parse_rig
from clapboard.station.rig_generator.generator import generate_rig
from clapboard.station.rig_generator.yaml_writer import format_rig_yaml
from clapboard.station.topic_sample import sample_recording_topics
from clapboard.timeline.builder import build_timeline
from tests.support.bags import BagBuilder, build_simple_bag, make_sample_times
from tests.support.command import run_clapboard

TIMES_S = make_sample_times(3, 20)
CONTROLLER_TYPE = "control_msgs/msg/JointTrajectoryControllerState"
POINT_TYPE = "trajectory_msgs/JointTrajectoryPoint"
DEFINITIONS = {
    CONTROLLER_TYPE: f"std_msgs/Header header\nstring[] joint_names\n{POINT_TYPE} reference\n{POINT_TYPE} feedback"
}


def build_arm_bag(*topics):
    """Return a bag with the joints pan and lift on each of `topics`, by default /joint_states."""
    bag = BagBuilder(DEFINITIONS)
    for topic in topics or ["/joint_states"]:
        bag.add_joint_states(topic, TIMES_S, ["pan", "lift"], lambda time_s: [time_s, time_s])
    return bag


def generate_for_path(bag_path):
    return generate_rig(sample_recording_topics(open_recording(bag_path)), bag_path.name)


@pytest.fixture
def generate_valid_rig(tmp_path):
    """A function that returns the parsed rig for a bag, after asserting that it gives a timeline without gaps."""

    def generate_valid_rig(bag):
        bag_path = bag.write_external_mcap(tmp_path / "bag.mcap")
        rig = parse_rig(format_rig_yaml(generate_for_path(bag_path)), "generated")
        timeline = build_timeline(open_recording(bag_path), rig)
        assert timeline.end_ns - timeline.start_ns > 2e9
        assert not timeline.find_gaps(timeline.start_ns, timeline.end_ns)
        return rig

    return generate_valid_rig


def test_action_is_next_state_without_a_command(generate_valid_rig):
    rig = generate_valid_rig(build_arm_bag())
    assert rig.fps == 20
    assert rig.features["observation.state"][0].joints == ("pan", "lift")
    assert isinstance(rig.features["action"], NextState)


def test_controller_reference_is_preferred_and_ordered_like_state(generate_valid_rig):
    bag = build_arm_bag("/joint_states", "/leader/joint_states")
    for time_s in TIMES_S:
        point = {"positions": [time_s, time_s]}
        fields = {"joint_names": ["lift", "pan"], "reference": point, "feedback": point}
        bag.add_stamped_message("/arm/controller_state", CONTROLLER_TYPE, time_s, fields)
    trajectory = {"joint_names": ["pan"], "points": [{"positions": [1]}]}
    bag.add_message("/arm/joint_trajectory", "trajectory_msgs/msg/JointTrajectory", 0, trajectory)
    ((state,), (action,)) = generate_valid_rig(bag).sources.values()
    assert state.topic == "/joint_states"
    assert action.topic == "/arm/controller_state"
    assert action.joints == ("pan", "lift")
    assert action.fields == ("reference.positions",)


def test_intermittent_positions_are_held_and_velocities_zeroed(generate_valid_rig):
    bag = build_arm_bag("/joint_states", "/joint_command")
    bag.add_scalar("/gripper/command", 0, 1.0).add_scalar("/gripper/command", 2, 0.0)
    for time_s in [*make_sample_times(1, 20, 0.5), *make_sample_times(2.5, 20, 2)]:
        bag.add_message("/cmd_vel", "geometry_msgs/msg/Twist", time_s, {"linear": {"x": 1.0}})
    on_silence = {source.topic: source.on_silence for source in generate_valid_rig(bag).features["action"]}
    assert on_silence == {"/joint_command": "gap", "/cmd_vel": "zero", "/gripper/command": "hold"}


@pytest.mark.parametrize("robots", [("left", "right"), ("arm1", "arm2")])
def test_two_arms_with_same_joint_names_get_prefixes(generate_valid_rig, robots):
    topics = [f"/{robot}/{role}/joint_states" for robot in robots for role in ("leader", "follower")]
    rig = generate_valid_rig(build_arm_bag(*topics))
    for feature, role in (("observation.state", "follower"), ("action", "leader")):
        sources = rig.sources[feature]
        assert [source.topic for source in sources] == [f"/{robot}/{role}/joint_states" for robot in robots]
        assert [source.names for source in sources] == [(f"{robot}_pan", f"{robot}_lift") for robot in robots]


def test_unnamed_command_that_matches_no_joint_gets_placeholder_names(generate_valid_rig):
    bag = build_arm_bag()
    for time_s in TIMES_S:
        fields = {"data": [math.cos(9 * time_s), 5]}
        bag.add_message("/forward_controller/commands", "std_msgs/msg/Float64MultiArray", time_s, fields)
    assert generate_valid_rig(bag).sources["action"][0].names == ("command_0", "command_1")


@pytest.mark.slow
def test_unnamed_command_is_matched_from_sparse_samples_of_a_long_bag(generate_valid_rig):
    def compute_positions(time_s):
        return [math.sin(time_s), math.sin(1.7 * time_s)]

    bag = BagBuilder().add_joint_states("/joint_states", make_sample_times(150, 12), ["pan", "lift"], compute_positions)
    for time_s in make_sample_times(150, 17, start_s=0.7):
        bag.add_message(
            "/commands", "std_msgs/msg/Float64MultiArray", time_s, {"data": compute_positions(time_s)[::-1]}
        )
    (action,) = generate_valid_rig(bag).sources["action"]
    assert (action.fields, action.names) == (("data[1]", "data[0]"), ("pan", "lift"))


def test_reader_error_is_listed_without_message_location(tmp_path):
    bag = build_arm_bag()
    for time_s, data in ((0, [1, 2]), (1, [1])):
        bag.add_message("/commands", "std_msgs/msg/Float64MultiArray", time_s, {"data": data})
    rig = generate_for_path(bag.write_external_mcap(tmp_path / "bag.mcap"))
    assert rig.unused_topics["/commands"].startswith("it has 1 values")


def test_joint_that_is_never_finite_is_omitted(generate_valid_rig):
    bag = BagBuilder().add_joint_states("/joint_states", TIMES_S, ["pan", "mimic"], lambda time_s: [time_s, math.nan])
    assert generate_valid_rig(bag).sources["observation.state"][0].joints == ("pan",)


def test_cameras_are_ordered_without_duplicate_short_or_corrupt_ones(generate_valid_rig):
    bag = build_arm_bag().add_images("/a_wrist/color/image_raw/compressed", TIMES_S)
    bag.add_images("/top/image_raw", TIMES_S, raw=True).add_images("/top/image_raw/compressed", TIMES_S)
    bag.add_images("/brief/compressed", TIMES_S[:5])
    for index, time_s in enumerate(TIMES_S):
        depth = {"width": 4, "height": 4, "step": 8, "encoding": "16UC1", "data": np.full(32, index, np.uint8)}
        bag.add_stamped_message("/a_wrist/depth/image_rect_raw", "sensor_msgs/msg/Image", time_s, depth)
        bag.add_stamped_message("/broken", "sensor_msgs/msg/Image", time_s, depth | {"encoding": "rgb8"})
    names = [key.removeprefix("observation.images.") for key in generate_valid_rig(bag).cameras]
    assert names == ["top", "a_wrist", "a_wrist_depth"]


def test_task_done_and_reward_topics_configure_episodes(generate_valid_rig):
    bag = build_arm_bag().add_scalar("/env/done", 1, True).add_scalar("/task", 0, "wave")
    episodes = generate_valid_rig(bag.add_scalar("/env/reward", 1, 1.0)).episodes
    assert episodes.segment == "done"
    assert episodes.done.topic == "/env/done"
    assert episodes.reward.topic == "/env/reward"
    assert episodes.task_topic == "/task"


@pytest.mark.parametrize("output", ["rig.yaml", "-"])
def test_init_without_state_warns_in_terminal_and_file(tmp_path, output):
    bag_path = BagBuilder().add_images("/cam/compressed", TIMES_S[:5]).write_external_mcap(tmp_path / "bag.mcap")
    result = run_clapboard("init", bag_path, "--out", output, cwd=tmp_path)
    assert "has no observation.state" in result.stderr
    assert "has no observation.state" in result.stdout + "".join(map(Path.read_text, tmp_path.glob("*.yaml")))


def test_init_writes_rig_and_never_overwrites_it(tmp_path):
    bag_path = build_simple_bag(0.5).write_external_mcap(tmp_path / "my bag.mcap")
    assert f"clapboard export '{bag_path}' --rig rig.yaml" in run_clapboard("init", bag_path, cwd=tmp_path).stderr
    (tmp_path / "rig.yaml").write_text("edited")
    assert "never overwritten" in run_clapboard("init", bag_path, cwd=tmp_path, status=2).stderr
    assert (tmp_path / "rig.yaml").read_text() == "edited"


@pytest.mark.parametrize(
    ("name", "expected_error"),
    [
        ("all_types_mcap", r"(?s)needs 921600 bytes.*joint_state \(JointState\): only 2 messages"),
        ("ros1_image_codecs/raw.bag", "only 1 message"),
        ("ros1_image_codecs/compressed.bag", "only 1 message"),
        ("ros1_image_codecs/compressedDepth.bag", "only 1 message"),
        ("split_mcap", r"AAA \(String\): not joints"),
        ("file_zstd_mcap", r"/rosout \(Log\): not joints"),
        ("message_zstd_db3", r"/topic \(String\): not joints"),
        ("file_zstd_db3_no_metadata", r"/topic \(String\): not joints"),
    ],
)
def test_sample_bag_without_stream_is_rejected_with_reason(sample_bags, name, expected_error):
    with pytest.raises(ClapboardError, match=expected_error):
        generate_for_path(sample_bags / name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected_duration_s"),
    [
        ("sim_time_mcap", 93),
        ("plain_db3", 62.6),
        ("ros1_joint_states.bag", 2.7),
        ("sensor_msgs.mcap", 1.4),
        ("json_image.mcap", 1),
    ],
)
def test_sample_bag_exports_with_generated_rig(samples, tmp_path, name, expected_duration_s):
    bag_path = samples / "bags" / name
    (tmp_path / "rig.yaml").write_text(format_rig_yaml(generate_for_path(bag_path)))
    options = ["--rig", "rig.yaml", "--out", "dataset", "--task", "move", "--workers", 1]
    run_clapboard("export", bag_path, *options, cwd=tmp_path)
    info = json.loads((tmp_path / "dataset" / "meta" / "info.json").read_text())
    assert info["total_frames"] / info["fps"] == pytest.approx(expected_duration_s, rel=0.02, abs=0.15)
