"""Dropouts, frozen images and lost frames."""

import json

import numpy as np
import pytest

from clapboard.timeline.rows import GapKind
from tests.support.bags import (
    JOINT_NAMES,
    RIG_TEXT,
    BagBuilder,
    make_numbered_image,
    make_sample_times,
    to_timestamp_ns,
)
from tests.support.timelines import CAMERA, build_bag_timeline, compute_wave

CAMERA_TOPIC = "/cam/compressed"
FRAME_TIMES_S, STATE_TIMES_S = make_sample_times(4, 30), make_sample_times(4, 100)


def build_bag(frames_s=FRAME_TIMES_S, state_s=STATE_TIMES_S, make_image=make_numbered_image, motion=compute_wave):
    bag = BagBuilder().add_images(CAMERA_TOPIC, frames_s, make_image)
    bag.add_joint_states("/joint_states", state_s, JOINT_NAMES, motion)
    return bag.add_joint_states("/command", make_sample_times(4, 20), JOINT_NAMES, compute_wave)


def remove_interval(times_s, start_s, end_s):
    """Return `times_s` without the times strictly between `start_s` and `end_s`."""
    return times_s[(times_s < start_s + 1e-6) | (times_s > end_s - 1e-6)]


def find_gaps(timeline, start_s=0, end_s=4):
    return timeline.find_gaps(to_timestamp_ns(start_s), to_timestamp_ns(end_s))


def summarize_gaps(timeline, start_s=0, end_s=4):
    """Return the (kind, topic, start_s, end_s) of each gap, with times rounded to 10 ms."""
    return [
        (gap.kind, gap.topic, *(round((ns - to_timestamp_ns(0)) / 1e9, 2) for ns in (gap.start_ns, gap.end_ns)))
        for gap in find_gaps(timeline, start_s, end_s)
    ]


def make_image_frozen_for_a_second(frame):
    return make_numbered_image(30 if 30 <= frame < 60 else frame)


@pytest.fixture(scope="module")
def dropout_timeline(tmp_path_factory):
    bag = build_bag(remove_interval(FRAME_TIMES_S, 1, 1.4), remove_interval(STATE_TIMES_S, 3, 3.15))
    return build_bag_timeline(bag, tmp_path_factory.mktemp("dropouts"))


def test_dropout_spans_from_last_sample_to_next(dropout_timeline):
    expected = [(GapKind.DROPOUT, CAMERA_TOPIC, 1, 1.4), (GapKind.DROPOUT, "/joint_states", 3, 3.15)]
    assert summarize_gaps(dropout_timeline) == expected
    assert find_gaps(dropout_timeline)[0].reason == "/cam/compressed silent for 0.40 s"
    assert find_gaps(dropout_timeline)[0].is_splittable


@pytest.mark.parametrize(("start_s", "end_s"), [(0, 1), (1.4, 3), (3.15, 4)])
def test_dropout_does_not_affect_adjacent_intervals(dropout_timeline, start_s, end_s):
    assert find_gaps(dropout_timeline, start_s, end_s) == []


def test_dropout_is_clipped_to_queried_interval(dropout_timeline):
    assert summarize_gaps(dropout_timeline, 1.1, 1.2) == [(GapKind.DROPOUT, CAMERA_TOPIC, 1.1, 1.2)]


def test_short_dropout_and_slow_stream_are_not_gaps(tmp_path):
    bag = build_bag(remove_interval(FRAME_TIMES_S, 1, 1.2), make_sample_times(4, 2))
    assert find_gaps(build_bag_timeline(bag, tmp_path)) == []


@pytest.mark.parametrize(
    "rig_text",
    [RIG_TEXT + "gaps: {stream_s: 0.6}\n", RIG_TEXT.replace("states,", "states, max_gap_s: 0.6,")],
    ids=["stream_s", "max_gap_s"],
)
def test_dropout_within_configured_timeout_is_not_a_gap(tmp_path, rig_text):
    bag = build_bag(state_s=remove_interval(STATE_TIMES_S, 1, 1.5))
    assert find_gaps(build_bag_timeline(bag, tmp_path, rig_text)) == []


def test_camera_that_stops_early_does_not_end_timeline(tmp_path):
    timeline = build_bag_timeline(build_bag(make_sample_times(2, 30)), tmp_path)
    assert timeline.end_ns == to_timestamp_ns(4)
    assert summarize_gaps(timeline) == [(GapKind.DROPOUT, CAMERA_TOPIC, 2, 4)]


def test_held_command_without_initial_has_gap_before_first_message(tmp_path):
    rig_text = RIG_TEXT + "  action.grip: {topic: /grip, on_silence: hold}\n"
    (gap,) = find_gaps(build_bag_timeline(build_bag().add_scalar("/grip", 2, 1.0), tmp_path, rig_text))
    assert gap.end_ns == to_timestamp_ns(2)
    assert "'initial'" in gap.reason


@pytest.mark.parametrize(("stride", "is_gap"), [(30, False), (10, True), (2, True)])
def test_corrupt_frames_above_lost_fraction_are_a_gap(tmp_path, stride, is_gap):
    timeline = build_bag_timeline(build_bag(), tmp_path).exclude_frames({CAMERA: range(1, 120, stride)})
    assert summarize_gaps(timeline) == ([(GapKind.LOST_FRAMES, CAMERA_TOPIC, 0, 4)] if is_gap else [])


def test_missing_frames_count_as_lost(tmp_path):
    (gap,) = find_gaps(build_bag_timeline(build_bag(np.delete(FRAME_TIMES_S, slice(5, None, 10))), tmp_path))
    assert "lost 12 of 121 frames" in gap.reason
    assert not gap.is_splittable


def test_jittered_frames_do_not_count_as_lost(tmp_path):
    frames_s = np.sort(FRAME_TIMES_S + np.random.default_rng(0).uniform(0, 0.025, len(FRAME_TIMES_S)))
    assert find_gaps(build_bag_timeline(build_bag(frames_s), tmp_path)) == []


def test_repeated_image_while_robot_moves_is_a_freeze(tmp_path):
    timeline = build_bag_timeline(build_bag(make_image=make_image_frozen_for_a_second), tmp_path)
    assert summarize_gaps(timeline) == [(GapKind.FROZEN, CAMERA_TOPIC, 1, 2)]
    assert find_gaps(timeline, 0, 1) == []
    assert find_gaps(timeline, 2, 4) == []


def test_repeated_image_while_robot_rests_is_not_a_freeze(tmp_path):
    rng = np.random.default_rng(0)

    def compute_motion(time_s):
        return np.array(compute_wave(1 if 1 <= time_s <= 2 else time_s)) + rng.normal(0, 0.01, 2)

    bag = build_bag(make_image=make_image_frozen_for_a_second, motion=compute_motion)
    assert find_gaps(build_bag_timeline(bag, tmp_path)) == []


def test_camera_whose_image_rarely_changes_has_no_freeze(tmp_path):
    bag = build_bag(make_image=lambda frame: make_numbered_image(frame // 40))
    assert find_gaps(build_bag_timeline(bag, tmp_path)) == []


@pytest.mark.parametrize(("short_run_count", "run_length", "is_gap"), [(4, 20, True), (5, 20, False), (5, 36, True)])
def test_freeze_timeout_is_multiplied_after_five_short_repeats(tmp_path, short_run_count, run_length, is_gap):
    def make_image(frame):
        if frame < 10 * short_run_count and frame % 10 < 3:
            return make_numbered_image(frame - frame % 10)
        return make_numbered_image(60 if 60 <= frame < 60 + run_length else frame)

    expected = [(GapKind.FROZEN, CAMERA_TOPIC, 2, round(2 + run_length / 30, 2))] if is_gap else []
    assert summarize_gaps(build_bag_timeline(build_bag(make_image=make_image), tmp_path)) == expected


def test_freeze_timeout_counts_short_repeats_after_long_one(tmp_path):
    def make_image(frame):
        run_length = 10 if frame // 20 == 2 else 4
        return make_numbered_image(frame - frame % 20 if frame % 20 < run_length else frame)

    assert find_gaps(build_bag_timeline(build_bag(make_image=make_image), tmp_path)) == []


def test_gap_kind_serializes_as_documented_value():
    assert json.dumps(list(GapKind)) == '["silence", "frozen", "lost_frames", "corrupt", "publishers", "clock_step"]'
    assert f"{GapKind.DROPOUT}" == "silence"
