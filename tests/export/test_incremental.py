"""`record --export` keeps a dataset up to date while the recorder runs."""

import pytest

from clapboard.dataset.lerobot.reader import open_dataset
from clapboard.dataset.sidecar.model import CALIBRATION_FILE, read_sidecar
from clapboard.errors import ClapboardError, NothingToExportError
from clapboard.export.incremental import is_take_on_disk, update_dataset
from clapboard.export.pipeline import export_dataset
from clapboard.export.settings import ExportSettings
from clapboard.recording.reader import open_recording
from clapboard.rig.loader import load_rig
from clapboard.station.bringup import plan_station
from tests.support.bags import RIG_TEXT, build_simple_bag, to_timestamp_ns
from tests.support.command import run_clapboard_process
from tests.support.exports import add_take, export_recordings
from tests.support.ros import wait_until


def write_snapshot(directory, duration_s, discard_s=None):
    """Write a growing recording as it is after `duration_s`. It has one take per second, and an optional discard."""
    bag = build_simple_bag(duration_s)
    for start_s in range(int(duration_s)):
        add_take(bag, start_s + 0.1, start_s + 0.6)
    if discard_s:
        bag.add_mark(discard_s, "discard")
    return bag.write_recording(directory / f"{duration_s}-{discard_s}" / "session")


def test_update_discarding_the_only_take_deletes_dataset(tmp_path, output_directory):
    assert "1 episode" in update_dataset(write_snapshot(tmp_path, 1), output_directory)
    with pytest.raises(NothingToExportError, match=r"take 0.*discarded"):
        update_dataset(write_snapshot(tmp_path, 1.1, discard_s=1.05), output_directory)
    assert not output_directory.exists()


@pytest.mark.slow
def test_update_keeps_episodes_of_other_recordings(tmp_path, output_directory):
    previous_recording = add_take(build_simple_bag(2), 0.2, 1.9, "bow").write_recording(tmp_path / "previous")
    export_recordings([previous_recording], output_directory)
    assert "3 episode" in update_dataset(write_snapshot(tmp_path, 2), output_directory)
    assert "3 episode" in update_dataset(write_snapshot(tmp_path, 3, discard_s=2.8), output_directory)
    assert [entry.tasks[0] for entry in open_dataset(output_directory).entries] == ["bow", "wave", "wave"]


@pytest.mark.slow
def test_update_discard_removes_episode_from_edited_dataset(tmp_path, output_directory):
    update_dataset(write_snapshot(tmp_path, 2), output_directory)
    with (output_directory / CALIBRATION_FILE).open("a") as file:
        file.write("# edited\n")
    assert "1 episode" in update_dataset(write_snapshot(tmp_path, 2.1, discard_s=2.05), output_directory)


def test_update_message_lists_only_unexpected_exclusions(tmp_path, output_directory):
    bag = add_take(add_take(build_simple_bag(4), 0.1, 0.6), 1, 2.5)
    add_take(bag, 3, 3.5, success=False)
    recording = bag.write_recording(tmp_path / "session", RIG_TEXT + "episodes: {max_length_s: 1}\n")
    assert "1 excluded, most recently take 1: too long" in update_dataset(recording, output_directory)


def test_plan_station_rig_that_cannot_append_is_refused(tmp_path, output_directory):
    rig_path = tmp_path / "rig.yaml"
    update_dataset(write_snapshot(tmp_path, 1), output_directory)
    rig_path.write_text(RIG_TEXT)
    assert plan_station(str(rig_path), tmp_path / "takes", export=output_directory).export_directory == output_directory
    rig_path.write_text(RIG_TEXT.replace("fps: 30", "fps: 15").replace("world", "top"))
    with pytest.raises(ClapboardError, match=r"differ in observation\.images\.world, fps"):
        plan_station(str(rig_path), tmp_path / "takes", export=output_directory)


def test_is_take_on_disk_waits_for_delayed_images(tmp_path):
    recording = write_snapshot(tmp_path, 1)
    assert is_take_on_disk(recording, to_timestamp_ns(0.6))
    assert not is_take_on_disk(recording, to_timestamp_ns(0.9))
    assert not is_take_on_disk(tmp_path / "missing", to_timestamp_ns(0))


@pytest.mark.ros
def test_record_export_into_unrelated_directory_is_refused(ros, tmp_path, output_directory):
    output_directory.mkdir()
    (output_directory / "notes.txt").write_text("user data")
    arguments = ("record", "--rig", "sim", "--out", tmp_path / "takes", "--export", output_directory)
    assert "not empty" in run_clapboard_process(*arguments, status=2).stderr
    assert not (tmp_path / "takes").exists()


@pytest.mark.ros
def test_record_export_runs_during_recording_and_loses_nothing(ros, tmp_path, output_directory):
    rig_path = tmp_path / "rig.yaml"
    # On a busy machine the simulator pauses, which must not exclude the take.
    rig_path.write_text(load_rig("sim").text + "gaps: {camera_s: 5, stream_s: 5, lost_fraction: 1}\n")
    record = ros.start_clapboard("record", "--rig", rig_path, "--out", tmp_path / "takes", "--export", output_directory)
    wait_until(lambda: read_sidecar(output_directory) or record.poll() is not None, "the first export", timeout_s=200)
    assert record.poll() is None, record.output
    record.stop()

    (recording,) = (tmp_path / "takes").iterdir()
    assert [topic.name for topic in open_recording(recording).topics.values() if topic.lost_count] == []
    expected_version = export_dataset([recording], ExportSettings(tmp_path / "cold")).sidecar.content_version
    assert read_sidecar(output_directory).content_version == expected_version
