"""Files that release 0.1.0 wrote open whole, and its recording still exports to the same rows and frames."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest

import clapboard
from clapboard.dataset.sidecar.model import read_sidecar
from clapboard.rig.loader import load_rig
from tests.support.bags import build_simple_bag, read_image_number
from tests.support.command import run_clapboard
from tests.support.json_values import assert_contains

TASKS = ["wave", "wave twice", "lift"]
CAMERA = "observation.images.world"


def read_episodes(directory):
    """Return each episode's task, values and frame indexes, as plain data."""
    return [
        {
            "task": episode.task,
            "values": {key: values.tolist() for key, values in episode.values.items()},
            "frames": [read_image_number(image) for image in episode.clips[CAMERA].rgb_frames()],
        }
        for episode in clapboard.open_dataset(directory)
    ]


def read_sidecar_json(directory):
    return json.loads((directory / "meta/clapboard.json").read_text())


@pytest.mark.parametrize("name", ["lerobot_v3", "lerobot_v2"])
def test_released_dataset_has_the_recorded_values(release, name):
    episodes = read_episodes(name)
    assert [episode["task"] for episode in episodes] == TASKS
    assert [len(episode["frames"]) for episode in episodes] == [30, 24, 30]
    for episode in episodes:
        # The calibration file gives the camera a latency of 20 ms.
        exposure_s = np.array(episode["frames"]) / 30 - 0.02
        expected_state = np.column_stack([np.sin(exposure_s), np.cos(2 * exposure_s)])
        np.testing.assert_allclose(episode["values"]["observation.state"], expected_state, atol=1e-3)


@pytest.mark.parametrize("name", ["lerobot_v3", "lerobot_v2", "hdf5", "npz"])
def test_released_sidecar_round_trips_every_value(release, name):
    sidecar = read_sidecar(release / name)
    assert_contains(sidecar.model_dump(mode="json", by_alias=True), read_sidecar_json(release / name))


@pytest.mark.parametrize("name", ["hdf5", "npz"])
def test_released_array_export_imports_whole(release, name):
    run_clapboard("import", name, "--out", "imported", "--keep-failed", "--workers", 1)
    assert read_episodes("imported") == read_episodes("lerobot_v3")


@pytest.mark.parametrize(("name", "format_name"), [("lerobot_v3", "lerobot"), ("lerobot_v2", "lerobot-v2.1")])
def test_released_recording_exports_the_same_dataset(release, name, format_name):
    run_clapboard("export", "recording", "--out", "new", "--format", format_name, "--keep-failed", "--workers", 1)
    assert read_episodes("new") == read_episodes(name)
    for table in ("meta/clapboard/rows.parquet", "meta/clapboard/streams.parquet"):
        assert pq.read_table(f"new/{table}").equals(pq.read_table(f"{name}/{table}"))
    assert read_sidecar(release / "new").content_version == read_sidecar(release / name).content_version
    ignored_keys = {"note", "notes", "format_version"}
    assert_contains(read_sidecar_json(release / "new"), read_sidecar_json(release / name), ignored_keys)


@pytest.mark.parametrize("suffix", ["csv", "json", "yaml"])
def test_released_annotations_select_the_same_episodes(release, suffix):
    (release / "recording.corrections.json").unlink()
    options = ["--annotations", f"annotations.{suffix}", "--keep-failed", "--workers", 1]
    run_clapboard("export", "recording", "--out", "new", *options)
    assert read_episodes("new") == read_episodes("lerobot_v3")


def test_released_rig_and_calibration_files_load(release):
    rig_file = load_rig("rig.yaml")
    assert list(rig_file.rig.features) == [CAMERA, "observation.state", "action"]
    assert rig_file.calibration.latency[CAMERA].latency_ms == 20


@pytest.mark.parametrize("name", ["lerobot_v3", "lerobot_v2"])
def test_released_dataset_accepts_append(release, name):
    previous_episodes = read_episodes(name)
    bag = build_simple_bag(1.5).add_mark(0.2, "start", task="push").add_mark(1.2, "stop")
    bag.write_recording(release / "second")
    run_clapboard("export", "second", "--rig", "rig.yaml", "--out", name, "--append", "--workers", 1)
    episodes = read_episodes(name)
    assert episodes[:-1] == previous_episodes
    assert episodes[-1]["task"] == "push"
