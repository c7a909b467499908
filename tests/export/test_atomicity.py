"""An export publishes a complete dataset or changes nothing, even if it fails, is killed or runs concurrently."""

import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from clapboard.dataset.lerobot.reader import open_dataset
from clapboard.dataset.sidecar.model import read_sidecar
from clapboard.errors import ClapboardError
from clapboard.export.encoding.jobs import ENCODING_STAGE
from clapboard.export.pipeline import export_dataset
from tests.support.command import run_clapboard_process
from tests.support.exports import build_settings, export_recordings, list_entry_names, read_dataset_files

# Runs the command, and kills its own process in place of the function that the first two arguments name.
KILLING_SCRIPT = """
import os, pkgutil, signal, sys
from clapboard.cli.main import main

owner, function_name, *arguments = sys.argv[1:]
target = pkgutil.resolve_name(owner)
assert hasattr(target, function_name)
setattr(target, function_name, lambda *args, **kwargs: os.kill(os.getpid(), signal.SIGKILL))
main(arguments)
"""


def build_append_arguments(recording, output_directory):
    return ["export", recording, "--out", output_directory, "--task", "wave", "--append"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "kill_point",
    [
        ("clapboard.export.provenance.tables:TableWriter", "write_episode"),
        ("clapboard.dataset.atomic_directory", "_exchange_atomically"),
    ],
    ids=["while_writing", "before_swap"],
)
def test_export_killed_leaves_dataset_unchanged_and_can_be_rerun(kill_point, daily_recordings, output_directory):
    export_recordings(daily_recordings[:2], output_directory)
    original_files = read_dataset_files(output_directory)
    arguments = build_append_arguments(daily_recordings[2], output_directory)
    process = subprocess.run([sys.executable, "-c", KILLING_SCRIPT, *kill_point, *arguments], timeout=200)
    assert process.returncode == -signal.SIGKILL
    assert list(output_directory.with_name(".out.partial").rglob("*.mp4"))
    assert read_dataset_files(output_directory) == original_files

    export_recordings(daily_recordings[2:], output_directory, append=True)
    assert len(open_dataset(output_directory)) == 6
    assert list_entry_names(output_directory.parent) == ["out"]


def test_export_after_interrupted_swap_restores_old_dataset(daily_recordings, output_directory):
    export_recordings(daily_recordings[:1], output_directory)
    # The state between the two renames that replace an atomic exchange where there is none.
    output_directory.rename(output_directory.with_name(".out.old"))
    export_recordings(daily_recordings[1:2], output_directory, append=True)
    assert [recording.name for recording in read_sidecar(output_directory).recordings] == ["day0", "day1"]
    assert list_entry_names(output_directory.parent) == ["out"]


@pytest.mark.slow
def test_export_concurrent_appends_each_add_their_episodes(daily_recordings, output_directory):
    processes = [
        subprocess.Popen([sys.executable, "-m", "clapboard", *build_append_arguments(recording, output_directory)])
        for recording in daily_recordings
    ]
    assert [process.wait(200) for process in processes] == [0, 0, 0]
    assert sorted(recording.name for recording in read_sidecar(output_directory).recordings) == ["day0", "day1", "day2"]
    assert len(open_dataset(output_directory)) == 6


def test_export_file_created_meanwhile_is_not_lost(daily_recordings, output_directory):
    def create_file_while_encoding(stage, completed_count, total_count):
        if stage == ENCODING_STAGE:
            (output_directory / "late.txt").write_text("user data")

    output_directory.mkdir()
    with pytest.raises(ClapboardError, match=r"late\.txt changed during the export"):
        export_dataset(daily_recordings[:1], build_settings(output_directory), create_file_while_encoding)
    assert list_entry_names(output_directory) == ["late.txt"]


def test_export_to_working_directory_keeps_it_valid(daily_recordings, output_directory, monkeypatch):
    output_directory.mkdir()
    monkeypatch.chdir(output_directory)
    for recording_count in (1, 2):
        export_recordings(daily_recordings[:recording_count], Path())
        assert len(open_dataset(".")) == 2 * recording_count
    assert list_entry_names(output_directory.parent) == ["out"]


@pytest.mark.slow
@pytest.mark.parametrize("dataset_format", ["lerobot", "hdf5"])
def test_export_write_error_gives_message_and_no_output(dataset_format, daily_recordings, output_directory):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))

    options = ("--task", "wave", "--out", output_directory, "--format", dataset_format, "--workers", 1)
    # Under the limit, Python would leave truncated bytecode files.
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1"}
    result = run_clapboard_process(
        "export", daily_recordings[0], *options, status=2, preexec_fn=limit_file_size, env=environment
    )
    assert "too large" in result.stderr
    assert list_entry_names(output_directory.parent) == []
