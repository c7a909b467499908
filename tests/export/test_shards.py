"""`clapboard export --shard` and `clapboard merge`."""

import pytest

from clapboard.errors import ClapboardError
from clapboard.export.shards import SHARD_FORMAT_VERSION, export_shard, get_shard_directory, merge_shards
from tests.support.command import run_clapboard
from tests.support.datasets import edit_json
from tests.support.exports import build_settings, export_recordings, list_entry_names, read_dataset_files


def run_shard(recordings, output_directory, shard, status=0):
    options = ("--task", "wave", "--val", 0.3, "--workers", 1, "--out", output_directory, "--shard", shard)
    return run_clapboard("export", *recordings, *options, status=status)


@pytest.mark.slow
def test_merge_of_all_shards_equals_single_export(daily_recordings, output_directory, tmp_path):
    # The manifest of a previous run with more shards, which the merge must ignore.
    export_shard(daily_recordings, build_settings(output_directory), "7/8")
    for shard in ("0/2", "1/2"):
        run_shard(daily_recordings, output_directory, shard)
    run_clapboard("merge", output_directory)
    assert list_entry_names(tmp_path) == ["out"]

    export_recordings(daily_recordings, tmp_path / "single", validation_fraction=0.3)
    assert read_dataset_files(output_directory) == read_dataset_files(tmp_path / "single")


def test_merge_with_unfinished_shard_is_refused(daily_recordings, output_directory):
    run_shard(daily_recordings[:1], output_directory, "0/2")
    assert "Shard 1 of 2 has not finished" in run_clapboard("merge", output_directory, status=2).stderr


@pytest.mark.parametrize(
    ("version", "expected_error"),
    [(1, "older Clapboard. Run that shard again"), (SHARD_FORMAT_VERSION + 1, "Upgrade Clapboard"), ("2", "corrupt")],
)
def test_merge_manifest_of_other_version_is_refused(version, expected_error, daily_recordings, output_directory):
    run_shard(daily_recordings[:1], output_directory, "0/1")
    manifest_path = get_shard_directory(output_directory) / "shard-0.json"
    edit_json(manifest_path, lambda manifest: manifest.update(format_version=version))
    with pytest.raises(ClapboardError, match=expected_error):
        merge_shards(output_directory)


def test_shard_index_out_of_range_is_refused(daily_recordings, output_directory):
    assert "from 0 to N-1" in run_shard(daily_recordings, output_directory, "2/2", status=2).stderr


def test_shard_directory_with_user_file_is_refused(daily_recordings, output_directory):
    (output_directory.parent / "out.shards").mkdir()
    (output_directory.parent / "out.shards/backup.tar").touch()
    with pytest.raises(ClapboardError, match=r"would delete backup\.tar"):
        export_shard(daily_recordings, build_settings(output_directory), "0/2")
