import numpy as np
import pytest

from clapboard.episodes.segmentation.segmenter import segment_recording
from clapboard.episodes.settings import SegmentationSettings
from clapboard.errors import ClapboardError
from clapboard.sim.scenario import Scenario
from clapboard.sim.synthesize import synthesize
from tests.support.bags import RIG_TEXT
from tests.support.episodes.takes import build_ten_second_bag, get_spans_s, load_timeline, record_timeline


def build_two_take_bag(bag=None, second_start_s=6):
    bag = bag or build_ten_second_bag()
    return (
        bag.add_mark(1, "start", task="first").add_mark(4, "stop").add_mark(second_start_s, "start").add_mark(9, "stop")
    )


def test_marks_method_matches_simulator_takes(tmp_path):
    truth = synthesize(tmp_path / "bag", Scenario(["success", "discarded", "failed"], cameras=()))
    takes = segment_recording(load_timeline(truth.directory)).takes
    assert [(take.start_ns, take.end_ns, take.task, take.outcome) for take in takes] == list(truth.takes)


def test_clapboard_recording_without_marks_raises_with_alternatives(tmp_path):
    timeline = record_timeline(
        build_ten_second_bag().add_mark(0, "task", task="wave").add_mark(2, "stop"), tmp_path / "bag"
    )
    with pytest.raises(ClapboardError, match=r"pedal may not have worked.*Ignored a stop.*--segment idle"):
        segment_recording(timeline)
    assert [take.task for take in segment_recording(timeline, SegmentationSettings(segment="whole")).takes] == ["wave"]


def test_external_bag_defaults_to_whole_unless_marked(tmp_path):
    unmarked = segment_recording(
        load_timeline(build_ten_second_bag().write_external_mcap(tmp_path / "unmarked.mcap"), RIG_TEXT)
    )
    assert unmarked.method == "whole"
    assert get_spans_s(unmarked.takes) == [(0, 10)]
    assert unmarked.takes[0].task is None
    marked = segment_recording(
        load_timeline(build_two_take_bag().write_external_mcap(tmp_path / "marked.mcap"), RIG_TEXT)
    )
    assert get_spans_s(marked.takes) == [(1, 4), (6, 9)]


def test_task_setting_applies_only_to_unlabeled_takes(tmp_path):
    result = segment_recording(
        record_timeline(build_two_take_bag(), tmp_path / "bag"), SegmentationSettings(task="other")
    )
    assert [take.task for take in result.takes] == ["first", "other"]
    assert "1 of 2 keep their own" in result.warnings[0]


def test_task_topic_published_slightly_late_labels_take(tmp_path):
    bag = build_ten_second_bag().add_mark(1, "start").add_mark(4, "stop").add_mark(6, "start").add_mark(9, "stop")
    bag.add_scalar("/task", 1.1, "拿起杯子").add_scalar("/task", 3.9, "put it down ")
    takes = segment_recording(record_timeline(bag, tmp_path / "bag", "{task_topic: /task}")).takes
    assert [take.task for take in takes] == ["拿起杯子", "put it down"]


def test_rolls_are_limited_by_timeline_and_adjacent_takes(tmp_path):
    timeline = record_timeline(build_two_take_bag(), tmp_path / "bag", "{pre_roll_s: 0.5, post_roll_s: 0.25}")
    assert get_spans_s(segment_recording(timeline).takes) == [(0.5, 4.25), (5.5, 9.25)]
    first, second = segment_recording(timeline, SegmentationSettings(pre_roll_s=5, post_roll_s=5)).takes
    assert get_spans_s([first, second]) == [(0, 5), (5, 10)]
    assert first.end_ns < second.start_ns


def test_trim_idle_trims_moving_take_and_warns_of_static_take(tmp_path):
    bag = build_two_take_bag(build_ten_second_bag(lambda time_s: [np.interp(time_s, [2, 3], [0, 1]), 1]))
    result = segment_recording(record_timeline(bag, tmp_path / "bag"), SegmentationSettings(trim_idle=True))
    assert np.array(get_spans_s(result.takes)) == pytest.approx(np.array([(2, 3), (6, 9)]), abs=0.1)
    assert result.warnings == ["Take 1 has no motion, and was not trimmed."]


def test_boundary_is_clamped_only_when_just_outside_timeline(tmp_path):
    timeline = record_timeline(build_ten_second_bag().add_mark(-0.1, "start").add_mark(12, "stop"), tmp_path / "bag")
    (take,) = segment_recording(timeline).takes
    assert get_spans_s([take]) == [(0, 12)]
    assert timeline.find_gaps(take.start_ns, take.end_ns)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (SegmentationSettings(pre_roll_s=-1), "pre_roll_s"),
        (SegmentationSettings(idle_threshold=float("nan")), "idle_threshold"),
        (SegmentationSettings(min_length_s=5, max_length_s=4), "min_length_s"),
        (SegmentationSettings(segment="annotations"), "--annotations FILE"),
        (SegmentationSettings(segment="done"), "episodes: {done: /done}"),
    ],
)
def test_invalid_settings_error_names_the_fix(tmp_path, settings, message):
    with pytest.raises(ClapboardError, match=message):
        segment_recording(record_timeline(build_ten_second_bag(), tmp_path / "bag"), settings)
