import os
import struct

import pytest

from clapboard.common.cache import disk_cache
from clapboard.errors import ClapboardError
from clapboard.recording import numeric_cache
from clapboard.recording.reader import open_recording
from clapboard.recording.storage import indexer
from clapboard.recording.storage.mcap.chunk_indexer import ChunkIndexer
from clapboard.rig.features import Source
from tests.support.bag_formats import BAG_WRITERS, read_all_messages, read_recovered_messages, record_incrementally
from tests.support.bags import build_simple_bag, make_noise_image, make_sample_times


@pytest.fixture
def indexed_chunks(monkeypatch):
    """The list of chunks that have been scanned. Every file is cached, however small or recently written."""
    chunks, add_chunk = [], ChunkIndexer.add_chunk

    def add_and_log_chunk(self, chunk, message_indexes):
        chunks.append(chunk)
        add_chunk(self, chunk, message_indexes)

    monkeypatch.setattr(indexer, "MIN_CACHED_FILE_BYTES", 0)
    monkeypatch.setattr(indexer, "FILE_TIME_RESOLUTION_NS", 0)
    monkeypatch.setattr(ChunkIndexer, "add_chunk", add_and_log_chunk)
    return chunks


@pytest.fixture
def cached_path(tmp_path, bag, indexed_chunks, monkeypatch):
    """A bag without checksums whose index and decoded values are cached. Digests sample only its two ends."""
    monkeypatch.setattr(numeric_cache, "MIN_CACHED_MESSAGE_COUNT", 0)
    monkeypatch.setattr(disk_cache, "DIGEST_SAMPLE_BYTES", 16)
    path = BAG_WRITERS["mcap, no checksums"](bag, tmp_path / "bag")
    assert read_first_value(path) == 1 / 3
    assert indexed_chunks
    indexed_chunks.clear()
    return path


def read_first_value(path, **source_keys):
    return open_recording(path).read_numeric_source(Source(topic="/joints", **source_keys)).streams[0].values[0, 0]


def test_unchanged_file_is_not_scanned_again(cached_path, indexed_chunks):
    assert read_first_value(cached_path) == 1 / 3
    assert not indexed_chunks


def test_cached_values_are_not_used_for_other_source(cached_path):
    assert read_first_value(cached_path, scale=3) == 1


def test_corrupt_cache_entry_causes_new_scan(cached_path, indexed_chunks):
    for path in disk_cache.get_store_directory().iterdir():
        path.write_bytes(path.read_bytes()[:-9] + b"corrupted")
    assert read_first_value(cached_path) == 1 / 3
    assert indexed_chunks


def test_edit_that_restores_size_and_mtime_invalidates_cache(cached_path):
    status = cached_path.stat()
    while cached_path.stat().st_ctime_ns == status.st_ctime_ns:
        cached_path.write_bytes(cached_path.read_bytes().replace(struct.pack("<d", 1 / 3), struct.pack("<d", 0.5)))
        os.utime(cached_path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert read_first_value(cached_path) == 0.5


@pytest.mark.usefixtures("indexed_chunks")
def test_bag_is_read_with_unwritable_cache(tmp_path, bag, monkeypatch):
    path = BAG_WRITERS["mcap, zstd chunks"](bag, tmp_path / "bag")
    monkeypatch.setenv("XDG_CACHE_HOME", str(path))
    assert read_all_messages(open_recording(path)) == sorted(bag.messages)


def test_growing_file_is_scanned_only_from_committed_prefix(tmp_path, indexed_chunks):
    bag = build_simple_bag(1)
    bag.add_images("/raw", make_sample_times(1, 10), lambda frame: make_noise_image(frame // 2, 40, 40), raw=True)
    digest_snapshots = []
    for _, messages in record_incrementally(bag, tmp_path / "take", 25):
        indexed_chunks.clear()
        recording = open_recording(tmp_path / "take")
        assert read_all_messages(recording) == messages
        assert "still being recorded" in recording.warnings[0]
        assert len(indexed_chunks) <= 4
        digest_snapshots.append(recording.get_image_stream("/raw").digests.tolist())

    recording = open_recording(tmp_path / "take")
    assert recording.warnings == ()
    assert read_all_messages(recording) == sorted(bag.messages)
    stream = recording.get_image_stream("/raw")
    assert stream.is_repeated.tolist() == [frame % 2 == 1 for frame in range(11)]
    for digests in digest_snapshots:
        assert stream.digests.tolist()[: len(digests)] == digests


@pytest.mark.slow
@pytest.mark.usefixtures("indexed_chunks")
def test_index_extended_after_partial_write_equals_full_scan(tmp_path, bag):
    *_, (path, _) = record_incrementally(bag, tmp_path / "take", 4)
    content, step_bytes = path.read_bytes(), 311
    growing_path, reference_path = tmp_path / "growing.mcap", tmp_path / "reference.mcap"
    with growing_path.open("wb", buffering=0) as file:
        for offset in range(0, len(content), step_bytes):
            file.write(content[offset : offset + step_bytes])
            # Opening the reference file while it is empty discards its cached index.
            reference_path.write_bytes(b"")
            read_recovered_messages(reference_path)
            reference_path.write_bytes(content[: offset + step_bytes])
            assert read_recovered_messages(growing_path) == read_recovered_messages(reference_path), offset
    assert read_recovered_messages(growing_path) == sorted(bag.messages)


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        (b"", "holds no messages.*is empty"),
        (bytes(5000), "holds no messages"),
        (b"<html>", "is not a bag"),
        (b"version https://git-lfs", "Git LFS pointer"),
        (b"PK\x03\x04", "archive"),
        (b"#ROSBAG V1.2\n", "older than format 2.0"),
        (b"SQLite format 3\0" + b"x" * 200, "SQLite reports"),
    ],
    ids=["empty", "zeros", "html", "lfs", "zip", "old ros1", "corrupt sqlite"],
)
def test_file_that_is_not_a_bag_raises_with_cause(tmp_path, content, expected_error):
    (tmp_path / "a.mcap").write_bytes(content)
    with pytest.raises(ClapboardError, match=expected_error):
        open_recording(tmp_path / "a.mcap")
