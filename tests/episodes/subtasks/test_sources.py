import pytest

from clapboard.episodes.corrections.subtask_edits import set_subtasks
from clapboard.episodes.segmentation.segmenter import Segmenter, segment_recording
from clapboard.episodes.settings import SegmentationSettings
from clapboard.episodes.subtasks.model import Subtask
from clapboard.episodes.subtasks.sources import assign_subtasks, format_subtask_warnings
from clapboard.episodes.take import Take
from clapboard.messages.protocol.marks import Mark, encode_mark, parse_mark
from tests.support.bags import build_simple_bag, to_timestamp_ns
from tests.support.episodes.subtasks import STEPS_RIG_TEXT, add_stepped_take, get_subtasks_s
from tests.support.episodes.takes import load_timeline, record_timeline


@pytest.mark.parametrize(
    ("steps", "marks", "expected", "warning"),
    [
        ("abc", [(3, None), (4, None), (5, None)], [(2, "a"), (3, "b"), (4, "c")], ""),
        ("abc", [(1, None), (3, None), (9, None)], [(2, "a"), (3, "b")], "step 2 of 3"),
        ("abc", [], [], "no step was marked"),
        ("a", [], [(2, "a")], ""),
        ("abab", [(3, None), (4, "a"), (5, None)], [(2, "a"), (3, "b"), (4, "a"), (5, "b")], ""),
        ("ab", [(3, "retry"), (4, None)], [(2, "a"), (3, "retry"), (4, "b")], ""),
        ("", [(3, None)], [], "no steps"),
        ("", [(3, "x"), (4, "x"), (5, ""), (6, "y")], [(2, ""), (3, "x"), (5, ""), (6, "y")], ""),
        ("", [(0.5, "w"), (1, "x"), (3, "y")], [(2, "x"), (3, "y")], ""),
        ("", [(2.02, "x")], [(2, "x")], ""),
        ("", [(3, "")], [], ""),
    ],
)
def test_assign_subtasks_follows_marks_and_steps(steps, marks, expected, warning):
    sent_marks = [Mark("subtask", to_timestamp_ns(time_s), subtask=name) for time_s, name in marks]
    takes = assign_subtasks(
        [Take(0, to_timestamp_ns(2), to_timestamp_ns(8), "task")],
        [parse_mark(encode_mark(mark), 0) for mark in sent_marks],
        {"task": tuple(steps)},
    )
    assert get_subtasks_s(takes[0]) == expected
    assert [warning in text for text in format_subtask_warnings(takes)] == [True] * bool(warning)


def test_warning_about_unmarked_steps_omits_completed_and_discarded_takes(tmp_path):
    bag = build_simple_bag()
    for start_s in (0.2, 1.1, 2):
        add_stepped_take(bag, start_s, [start_s + 0.3], start_s + 0.8)
    timeline = load_timeline(bag.write_recording(tmp_path / "bag", STEPS_RIG_TEXT), STEPS_RIG_TEXT)
    editor = Segmenter(timeline, SegmentationSettings()).build_editor()
    assert [text.split(".")[0] for text in editor.warnings] == ["Takes 0, 1, 2: marked only up to step 2 of 3"]
    editor = set_subtasks(editor, {0: [Subtask(to_timestamp_ns(0.8), "place")]}).edit_take(1, outcome="discarded")
    assert [text.split(":")[0] for text in editor.warnings] == ["Take 2"]


def test_segment_recording_with_other_rig_keeps_steps_that_operator_saw(tmp_path):
    path = add_stepped_take(build_simple_bag(), 1, [1.5, 2], 2.5).write_recording(tmp_path / "bag", STEPS_RIG_TEXT)
    timeline = load_timeline(path, STEPS_RIG_TEXT.replace("[reach,", "[look, reach,"))
    (take,) = segment_recording(timeline, SegmentationSettings(pre_roll_s=0.5)).takes
    assert get_subtasks_s(take) == [(0.5, "reach"), (1.5, "grasp"), (2, "place")]


def test_segment_recording_with_subtask_topic_ends_subtask_with_its_take(tmp_path):
    bag = build_simple_bag()
    for time_s, text in [(0.1, "reach"), (0.6, "reach"), (1.0, " grasp "), (2.4, "reach")]:
        bag.add_scalar("/stage", time_s, text)
    for start_s in (0.5, 2):
        bag.add_mark(start_s, "start").add_mark(start_s + 0.9, "stop")
    takes = segment_recording(record_timeline(bag, tmp_path / "bag", "{subtask_topic: /stage}")).takes
    assert list(map(get_subtasks_s, takes)) == [[(0.5, "reach"), (1, "grasp")], [(2, ""), (2.4, "reach")]]
