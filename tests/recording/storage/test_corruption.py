"""Truncation and corruption, for every container format."""

import random
import re
import struct
from collections import Counter

import numpy as np
import pytest

from clapboard.errors import ClapboardError
from clapboard.recording.reader import open_recording
from clapboard.rig.features import Source
from tests.support.bag_formats import BAG_WRITERS, read_all_messages, read_image_bytes, truncate_data
from tests.support.bags import build_simple_bag

EXTREME_INTEGERS = [struct.pack("<q", value) for value in (-1, 0, 2**31, 2**62, 2**63 - 1, -(2**63))]
CORRUPTION_TRIAL_COUNT = 70
# An error names the file or the topic that it is about.
ERROR_SUBJECT_PATTERN = re.compile(r"corrupt\.bag|/joints|/raw")


@pytest.fixture(scope="module")
def three_second_bag():
    return build_simple_bag(3)


@pytest.mark.parametrize(
    "bag_format", ["mcap, zstd chunks", "mcap, lz4 chunks", "db3, no definitions", "ros1", "ros1, lz4"]
)
@pytest.mark.parametrize("zero_fill", [False, True], ids=["truncated", "zero-filled"])
def test_truncated_bag_gives_valid_prefix_and_reports_its_size(tmp_path, three_second_bag, bag_format, zero_fill):
    path = BAG_WRITERS[bag_format](three_second_bag, tmp_path / "bag")
    content, all_messages, recovered_counts = path.read_bytes(), read_all_messages(open_recording(path)), []
    for size_bytes in np.linspace(0.5 * len(content), 0.8 * len(content), 12).astype(int):
        path.write_bytes(truncated_content := truncate_data(content, size_bytes, zero_fill))
        recording = open_recording(path)
        messages = read_all_messages(recording)
        assert set(messages) <= set(all_messages)
        assert f"{len(messages)} messages over" in recording.warnings[0]
        assert path.read_bytes() == truncated_content
        recovered_counts.append(len(messages))
    assert recovered_counts == sorted(recovered_counts)
    assert recovered_counts[0] > 0.3 * len(all_messages)


def corrupt_randomly(content, generator):
    """Overwrite up to eight ranges in the first 12 kB of `content` with extreme integers or random bytes."""
    corrupted = bytearray(content)
    for _ in range(generator.randint(1, 8)):
        data = generator.choice([generator.choice(EXTREME_INTEGERS), generator.randbytes(generator.randint(1, 4))])
        offset = generator.randint(0, 12_000)
        corrupted[offset : offset + len(data)] = data
    return corrupted


def verify_joints(recording):
    for stream in recording.read_numeric_source(Source(topic="/joints")).streams:
        assert np.isfinite(stream.values).all()


def verify_images(recording):
    assert len(read_image_bytes(recording, "/raw")) == len(recording.get_topic("/raw"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "bag_format",
    ["clapboard", "mcap, no checksums", "mcap, no chunks", "mcap, zstd file", "db3, no definitions", "ros1"],
)
def test_random_corruption_gives_data_or_error_with_subject(tmp_path, bag, bag_format):
    content = open_recording(BAG_WRITERS[bag_format](bag, tmp_path / "original")).files[0].read_bytes()
    generator, path, success_counts = random.Random(0), tmp_path / "corrupt.bag", Counter()
    for _ in range(CORRUPTION_TRIAL_COUNT):
        path.write_bytes(corrupt_randomly(content, generator))
        for verify in (verify_joints, verify_images):
            try:
                verify(open_recording(path))
            except ClapboardError as error:
                assert ERROR_SUBJECT_PATTERN.search(str(error))
            else:
                success_counts[verify] += 1
    # A reader that rejected every corrupt file would pass the assertions above. In a file that is compressed as a
    # whole, most corruption makes everything after it unreadable.
    min_success_count = 3 if bag_format == "mcap, zstd file" else CORRUPTION_TRIAL_COUNT / 4
    assert success_counts[verify_joints] >= min_success_count
    assert success_counts[verify_images] >= min_success_count
