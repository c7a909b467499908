import numpy as np
import pytest

from clapboard.episodes.corrections.file import Corrections
from clapboard.episodes.corrections.subtask_edits import (
    copy_subtasks,
    delete_subtask,
    move_subtask,
    rename_subtask,
    set_subtasks,
)
from clapboard.episodes.segmentation.idle import compute_activity
from clapboard.episodes.segmentation.segmenter import Segmenter, segment_recording
from clapboard.episodes.settings import SegmentationSettings
from clapboard.episodes.subtasks.model import Subtask
from clapboard.episodes.subtasks.proposals import find_gripper_events, propose_boundaries
from clapboard.errors import ClapboardError
from tests.support.bags import START_NS, BagBuilder, make_sample_times, to_timestamp_ns
from tests.support.episodes.subtasks import STEPS_RIG_TEXT, add_stepped_take, get_subtasks_s
from tests.support.episodes.takes import load_timeline

MARKED = [(1, "reach"), (2, "grasp"), (4, "place")]


@pytest.fixture(scope="module")
def editor(tmp_path_factory):
    """Take 0 is MARKED until 6 s, and pauses from 3.5 to 4.5 s. Take 1 has no subtasks. The gripper closes in both."""
    times_s = make_sample_times(12, 30)
    arm = np.interp(times_s, [0, 3.5, 4.5, 12], [0, 2, 2, 6])
    gripper = np.interp(times_s, [1.9, 2, 6.4, 6.5, 9.9, 10], [1, 0, 0, 1, 1, 0])
    bag = BagBuilder().add_images("/cam/compressed", times_s, delay_s=0)
    for topic in ("/joint_states", "/command"):
        bag.add_joint_states(topic, times_s, ["a", "gripper"], np.stack([arm, gripper], axis=1).tolist(), delay_s=0)
    add_stepped_take(add_stepped_take(bag, 1, [2, 4], 6), 7, [], 11)
    path = bag.write_recording(tmp_path_factory.mktemp("edits") / "bag", STEPS_RIG_TEXT.replace(", b]", ", gripper]"))
    return Segmenter(load_timeline(path), SegmentationSettings()).build_editor()


def set_subtask(editor, number, start_ns, name):
    return set_subtasks(editor, {number: [Subtask(start_ns, name)]})


def copy_from_take(editor, source_number, target_numbers):
    source = editor.get_take(source_number)
    return copy_subtasks(editor, source, find_gripper_events(editor.timeline, source), target_numbers)


def reload_subtasks(editor):
    corrections = Corrections.model_validate_json(editor.corrections.model_dump_json())
    return list(map(get_subtasks_s, segment_recording(editor.timeline, corrections=corrections).takes))


@pytest.mark.parametrize(
    ("edit", "arguments", "expected"),
    [
        (set_subtask, (to_timestamp_ns(3), "lift"), [(1, "reach"), (2, "grasp"), (3, "lift"), (4, "place")]),
        (move_subtask, (1, to_timestamp_ns(3)), [(1, "reach"), (3, "grasp"), (4, "place")]),
        (move_subtask, (0, to_timestamp_ns(1.5)), [(1, ""), (1.5, "reach"), *MARKED[1:]]),
        (rename_subtask, (2, " drop "), [*MARKED[:2], (4, "drop")]),
        (delete_subtask, (1,), [(1, "reach"), (4, "place")]),
        (delete_subtask, (0,), [(1, "grasp"), (4, "place")]),
    ],
)
def test_subtask_edit_is_stored_and_revertible(editor, edit, arguments, expected):
    edited = edit(editor, 0, *arguments)
    assert reload_subtasks(edited) == [expected, []]
    assert edited.revert_takes(0).corrections == editor.corrections


@pytest.mark.parametrize(
    ("edit", "arguments", "message"),
    [
        (set_subtask, (0, to_timestamp_ns(6.5), "x"), "within that take"),
        (move_subtask, (0, 1, to_timestamp_ns(4)), "before the next"),
        (rename_subtask, (0, 3, "x"), "no subtask 3"),
        (copy_from_take, (1, [0]), "no subtasks to copy"),
    ],
)
def test_subtask_edit_with_invalid_argument_raises(editor, edit, arguments, message):
    with pytest.raises(ClapboardError, match=message):
        edit(editor, *arguments)


def test_edit_take_hides_and_restores_subtasks(editor):
    trimmed = rename_subtask(editor.edit_take(0, to_timestamp_ns(2.5), to_timestamp_ns(3.5)), 0, 0, "hold")
    assert reload_subtasks(trimmed)[0] == [(2.5, "hold")]
    extended = trimmed.edit_take(0, to_timestamp_ns(0.5), to_timestamp_ns(6))
    assert reload_subtasks(extended)[0] == [(0.5, "reach"), (2, "hold"), (4, "place")]


def test_split_take_divides_subtasks_and_revert_joins_them(editor):
    split = editor.split_take(0, to_timestamp_ns(3))
    assert reload_subtasks(split)[:2] == [MARKED[:2], [(3, "grasp"), (4, "place")]]
    assert split.revert_takes(2).corrections == editor.corrections
    assert reload_subtasks(rename_subtask(split, 0, 0, "look").revert_takes(2))[0] == [(1, "look"), *MARKED[1:]]
    renamed = rename_subtask(editor, 0, 2, "drop").split_take(0, to_timestamp_ns(3))
    assert reload_subtasks(renamed)[1] == [(3, "grasp"), (4, "drop")]


def test_accept_proposals_over_two_takes_keeps_subtasks_of_each(editor):
    merged = editor.accept_proposals([(to_timestamp_ns(1), to_timestamp_ns(11))])
    assert reload_subtasks(merged) == [[*MARKED, (7, "")]]


def test_copy_subtasks_aligns_gripper_events(editor):
    copied = copy_from_take(editor, 0, [0, 1])
    assert reload_subtasks(copied) == [MARKED, [(7, "reach"), (10, "grasp"), (10.5, "place")]]
    assert not copied.is_corrected(0)


def test_propose_boundaries_finds_gripper_event_and_end_of_pause(editor):
    proposals = propose_boundaries(editor.timeline, editor.takes[0], compute_activity(editor.timeline))
    assert [((time_ns - START_NS) / 1e9, kind) for time_ns, kind in proposals] == [
        (pytest.approx(2, abs=0.05), "gripper"),
        (pytest.approx(4.5, abs=0.1), "pause"),
    ]
