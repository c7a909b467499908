"""Corrections follow their recording, and may carry its rig."""

import json
import shutil

import pytest

import clapboard
from clapboard.episodes.corrections.file import Correction, Corrections
from clapboard.episodes.corrections.store import check_corrections_files, load_corrections, save_corrections
from clapboard.errors import ClapboardError
from clapboard.export.settings import ExportSettings
from clapboard.recording.discovery import find_recordings
from clapboard.recording.reader import open_recording
from clapboard.web.review.session_cache import SessionCache
from tests.support.bags import (
    RIG_TEXT,
    build_simple_bag,
    make_numbered_image,
    make_sample_times,
    read_image_number,
    to_timestamp_ns,
)
from tests.support.command import run_clapboard

CORRECTIONS = Corrections(
    takes=[
        Correction(was_ns=(to_timestamp_ns(0.1), to_timestamp_ns(0.4)), outcome="discarded"),
        Correction(was_ns=(to_timestamp_ns(0.6), to_timestamp_ns(0.9)), task="pour"),
    ]
)


def build_bag(task="wave"):
    bag = build_simple_bag(1)
    for start_s in (0.1, 0.6):
        bag.add_mark(start_s, "start", task=task).add_mark(start_s + 0.3, "stop")
    return bag


def write_corrected_bag(path, version=2):
    """Write a bag directory, or a single file if `path` has a suffix, with CORRECTIONS in format `version`."""
    path.parent.mkdir(exist_ok=True)
    (build_bag().write_external_mcap if path.suffix else build_bag().write_recording)(path)
    if version == 1:
        document = CORRECTIONS.model_dump(exclude_none=True) | {"format_version": 1}
        path.with_name(f"{path.name}.corrections.json").write_text(json.dumps(document))
    else:
        save_corrections(open_recording(path), CORRECTIONS)
    return path


def read_corrections(path):
    return load_corrections(open_recording(path))


def copy_bag(source, target):
    return (shutil.copytree if source.is_dir() else shutil.copy)(source, target)


def repair_bag(source, target):
    run_clapboard("repair", source, "--out", target)
    return target


@pytest.mark.parametrize(
    ("name", "version", "transfer", "target"),
    [
        *[("a", 2, transfer, "elsewhere/b") for transfer in (shutil.move, copy_bag, repair_bag)],
        *[("a.mcap", 2, transfer, "b.mcap") for transfer in (shutil.move, copy_bag)],
        *[("a", 1, transfer, "b") for transfer in (shutil.move, copy_bag)],
        ("a.mcap", 1, copy_bag, "b.mcap"),
        ("a.mcap", 1, repair_bag, "elsewhere/b"),
    ],
)
def test_corrections_follow_their_recording_only(tmp_path, name, version, transfer, target):
    (tmp_path / "elsewhere").mkdir()
    other = build_bag("other").write_recording(tmp_path / "other")
    path = transfer(write_corrected_bag(tmp_path / name, version), tmp_path / target)
    assert read_corrections(path) == CORRECTIONS
    assert read_corrections(other) == Corrections()
    assert check_corrections_files([tmp_path], find_recordings([tmp_path])) == []


@pytest.mark.slow
def test_export_of_renamed_recording_applies_its_corrections(tmp_path):
    path = write_corrected_bag(tmp_path / "a").rename(tmp_path / "b")
    run_clapboard("export", path, "--out", tmp_path / "dataset", "--workers", 1)
    dataset = clapboard.open_dataset(tmp_path / "dataset")
    assert (len(dataset), dataset.episode(0).task) == (1, "pour")


@pytest.mark.parametrize(("name", "version", "expected"), [("a", 1, "b/clapboard"), ("a.mcap", 2, "b.mcap")])
def test_save_after_rename_replaces_previous_file(tmp_path, name, version, expected):
    path = write_corrected_bag(tmp_path / name, version).rename(tmp_path / name.replace("a", "b", 1))
    save_corrections(open_recording(path), Corrections(segment="marks"))
    assert list(tmp_path.rglob("*.json")) == [tmp_path / f"{expected}.corrections.json"]
    assert read_corrections(path) == Corrections(segment="marks")


def test_save_for_read_only_directory_writes_beside_it(tmp_path, monkeypatch):
    path = build_bag().write_recording(tmp_path / "a")
    # Permissions do not restrict root, as which the tests may run.
    monkeypatch.setattr("os.access", lambda checked_path, _mode: checked_path != path)
    assert save_corrections(open_recording(path), CORRECTIONS) == tmp_path / "a.corrections.json"
    assert read_corrections(path.rename(tmp_path / "b")) == CORRECTIONS


def test_file_of_other_recording_with_same_name_raises(tmp_path):
    path = build_bag("other").write_external_mcap(write_corrected_bag(tmp_path / "a.mcap"))
    with pytest.raises(ClapboardError, match="was saved for another recording"):
        read_corrections(path)


def test_version_1_file_of_renamed_bag_file_raises_with_fix(tmp_path):
    path = write_corrected_bag(tmp_path / "a.mcap", version=1).rename(tmp_path / "b.mcap")
    with pytest.raises(ClapboardError, match=r"move it to .*b\.mcap\.corrections\.json"):
        read_corrections(path)


def test_two_different_files_for_one_recording_raise(tmp_path):
    path = write_corrected_bag(tmp_path / "a")
    (tmp_path / "a.corrections.json").write_text('{"takes": []}')
    with pytest.raises(ClapboardError, match="different corrections for one recording"):
        read_corrections(path)


def test_file_without_recording_is_reported(tmp_path):
    path = write_corrected_bag(tmp_path / "monday" / "a.mcap").rename(tmp_path / "a.mcap")
    assert "has been moved away" in run_clapboard("inspect", tmp_path, status=2).stderr
    build_bag("other").write_external_mcap(path)
    (warning,) = check_corrections_files([tmp_path], [path])
    assert "a.mcap.corrections.json matches none of these recordings" in warning


@pytest.mark.slow
def test_swapped_cameras_apply_in_export_inspect_and_review(tmp_path):
    bag = build_bag().add_images("/second", make_sample_times(1, 30), lambda frame: make_numbered_image(frame + 100))
    rig_path = tmp_path / "rig.yaml"
    rig_path.write_text(f"{RIG_TEXT}  observation.images.wrist: {{topic: /second}}\n")
    path = bag.write_recording(tmp_path / "a", rig_path.read_text())
    assert "Did you mean 'wrist'" in run_clapboard("correct", path, "--swap-cameras", "world", "wrst", status=2).stderr
    run_clapboard("correct", path, "--swap-cameras", "world", "wrist")

    run_clapboard("export", path, "--rig", rig_path, "--out", tmp_path / "dataset", "--workers", 1)
    clip = clapboard.open_dataset(tmp_path / "dataset").episode(0).clips["observation.images.world"]
    assert read_image_number(next(iter(clip.rgb_frames()))) == 103
    timeline = SessionCache([path], ExportSettings(worker_count=1)).open_session(0).timeline
    assert timeline.cameras["observation.images.world"].stream.topic == "/second"

    def inspect_second_topic():
        (recording,) = json.loads(run_clapboard("inspect", path, "--json").stdout)["recordings"]
        return next(topic["features"] for topic in recording["topics"] if topic["name"] == "/second")

    assert inspect_second_topic() == ["observation.images.world"]
    run_clapboard("correct", path, "--reset-rig")
    assert inspect_second_topic() == ["observation.images.wrist"]


def test_corrected_rig_that_does_not_fit_is_not_saved(tmp_path):
    path = build_bag().write_recording(tmp_path / "a")
    (tmp_path / "rig.yaml").write_text(RIG_TEXT.replace("/command", "/absent"))
    assert "/absent" in run_clapboard("correct", path, "--rig", tmp_path / "rig.yaml", status=2).stderr
    assert read_corrections(path) == Corrections()
