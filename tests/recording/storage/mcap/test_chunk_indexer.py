import pytest
from mcap.writer import CompressionType

from clapboard.recording.reader import open_recording
from tests.support.bag_formats import BAG_WRITERS, read_all_messages, read_recovered_messages, truncate_data, write_mcap
from tests.support.bags import BagBuilder, to_timestamp_ns


@pytest.mark.parametrize(
    "bag_format", ["mcap, uncompressed chunks", "mcap, no checksums", "mcap, no chunks", "clapboard"]
)
@pytest.mark.parametrize("zero_fill", [False, True], ids=["truncated", "zero-filled"])
def test_uncompressed_message_is_recovered_if_it_precedes_truncation(tmp_path, bag, bag_format, zero_fill):
    content = open_recording(BAG_WRITERS[bag_format](bag, tmp_path / "bag")).files[0].read_bytes()
    images = [message for message in bag.messages if message.topic == "/raw"]
    end_offsets = {image: content.index(image.payload) + len(image.payload) for image in images}
    for size_bytes in [offset + shift for offset in end_offsets.values() for shift in (-2000, -1, 0, 5, 40)]:
        (tmp_path / "truncated.mcap").write_bytes(truncate_data(content, size_bytes, zero_fill))
        messages = read_recovered_messages(tmp_path / "truncated.mcap")
        assert set(messages) <= set(bag.messages)
        expected_images = [image for image in images if end_offsets[image] <= size_bytes]
        assert [message for message in messages if message in end_offsets] == expected_images


@pytest.mark.parametrize("zero_fill", [False, True], ids=["truncated", "zero-filled"])
def test_truncated_chunk_with_declarations_retains_complete_messages(tmp_path, zero_fill):
    bag = BagBuilder()
    for index in range(10):
        bag.add_scalar("/x", index, index + 1 / 3)
    path = write_mcap(bag, tmp_path / "bag", compression=CompressionType.NONE)
    content = path.read_bytes()
    path.write_bytes(truncate_data(content, content.index(bag.messages[7].payload) + 6, zero_fill))
    assert read_all_messages(open_recording(path)) == bag.messages[:7]


def test_chunk_with_wrong_message_index_is_parsed(tmp_path, bag):
    (path,) = bag.write_recording(tmp_path / "bag").glob("*.mcap")
    content = bytearray(path.read_bytes())
    # Corrupt the offset in the third image's index entry, which follows the chunk.
    last_image_end = content.index(bag.messages[5].payload) + len(bag.messages[5].payload)
    entry_offset = content.index(to_timestamp_ns(0.201).to_bytes(8, "little"), last_image_end)
    content[entry_offset + 8] ^= 1
    path.write_bytes(content)
    recording = open_recording(path)
    assert read_all_messages(recording) == sorted(bag.messages)
    assert recording.warnings == ()
