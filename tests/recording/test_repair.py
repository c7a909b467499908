import pytest
from mcap.reader import make_reader
from rosbags.rosbag2 import Reader

from clapboard.errors import ClapboardError
from clapboard.recording.reader import open_recording
from clapboard.recording.repair import RepairResult, repair_recording
from tests.support.bag_formats import BAG_WRITERS, read_all_messages, read_with_mcap_library
from tests.support.bags import RIG_TEXT, build_simple_bag
from tests.support.command import run_clapboard


def read_message_fields(path):
    return sorted(
        (topic, message.sequence, message.publish_time, message.data) for topic, message in read_with_mcap_library(path)
    )


def simulate_power_failure(path):
    """Remove metadata.yaml, and zero-fill the MCAP file at `path` from inside its last message index."""
    (path.parent / "metadata.yaml").unlink()
    with path.open("rb") as file:
        last_chunk = make_reader(file).get_summary().chunk_indexes[-1]
    path.write_bytes(path.read_bytes()[: last_chunk.chunk_start_offset + last_chunk.chunk_length + 20] + bytes(4096))


def test_repair_of_unclosed_recording_is_read_by_other_libraries(tmp_path):
    bag = build_simple_bag(1).add_mark(0.1, "start", task="wave")
    (path,) = bag.write_recording(tmp_path / "take", calibration_text="cameras: {}").glob("*.mcap")
    expected_fields = read_message_fields(path)
    simulate_power_failure(path)
    original_content = path.read_bytes()

    result = run_clapboard("repair", path.parent, "--out", tmp_path / "copy")

    assert f"{len(bag.messages)} messages over 1.0 s were recovered" in " ".join(result.stderr.split())
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == original_content
    with Reader(tmp_path / "copy") as reader:
        assert len(list(reader.messages())) == len(bag.messages)
    assert read_message_fields(tmp_path / "copy" / "copy_0.mcap") == expected_fields
    copy = open_recording(tmp_path / "copy")
    assert copy.warnings == ()
    assert copy.rig_text == RIG_TEXT
    assert copy.calibration_text == "cameras: {}"


@pytest.mark.parametrize("bag_format", ["mcap, zstd messages", "db3, no definitions", "db3, zstd file"])
def test_repair_of_external_bag_is_not_clapboard_recording(tmp_path, bag_format):
    bag = build_simple_bag(0.3)
    result = repair_recording(open_recording(BAG_WRITERS[bag_format](bag, tmp_path / "bag")), tmp_path / "copy")
    assert result == RepairResult(copied_count=72, corrupt_count=0)
    copy = open_recording(tmp_path / "copy")
    assert not copy.is_clapboard_recording
    assert read_all_messages(copy) == sorted(bag.messages)


@pytest.mark.parametrize(
    ("bag_format", "output_name", "expected_error"),
    [
        ("clapboard", "bag/copy", "inside the recording"),
        ("clapboard", ".", "exists and is not empty"),
        ("ros1", "copy", "rosbag reindex"),
    ],
)
def test_rejected_repair_writes_nothing(tmp_path, bag_format, output_name, expected_error):
    recording = open_recording(BAG_WRITERS[bag_format](build_simple_bag(0.1), tmp_path / "bag"))
    original_paths = sorted(tmp_path.rglob("*"))
    with pytest.raises(ClapboardError, match=expected_error):
        repair_recording(recording, tmp_path / output_name)
    assert sorted(tmp_path.rglob("*")) == original_paths
