from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from clapboard.episodes.corrections.file import Correction, Corrections, read_corrections_file
from clapboard.episodes.corrections.store import get_corrections_path, save_corrections
from clapboard.episodes.segmentation.segmenter import Segmenter, segment_recording
from clapboard.episodes.settings import SegmentationSettings
from clapboard.errors import ClapboardError
from tests.support.bags import RIG_TEXT, to_timestamp_ns
from tests.support.episodes.takes import build_ten_second_bag, get_spans_s, load_timeline, record_timeline


def build_editor(timeline, **settings):
    return Segmenter(timeline, SegmentationSettings(**settings)).build_editor()


def record_three_takes(directory):
    bag = build_ten_second_bag()
    for start_s, task in [(1, "a"), (4, "b"), (7, "c")]:
        bag.add_mark(start_s, "start", task=task).add_mark(start_s + 2, "stop")
    return record_timeline(bag, directory / "bag")


@pytest.fixture
def timeline(tmp_path):
    return record_three_takes(tmp_path)


@pytest.fixture(scope="module")
def editor(tmp_path_factory):
    return build_editor(record_three_takes(tmp_path_factory.mktemp("editor")))


def save_and_segment(editor, **settings):
    save_corrections(editor.timeline.recording, editor.corrections)
    return segment_recording(editor.timeline, SegmentationSettings(**settings))


def test_edit_take_changes_only_that_take(timeline):
    directory, original_takes = timeline.recording.path, segment_recording(timeline).takes
    files = {path: path.read_bytes() for path in directory.iterdir()}
    takes = save_and_segment(
        build_editor(timeline).edit_take(1, end_ns=to_timestamp_ns(5)).edit_take(1, task="=új", outcome="failed")
    ).takes
    assert takes == [
        original_takes[0],
        replace(original_takes[1], end_ns=to_timestamp_ns(5), task="=új", outcome="failed"),
        original_takes[2],
    ]
    assert {path: path.read_bytes() for path in files} == files
    assert get_corrections_path(next(directory.glob("*.mcap"))) == directory / "clapboard.corrections.json"
    assert segment_recording(timeline, SegmentationSettings(corrections=False)).takes == original_takes


def test_split_and_added_takes_are_numbered_last_and_revertible(timeline):
    editor = (
        build_editor(timeline)
        .split_take(0, to_timestamp_ns(2))
        .add_take(to_timestamp_ns(9.2), to_timestamp_ns(9.9), "d")
        .edit_take(2, outcome="discarded")
    )
    assert [(take.number, take.task, take.outcome) for take in save_and_segment(editor).takes] == [
        (0, "a", "success"),
        (3, "a", "success"),
        (1, "b", "success"),
        (2, "c", "discarded"),
        (4, "d", "success"),
    ]
    assert get_spans_s(editor.takes)[:2] == [(1, 2), (2, 3)]
    assert editor.revert_takes(4).revert_takes(3).revert_takes(2).revert_takes(0).takes == list(editor.original_takes)


@pytest.mark.parametrize("number", [1, 3])
def test_revert_either_part_of_split_take_restores_it(editor, number):
    split = editor.split_take(1, to_timestamp_ns(4.5))
    assert split.revert_takes(number).corrections.takes == ()
    assert split.edit_take(number, outcome="discarded").revert_takes(number).corrections.takes == ()
    relabeled = editor.edit_take(1, task="x", outcome="failed")
    assert relabeled.split_take(1, to_timestamp_ns(4.5)).revert_takes(number).takes == relabeled.takes


@pytest.mark.parametrize(("number", "expected_tasks"), [(1, ["b", "y"]), (3, ["x", "b"])])
def test_revert_part_beside_relabeled_part_keeps_both(editor, number, expected_tasks):
    split = editor.split_take(1, to_timestamp_ns(5)).edit_take(1, task="x").edit_take(3, task="y")
    takes = split.revert_takes(number).takes[1:3]
    assert get_spans_s(takes) == [(4, 5), (5, 6)]
    assert [take.task for take in takes] == expected_tasks


@pytest.mark.parametrize("number", [1, 3, 4])
def test_revert_one_of_three_parts_leaves_two_that_cover_the_take(editor, number):
    split = editor.split_take(1, to_timestamp_ns(5)).split_take(3, to_timestamp_ns(5.5))
    first, second = split.revert_takes(number).takes[1:-1]
    assert (first.start_ns, first.end_ns + 1, second.end_ns) == (
        to_timestamp_ns(4),
        second.start_ns,
        to_timestamp_ns(6),
    )


@pytest.mark.parametrize("number", [3, 4])
def test_revert_part_of_split_added_take_restores_it(editor, number):
    added = editor.add_take(to_timestamp_ns(3.1), to_timestamp_ns(3.9), "d")
    assert added.split_take(3, to_timestamp_ns(3.5)).revert_takes(number).corrections == added.corrections


def test_revert_under_extended_neighbor_raises(editor):
    edited = editor.edit_take(1, start_ns=to_timestamp_ns(5.8)).edit_take(0, end_ns=to_timestamp_ns(5.5))
    with pytest.raises(ClapboardError, match="revert them together"):
        edited.revert_takes(1)
    assert edited.revert_takes(0, 1).takes == editor.takes


def build_entry(was_s=None, start_s=None, end_s=None, **labels):
    times_ns = {"start_ns": start_s and to_timestamp_ns(start_s), "end_ns": end_s and to_timestamp_ns(end_s)}
    return Correction(was_ns=was_s and tuple(map(to_timestamp_ns, was_s)), **times_ns, **labels)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (
            [build_entry((1, 3), task="x"), build_entry((1.1, 3), outcome="discarded")],
            r"takes\[0\] and takes\[1\] both apply to the take at 1.0 s. Merge",
        ),
        ([build_entry(None, 3.1, 3.6), build_entry(None, 3.4, 3.9)], "overlap from 3.4 s to 3.6 s"),
        ([build_entry(None, 3.1, 3.6)] * 2, "overlap from 3.1 s to 3.6 s"),
        ([build_entry((1, 3), end_s=4.5), build_entry((4, 6), start_s=4.2)], "overlap from 4.2 s to 4.5 s"),
        ([build_entry((1, 3), end_s=2.9), build_entry(None, 1.5, 2)], "overlap from 1.5 s to 2.0 s"),
        ([build_entry((1, 3), start_s=3.5)], "end before it starts"),
    ],
)
def test_contradictory_entries_raise(editor, entries, message):
    with pytest.raises(ClapboardError, match=message):
        segment_recording(editor.timeline, corrections=Corrections(takes=entries))


def test_roll_that_reaches_other_corrected_take_yields(editor):
    corrections = Corrections(takes=[build_entry((1, 3), end_s=3.9), build_entry((4, 6), end_s=5)])
    result = segment_recording(editor.timeline, SegmentationSettings(pre_roll_s=0.5), corrections=corrections)
    assert get_spans_s(result.takes)[:2] == [(0.5, 3.9), (3.9, 5)]


def test_correction_after_roll_change_keeps_label_and_pinned_boundary(timeline):
    editor = build_editor(timeline).edit_take(0, outcome="discarded").edit_take(1, start_ns=to_timestamp_ns(3.2))
    takes = save_and_segment(editor, pre_roll_s=0.5, post_roll_s=0.5).takes
    assert get_spans_s(takes) == [(0.5, 3.2), (3.2, 6), (6.5, 9.5)]
    assert takes[0].outcome == "discarded"


def test_unmatched_correction_warns(timeline):
    result = save_and_segment(build_editor(timeline).edit_take(0, outcome="discarded"), segment="whole")
    assert [take.outcome for take in result.takes] == ["success"]
    assert "take at 1.0 s matches no take" in result.warnings[0]


def test_accepted_proposals_replace_whole_bag_take(tmp_path):
    timeline = load_timeline(build_ten_second_bag().write_external_mcap(tmp_path / "other.mcap"), RIG_TEXT)
    editor = (
        build_editor(timeline)
        .accept_proposals([(to_timestamp_ns(1), to_timestamp_ns(2)), (to_timestamp_ns(5), to_timestamp_ns(7))])
        .edit_take(2, task="own")
    )
    takes = save_and_segment(editor, task="default").takes
    assert get_spans_s(takes) == [(1, 2), (5, 7)]
    assert [take.task for take in takes] == ["default", "own"]


def test_accepted_proposals_inherit_task_of_whole_bag_take(tmp_path):
    timeline = load_timeline(build_ten_second_bag().write_external_mcap(tmp_path / "other.mcap"), RIG_TEXT)
    takes = (
        build_editor(timeline)
        .edit_take(0, task="pour")
        .accept_proposals([(to_timestamp_ns(1), to_timestamp_ns(2)), (to_timestamp_ns(5), to_timestamp_ns(7))])
        .takes
    )
    assert get_spans_s(takes) == [(1, 2), (5, 7)]
    assert [take.task for take in takes] == ["pour", "pour"]


def test_added_take_in_unmarked_recording_is_exported(tmp_path):
    editor = build_editor(record_timeline(build_ten_second_bag(), tmp_path / "bag"))
    assert get_spans_s(save_and_segment(editor.add_take(to_timestamp_ns(1), to_timestamp_ns(2), "a")).takes) == [(1, 2)]


def test_segmentation_method_of_review_is_reused(tmp_path):
    editor = build_editor(record_timeline(build_ten_second_bag(), tmp_path / "bag"), segment="whole")
    assert [take.task for take in save_and_segment(editor.edit_take(0, task="all")).takes] == ["all"]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda editor: editor.edit_take(0, end_ns=to_timestamp_ns(5)), "overlap take 1"),
        (lambda editor: editor.edit_take(0, end_ns=to_timestamp_ns(0.5)), "end after it starts"),
        (lambda editor: editor.add_take(to_timestamp_ns(11), to_timestamp_ns(12)), "within the recording"),
        (lambda editor: editor.split_take(0, to_timestamp_ns(3.5)), "between its start and its end"),
        (lambda editor: editor.edit_take(9, task="a"), "no take 9"),
    ],
)
def test_invalid_edit_raises(editor, edit, message):
    with pytest.raises(ClapboardError, match=message):
        edit(editor)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format_version": 3, "moods": []}', "Upgrade Clapboard"),
        ('{"takes": [\n{"task": "a"}]}', "line 2.*needs start_ns"),
        ('{"takes": [{"start_ns": 1', "line 1"),
        ("", "is empty"),
        ('{"takes": [],\n"takes": []}', 'line 2: found duplicate key "takes". Keep only one'),
    ],
)
def test_read_corrections_file_with_invalid_file_raises(tmp_path, text, message):
    get_corrections_path(tmp_path / "bag").write_text(text)
    with pytest.raises(ClapboardError, match=message):
        read_corrections_file(get_corrections_path(tmp_path / "bag"))


TIMES = st.integers(0, 40).map(lambda quarter: to_timestamp_ns(quarter / 4))
NUMBERS = st.integers(0, 5)
EDITS = st.one_of(
    st.tuples(st.just("edit_take"), NUMBERS, st.none() | TIMES, st.none() | TIMES, st.none() | st.text(max_size=3)),
    st.tuples(st.just("add_take"), TIMES, TIMES),
    st.tuples(st.just("split_take"), NUMBERS, TIMES),
    st.tuples(st.just("revert_takes"), NUMBERS),
    st.tuples(st.just("accept_proposals"), st.lists(st.tuples(TIMES, TIMES), max_size=2)),
)


@given(edits=st.lists(EDITS, max_size=10))
@pytest.mark.slow
def test_random_edits_never_overlap_and_round_trip(editor, edits):
    for name, *arguments in edits:
        with suppress(ClapboardError):
            editor = getattr(editor, name)(*arguments)
    assert all(take.start_ns < take.end_ns for take in editor.takes)
    assert all(first.end_ns < second.start_ns for first, second in pairwise(editor.takes))
    assert save_and_segment(editor).takes == editor.takes


SPLIT_EDITS = st.one_of(
    st.tuples(st.just("split_take"), NUMBERS, TIMES),
    st.tuples(st.just("revert_takes"), NUMBERS),
    st.tuples(st.just("revert_takes"), NUMBERS, NUMBERS),
    st.tuples(st.just("label_takes"), st.lists(NUMBERS, max_size=2), st.sampled_from(["x", "y"])),
)


@given(edits=st.lists(SPLIT_EDITS, max_size=12))
@example(edits=[("split_take", 0, to_timestamp_ns(2)), ("split_take", 0, to_timestamp_ns(1.5)), ("revert_takes", 0, 4)])
@pytest.mark.slow
def test_random_splits_and_reverts_lose_no_time(editor, edits):
    for name, *arguments in edits:
        with suppress(ClapboardError):
            editor = getattr(editor, name)(*arguments)
        assert sum(take.duration_s for take in editor.takes) == pytest.approx(6, abs=1e-6)
    assert editor.revert_takes(*(take.number for take in editor.takes)).takes == list(editor.original_takes)
