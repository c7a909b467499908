"""A flipped bit that a checksum covers never reaches a dataset, and becomes a gap that the export lists."""

import copy
import struct

import numpy as np
import pytest
import zstandard
from mcap.writer import CompressionType

from clapboard.common.files.identity import FileIdentity
from clapboard.dataset.lerobot.reader import open_dataset
from clapboard.episodes.segmentation.segmenter import Segmenter
from clapboard.episodes.settings import SegmentationSettings
from clapboard.errors import ClapboardError, NothingToExportError
from clapboard.export.pipeline import export_dataset
from clapboard.recording.reader import open_recording
from clapboard.recording.storage import blocks, indexer
from clapboard.recording.storage.blocks import BlockEncoding, decompress_block
from clapboard.rig.loader import parse_rig
from clapboard.timeline.builder import build_timeline
from clapboard.web.review.edits import RestoreEdit
from tests.support.bag_formats import record_incrementally
from tests.support.bags import JOINT_NAMES, RIG_TEXT, BagBuilder, make_noise_image, make_sample_times, to_timestamp_ns
from tests.support.command import run_clapboard
from tests.support.exports import add_take, build_settings

# The state at 1 s, in the second of three takes. No other message holds these bytes.
JOINT_BYTES = struct.pack("<d", -0.496)
EXTERNAL_OPTIONS = {"compression": CompressionType.NONE, "chunk_size": 100_000}


def get_image_bytes(frame):
    """Return bytes that occur only in the image `frame`, outside the parts that the index reads."""
    return make_noise_image(frame, 96, 96).tobytes()[5000:5016]


IMAGE_BYTES = get_image_bytes(30)


@pytest.fixture(scope="module")
def bag():
    """Three takes, with images so large that the index does not read an uncompressed chunk of them."""
    bag = BagBuilder().add_images(
        "/cam/compressed", make_sample_times(2, 30), lambda frame: make_noise_image(frame, 96, 96), raw=True
    )
    times_s = make_sample_times(2, 30)
    bag.add_joint_states("/joint_states", times_s, JOINT_NAMES, lambda time_s: [time_s, -0.496 * time_s])
    bag.add_joint_states("/command", times_s, JOINT_NAMES, lambda time_s: [time_s, 0])
    for task, start_s, end_s in (("first", 0.1, 0.5), ("second", 0.8, 1.2), ("third", 1.5, 1.9)):
        add_take(bag, start_s, end_s, task)
    return bag


def flip_last_bit(path, data):
    """Flip the top bit of the last byte of `data` in the file at `path`. For a float64, that is its sign."""
    content = path.read_bytes()
    assert content.count(data) == 1
    with path.open("r+b") as file:
        file.seek(content.index(data) + len(data) - 1)
        file.write(bytes([data[-1] ^ 0x80]))


def write_recorder_file(bag, directory):
    for _ in record_incrementally(bag, directory, messages_per_flush=24):
        pass
    return next(directory.glob("*.mcap"))


def export_file(path, tmp_path):
    (rig_path := tmp_path / "rig.yaml").write_text(RIG_TEXT)
    return export_dataset([path], build_settings(tmp_path / "dataset", rig=str(rig_path)))


def assert_only_second_take_is_excluded(path, tmp_path):
    report = export_file(path, tmp_path)
    assert [episode.task for episode in open_dataset(tmp_path / "dataset")] == ["first", "third"]
    assert "has corrupt data for" in report.sidecar.model_dump_json()
    assert any("are corrupt at" in warning for warning in report.sidecar.recordings[0].warnings)


@pytest.mark.parametrize("data", [JOINT_BYTES, IMAGE_BYTES], ids=["joint", "image"])
def test_export_with_flipped_bit_in_uncompressed_chunk_lists_gap(bag, tmp_path, data):
    path = bag.write_external_mcap(tmp_path / "bag.mcap", **EXTERNAL_OPTIONS)
    flip_last_bit(path, data)
    assert_only_second_take_is_excluded(path, tmp_path)


def test_export_with_flipped_bit_in_recorded_image_lists_gap(bag, tmp_path):
    flip_last_bit(path := write_recorder_file(bag, tmp_path / "take"), IMAGE_BYTES)
    assert_only_second_take_is_excluded(path, tmp_path)


@pytest.mark.parametrize(("frame", "expected_tasks"), [(3, ["second", "third"]), (57, ["first", "second"])])
def test_export_with_corrupt_first_or_last_chunk_does_not_shorten_take(bag, tmp_path, frame, expected_tasks):
    flip_last_bit(path := write_recorder_file(bag, tmp_path / "take"), get_image_bytes(frame))
    export_file(path, tmp_path)
    assert [episode.task for episode in open_dataset(tmp_path / "dataset")] == expected_tasks


@pytest.mark.parametrize("compression", [CompressionType.NONE, CompressionType.LZ4, CompressionType.ZSTD])
def test_export_with_bit_flipped_after_indexing_lists_gap(bag, tmp_path, monkeypatch, compression):
    path = bag.write_external_mcap(tmp_path / "bag.mcap", **EXTERNAL_OPTIONS | {"compression": compression})
    # A failing disk changes no file time, so the cached index stays in use.
    identity = FileIdentity.from_path(path)._replace(ctime_ns=1)
    monkeypatch.setattr(indexer, "FileIdentity", type("Frozen", (), {"from_stat": lambda status: identity}))
    open_recording(path)
    monkeypatch.setattr(indexer, "scan_mcap", None)
    flip_last_bit(path, IMAGE_BYTES)
    blocks._get_crc_results.cache_clear()
    assert_only_second_take_is_excluded(path, tmp_path)


def test_export_of_unchunked_file_verifies_data_section_crc(bag, tmp_path):
    path = bag.write_external_mcap(tmp_path / "bag.mcap", use_chunking=False, enable_data_crcs=True)
    assert open_recording(path).warnings == ()
    flip_last_bit(path, JOINT_BYTES)
    with pytest.raises(NothingToExportError, match="fails the CRC of its data section"):
        export_file(path, tmp_path)


def test_corrupt_discard_mark_excludes_only_the_take_before_it(bag, tmp_path):
    marked_bag = copy.copy(bag)
    marked_bag.messages = list(bag.messages)
    marked_bag.add_mark(1.3, "discard")
    path = marked_bag.write_external_mcap(tmp_path / "bag.mcap", compression=CompressionType.NONE, chunk_size=1)
    flip_last_bit(path, b"discard")
    (exclusion,) = export_file(path, tmp_path).sidecar.excluded_takes
    assert (exclusion.task, exclusion.reason[:15]) == ("second", "outcome unknown")

    timeline = build_timeline(open_recording(path), parse_rig(RIG_TEXT, "rig"))
    editor = RestoreEdit(kind="restore", takes=[1]).apply_to(
        Segmenter(timeline, SegmentationSettings()).build_editor(), int
    )
    assert [take.outcome for take in editor.takes] == ["success"] * 3


@pytest.mark.parametrize("topic", ["/cam/compressed", "/joint_states"])
def test_entirely_corrupt_topic_excludes_only_its_recording(bag, tmp_path, topic):
    path = bag.write_external_mcap(tmp_path / "bag.mcap", compression=CompressionType.NONE, chunk_size=1)
    content, offset = bytearray(path.read_bytes()), 0
    for _, payload in open_recording(path).get_topic(topic).iter_payloads():
        offset = content.index(bytes(payload), offset) + len(payload)
        content[offset - len(payload) // 2] ^= 0x80
    (corrupt_path := tmp_path / "corrupt.mcap").write_bytes(content)
    other_bag = BagBuilder().add_images(
        "/cam/compressed", make_sample_times(9.5, 30, 9), lambda frame: make_noise_image(frame, 96, 96)
    )
    for name in ("/joint_states", "/command"):
        other_bag.add_joint_states(name, make_sample_times(9.5, 30, 9), JOINT_NAMES, lambda time_s: [time_s, 0])
    (rig_path := tmp_path / "rig.yaml").write_text(RIG_TEXT)
    paths = [corrupt_path, other_bag.write_external_mcap(tmp_path / "other.mcap")]
    result = run_clapboard(
        "export", *paths, "--rig", rig_path, "--task", "wave", "--workers", 1, "--out", tmp_path / "dataset"
    )
    assert "corrupt" in result.stderr
    assert [episode.task for episode in open_dataset(tmp_path / "dataset")] == ["wave"]


def test_corrupt_held_command_is_gap_until_next_command(tmp_path):
    bag = BagBuilder().add_joint_states("/joint_states", make_sample_times(4, 50), ["a"], lambda time_s: [time_s])
    for time_s, value in ((0.0, 0.25), (1.0, -0.496), (3.0, 0.75)):
        bag.add_scalar("/gripper", time_s, value)
    path = bag.write_external_mcap(tmp_path / "bag.mcap", compression=CompressionType.NONE, chunk_size=100)
    flip_last_bit(path, JOINT_BYTES)
    rig_text = "features: {observation.state: {topic: /joint_states}, action: {topic: /gripper, on_silence: hold}}"
    timeline = build_timeline(open_recording(path), parse_rig(f"fps: 10\n{rig_text}", "rig"))
    (gap,) = (gap for gap in timeline.find_gaps(timeline.start_ns, timeline.end_ns) if gap.feature == "action")
    np.testing.assert_allclose([gap.start_ns - to_timestamp_ns(1), gap.end_ns - to_timestamp_ns(3)], 0, atol=3e7)


def test_corrupt_first_chunk_leaves_other_chunks_readable(bag, tmp_path):
    path = bag.write_external_mcap(tmp_path / "bag.mcap", chunk_size=2000)
    content = path.read_bytes()
    path.write_bytes(content[:300] + bytes(100) + content[400:])
    assert len(open_recording(path).get_topic("/joint_states")) >= 60


def test_zstd_checksum_is_verified_in_block_and_in_whole_file(bag, tmp_path):
    content = bag.write_external_mcap(tmp_path / "bag.mcap", use_chunking=False).read_bytes()
    (path := tmp_path / "bag.mcap.zstd").write_bytes(zstandard.ZstdCompressor(write_checksum=True).compress(content))
    flip_last_bit(path, IMAGE_BYTES)
    assert decompress_block(BlockEncoding.ZSTD, path.read_bytes(), len(content), zstandard.ZstdDecompressor()) == b""
    with pytest.raises(ClapboardError, match="fails its zstd checksum"):
        open_recording(path)
