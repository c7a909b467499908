"""Input over one of Clapboard's limits is rejected before it is loaded."""

import struct
import subprocess
import sys

import pytest
import zstandard

from clapboard.common.files.operations import get_cache_directory
from clapboard.errors import ClapboardError
from clapboard.recording.reader import open_recording
from clapboard.recording.storage import file_index
from clapboard.recording.storage.mcap.records import MCAP_MAGIC, OP_CHUNK, OP_MESSAGE, RECORD_PREFIX
from clapboard.recording.topic import TopicKind
from tests.support.bag_formats import BAG_WRITERS, write_humble_db3, write_mcap
from tests.support.bags import BagBuilder, build_simple_bag

READ_WITH_MEMORY_LIMIT_SCRIPT = """
import resource, sys
from clapboard.errors import ClapboardError
from clapboard.recording.reader import open_recording
from clapboard.rig.features import Source
resource.setrlimit(resource.RLIMIT_DATA, (900 << 20, 900 << 20))
for path in sys.argv[1:]:
    try:
        print(open_recording(path).read_numeric_source(Source(topic="/x")).names)
    except ClapboardError as error:
        print(error)
"""


def compress_zeros(size_mib):
    """Return a zstd frame of `size_mib` MiB of zeros that does not declare its size."""
    compressor = zstandard.ZstdCompressor(level=1).compressobj()
    return b"".join(compressor.compress(bytes(1 << 20)) for _ in range(size_mib)) + compressor.flush()


def write_single_chunk_mcap(path, declared_bytes, compressed_data):
    body = struct.pack("<QQQII4sQ", 0, 0, declared_bytes, 0, 4, b"zstd", len(compressed_data)) + compressed_data
    path.write_bytes(MCAP_MAGIC + RECORD_PREFIX.pack(OP_CHUNK, len(body)) + body)
    return path


def build_single_message_bag(type_name, fields):
    return BagBuilder().add_message("/x", type_name, 0, fields)


@pytest.mark.slow
def test_oversized_input_is_rejected_within_memory_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # Each thread's buffer counts against the limit.
    two_gib_of_zeros = compress_zeros(64) * 32
    (tmp_path / "file.mcap.zstd").write_bytes(two_gib_of_zeros)
    (tmp_path / "unchunked.mcap").write_bytes(MCAP_MAGIC + RECORD_PREFIX.pack(OP_MESSAGE, 2**40) + b"x" * 200)
    huge_message_bag = build_single_message_bag("std_msgs/msg/Float64", two_gib_of_zeros)
    huge_list_payload = b"\0\1\0\0" + struct.pack("<iII4xI", 0, 0, 1, 2**32 - 1)
    huge_list_bag = build_single_message_bag("sensor_msgs/msg/JointState", huge_list_payload)
    wide_bag = build_single_message_bag("sensor_msgs/msg/Joy", {"axes": [0] * 5000})
    expected_errors = {
        write_single_chunk_mcap(tmp_path / "true_size.mcap", 2**31, two_gib_of_zeros): "chunk",
        write_single_chunk_mcap(tmp_path / "false_size.mcap", 1000, two_gib_of_zeros): "holds no messages",
        tmp_path / "file.mcap.zstd": "decompressed size",
        tmp_path / "unchunked.mcap": "holds no messages",
        write_humble_db3(huge_message_bag, tmp_path / "message"): "decompressed size",
        write_mcap(huge_list_bag, tmp_path / "list"): "more fields than",
        write_mcap(wide_bag, tmp_path / "wide"): "limit of 4,096",
    }
    output = subprocess.check_output([sys.executable, "-c", READ_WITH_MEMORY_LIMIT_SCRIPT, *expected_errors], text=True)
    for line, expected_error in zip(output.splitlines(), expected_errors.values(), strict=True):
        assert expected_error in line
    assert not list(get_cache_directory("unpacked").iterdir())


@pytest.fixture(params=["clapboard", "db3", "ros1"])
def bag_path(request, tmp_path):
    return BAG_WRITERS[request.param](build_simple_bag(0.5), tmp_path / "bag")


def test_bag_with_too_many_messages_is_rejected(bag_path, monkeypatch):
    monkeypatch.setattr(file_index, "MAX_MESSAGES", 100)
    with pytest.raises(ClapboardError, match=r"number of messages .* limit of 100"):
        open_recording(bag_path)


def test_oversized_message_blocks_only_its_topic(bag_path, monkeypatch):
    monkeypatch.setattr(file_index, "MAX_MESSAGE_BYTES", 500)
    recording = open_recording(bag_path)
    assert recording.topics["/joint_states"].kind is TopicKind.NUMERIC
    with pytest.raises(ClapboardError, match="size in bytes of a message"):
        recording.get_image_stream("/cam/compressed")
