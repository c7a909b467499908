"""An edit applies under its take's own settings, and no later export or outdated copy undoes it."""

import copy
import os
import shutil

import pytest

from tests.support.bags import RIG_TEXT, to_timestamp_ns
from tests.support.growing_datasets import (
    build_session_bag,
    correct_take,
    run_export,
    summarize_episodes,
    write_annotations,
    write_snapshot,
)


@pytest.mark.slow
def test_restored_or_moved_take_keeps_its_task_and_gap_rule(tmp_path, output_directory):
    builder = build_session_bag(take_count=2).add_mark(2.19, "start").add_mark(4.01, "stop")
    builder.messages = [
        message
        for message in builder.messages
        if not to_timestamp_ns(2.81) < message.receive_ns < to_timestamp_ns(3.39)
    ]
    bag = write_snapshot(builder, tmp_path / "bag")
    run_export(output_directory, bag, "--task", "pick", "--on-gap", "split")
    expected_segments = summarize_episodes(output_directory)[2:]
    assert len(expected_segments) == 2
    correct_take(bag, 2.19, 4.01, outcome="discarded")
    correct_take(bag, 1.19, 1.81, new_span_s=(4.19, 4.81))
    for _ in range(2):
        run_export(output_directory, bag, "--append", "--task", "place")
    correct_take(bag, 2.19, 4.01, outcome="success")
    run_export(output_directory, bag, "--append", "--task", "push")
    assert summarize_episodes(output_directory) == [(0, 0.2, 0.8, "pick"), (0, 4.2, 4.8, "pick"), *expected_segments]


@pytest.mark.slow
def test_export_without_annotation_file_keeps_its_edits(tmp_path, output_directory):
    bag = write_snapshot(build_session_bag(take_count=2), tmp_path / "bag")
    path = write_annotations(tmp_path / "takes.csv", (0.2, 0.8, "pick"), (1.2, 1.8, "place"), (2.2, 2.8, "push"))
    run_export(output_directory, bag, "--annotations", path)
    path.write_text("start_s,end_s,task,outcome\n0.19,0.81,lift,success\n1.19,1.81,place,discarded\n")
    for options in (("--annotations", path), (), ("--segment", "marks")):
        run_export(output_directory, bag, "--append", *options)
        assert [episode.task for episode in summarize_episodes(output_directory)] == ["lift", "push"]


@pytest.mark.slow
def test_export_of_parts_before_their_whole_has_each_take_once(tmp_path, output_directory):
    builder, paths = build_session_bag(take_count=4, task="pick"), []
    for start_s, end_s in ((0, 2), (2, 5), (0, 5)):
        part = copy.copy(builder)
        part.messages = [
            message
            for message in builder.messages
            if to_timestamp_ns(start_s) <= message.receive_ns < to_timestamp_ns(end_s)
        ]
        paths.append(part.write_external_mcap(tmp_path / f"from{start_s}to{end_s}s.mcap"))
    (tmp_path / "rig.yaml").write_text(RIG_TEXT)
    run_export(output_directory, *paths, "--rig", tmp_path / "rig.yaml")
    assert [episode.start_s for episode in summarize_episodes(output_directory)] == [0.2, 1.2, 2.2, 3.2]


@pytest.mark.slow
def test_append_of_copy_with_older_corrections_is_refused(tmp_path, output_directory):
    bag = write_snapshot(build_session_bag(take_count=2, task="pick"), tmp_path / "bag")
    correct_take(bag, 0.19, 0.81, task="lift")
    backup = shutil.copytree(bag, tmp_path / "backup" / "bag")
    os.utime(backup / "clapboard.corrections.json", (0, 0))
    correct_take(bag, 1.19, 1.81, outcome="discarded")
    run_export(output_directory, bag)
    assert "is older than" in run_export(output_directory, backup, "--append", status=2).stderr
    correct_take(backup, 1.19, 1.81, task="push")
    run_export(output_directory, backup, "--append")
    assert [episode.task for episode in summarize_episodes(output_directory)] == ["lift", "push"]


@pytest.mark.slow
def test_correction_through_copy_without_discard_mark_keeps_the_discard(tmp_path, output_directory):
    builder = build_session_bag(take_count=2, task="pick").add_mark(2.5, "discard")
    run_export(output_directory, write_snapshot(builder, tmp_path / "bag"))
    earlier_copy = write_snapshot(builder, tmp_path / "backup" / "bag", end_s=2.2)
    correct_take(earlier_copy, 0.19, 0.81, task="lift")
    run_export(output_directory, earlier_copy, "--append")
    assert summarize_episodes(output_directory) == [(0, 0.2, 0.8, "lift")]
