"""The LeRobot reader, on valid datasets from any tool and on corrupt ones."""

import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import clapboard
from clapboard import ClapboardError, open_dataset
from clapboard.dataset.errors import CorruptDatasetError
from tests.support.datasets import (
    ACTION,
    JOINTS,
    STATE,
    WORLD,
    WRIST,
    assert_dataset,
    assert_image,
    edit_json,
    make_episodes,
    rewrite_video,
    write_dataset,
)

EPISODES = make_episodes(held_out=[1])
DATA_FILE = "data/chunk-000/file-000.parquet"
VIDEO_FILE = f"videos/{WORLD}/chunk-000/file-000.mp4"


@pytest.fixture(scope="module")
def shared_directory(tmp_path_factory):
    """A dataset of EPISODES that no test modifies."""
    directory = tmp_path_factory.mktemp("shared") / "data"
    write_dataset(directory, EPISODES)
    return directory


@pytest.fixture
def directory(shared_directory, tmp_path):
    """A copy to modify, whose name has glob characters."""
    return shutil.copytree(shared_directory, tmp_path / "copy [1]")


@pytest.fixture
def validation_samples(shared_directory):
    """The windowed samples of episode 1, after a round trip through pickle."""
    return pickle.loads(pickle.dumps(open_dataset(shared_directory).samples("val", history=3, chunk=4)))


def read_all_files(directory):
    dataset = open_dataset(directory)
    return dataset.stats, dataset.read_episode_stats(), list(dataset.samples("all")), list(dataset)


def edit_table(path, transform):
    pq.write_table(transform(pq.read_table(path)), path)


@pytest.mark.parametrize("name", clapboard.__all__)
def test_package_exports_public_name(name):
    assert getattr(clapboard, name).__name__ == name


def test_package_has_no_unknown_attribute():
    assert not hasattr(clapboard, "missing")


def test_samples_cover_every_row_of_split(validation_samples):
    assert len(validation_samples) == EPISODES[1].length
    assert len(list(validation_samples)) == EPISODES[1].length


def test_first_sample_pads_history(validation_samples):
    sample = validation_samples[0]
    assert sample[f"{STATE}_is_pad"].tolist() == [True, True, False]
    assert sample[f"{WORLD}_is_pad"].tolist() == [True, True, False]
    np.testing.assert_array_equal(sample[ACTION], EPISODES[1].values[ACTION][:4])


def test_last_sample_pads_action_chunk(validation_samples):
    sample, episode = validation_samples[-1], EPISODES[1]
    assert sample["action_is_pad"].tolist() == [False, True, True, True]
    np.testing.assert_array_equal(sample[ACTION], episode.values[ACTION][[-1] * 4])
    for rgb, number in zip(sample[WRIST], episode.clips[WRIST].numbers[-3:], strict=True):
        assert_image(rgb, WRIST, number)


def test_modifying_returned_arrays_does_not_affect_later_reads(shared_directory):
    dataset = open_dataset(shared_directory)
    dataset.frame(0, 0)[ACTION][:] = 0
    dataset.values(0)[ACTION][:] = 0
    dataset.episode(0).values[ACTION][:] = 0
    np.testing.assert_array_equal(dataset.frame(0, 0)[ACTION], EPISODES[0].values[ACTION][0])


def test_concurrent_random_reads_return_correct_images(shared_directory):
    samples = open_dataset(shared_directory).samples("all")
    indices = np.random.default_rng(0).integers(len(samples), size=150).tolist()
    with ThreadPoolExecutor(4) as executor:
        for index, frame in zip(indices, executor.map(samples.__getitem__, indices), strict=True):
            assert_image(frame[WORLD], WORLD, index)


@pytest.mark.parametrize(
    ("options", "bt709"),
    [({"x264-params": "keyint=5:bframes=3:b-adapt=0:open-gop=1:scenecut=0"}, False), ({}, True)],
    ids=["open_gop", "bt709"],
)
def test_video_from_other_encoder_reads_correctly_in_reverse(directory, options, bt709):
    rewrite_video(directory / VIDEO_FILE, EPISODES[0].clips[WORLD], options, bt709=bt709)
    dataset = open_dataset(directory)
    for row in reversed(range(EPISODES[0].length)):
        assert_image(dataset.frame(0, row)[WORLD], WORLD, row)


def test_real_dataset_without_videos_reads_values_but_not_images(samples):
    dataset = open_dataset(samples / "lerobot/reachy2_apple_no_video")
    assert [episode.values[ACTION].shape for episode in dataset] == [(299, 19), (300, 19), (300, 19)]
    assert dataset.spec.cameras["observation.image"].width == 960
    assert dataset.tasks == {0: "place the apple in the plate"}
    with pytest.raises(CorruptDatasetError, match=r"file-000\.mp4 is missing"):
        dataset.frame(0, 0)


@pytest.mark.parametrize("names", [{"motors": list(JOINTS)}, [list(JOINTS)], dict(zip(JOINTS, range(3), strict=True))])
def test_value_names_are_parsed_in_every_stored_form(directory, names):
    edit_json(directory / "meta/info.json", lambda info: info["features"][ACTION].update(names=names))
    assert open_dataset(directory).spec.columns[ACTION].names == JOINTS


def test_single_row_group_with_variable_size_lists_reads_equal(directory):
    list_type = pa.large_list(pa.float32())
    edit_table(directory / DATA_FILE, lambda table: table.set_column(1, ACTION, table[ACTION].cast(list_type)))
    assert_dataset(open_dataset(directory), EPISODES)


def test_v21_without_stats_json_computes_stats(tmp_path):
    result = write_dataset(tmp_path / "v21", EPISODES, version="v2.1")
    (tmp_path / "v21/meta/stats.json").unlink()
    stats = open_dataset(tmp_path / "v21").stats
    np.testing.assert_array_equal(stats[ACTION]["q99"], result.stats[ACTION]["q99"])
    np.testing.assert_allclose(stats[WORLD]["std"], result.stats[WORLD]["std"])


def test_episode_with_changing_task_reads_task_per_row(tmp_path):
    row_tasks = ("reach",) * 5 + ("grasp",) * 7
    write_dataset(tmp_path / "v21", [replace(EPISODES[0], row_tasks=row_tasks)], version="v2.1")
    dataset = open_dataset(tmp_path / "v21")
    assert dataset.episode(0).row_tasks == row_tasks
    assert dataset.entries[0].tasks == ("reach", "grasp")
    assert dataset.frame(0, 5)["task"] == "grasp"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda dataset: dataset.frame(0, 0, {"state": [0]}), "no feature 'state'"),
        (lambda dataset: dataset.samples("test"), "train, val, all"),
        (lambda dataset: dataset.samples(chunk=0), "start at 1"),
        (lambda dataset: open_dataset(dataset.directory.parent), "contains these datasets: .*data"),
        (lambda dataset: open_dataset("someone/on_the_hub"), "not a directory"),
    ],
)
def test_invalid_argument_raises_with_valid_alternative(shared_directory, call, message):
    with pytest.raises(ClapboardError, match=message):
        call(open_dataset(shared_directory))


@pytest.mark.parametrize(
    "name",
    [
        "meta/info.json",
        "meta/stats.json",
        "meta/splits.json",
        "meta/tasks.parquet",
        "meta/episodes/chunk-000/file-000.parquet",
        DATA_FILE,
        VIDEO_FILE,
    ],
)
@pytest.mark.parametrize("retained_fraction", [0, 0.5])
def test_truncated_file_raises_with_its_path(directory, name, retained_fraction):
    content = (directory / name).read_bytes()
    (directory / name).write_bytes(content[: int(len(content) * retained_fraction)])
    with pytest.raises(CorruptDatasetError) as error_info:
        read_all_files(directory)
    assert error_info.value.path == directory / name


def test_missing_file_error_separates_cause_from_advice(directory):
    (directory / DATA_FILE).unlink()
    with pytest.raises(CorruptDatasetError) as error_info:
        read_all_files(directory)
    # Worker processes return errors through pickle.
    error = pickle.loads(pickle.dumps(error_info.value))
    assert error.cause == f"{directory / DATA_FILE} is missing."
    assert error.advice == "Copy or download the dataset again."
    assert error.path == directory / DATA_FILE


@pytest.mark.parametrize(
    ("mutate", "message"),
    [
        (lambda info: info.update(fps="30"), "not a positive number"),
        (lambda info: info.update(codebase_version="v4.0"), "upgrade Clapboard"),
        (lambda info: info.pop("features"), "lacks 'features'"),
        (lambda info: info.update(data_path="../other/file.parquet"), "outside the dataset"),
        (lambda info: info.update(video_path=None), "info.json cannot be read"),
        (lambda info: info["features"][ACTION].update(shape=[4]), "says 12 rows of 4"),
        (lambda info: info["features"][WORLD].update(shape=[96, 128, 3]), "64x48, not 128x96"),
        (lambda info: info.update(fps=10), "no frame at 0.400 s"),
    ],
)
def test_inconsistent_info_json_raises_with_reason(directory, mutate, message):
    edit_json(directory / "meta/info.json", mutate)
    with pytest.raises(ClapboardError, match=message):
        read_all_files(directory)


def test_git_lfs_pointer_raises_with_pull_command(directory):
    (directory / VIDEO_FILE).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    with pytest.raises(CorruptDatasetError, match="git lfs pull"):
        read_all_files(directory)


def test_read_stored_rows_with_missing_rows_returns_remaining_ones(directory):
    edit_table(directory / DATA_FILE, lambda table: table.slice(2))
    dataset = open_dataset(directory)
    assert dataset.entries[0].length == 12
    assert dataset.read_stored_rows(0)["frame_index"].tolist() == list(range(2, 12))


def test_values_with_missing_rows_raises_for_that_episode_only(directory):
    edit_table(directory / DATA_FILE, lambda table: table.slice(2))
    dataset = open_dataset(directory)
    with pytest.raises(CorruptDatasetError, match=r"shape \[10, 3\]"):
        dataset.values(0)
    np.testing.assert_array_equal(dataset.values(1)[ACTION], EPISODES[1].values[ACTION])
