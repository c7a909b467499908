import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from clapboard.episodes.segmentation.idle import compute_activity
from clapboard.episodes.segmentation.motion import detect_position_motion, detect_velocity_motion, find_runs
from clapboard.episodes.segmentation.segmenter import segment_recording
from clapboard.episodes.settings import SegmentationSettings
from clapboard.errors import ClapboardError
from tests.support.bags import START_NS, BagBuilder, make_sample_times
from tests.support.episodes import motion
from tests.support.episodes.motion import ENCODER_STEP_RAD, RATE_HZ, quantize_values, record_motion_timeline
from tests.support.episodes.takes import load_timeline

DEGREES_PER_RADIAN = math.degrees(1)


def find_idle_spans_s(timeline, **settings):
    takes = segment_recording(timeline, SegmentationSettings(segment="idle", **settings)).takes
    return (np.array([(take.start_ns, take.end_ns) for take in takes]).reshape(-1, 2) - START_NS) / 1e9


def approximate_spans(*spans, tolerance_s=0.15):
    return pytest.approx(np.array(spans), abs=tolerance_s)


def interpolate_column(*points, duration_s):
    """Return [samples, 1] at RATE_HZ, interpolated linearly through the (time_s, value) `points`."""
    return np.interp(make_sample_times(duration_s, RATE_HZ), *zip(*points, strict=True))[:, None]


@pytest.mark.parametrize("noise_rad", [0, 0.001])
def test_idle_detects_every_simulated_take(tmp_path, noise_rad):
    assert motion.score_simulated_motion(tmp_path / "bag", 10, seed=7, noise_rad=noise_rad) == (10, 10, 0)


@pytest.mark.parametrize(
    ("feature", "scale"), [("action", 1), ("action", DEGREES_PER_RADIAN), ("observation.state", 1)]
)
@pytest.mark.slow
def test_idle_detects_real_motion_between_noisy_rests(samples, tmp_path, feature, scale):
    episodes = motion.load_real_episodes(samples, feature)
    score = motion.score_real_motion(tmp_path / "bag", 50, seed=11, episodes=episodes, scale=scale)
    assert score.detected_count >= 0.98 * score.episode_count
    assert score.spurious_count == 0


def test_idle_detects_real_velocity_commands(samples, tmp_path):
    assert motion.score_real_velocities(tmp_path / "bag", 20, 12, motion.load_real_episodes(samples)) == (20, 20, 0)


@pytest.mark.parametrize(
    ("gripper_range", "arm_scale"), [(0.04, 1), (100, 1), (0.04, DEGREES_PER_RADIAN), (1, DEGREES_PER_RADIAN)]
)
def test_idle_detects_gripper_only_motion(tmp_path, gripper_range, arm_scale):
    assert motion.score_gripper_motion(tmp_path / "bag", 10, 13, gripper_range, arm_scale) == (10, 10, 0)


@pytest.mark.parametrize("scale", [1, DEGREES_PER_RADIAN])
@pytest.mark.parametrize("rest", ["jitter", "high_noise", "flicker", "sag", "spikes", "filtered"])
def test_position_motion_of_resting_arm_is_empty(rest, scale):
    rng, pose = np.random.default_rng(3), np.tile([1.2, -0.7, 0.01, 2.0, 0.4, -0.02], (30_000, 1))
    noise = rng.normal(0, 0.002, pose.shape)
    values = {
        "jitter": lambda: quantize_values(pose, rng),
        "high_noise": lambda: pose + 5 * noise,
        "flicker": lambda: pose + ENCODER_STEP_RAD * (np.cumsum(rng.random(pose.shape) < 0.005, axis=0) % 2),
        "sag": lambda: quantize_values(pose + 0.00002 * np.arange(len(pose))[:, None] * [1, 0, 0, 1, 0, 0], rng),
        "spikes": lambda: quantize_values(pose, rng) + (np.arange(len(pose)) % 700 == 350)[:, None],
        "filtered": lambda: pose + sum(np.roll(noise, shift, axis=0) for shift in range(25)) / 5,
    }[rest]()
    assert not detect_position_motion(scale * values).is_moving.any()


def test_pause_splits_take_only_if_it_lasts_rest_s(tmp_path):
    values = interpolate_column((0, 1), (1, 1), (2, 2), (3.7, 2), (4.7, 1), (7, 1), (8, 2), duration_s=9)
    timeline = record_motion_timeline(tmp_path / "bag", values)
    assert find_idle_spans_s(timeline) == approximate_spans((1, 4.7), (7, 8))
    assert find_idle_spans_s(timeline, idle_rest_s=0.5) == approximate_spans((1, 2), (3.7, 4.7), (7, 8))
    assert find_idle_spans_s(timeline, idle_rest_s=3) == approximate_spans((1, 8))


def test_configured_threshold_is_in_feature_units(tmp_path):
    timeline = record_motion_timeline(
        tmp_path / "bag", interpolate_column((0, 40), (3, 40), (5, 44), (9, 44), (10, 90), duration_s=13)
    )
    assert find_idle_spans_s(timeline) == approximate_spans((3, 5), (9, 10))
    assert find_idle_spans_s(timeline, idle_threshold=5) == approximate_spans((9, 10))


def test_constant_undeclared_velocity_is_motion(tmp_path):
    command = interpolate_column((0, 0), (2.99, 0), (3, 0.2), (8, 0.2), (8.01, 0), duration_s=11)
    timeline = record_motion_timeline(tmp_path / "bag", command, state=1 + np.cumsum(command, axis=0) / RATE_HZ)
    assert find_idle_spans_s(timeline) == approximate_spans((3, 8))


def test_constant_nonzero_position_is_rest(tmp_path):
    command = interpolate_column((0, 0), (3, 0), (4, 1), (8, 1), (9, 0), duration_s=11)
    assert find_idle_spans_s(record_motion_timeline(tmp_path / "bag", command, state=command)) == approximate_spans(
        (3, 4), (8, 9)
    )


def test_intermittent_twist_and_held_gripper_are_both_motion(tmp_path):
    bag = (
        BagBuilder()
        .add_joint_states("/state", make_sample_times(14, 30), ["a"], lambda _: [1])
        .add_scalar("/grip", 0, 1.0)
    )
    for time_s in make_sample_times(6, 30, start_s=2):
        bag.add_message("/twist", "geometry_msgs/msg/Twist", time_s, {"linear": {"x": 0.1}})
    bag.add_scalar("/grip", 10, 0.0).add_scalar("/grip", 11, 1.0)
    rig = """features:
      observation.state: {topic: /state, joints: [a]}
      action: [{topic: /twist, on_silence: zero}, {topic: /grip, names: [grip], on_silence: hold}]"""
    assert find_idle_spans_s(load_timeline(bag.write_recording(tmp_path / "bag", rig))) == approximate_spans(
        (2, 6), (10, 11), tolerance_s=0.2
    )


def test_angle_that_wraps_at_rest_is_not_motion(tmp_path):
    angles = np.pi + np.random.default_rng(0).normal(0, 0.001, (300, 1))
    timeline = record_motion_timeline(tmp_path / "bag", (angles + np.pi) % (2 * np.pi) - np.pi)
    result = segment_recording(timeline, SegmentationSettings(segment="idle"))
    assert result.takes == []
    assert "never stays over 0.01" in result.warnings[0]


def test_jump_splits_takes_and_belongs_to_neither(tmp_path):
    sawtooth = (make_sample_times(9, RATE_HZ)[:-1, None] + 0.001) % 3
    episodes_section = "{idle: {jump: {topic: /command, by: 1}}}"
    timeline = record_motion_timeline(tmp_path / "bag", sawtooth, episodes_section=episodes_section)
    takes = segment_recording(timeline, SegmentationSettings(segment="idle")).takes
    assert len(takes) == 3
    for take in takes:
        values = timeline.build_rows(take.start_ns, take.end_ns, 30).values["action"][:, 0]
        assert np.all(np.diff(values) >= 0)
        assert np.ptp(values) > 2.8


def test_activity_has_speed_threshold_and_intervals(tmp_path):
    activity = compute_activity(
        record_motion_timeline(tmp_path / "bag", interpolate_column((0, 1), (3, 1), (5, 2), duration_s=8))
    )
    times_s = (activity.time_ns - START_NS) / 1e9
    assert activity.speed[(times_s > 3.5) & (times_s < 4.5)] == pytest.approx(0.5, abs=0.05)
    assert activity.speed[times_s < 2].max() < activity.threshold == 0.01
    assert len(activity.take_intervals_ns) == 1


def test_unknown_idle_feature_error_suggests_existing_feature(tmp_path):
    timeline = record_motion_timeline(tmp_path / "bag", np.zeros((30, 1)), episodes_section="{idle: {feature: acton}}")
    with pytest.raises(ClapboardError, match="Did you mean 'action'"):
        find_idle_spans_s(timeline)


@given(
    arrays(np.float64, st.tuples(st.integers(1, 400), st.integers(1, 3)), elements=st.floats(-1e6, 1e6)),
    st.floats(0.1, 10),
)
def test_motion_of_any_signal_has_finite_speed_per_sample(values, rest_s):
    for detect_motion in (detect_position_motion, detect_velocity_motion):
        result = detect_motion(values, rest_s=rest_s)
        assert result.speed.shape == result.is_moving.shape == (len(values),)
        assert np.isfinite(result.speed).all()


@given(arrays(bool, st.integers(0, 60)))
def test_find_runs_covers_exactly_the_true_elements(mask):
    assert [index for first, last in find_runs(mask) for index in range(first, last + 1)] == np.flatnonzero(
        mask
    ).tolist()


def test_deflected_stick_is_motion_and_resting_trigger_is_not(tmp_path):
    bag = BagBuilder()
    for time_s in make_sample_times(14, 20):
        bag.add_stamped_message("/joy", "sensor_msgs/msg/Joy", time_s, {"axes": [0.6 * (3 <= time_s < 9), 1.0]})
    rig = "features: {action: {topic: /joy, fields: [axes], names: [stick, trigger]}}"
    assert find_idle_spans_s(load_timeline(bag.write_external_mcap(tmp_path / "joy.mcap"), rig)) == approximate_spans(
        (3, 9)
    )


def test_single_command_step_is_below_default_min_length(tmp_path):
    bag = BagBuilder().add_joint_states(
        "/command", make_sample_times(8, 100), ["gripper"], lambda time_s: [float(time_s > 4)]
    )
    timeline = load_timeline(bag.write_external_mcap(tmp_path / "step.mcap"), "features: {action: {topic: /command}}")
    result = segment_recording(timeline, SegmentationSettings(segment="idle"))
    assert [take.duration_s < result.config.min_length_s for take in result.takes] == [True]
    assert segment_recording(timeline, SegmentationSettings(segment="idle", min_length_s=0)).config.min_length_s == 0
