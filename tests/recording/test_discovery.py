import shutil
import sqlite3
from contextlib import closing

import pytest
import zstandard
from mcap.writer import Writer

from clapboard.errors import ClapboardError
from clapboard.recording.discovery import find_recordings
from clapboard.recording.reader import open_recording
from clapboard.recording.writer import RecordingWriter
from tests.support.bag_formats import write_humble_db3, write_rosbag2
from tests.support.bags import BagBuilder, make_sample_times, to_timestamp_ns
from tests.support.command import run_clapboard


def write_named_file(path, *times_s):
    """Write an MCAP file without split metadata, whose messages at `times_s` hold the file's name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    bag = BagBuilder()
    for time_s in times_s:
        bag.add_scalar("/x", time_s, path.name)
    return bag.write_external_mcap(path)


def read_file_names(path):
    """Return the names of the `write_named_file` files that the recording at `path` reads, in order."""
    return list(dict.fromkeys(text for _, text in open_recording(path).read_texts("/x")))


def write_metadata_yaml(directory, *file_names):
    entries = "".join(f"    - {name}\n" for name in file_names)
    (directory / "metadata.yaml").write_text(f"rosbag2_bagfile_information:\n  relative_file_paths:\n{entries}")


def build_five_second_bag(start_s):
    return BagBuilder().add_scalar("/x", start_s, "first").add_scalar("/x", start_s + 5, "last")


def write_jazzy_split(path, start_s, *listed_names):
    """Write a five-second file whose own metadata lists `listed_names`, as Jazzy's rosbag2 does."""
    text = "version: 9\nrelative_file_paths:\n" + "".join(f"  - {name}\n" for name in listed_names)
    if path.suffix == ".db3":
        write_humble_db3(build_five_second_bag(start_s), path)
        with closing(sqlite3.connect(path)) as database, database:
            database.execute("CREATE TABLE metadata(id INTEGER PRIMARY KEY, metadata_version INTEGER, metadata TEXT)")
            database.execute("INSERT INTO metadata VALUES (1, 9, ?)", (text,))
        return path
    with path.open("wb") as file:
        writer = Writer(file)
        writer.start(profile="ros2")
        writer.add_metadata("rosbag2", {"serialized_metadata": text})
        channel_id = writer.register_channel("/x", "json", 0)
        for time_s in (start_s, start_s + 5):
            writer.add_message(channel_id, to_timestamp_ns(time_s), b"{}", to_timestamp_ns(time_s))
        writer.finish()
    if path.suffix == ".zstd":
        path.write_bytes(zstandard.compress(path.read_bytes()))
    return path


def test_find_recordings_returns_each_once_in_natural_order(tmp_path):
    for name in ("day/take_10/take_10_0.mcap", "day/take_2/take_2_0.mcap", "a.mcap", "b.mcap", ".hidden/c.mcap"):
        write_named_file(tmp_path / name, 0)
    (tmp_path / "._a.mcap").write_bytes(b"Finder")
    (tmp_path / "day" / "loop").symlink_to(tmp_path)
    paths = find_recordings([tmp_path, tmp_path / "a.mcap", tmp_path / "day/take_2/take_2_0.mcap"])
    assert [str(path.relative_to(tmp_path)) for path in paths] == ["a.mcap", "b.mcap", "day/take_2", "day/take_10"]
    with pytest.raises(ClapboardError, match="contains 4 recordings"):
        open_recording(tmp_path)


@pytest.mark.parametrize(("marker_name", "expected_count"), [("ONE_RECORDING", 1), ("SEPARATE_RECORDINGS", 12)])
@pytest.mark.parametrize(("directory_name", "gap_s"), [("day", 0.05), ("episode", 0.05), ("day", 30)])
def test_numbered_files_without_metadata_need_marker(tmp_path, directory_name, gap_s, marker_name, expected_count):
    directory, names = tmp_path / directory_name, [f"episode_{index}.mcap" for index in range(12)]
    for index, name in enumerate(names):
        write_named_file(directory / name, index * (5 + gap_s), index * (5 + gap_s) + 5)
    with pytest.raises(ClapboardError, match=r"episode_0\.mcap to episode_11\.mcap") as error_info:
        find_recordings([tmp_path])
    assert f"`touch {directory / marker_name}`" in error_info.value.advice
    (directory / marker_name).touch()
    paths = find_recordings([tmp_path])
    assert len(paths) == expected_count
    assert [name for path in paths for name in read_file_names(path)] == names


def test_export_of_numbered_files_without_metadata_names_the_choice(tmp_path):
    (rig_path := tmp_path / "rig.yaml").write_text("fps: 10\nfeatures: {observation.state: {topic: /joints}}")
    paths = [tmp_path / f"episode_{index}.mcap" for index in range(3)]
    for index, path in enumerate(paths):
        times_s = make_sample_times(1.05 * index + 1, 20, start_s=1.05 * index)
        BagBuilder().add_joint_states("/joints", times_s, ["a"], lambda time_s: [time_s]).write_external_mcap(path)
    options = ["--rig", rig_path, "--task", "wave", "--dry-run"]
    assert "separate recordings or the splits" in run_clapboard("export", tmp_path, *options, status=2).stderr
    assert "3 episode(s)" in run_clapboard("export", *paths, *options).stdout


@pytest.mark.parametrize(
    ("other_name", "expected_error"),
    [("SEPARATE_RECORDINGS", "contradicts"), ("other.mcap", "directory of their own")],
)
def test_marker_that_cannot_apply_raises(tmp_path, other_name, expected_error):
    for name in ("demo_0.mcap", "demo_1.mcap", "ONE_RECORDING", other_name):
        write_named_file(tmp_path / name, 0)
    with pytest.raises(ClapboardError, match=expected_error):
        find_recordings([tmp_path])


def test_numbered_file_that_metadata_yaml_omits_raises(tmp_path):
    for name in ("bag_0.mcap", "bag_1.mcap"):
        write_named_file(tmp_path / name, 0)
    write_metadata_yaml(tmp_path, "bag_0.mcap")
    with pytest.raises(ClapboardError, match="No metadata says"):
        find_recordings([tmp_path])


@pytest.mark.parametrize("extension", ["mcap", "db3", "mcap.zstd"])
@pytest.mark.parametrize("directory_name", ["day", "demo"])
def test_contiguous_files_that_each_start_a_bag_are_separate(tmp_path, directory_name, extension):
    (directory := tmp_path / directory_name).mkdir()
    paths = [
        write_jazzy_split(directory / f"demo_{index}.{extension}", index * 5.01, f"bag_0.{extension}")
        for index in range(2)
    ]
    assert find_recordings([directory]) == paths


@pytest.mark.parametrize("plugin", ["MCAP", "SQLITE3"])
def test_files_from_separate_rosbags_writers_are_separate(tmp_path, plugin):
    (tmp_path / "day").mkdir()
    for index in range(2):
        (path,) = write_rosbag2(build_five_second_bag(6 * index), tmp_path / f"demo_{index}", plugin).glob("demo*")
        path.rename(tmp_path / "day" / path.name)
    assert len(find_recordings([tmp_path / "day"])) == 2


@pytest.mark.parametrize("extension", ["mcap", "db3"])
def test_file_that_lists_previous_file_is_split_despite_time_gap(tmp_path, extension):
    names = [f"demo_{index}.{extension}" for index in range(3)]
    for index, name in enumerate(names):
        write_jazzy_split(tmp_path / name, 60 * index, *names[: index + 1])
    assert find_recordings([tmp_path]) == [tmp_path]
    assert open_recording(tmp_path).warnings == ()


@pytest.mark.parametrize("directory_name", ["day", "demo"])
def test_separate_clapboard_recordings_are_not_merged_by_name(tmp_path, directory_name):
    (directory := tmp_path / directory_name).mkdir()
    for index in range(2):
        (path,) = build_five_second_bag(6 * index).write_recording(tmp_path / f"original{index}").glob("*.mcap")
        path.rename(directory / f"demo_{index}.mcap")
    assert len(find_recordings([directory])) == 2


def test_splits_that_list_only_earlier_files_are_one_recording(tmp_path):
    names = [f"demo_{index}.mcap" for index in range(3)]
    for index, name in enumerate(names):
        write_jazzy_split(tmp_path / name, 5 * index, *names[: max(index, 1)])
    assert find_recordings([tmp_path]) == [tmp_path]


@pytest.mark.parametrize("directory_name", ["original", "renamed"])
def test_clapboard_splits_without_metadata_yaml_are_one_recording(tmp_path, directory_name):
    with RecordingWriter(directory := tmp_path / "original", split_bytes=1) as writer:
        for time_s in (0, 60):
            writer.write_clock_pair(0, to_timestamp_ns(time_s))
            writer.flush()
    (directory / "metadata.yaml").unlink()
    shutil.copytree(directory, crashed_directory := tmp_path / "crashed")
    (crashed_directory / "original_2.mcap").touch()
    assert find_recordings([crashed_directory]) == [crashed_directory]
    recording = open_recording(directory.rename(tmp_path / directory_name))
    assert len(recording.files) == 2
    assert recording.warnings == ()


def test_files_numbered_by_time_of_day_are_separate(tmp_path):
    stems = ("rec_20250105_101500", "rec_20250105_101733")
    paths = [
        write_named_file(tmp_path / f"{stem}.mcap", 150 * index, 150 * index + 5) for index, stem in enumerate(stems)
    ]
    assert find_recordings([tmp_path]) == paths


@pytest.mark.parametrize("metadata", [None, "", 'rosbag2_bagfile_information:\n  storage_identifier: ""', "\0[{"])
def test_marked_sample_splits_are_read_with_missing_or_corrupt_metadata(samples, tmp_path, metadata):
    directory = shutil.copytree(samples / "bags/split_mcap", tmp_path / "bag", ignore=shutil.ignore_patterns("*.yaml"))
    directory.chmod(0o755)
    if metadata is not None:
        (directory / "metadata.yaml").write_text(metadata)
    (directory / "ONE_RECORDING").touch()
    assert find_recordings([directory]) == [directory]
    assert sum(map(len, open_recording(directory).topics.values())) == 6074


def test_recording_with_hidden_file_names_is_read(tmp_path):
    directory = BagBuilder().add_scalar("/x", 0, "text").write_recording(tmp_path / ".hidden").rename(tmp_path / "take")
    assert open_recording(directory).read_texts("/x") == [(to_timestamp_ns(0), "text")]


def test_missing_split_gives_warning_and_unlisted_copy_is_ignored(tmp_path):
    for name in ("bag_0.mcap", "bag_2.mcap", "bag_0-recovered.mcap"):
        write_named_file(tmp_path / name, 0)
    write_metadata_yaml(tmp_path, "bag_0.mcap", "bag_1.mcap", "bag_2.mcap")
    assert read_file_names(tmp_path / "metadata.yaml") == ["bag_0.mcap", "bag_2.mcap"]
    assert "lacks bag_1.mcap" in open_recording(tmp_path).warnings[0]


@pytest.mark.parametrize(
    "listed_path", ["../other.mcap", "{root}/other.mcap", "sub/../../other.mcap", "..\\other.mcap"]
)
def test_metadata_path_outside_directory_is_not_followed(tmp_path, listed_path):
    write_named_file(tmp_path / "other.mcap", 0)
    write_named_file(tmp_path / "bag" / "bag_0.mcap", 0)
    write_metadata_yaml(tmp_path / "bag", "bag_0.mcap", listed_path.format(root=tmp_path))
    assert read_file_names(tmp_path / "bag") == ["bag_0.mcap"]


def test_link_outside_directory_is_rejected_unless_named_directly(tmp_path):
    (tmp_path / "bag").mkdir()
    (link := tmp_path / "bag" / "bag_0.mcap").symlink_to(write_named_file(tmp_path / "other.mcap", 0))
    write_metadata_yaml(tmp_path / "bag", link.name)
    with pytest.raises(ClapboardError, match="link to a file outside its directory"):
        open_recording(tmp_path / "bag")
    assert read_file_names(link) == ["other.mcap"]


def test_bag_directory_without_files_raises_with_its_content(tmp_path):
    write_metadata_yaml(tmp_path, "bag_0.mcap")
    with pytest.raises(ClapboardError, match=r"no recording .* It contains: metadata\.yaml"):
        open_recording(tmp_path)


def test_directory_without_recording_raises_with_its_content(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(ClapboardError, match=r"no recording .* It contains: notes\.txt"):
        find_recordings([tmp_path])


def test_misspelled_path_raises_with_suggestion(tmp_path):
    (tmp_path / "takes").mkdir()
    with pytest.raises(ClapboardError, match="Did you mean 'takes'"):
        find_recordings([tmp_path / "take"])


def test_find_recordings_in_abc_layout_omits_annotation_file(tmp_path):
    for name in ("episode.mcap", "annotation.mcap"):
        (tmp_path / name).touch()
    assert find_recordings([tmp_path]) == [tmp_path / "episode.mcap"]
