"""Acting on findings: the printed commands, `clapboard drop`, exclusion by finding, pauses and grouped splits."""

import json
import re
import shlex
import shutil

import numpy as np
import pytest

from clapboard.dataset.lerobot.reader import open_dataset
from clapboard.dataset.sidecar.model import read_sidecar
from clapboard.episodes.corrections.file import SubtaskCorrection
from tests.support.bags import build_simple_bag, to_timestamp_ns
from tests.support.command import run_clapboard
from tests.support.exports import add_take, read_dataset_files
from tests.support.growing_datasets import (
    build_session_bag,
    correct_take,
    run_export,
    summarize_episodes,
    write_snapshot,
)

pytestmark = pytest.mark.slow
SPIKE_TIMES_S = (1.5, 4.5)


def compute_spiking_motion(time_s):
    has_spike = any(abs(time_s - spike_s) < 0.015 for spike_s in SPIKE_TIMES_S)
    return [time_s, np.sin(time_s**1.3) + 3 * has_spike]


@pytest.fixture(scope="module")
def spiking_recording(tmp_path_factory):
    """A recording of four takes, of which 1 and 3 have a spike."""
    bag = build_simple_bag(5.2, compute_spiking_motion)
    for index in range(4):
        add_take(bag, 0.1 + 1.25 * index, 1.2 + 1.25 * index)
    return bag.write_recording(tmp_path_factory.mktemp("spikes") / "monday")


def read_exported_takes(dataset_directory):
    return [episode.take_number for episode in read_sidecar(dataset_directory).episodes]


def read_exclusions(dataset_directory):
    return sorted((entry.take_number, entry.code) for entry in read_sidecar(dataset_directory).excluded_takes)


def read_spike_findings(dataset, cwd):
    output = run_clapboard("check", "--json", "--pictures", "none", "--", dataset, cwd=cwd).stdout
    return [finding for finding in json.loads(output)["findings"] if finding["check"] == "spike"]


def run_printed_command(command, cwd):
    program, *arguments = shlex.split(command)
    assert program == "clapboard"
    return run_clapboard(*arguments, cwd=cwd)


def test_printed_commands_drop_their_takes_permanently(spiking_recording, tmp_path):
    name = "-it's $mine"
    dataset = tmp_path / name
    run_export(dataset, spiking_recording, "--outcomes")
    findings = read_spike_findings(name, tmp_path)
    sources = {(finding["source"]["recording"], finding["source"]["take"]) for finding in findings}
    assert sources == {("monday", 1), ("monday", 3)}
    text = run_clapboard("check", "--pictures", "none", "--", name, cwd=tmp_path).stdout
    assert "episode 3 (monday, take 3 at 3." in text
    # The state and the action each have a finding, so every command runs twice.
    for finding in findings:
        assert f"    {finding['command']}\n" in text
        run_printed_command(finding["command"], tmp_path)
    assert read_spike_findings(name, tmp_path) == []
    assert [episode.start_s for episode in summarize_episodes(dataset)] == [0.1, 2.6]
    for options in ([], ["--append"], ["--reapply"]):
        run_export(dataset, spiking_recording, "--outcomes", *options)
        assert read_exclusions(dataset) == [(1, "dropped"), (3, "dropped")]
    run_export(dataset, spiking_recording, "--outcomes", "--append", "--restore-dropped")
    assert (read_exported_takes(dataset), read_exclusions(dataset)) == ([0, 2, 1, 3], [])


def test_dropped_take_outlasts_subtask_edit_and_export_without_its_recording(output_directory, tmp_path):
    first = write_snapshot(build_session_bag(0, 2, "wave"), tmp_path / "first", 2)
    second = write_snapshot(build_session_bag(1, 1, "wave"), tmp_path / "second", 1)
    run_export(output_directory, first, second)
    run_clapboard("drop", output_directory, 1, 2, "--workers", 1)
    correct_take(first, 1.19, 1.81, subtasks=(SubtaskCorrection(start_ns=to_timestamp_ns(1.19), name="reach"),))
    run_export(output_directory, first)
    run_export(output_directory, first, second)
    assert read_exclusions(output_directory) == [(0, "dropped"), (1, "dropped")]


def test_report_of_absolute_path_has_working_relative_commands(spiking_recording, tmp_path):
    dataset, report_path = tmp_path / "cubes", tmp_path / "report.html"
    run_export(dataset, spiking_recording)
    run_clapboard("check", dataset, "--pictures", "none", "--workers", 1, "--html", report_path)
    report = report_path.read_text()
    assert str(tmp_path) not in report
    assert "in the directory that contains cubes." in report
    run_printed_command(re.search("clapboard drop [^<]+", report)[0], tmp_path)
    assert len(read_exported_takes(dataset)) == 3


def test_printed_command_copies_foreign_dataset_without_flagged_episodes(spiking_recording, tmp_path):
    dataset = tmp_path / "their data"
    run_export(dataset, spiking_recording)
    shutil.rmtree(dataset / "meta/clapboard")
    (dataset / "meta/clapboard.json").unlink()
    original_files = read_dataset_files(dataset)
    (command,) = {finding["command"] for finding in read_spike_findings(dataset.name, tmp_path)}
    run_printed_command(command, tmp_path)
    assert [episode.start_s for episode in summarize_episodes(tmp_path / "their data-without-spike")] == [0.1, 2.6]
    assert read_dataset_files(dataset) == original_files


@pytest.mark.parametrize(("selectors", "expected"), [(["7"], "no take or episode '7'"), (["0", "1"], "no training")])
def test_drop_with_invalid_selection_changes_nothing(daily_recordings, output_directory, selectors, expected):
    run_export(output_directory, daily_recordings[0], "--task", "wave")
    original_files = read_dataset_files(output_directory)
    assert expected in run_clapboard("drop", output_directory, *selectors, status=2).stderr
    assert read_dataset_files(output_directory) == original_files


def test_excluded_finding_is_stored_and_outlasts_append_until_edited(spiking_recording, output_directory, tmp_path):
    recording = shutil.copytree(spiking_recording, tmp_path / "monday")
    assert "spike (warning): " in run_export(output_directory, recording, "--exclude-finding", "spike").stdout
    run_export(output_directory, recording, "--append")
    assert read_exclusions(output_directory) == [(1, "finding"), (3, "finding")]
    correct_take(recording, 1.35, 2.45, new_span_s=(1.7, 2.45))
    run_export(output_directory, recording, "--append")
    assert (read_exported_takes(output_directory), read_exclusions(output_directory)) == ([0, 2, 1], [(3, "finding")])


def test_excluded_finding_removes_existing_episode_only_with_reapply(spiking_recording, output_directory):
    arguments = (output_directory, spiking_recording, "--exclude-finding", "spike")
    run_export(output_directory, spiking_recording)
    assert "monday take 1 (selection)" in run_export(*arguments, status=2).stderr
    assert "2 retained" in run_export(*arguments, "--append").stdout
    assert "2 removed" in run_export(*arguments, "--reapply", "--dry-run").stdout
    assert read_exported_takes(output_directory) == [0, 1, 2, 3]
    run_export(*arguments, "--reapply")
    assert read_exported_takes(output_directory) == [0, 2]


def test_excluded_severity_applies_to_format_without_video(spiking_recording, output_directory):
    run_export(output_directory, spiking_recording, "--exclude-severity", "warning", "--format", "npz")
    assert read_exclusions(output_directory) == [(1, "finding"), (3, "finding")]


def test_misspelled_finding_id_is_refused(output_directory):
    result = run_export(output_directory, "missing", "--exclude-finding", "spike,frozn", status=2)
    assert "Did you mean 'frozen'?" in result.stderr


def test_max_pause_exports_each_segment_with_its_subtasks(output_directory, tmp_path):
    def compute_motion(time_s):
        # Pauses from 1 to 3 s and from 3.7 to 4.3 s.
        return [np.interp(time_s, [0, 1, 3, 3.7, 4.3, 5], [0, 1, 1, 1.7, 1.7, 2.4]), 0]

    bag = add_take(build_simple_bag(5, compute_motion), 0.1, 4.9)
    bag.add_mark(0.1, "subtask", subtask="reach").add_mark(2, "subtask", subtask="lift")
    arguments = (output_directory, bag.write_recording(tmp_path / "monday"), "--outcomes")
    run_export(*arguments, "--max-pause", 1)
    episodes = read_sidecar(output_directory).episodes
    spans_s = [(episode.start_s, episode.start_s + episode.duration_s) for episode in episodes]
    np.testing.assert_allclose(spans_s, [(0.1, 1.25), (2.75, 4.9)], atol=0.1)
    assert [episode.subtasks for episode in episodes] == [[(0, "reach")], [(0, "lift")]]
    assert read_exclusions(output_directory) == [(0, "pause")]
    dataset = open_dataset(output_directory)
    assert [dataset.values(index)["next.success"].sum() for index in (0, 1)] == [0, 1]
    assert "take 0 (boundaries)" in run_export(*arguments, "--max-pause", 3, status=2).stderr


def write_operator_session(directory, session, operator):
    bag = build_session_bag(session)
    for start_s in (0.2, 1.2):
        bag.add_mark(start_s, "start", task="wave", operator=operator).add_mark(start_s + 0.6, "stop")
    return write_snapshot(bag, directory / f"session{session}", 2 + session / 10)


def read_held_out_sessions(dataset_directory):
    return [episode.session for episode in summarize_episodes(dataset_directory, "val")]


def test_split_by_operator_assigns_appended_takes_to_their_operators_side(output_directory, tmp_path):
    sessions = [write_operator_session(tmp_path, index, name) for index, name in enumerate(["a", "b", "b", "a", None])]
    run_export(output_directory, *sessions[:2], "--val", 0.1, "--val-by", "operator")
    assert read_held_out_sessions(output_directory) == [1, 1]
    run_export(output_directory, sessions[2], "--append")
    run_export(output_directory, sessions[3], "--append", "--val", 0.9)
    assert read_held_out_sessions(output_directory) == [1, 1, 2, 2]
    assert "take 0 of session4 has none" in run_export(output_directory, sessions[4], "--append", status=2).stderr


def test_split_by_recording_holds_out_takes_that_recording_gains(output_directory, tmp_path):
    first = write_snapshot(build_session_bag(0, 2, "wave"), tmp_path / "first")
    growing_bag = build_session_bag(1, 3, "wave")
    second = write_snapshot(growing_bag, tmp_path / "second", 2)
    assert "needs the fraction" in run_export(output_directory, first, "--val-by", "recording", status=2).stderr
    run_export(output_directory, first, second, "--val", 0.1, "--val-by", "recording")
    run_export(output_directory, write_snapshot(growing_bag, second, 3), "--append")
    assert read_held_out_sessions(output_directory) == [1, 1, 1]
