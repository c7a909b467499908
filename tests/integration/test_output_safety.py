"""No command's output overwrites, or shares storage with, anything else."""

import os
import shutil

import pytest

from tests.support.bags import RIG_TEXT, build_simple_bag
from tests.support.command import run_clapboard
from tests.support.exports import add_take, export_recordings, read_dataset_files


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    bag = add_take(add_take(build_simple_bag(1.5), 0.1, 0.7), 0.8, 1.4)
    return bag.write_recording(tmp_path_factory.mktemp("recordings") / "take")


@pytest.fixture(scope="module")
def source_dataset(recording, tmp_path_factory):
    export_recordings([recording], directory := tmp_path_factory.mktemp("datasets") / "source")
    return directory


def count_video_links(*directories):
    return {path.stat().st_nlink for directory in directories for path in directory.rglob("*.mp4")}


def test_overwriting_video_in_place_changes_no_other_dataset(recording, tmp_path):
    first, second, third, imported = (tmp_path / name for name in ("first", "second", "third", "imported"))
    export_recordings([recording], first)
    assert export_recordings([recording], second) == 0
    run_clapboard("import", first, "--out", imported, "--workers", 1)
    expected_files = read_dataset_files(second)
    for path in first.rglob("*.mp4"):
        path.write_bytes(b"edited")
    assert read_dataset_files(second) == expected_files
    assert export_recordings([recording], third) == 0
    assert count_video_links(first, second, third, imported) == {1}


def test_append_to_hard_linked_dataset_stops_sharing_storage(source_dataset, tmp_path):
    original = shutil.copytree(source_dataset, tmp_path / "original")
    linked = shutil.copytree(original, tmp_path / "linked", copy_function=os.link)
    other_recording = add_take(build_simple_bag(1, lambda time_s: [time_s, 1]), 0.1, 0.9)
    export_recordings([other_recording.write_recording(tmp_path / "other")], linked, append=True)
    assert count_video_links(original, linked) == {1}


@pytest.mark.parametrize(
    ("command", "name", "expected_error"),
    [
        ("import", "bags/take_0.mcap", "contains the recording"),
        ("import", "meta/old.BAG.active", "contains the recording"),
        ("import", "meta/rig.yaml", "contains the rig"),
        ("import", "checkpoints/model.pt", "contains the unrelated entry"),
        ("export", "bags/take_0.db3.zstd", "contains the recording"),
    ],
)
def test_replace_of_directory_with_other_data_is_refused(
    recording, source_dataset, tmp_path, command, name, expected_error
):
    directory = shutil.copytree(source_dataset, tmp_path / "out")
    (directory / name).parent.mkdir(exist_ok=True)
    (directory / name).write_text(RIG_TEXT)
    expected_files, source = read_dataset_files(directory), source_dataset if command == "import" else recording
    assert expected_error in run_clapboard(command, source, "--out", directory, "--replace", status=2).stderr
    assert read_dataset_files(directory) == expected_files


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        (["check", "DATASET", "--workers", "1", "--html"], "index.html"),
        (["inspect", "RECORDING", "--plot"], "photo.png"),
        (["calibrate", "latency", "RECORDING", "--out"], "rig.yaml"),
        (["init", "RECORDING", "--out"], "rig.yaml"),
    ],
)
def test_output_file_over_another_kind_of_file_is_refused(recording, source_dataset, tmp_path, arguments, name):
    (path := tmp_path / name).write_text(RIG_TEXT)
    words = [{"DATASET": source_dataset, "RECORDING": recording}.get(word, word) for word in arguments]
    assert f"{path} exists" in run_clapboard(*words, path, status=2).stderr
    assert path.read_text() == RIG_TEXT


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".png", ".svg", ".pdf"])
def test_plot_is_recognized_as_replaceable(recording, tmp_path, suffix):
    from clapboard.quality.inspection.plot import PLOT_FILE

    run_clapboard("inspect", recording, "--plot", path := tmp_path / f"plot{suffix}")
    assert PLOT_FILE.matches_file(path)


@pytest.mark.parametrize("name", ["rig.yaml", "takes.csv"])
def test_save_annotations_over_existing_file_is_refused(recording, tmp_path, name):
    (rig_path := tmp_path / "rig.yaml").write_text(RIG_TEXT)
    arguments = ["export", recording, "--rig", rig_path, "--save-annotations"]
    run_clapboard(*arguments, tmp_path / "takes.csv")
    original_content = (tmp_path / name).read_bytes()
    assert "never overwritten" in run_clapboard(*arguments, tmp_path / name, status=2).stderr
    assert (tmp_path / name).read_bytes() == original_content


@pytest.mark.parametrize(("option", "name"), [("--rig", "robot"), ("--annotations", "takes.csv"), ("--like", ".")])
def test_export_replace_of_directory_with_its_input_is_refused(recording, source_dataset, tmp_path, option, name):
    directory = shutil.copytree(source_dataset, tmp_path / "out")
    (directory / name).touch()
    result = run_clapboard("export", recording, "--out", directory, "--replace", option, directory / name, status=2)
    assert "contains the input" in result.stderr
