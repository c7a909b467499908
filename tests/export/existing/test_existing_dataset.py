"""Exporting into a directory that is not empty: rebuilding, appending and refusing."""

import json
import shutil

import pytest

from clapboard.common.files.operations import get_cache_directory
from clapboard.dataset.lerobot.layout import INFO_FILE, MODALITY_FILE
from clapboard.dataset.lerobot.reader import open_dataset
from clapboard.dataset.sidecar.model import SIDECAR_FILE, SIDECAR_FORMAT_VERSION, read_sidecar
from clapboard.errors import ClapboardError
from tests.support.command import run_clapboard
from tests.support.datasets import edit_json
from tests.support.exports import export_recordings, read_dataset_files

FRAMES_PER_TAKE = 31
V21 = "lerobot-v2.1"
ALL_MODES = [{}, {"append": True}, {"replace": True}]


def rename_task(v21_directory, old_task, new_task):
    for name in ("tasks", "episodes"):
        path = v21_directory / "meta" / f"{name}.jsonl"
        path.write_text(path.read_text().replace(old_task, new_task))


def test_reexport_encodes_only_new_video_and_equals_cold_export(daily_recordings, output_directory, tmp_path):
    assert export_recordings(daily_recordings[:2], output_directory) == 4 * FRAMES_PER_TAKE
    assert export_recordings(daily_recordings, output_directory) == 2 * FRAMES_PER_TAKE
    relabeled = {"task": "bow", "validation_fraction": 0.3}
    assert export_recordings(daily_recordings, output_directory, reapply=True, **relabeled) == 0

    shutil.rmtree(get_cache_directory(""))
    assert export_recordings(daily_recordings, tmp_path / "cold", **relabeled) == 6 * FRAMES_PER_TAKE
    assert read_dataset_files(output_directory) == read_dataset_files(tmp_path / "cold")


def test_content_version_changes_only_with_content(daily_recordings, output_directory):
    versions = []
    for options in ({}, {}, {"task": "bow", "reapply": True}, {"task": "bow", "validation_fraction": 0.5}):
        export_recordings(daily_recordings[:1], output_directory, **options)
        versions.append(read_sidecar(output_directory).content_version)
    assert versions[0] == versions[1]
    assert len(set(versions)) == 3


def test_reexport_without_a_recording_requires_replace(daily_recordings, output_directory):
    export_recordings(daily_recordings[:2], output_directory)
    original_files = read_dataset_files(output_directory)
    with pytest.raises(ClapboardError, match=r"lacks \(day0\).*--append.*--replace"):
        export_recordings(daily_recordings[1:], output_directory)
    assert read_dataset_files(output_directory) == original_files

    export_recordings(daily_recordings[2:], output_directory, replace=True)
    assert [recording.name for recording in read_sidecar(output_directory).recordings] == ["day2"]


@pytest.mark.slow
@pytest.mark.parametrize("dataset_format", ["lerobot", V21])
def test_append_twice_without_old_recording_equals_full_export(dataset_format, daily_recordings, tmp_path):
    appended, full = tmp_path / "appended", tmp_path / "full"
    deleted_recording = shutil.copytree(daily_recordings[0], tmp_path / "day0")
    export_recordings([deleted_recording], appended, format=dataset_format)
    shutil.rmtree(deleted_recording)
    shutil.rmtree(get_cache_directory(""))
    for _ in range(2):
        export_recordings(daily_recordings[1:], appended, append=True, format=dataset_format)

    export_recordings(daily_recordings, full, format=dataset_format)
    assert read_sidecar(appended).content_version == read_sidecar(full).content_version
    appended_files = read_dataset_files(appended)
    lerobot_files = {
        path: content for path, content in read_dataset_files(full).items() if "clapboard" not in str(path)
    }
    assert [path for path, content in lerobot_files.items() if appended_files.get(path) != content] == []
    assert "day0" in run_clapboard("trace", appended, 1, 0).stdout


def test_append_sidecar_indices_follow_dataset_order(daily_recordings, output_directory):
    export_recordings(daily_recordings[2:], output_directory)
    export_recordings([daily_recordings[0], daily_recordings[2]], output_directory, append=True)
    sidecar = read_sidecar(output_directory)
    names = [sidecar.recordings[episode.recording_index].name for episode in sidecar.episodes]
    assert names == ["day2", "day2", "day0", "day0"]


@pytest.mark.parametrize("append", [False, True])
@pytest.mark.parametrize(
    ("options", "expected_difference"),
    [({"fps": 60}, "fps: 60 here, 30 there"), ({"joints": ("b", "a")}, r"\[b, a\] here")],
)
def test_reexport_with_other_spec_is_refused(append, options, expected_difference, daily_recordings, output_directory):
    export_recordings(daily_recordings[:1], output_directory)
    original_files = read_dataset_files(output_directory)
    with pytest.raises(ClapboardError, match=expected_difference):
        export_recordings(daily_recordings, output_directory, append=append, **options)
    assert read_dataset_files(output_directory) == original_files


def test_reexport_ignores_file_browser_files(daily_recordings, output_directory):
    export_recordings(daily_recordings[:1], output_directory)
    (output_directory / ".DS_Store").write_text("ignored")
    export_recordings(daily_recordings[:2], output_directory)
    assert len(open_dataset(output_directory)) == 4


def test_append_preserves_edits_across_exports(daily_recordings, output_directory):
    export_recordings(daily_recordings[:1], output_directory, format=V21)
    (output_directory / "NOTES.md").write_text("user data")
    rename_task(output_directory, "wave", "salute")
    # The second pass shows that what an append carried over still counts as an edit.
    for _ in range(2):
        with pytest.raises(ClapboardError, match=r"edited.*--append.*--replace"):
            export_recordings(daily_recordings[:2], output_directory, format=V21)
        export_recordings(daily_recordings[:2], output_directory, append=True, format=V21)
        tasks = [open_dataset(output_directory).episode(index).task for index in range(4)]
        assert tasks == ["salute", "salute", "wave", "wave"]
        assert (output_directory / "NOTES.md").read_text() == "user data"

    (output_directory / "NOTES.md").unlink()
    with pytest.raises(ClapboardError, match="edited"):
        export_recordings(daily_recordings[:2], output_directory, format=V21)


@pytest.mark.parametrize("mode", ALL_MODES)
def test_export_into_unrelated_directory_is_refused(mode, daily_recordings, output_directory):
    output_directory.mkdir()
    (output_directory / "notes.txt").write_text("user data")
    with pytest.raises(ClapboardError, match="not empty"):
        export_recordings(daily_recordings, output_directory, **mode)


def test_export_into_directory_with_hidden_entry_is_refused(daily_recordings, output_directory):
    (output_directory / ".cache").mkdir(parents=True)
    with pytest.raises(ClapboardError, match="not empty"):
        export_recordings(daily_recordings[:1], output_directory)


@pytest.mark.parametrize("mode", ALL_MODES)
def test_export_inside_a_recording_is_refused(mode, daily_recordings):
    with pytest.raises(ClapboardError, match="inside the recording"):
        export_recordings(daily_recordings, daily_recordings[0] / "out", **mode)


@pytest.mark.parametrize("mode", ALL_MODES)
def test_export_into_dataset_that_contains_a_recording_is_refused(mode, daily_recordings, output_directory):
    export_recordings(daily_recordings[:1], output_directory)
    shutil.copytree(daily_recordings[1], output_directory / "backup")
    with pytest.raises(ClapboardError, match="contains the recording"):
        export_recordings(daily_recordings, output_directory, **mode)


def test_append_keeps_format_and_held_out_takes(daily_recordings, output_directory):
    export_recordings(daily_recordings[:1], output_directory, format=V21, validation_fraction=0.5)
    export_recordings(daily_recordings[:2], output_directory, append=True)
    sidecar = read_sidecar(output_directory)
    assert sidecar.format == V21
    assert [episode.held_out for episode in sidecar.episodes] == [False, True, False, False]


def test_append_holds_out_new_episodes_of_held_out_task(daily_recordings, output_directory):
    export_recordings(daily_recordings[:1], output_directory, format=V21)
    export_recordings(daily_recordings[2:], output_directory, task="bow", append=True, hold_out_tasks=("bow",))
    export_recordings(daily_recordings[1:2], output_directory, task="bow", append=True)
    assert open_dataset(output_directory).split("val") == [2, 3, 4, 5]


@pytest.mark.parametrize(
    ("dtype", "expected_error"), [("float32", "custom: absent here"), ("string", "added the feature custom")]
)
def test_append_to_dataset_with_added_column_is_refused(dtype, expected_error, daily_recordings, output_directory):
    export_recordings(daily_recordings[:1], output_directory)
    edit_json(output_directory / INFO_FILE, lambda info: info["features"].update(custom={"dtype": dtype, "shape": [1]}))
    with pytest.raises(ClapboardError, match=expected_error):
        export_recordings(daily_recordings[1:2], output_directory, append=True)


def test_append_preserves_hidden_files_links_and_permissions(daily_recordings, output_directory):
    output_directory.mkdir(mode=0o700)
    export_recordings(daily_recordings[:1], output_directory, format=V21)
    (output_directory / ".git/refs").mkdir(parents=True)
    (output_directory / "link").symlink_to("../elsewhere")
    for name in (".gitattributes", MODALITY_FILE):
        (output_directory / name).write_text("user data")
    export_recordings(daily_recordings[1:2], output_directory, append=True)

    assert (output_directory / ".gitattributes").read_text() == "user data"
    assert (output_directory / MODALITY_FILE).read_text() == "user data"
    assert (output_directory / ".git/refs").is_dir()
    assert (output_directory / "link").is_symlink()
    assert output_directory.stat().st_mode & 0o777 == 0o700


def test_reexport_over_newer_sidecar_is_refused(daily_recordings, output_directory):
    export_recordings(daily_recordings[:1], output_directory)
    (output_directory / SIDECAR_FILE).write_text(json.dumps({"format_version": SIDECAR_FORMAT_VERSION + 1}))
    with pytest.raises(ClapboardError, match="Upgrade Clapboard"):
        export_recordings(daily_recordings[:1], output_directory)
