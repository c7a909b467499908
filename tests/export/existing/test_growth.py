"""A sequence of exports neither loses, duplicates nor relabels an episode."""

import json
import shutil

import numpy as np
import pytest

from clapboard.common.files.operations import get_cache_directory
from clapboard.common.names import ACTION
from clapboard.dataset.lerobot.reader import open_dataset
from clapboard.dataset.sidecar.model import read_sidecar
from clapboard.export.existing.changes import ChangeKind
from clapboard.export.pipeline import export_dataset, preview_export
from clapboard.export.plan import Aspect
from clapboard.export.settings import ExportSettings
from tests.support.bags import RIG_TEXT, build_simple_bag, to_timestamp_ns
from tests.support.command import run_clapboard
from tests.support.exports import WORLD, export_recordings, read_dataset_files, read_frame_numbers
from tests.support.growing_datasets import (
    build_session_bag,
    correct_take,
    run_export,
    summarize_episodes,
    write_annotations,
    write_snapshot,
)

# It exchanges the two joints of the action.
FIXED_RIG_TEXT = RIG_TEXT.replace("/command, joints: [a, b]", "/command, joints: [b, a], names: [a, b]")


@pytest.fixture
def rig_path(tmp_path):
    (tmp_path / "rig.yaml").write_text(RIG_TEXT)
    return tmp_path / "rig.yaml"


def list_tasks(dataset_directory):
    return [episode.task for episode in summarize_episodes(dataset_directory)]


def list_spans(dataset_directory, split=None):
    return [(episode.start_s, episode.end_s) for episode in summarize_episodes(dataset_directory, split)]


@pytest.mark.slow
def test_append_second_annotation_file_keeps_episodes_of_first(tmp_path, rig_path, output_directory):
    bag = write_snapshot(build_session_bag(), tmp_path / "bag.mcap")
    first = write_annotations(tmp_path / "1.csv", (0.2, 0.8, "pick"), (1.2, 1.8, "place"))
    second = write_annotations(tmp_path / "2.csv", (2.2, 2.8, "push"))
    for path in (first, second, first):
        run_export(output_directory, bag, "--rig", rig_path, "--annotations", path, "--append")
    run_export(output_directory, bag, "--append")
    assert summarize_episodes(output_directory) == [
        (0, 0.2, 0.8, "pick"),
        (0, 1.2, 1.8, "place"),
        (0, 2.2, 2.8, "push"),
    ]
    assert len({episode.take_id for episode in open_dataset(output_directory)}) == 3


def test_append_take_that_overlaps_an_episode_is_shortened(tmp_path, output_directory):
    bag = write_snapshot(build_session_bag(), tmp_path / "bag")
    run_export(output_directory, bag, "--annotations", write_annotations(tmp_path / "1.csv", (1, 2, "pick")))
    second = write_annotations(tmp_path / "2.csv", (0.2, 1.1, "reach"), (1.3, 1.7, "again"), (1.9, 3, "place"))
    run_export(output_directory, bag, "--annotations", second, "--append")
    frames = [read_frame_numbers(output_directory, index) for index in range(3)]
    assert frames == [list(range(30, 61)), list(range(6, 30)), list(range(61, 91))]


@pytest.mark.slow
def test_edited_annotation_file_relabels_but_removes_only_on_request(tmp_path, output_directory):
    bag, path = write_snapshot(build_session_bag(), tmp_path / "bag"), tmp_path / "takes.csv"
    run_export(output_directory, bag, "--annotations", write_annotations(path, (0.2, 0.8, "a"), (1.2, 1.8, "b")))
    run_export(output_directory, bag, "--annotations", write_annotations(path, (0.2, 0.8, "c"), (1.2, 2.0, "b")))
    assert summarize_episodes(output_directory) == [(0, 0.2, 0.8, "c"), (0, 1.2, 2.0, "b")]

    write_annotations(path, (0.2, 0.8, "c"))
    assert "--reapply" in run_export(output_directory, bag, "--annotations", path, status=2).stderr
    run_export(output_directory, bag, "--annotations", path, "--append")
    assert list_tasks(output_directory) == ["c", "b"]
    assert "0 changed, 1 removed" in run_export(output_directory, bag, "--annotations", path, "--reapply").stdout
    assert list_tasks(output_directory) == ["c"]


def test_correction_applies_to_take_whose_annotation_row_was_deleted(tmp_path, output_directory):
    bag, path = write_snapshot(build_session_bag(), tmp_path / "bag"), tmp_path / "takes.csv"
    run_export(output_directory, bag, "--annotations", write_annotations(path, (0.2, 0.8, "a")))
    correct_take(bag, 0.19, 0.81, task="corrected")
    run_export(output_directory, bag, "--annotations", write_annotations(path, (1.2, 1.8, "b")), "--append")
    assert list_tasks(output_directory) == ["corrected", "b"]


def test_reexport_with_another_robot_type_keeps_episodes(tmp_path, rig_path, output_directory):
    bag = write_snapshot(build_session_bag(0, 1, "wave"), tmp_path / "bag", 1)
    run_export(output_directory, bag)
    rig_path.write_text(f"{RIG_TEXT}robot_type: arm\n")
    assert "0 added, 0 changed, 0 removed" in run_export(output_directory, bag, "--rig", rig_path).stdout
    assert open_dataset(output_directory).spec.robot_type == "arm"


@pytest.mark.slow
def test_append_with_another_task_labels_only_new_episodes(tmp_path, output_directory):
    bags = tmp_path / "bags"
    write_snapshot(build_session_bag(0, 2), bags / "monday")
    run_export(output_directory, bags, "--task", "A")
    write_snapshot(build_session_bag(1, 1), bags / "friday")

    error = run_export(output_directory, bags, "--task", "B", status=2).stderr
    assert "monday take 0 (task)" in error
    assert "--append" in error
    assert "--reapply" in error
    output = run_export(output_directory, bags, "--task", "B", "--append").stdout
    assert "1 added, 0 changed, 0 removed. 2 retained" in output
    assert list_tasks(output_directory) == ["A", "A", "B"]


@pytest.mark.slow
def test_routine_append_keeps_reapplied_rig(tmp_path, output_directory):
    bags, fixed_rig = tmp_path / "bags", tmp_path / "fixed.yaml"
    fixed_rig.write_text(FIXED_RIG_TEXT)
    write_snapshot(build_session_bag(7, 1, "wave"), bags / "first")
    growing_bag = build_session_bag(8, 2, "wave")
    second = write_snapshot(growing_bag, bags / "second", 1)
    run_export(output_directory, bags)

    assert "--reapply" in run_export(output_directory, second, "--rig", fixed_rig, "--append", status=2).stderr
    run_export(output_directory, second, "--rig", fixed_rig, "--reapply")
    write_snapshot(growing_bag, second, 2)
    correct_take(second, 0.19, 0.81, (0.29, 0.71))
    for options in (["--append"], []):
        run_export(output_directory, bags, *options)
        dataset = open_dataset(output_directory)
        assert [dataset.values(index)[ACTION][0, 0] for index in range(3)] == pytest.approx([0.2, 8, 8], abs=0.02)


@pytest.mark.slow
def test_corrected_rig_changes_episodes_under_their_stored_options(tmp_path, output_directory):
    bag, fixed_rig = write_snapshot(build_session_bag(8, 1), tmp_path / "bag"), tmp_path / "fixed.yaml"
    fixed_rig.write_text(FIXED_RIG_TEXT)
    run_export(output_directory, bag, "--task", "A", "--pre-roll", 0.1)
    for options, expected_action in ((["--rig", fixed_rig], 8), (["--reset-rig"], 0.1)):
        run_clapboard("correct", bag, *options)
        assert "0 added, 1 changed" in run_export(output_directory, bag, "--append", "--task", "B").stdout
        assert summarize_episodes(output_directory) == [(8, 0.1, 0.8, "A")]
        assert open_dataset(output_directory).values(0)[ACTION][0, 0] == pytest.approx(expected_action, abs=0.02)


@pytest.mark.slow
def test_append_of_growing_then_repaired_bag_has_each_take_once(tmp_path, rig_path, output_directory):
    bag, path = build_session_bag(0, 4, "wave"), tmp_path / "bag.mcap"
    options = ("--rig", rig_path, "--append", "--val", 0.3)
    run_export(output_directory, write_snapshot(bag, path, 2.5), *options)
    assert list_spans(output_directory, "val") == [(1.2, 1.8)]
    run_export(output_directory, write_snapshot(bag, path), *options)
    run_clapboard("repair", path, "--out", tmp_path / "repaired")
    assert "0 added, 0 changed, 0 removed" in run_export(output_directory, tmp_path / "repaired", *options).stdout
    assert list_spans(output_directory, "train") == [(0.2, 0.8), (2.2, 2.8)]
    assert list_spans(output_directory, "val") == [(1.2, 1.8), (3.2, 3.8)]


def test_append_of_grown_whole_bag_extends_its_episode(tmp_path, rig_path, output_directory):
    options = ("--rig", rig_path, "--append", "--val", 0.5)
    first = write_snapshot(build_session_bag(0), tmp_path / "first.mcap", 1)
    second = write_snapshot(build_session_bag(1), tmp_path / "second.mcap", 1)
    run_export(output_directory, first, second, *options, "--task", "A")
    write_snapshot(build_session_bag(1), second, 3)
    run_export(output_directory, second, *options, "--task", "B")
    assert summarize_episodes(output_directory, "train") == [(0, 0, 1, "A")]
    assert summarize_episodes(output_directory, "val") == [(1, 0, 3, "A")]


@pytest.mark.parametrize("option", ["--append", "--reapply"])
def test_export_of_shorter_copy_changes_nothing(option, tmp_path, output_directory):
    bag = build_session_bag(0, 3, "wave").add_mark(2.1, "discard")
    run_export(output_directory, write_snapshot(bag, tmp_path / "complete"))
    run_export(output_directory, write_snapshot(bag, tmp_path / "backup" / "partial", 2), option)
    assert list_spans(output_directory) == [(0.2, 0.8), (2.2, 2.8)]


def test_export_of_copies_in_one_command_has_each_take_once(tmp_path, output_directory):
    bag = build_session_bag(0, 2, "wave")
    partial, complete = write_snapshot(bag, tmp_path / "partial", 1), write_snapshot(bag, tmp_path / "complete")
    copy = shutil.copytree(complete, tmp_path / "copy")
    assert "copies add nothing" in run_export(output_directory, partial, complete, copy).stderr
    assert list_spans(output_directory) == [(0.2, 0.8), (1.2, 1.8)]


def test_corrections_are_listed_alike_by_dry_run_and_export(tmp_path, output_directory):
    bag = write_snapshot(build_session_bag(0, 4), tmp_path / "bag")
    run_export(output_directory, bag, "--task", "A", "--post-roll", 0.1)
    correct_take(bag, 0.19, 0.81, task="bow")
    correct_take(bag, 1.19, 1.81, outcome="discarded")
    correct_take(bag, 2.19, 2.81, (2.29, 2.71))
    files, settings = (
        read_dataset_files(output_directory),
        ExportSettings(output_directory, append=True, worker_count=1),
    )

    changes = preview_export([bag], settings, None).changes
    assert read_dataset_files(output_directory) == files
    assert export_dataset([bag], settings).changes == changes
    assert [(change.kind, change.take_number, change.aspects) for change in changes] == [
        (ChangeKind.CHANGED, 0, (Aspect.TASK,)),
        (ChangeKind.CHANGED, 2, (Aspect.BOUNDARIES,)),
        (ChangeKind.REMOVED, 1, ()),
    ]
    assert summarize_episodes(output_directory) == [(0, 0.2, 0.9, "bow"), (0, 2.3, 2.7, "A"), (0, 3.2, 3.9, "A")]


def test_relabeling_through_copy_with_gap_keeps_episode(tmp_path, output_directory):
    bag = build_session_bag(0, 3, "wave")
    run_export(output_directory, write_snapshot(bag, tmp_path / "intact" / "bag"))
    lost_range_ns = range(to_timestamp_ns(1.25), to_timestamp_ns(1.75))
    bag.messages = [message for message in bag.messages if message.receive_ns not in lost_range_ns]
    copy = write_snapshot(bag, tmp_path / "copy")
    correct_take(copy, 1.19, 1.81, task="bow")
    run_export(output_directory, copy)
    assert list_tasks(output_directory) == ["wave", "bow", "wave"]
    assert read_frame_numbers(output_directory, 1) == list(range(36, 55))


@pytest.mark.slow
def test_append_while_idle_segmented_bag_grows_equals_one_export(tmp_path, output_directory):
    bag = build_simple_bag(4, lambda time_s: [time_s // 2 + min(max(time_s % 2 - 0.3, 0), 1), 0])
    options = ("--segment", "idle", "--idle-time", 0.5, "--task", "wave", "--post-roll", 0.1)
    run_export(output_directory, write_snapshot(bag, tmp_path / "bag", 1), *options)
    for end_s in (3, 4):
        run_export(output_directory, write_snapshot(bag, tmp_path / "bag", end_s), "--append")
    run_export(tmp_path / "complete", tmp_path / "bag", *options)
    assert len(list_spans(output_directory)) == 2
    assert list_spans(output_directory) == list_spans(tmp_path / "complete")


def test_new_calibration_changes_episodes_only_with_reapply(tmp_path, rig_path, output_directory):
    bag = write_snapshot(build_session_bag(0, 1, "wave"), tmp_path / "bag", 1)
    run_export(output_directory, bag, "--rig", rig_path)
    rig_path.with_suffix(".calibration.yaml").write_text(f"latency: {{{WORLD}: {{latency_ms: 100}}}}")
    assert "take 0 (rows)" in run_export(output_directory, bag, "--rig", rig_path, status=2).stderr
    run_export(output_directory, bag, "--rig", rig_path, "--reapply")
    correct_take(bag, 0.19, 0.81, (0.29, 0.71))
    run_export(output_directory, bag)
    assert read_frame_numbers(output_directory) == list(range(12, 25))


def test_lost_corrections_file_reverts_nothing(tmp_path, output_directory):
    bag = write_snapshot(build_session_bag(0, 2, "wave"), tmp_path / "bag")
    correct_take(bag, 0.19, 0.81, task="bow")
    correct_take(bag, 1.19, 1.81, outcome="discarded")
    run_export(output_directory, bag)
    next(bag.glob("*.corrections.json")).unlink()
    assert "no longer has a corrections file" in run_export(output_directory, bag).stderr
    assert list_tasks(output_directory) == ["bow"]


def test_relabeling_encodes_nothing_even_without_cache(tmp_path, output_directory):
    bag = write_snapshot(build_session_bag(0, 2), tmp_path / "bag")
    export_recordings([bag], output_directory)
    shutil.rmtree(get_cache_directory("video"))
    correct_take(bag, 0.19, 0.81, task="bow")
    assert export_recordings([bag], output_directory) == 0
    assert export_recordings([bag], output_directory, task="lift", reapply=True) == 0
    assert list_tasks(output_directory) == ["bow", "lift"]


@pytest.mark.slow
def test_append_adds_excluded_take_only_when_an_option_admits_it(tmp_path, output_directory):
    bag = build_session_bag(0, 1, "wave").add_mark(1.19, "start", task="drop").add_mark(1.81, "stop", success=False)
    path = write_snapshot(bag.add_mark(2.19, "start", task="twitch").add_mark(2.31, "stop"), tmp_path / "bag")
    run_export(output_directory, path, "--min-length", 0.5)
    run_export(output_directory, path, "--append")
    assert list_tasks(output_directory) == ["wave"]
    run_export(output_directory, path, "--append", "--keep-failed")
    run_export(output_directory, path, "--append")
    assert list_tasks(output_directory) == ["wave", "drop"]
    assert [entry.code for entry in read_sidecar(output_directory).excluded_takes] == ["too_short"]


@pytest.mark.slow
def test_split_changes_only_with_other_split_options(tmp_path, output_directory):
    bag = write_snapshot(build_session_bag(0, 4, "wave"), tmp_path / "bag")
    for options, expected_count in ((["--val", 0.25], 1), ([], 1), (["--val", 0.5, "--append"], 2), (["--val", 0], 0)):
        run_export(output_directory, bag, *options)
        assert len(open_dataset(output_directory).held_out) == expected_count


def test_val_with_task_of_one_episode_trains_on_it_and_lists_it(tmp_path, output_directory):
    bag = build_session_bag(0, 2, "wave").add_mark(2.19, "start", task="rare").add_mark(2.81, "stop")
    result = run_export(output_directory, write_snapshot(bag, tmp_path / "bag"), "--val", 0.2)
    assert "for training: 'rare'" in result.stderr
    assert "exclude_episodes=[1]" in result.stdout
    assert [episode.task for episode in summarize_episodes(output_directory, "train")] == ["wave", "rare"]


@pytest.mark.slow
def test_append_to_npz_rebuilds_it_under_stored_settings(tmp_path, output_directory):
    first = write_snapshot(build_session_bag(0, 1), tmp_path / "first")
    second = write_snapshot(build_session_bag(1, 1), tmp_path / "second")
    run_export(output_directory, first, "--format", "npz", "--task", "A", "--pre-roll", 0.1)
    first_arrays = dict(np.load(output_directory / "episode_0000.npz"))
    assert "Give all the recordings" in run_export(output_directory, second, "--append", status=2).stderr

    output = run_export(output_directory, first, second, "--append", "--task", "B").stdout
    assert "1 added, 0 changed" in output
    assert [(entry.task, entry.length) for entry in read_sidecar(output_directory).episodes] == [("A", 22), ("B", 19)]
    np.testing.assert_equal(dict(np.load(output_directory / "episode_0000.npz")), first_arrays)


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-200])


def flip_middle_byte(path):
    content = bytearray(path.read_bytes())
    content[-100] ^= 0xFF
    path.write_bytes(content)


@pytest.mark.parametrize("corrupt_file", [truncate_file, flip_middle_byte, lambda path: path.unlink()])
@pytest.mark.slow
def test_append_over_corrupt_video_encodes_it_again(corrupt_file, tmp_path, output_directory, monkeypatch):
    # These videos are so small that their ends would otherwise cover all of them.
    monkeypatch.setattr("clapboard.dataset.sidecar.manifest.VIDEO_END_BYTES", 16)
    first = write_snapshot(build_session_bag(0, 2, "wave"), tmp_path / "first")
    second = write_snapshot(build_session_bag(1, 1, "wave"), tmp_path / "second")
    run_export(output_directory, first)
    video_path = sorted(output_directory.rglob("*.mp4"))[1]
    content = video_path.read_bytes()
    corrupt_file(video_path)

    error = run_export(output_directory, second, "--append", status=2).stderr
    assert video_path.name in error
    assert "Give that recording" in error
    assert "1 added, 1 changed" in run_export(output_directory, first, second, "--append").stdout
    assert video_path.read_bytes() == content
    assert read_sidecar(output_directory).carried_edits == []


def test_sidecar_has_no_path_of_annotation_file(tmp_path, output_directory):
    bag = write_snapshot(build_session_bag(), tmp_path / "bag", 1)
    run_export(output_directory, bag, "--annotations", write_annotations(tmp_path / "takes.csv", (0.2, 0.8, "a")))
    assert str(tmp_path) not in json.dumps(read_sidecar(output_directory).model_dump(mode="json"))
