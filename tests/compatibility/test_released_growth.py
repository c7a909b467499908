"""A dataset of release 0.1.0 stored neither fingerprints nor settings, and grows without changing its episodes."""

import shutil

import pytest

from clapboard.dataset.lerobot.reader import open_dataset
from clapboard.dataset.sidecar.manifest import write_manifest
from clapboard.dataset.sidecar.model import LOCAL_FILE, SIDECAR_FILE, SIDECAR_FORMAT_VERSION, read_sidecar
from clapboard.episodes.corrections.store import load_corrections, save_corrections
from clapboard.recording.reader import open_recording
from tests.support.command import run_clapboard
from tests.support.datasets import edit_json
from tests.support.growing_datasets import correct_take, run_export


def list_episodes(directory):
    return [(record.task, record.length, record.digest) for record in read_sidecar(directory).episodes]


@pytest.mark.parametrize("options", [["--append"], ["--keep-failed"]])
def test_released_dataset_is_migrated_without_changes(release, options):
    dataset, episodes = release / "lerobot_v3", list_episodes(release / "lerobot_v3")
    content_version = read_sidecar(dataset).content_version
    assert "0 added, 0 changed, 0 removed" in run_export(dataset, "recording", *options).stdout
    sidecar = read_sidecar(dataset)
    assert sidecar.content_version == content_version
    assert sidecar.format_version == SIDECAR_FORMAT_VERSION
    assert all(record.fingerprint for record in sidecar.recordings)
    assert all(record.take_span_ns for record in sidecar.episodes)
    assert [entry.code for entry in sidecar.excluded_takes] == ["discarded", "gap"]
    assert list_episodes(dataset) == episodes


def test_released_duplicate_take_stays_until_reapply(release):
    dataset = release / "npz"

    def repeat_first_episode(sidecar):
        sidecar["recordings"].append(sidecar["recordings"][0] | {"name": "copy"})
        sidecar["episodes"].append(sidecar["episodes"][0] | {"recording": 1, "held_out": True})

    edit_json(dataset / SIDECAR_FILE, repeat_first_episode)
    write_manifest(dataset)
    for _ in range(2):
        result = run_export(dataset, "recording", "--append")
        assert "twice. --reapply" in result.stderr
        assert "0 added, 0 changed, 0 removed" in result.stdout
    assert "1 removed" in run_export(dataset, "recording", "--reapply", "--keep-failed").stdout
    assert [record.held_out for record in read_sidecar(dataset).episodes] == [False] * 3


def test_released_dataset_recognizes_repaired_copy_without_its_original(release):
    run_clapboard("repair", "recording", "--out", "repaired")
    shutil.rmtree(release / "recording")
    (release / "recording.corrections.json").unlink()
    assert "0 added, 0 changed, 0 removed" in run_export("lerobot_v3", "repaired", "--append").stdout


def test_released_dataset_applies_corrections_of_original_to_its_copy(release):
    dataset, copy = release / "lerobot_v3", shutil.copytree(release / "recording", release / "backup" / "copy")
    (dataset / LOCAL_FILE).write_text((dataset / LOCAL_FILE).read_text().replace("/tmp/example", str(release)))
    assert "0 added, 0 changed, 0 removed" in run_export(dataset, copy, "--append").stdout


def test_released_dataset_refuses_options_that_would_drop_an_episode(release):
    assert "take 2 (selection)" in run_export("lerobot_v3", "recording", status=2).stderr


@pytest.mark.parametrize(("name", "options"), [("lerobot_v2", []), ("npz", ["--format", "npz"])])
def test_released_dataset_takes_corrections_of_renamed_recording(release, name, options):
    episodes, recording = list_episodes(release / name), open_recording("recording")
    save_corrections(recording, load_corrections(recording))
    renamed = (release / "recording").rename(release / "renamed")
    correct_take(renamed, 0.3, 1.3, task="bow")
    correct_take(renamed, 2.9, 3.9, outcome="discarded")
    assert "0 added, 1 changed, 1 removed" in run_export(name, renamed, "--append", *options).stdout
    assert list_episodes(release / name) == [("bow", *episodes[0][1:]), episodes[1]]
    if name != "npz":
        assert [episode.task for episode in open_dataset(name)] == ["bow", "wave twice"]
