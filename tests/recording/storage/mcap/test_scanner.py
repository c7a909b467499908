from functools import partial

import numpy as np
import pytest

from clapboard.recording.reader import open_recording
from tests.support.bag_formats import read_all_messages, read_recovered_messages, record_incrementally, truncate_data
from tests.support.bags import BagBuilder, make_noise_image, make_sample_times

MESSAGES_PER_CHUNK = 20


@pytest.fixture
def closed_file(tmp_path):
    """The path and the messages of a closed file with 21 compressed chunks."""
    bag = BagBuilder().add_joint_states("/joints", make_sample_times(4, 100), ["a"], lambda time_s: [np.sin(time_s)])
    *_, last_flush = record_incrementally(bag, tmp_path / "take", MESSAGES_PER_CHUNK)
    return last_flush


def assert_corruption_is_local(path, all_messages, offset):
    """Assert that the file, corrupted at `offset`, loses at most three chunks and reports any loss."""
    recording = open_recording(path)
    messages = read_all_messages(recording)
    assert set(messages) <= set(all_messages), offset
    assert len(messages) >= len(all_messages) - 3 * MESSAGES_PER_CHUNK, offset
    assert recording.warnings or messages == all_messages, offset


@pytest.mark.slow
@pytest.mark.parametrize("zero_fill", [False, True], ids=["truncated", "zero-filled"])
def test_truncation_at_any_byte_retains_all_flushed_messages(tmp_path, zero_fill):
    make_image = partial(make_noise_image, width=2, height=2)
    bag = BagBuilder().add_images("/raw", make_sample_times(0.2, 10), make_image, raw=True)
    for index in range(9):
        bag.add_scalar("/x", index / 30, index + 1 / 3)
    messages_by_file_size = {0: []}
    for path, messages in record_incrementally(bag, tmp_path / "take", 4):
        messages_by_file_size[path.stat().st_size] = messages
    content, truncated_path = path.read_bytes(), tmp_path / "truncated.mcap"
    for size_bytes in [*range(max(messages_by_file_size) + 30), *range(len(content) - 40, len(content))]:
        truncated_path.write_bytes(truncate_data(content, size_bytes, zero_fill))
        flushed_messages = messages_by_file_size[max(size for size in messages_by_file_size if size <= size_bytes)]
        assert set(flushed_messages) <= set(read_recovered_messages(truncated_path)) <= set(bag.messages), size_bytes


@pytest.mark.parametrize("zero_bytes", [1, 600])
def test_closed_file_is_read_on_both_sides_of_zero_filled_range(closed_file, zero_bytes):
    path, messages = closed_file
    content = path.read_bytes()
    for offset in range(4000, 9000, 53):
        path.write_bytes(content[:offset] + bytes(zero_bytes) + content[offset + zero_bytes :])
        assert_corruption_is_local(path, messages, offset)


@pytest.mark.parametrize("replacement", [b"\0", b"x"])
def test_corrupt_byte_in_chunk_header_does_not_affect_distant_chunks(closed_file, replacement):
    path, messages = closed_file
    content = path.read_bytes()
    compression_offset = content.index(b"\4\0\0\0zstd", len(content) // 3)
    # From the chunk's decompressed size to its stored size.
    for offset in range(compression_offset - 12, compression_offset + 16):
        path.write_bytes(content[:offset] + replacement + content[offset + 1 :])
        assert_corruption_is_local(path, messages, offset)
