import shutil

import pytest
from mcap.reader import make_reader
from mcap.writer import CompressionType

from clapboard.recording.identity import Fingerprint, FingerprintIndex, compute_fingerprint, is_same_recording
from clapboard.recording.reader import open_recording
from clapboard.recording.repair import repair_recording
from tests.support.bags import RIG_TEXT, BagBuilder, make_noise_image, make_sample_times, to_timestamp_ns

MARKS = ((0.5, "a"), (2.0, "b"))


def build_bag(marks=MARKS, motion=lambda time_s: [time_s], image_seed=0, duration_s=4):
    bag = BagBuilder().add_joint_states("/joint_states", make_sample_times(duration_s, 30), ["a"], motion)
    bag.add_images("/cam", make_sample_times(duration_s, 5), lambda frame: make_noise_image(frame + image_seed, 16, 16))
    for time_s, task in marks:
        bag.add_mark(time_s, "start", task=task)
    return bag


def read_fingerprint(path):
    return compute_fingerprint(open_recording(path))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return build_bag().write_recording(tmp_path_factory.mktemp("identity") / "bag")


def test_fingerprint_of_copy_matches_after_json_round_trip(original, tmp_path):
    stored = Fingerprint.model_validate_json(read_fingerprint(original).model_dump_json())
    assert is_same_recording(stored, read_fingerprint(shutil.copytree(original, tmp_path / "other")))
    assert len(stored.model_dump_json()) < 1000


@pytest.mark.parametrize("lost_s", [[(0.7, 9)], [(2.01, 9)], [(0, 1.5)], [(1.8, 2.4)], [(0, 0.6), (3, 9)]])
def test_fingerprint_with_lost_intervals_matches(original, tmp_path, lost_s):
    bag = build_bag()
    for start_s, end_s in lost_s:
        start_ns, end_ns = to_timestamp_ns(start_s), to_timestamp_ns(end_s)
        bag.messages = [message for message in bag.messages if not start_ns <= message.receive_ns < end_ns]
    partial, complete = read_fingerprint(bag.write_external_mcap(tmp_path / "part.mcap")), read_fingerprint(original)
    assert is_same_recording(partial, complete)
    assert is_same_recording(complete, partial)


@pytest.mark.parametrize("chunk_index", [0, 3])
def test_fingerprint_after_growth_damage_and_repair_matches(tmp_path, chunk_index):
    path = build_bag().write_external_mcap(tmp_path / "bag.mcap", chunk_size=2000)
    with path.open("rb") as file:
        chunk = make_reader(file).get_summary().chunk_indexes[chunk_index]
    content = bytearray(path.read_bytes())
    fingerprints = [read_fingerprint(path)]
    path.write_bytes(content[: len(content) * 2 // 3])
    fingerprints.append(read_fingerprint(path))
    content[chunk.chunk_start_offset + 60 : chunk.chunk_start_offset + 160] = bytes(100)
    path.write_bytes(content)
    repair_recording(open_recording(path), tmp_path / "repaired")
    fingerprints += [read_fingerprint(path), read_fingerprint(tmp_path / "repaired")]
    assert fingerprints[0].signals != fingerprints[-1].signals
    assert all(is_same_recording(first, second) for first in fingerprints for second in fingerprints)


@pytest.mark.parametrize(
    "options",
    [
        {"marks": ((0.5, "a"), (2.0, "c"))},
        {"marks": ((0.5, "a"), (2.1, "b"))},
        {"marks": (*MARKS, (3.0, "c"))},
        {"marks": (*MARKS, (3.9, "c")), "duration_s": 6},
        {"marks": ()},
        {"motion": lambda time_s: [time_s + (3.0 < time_s < 3.2)]},
        {"motion": lambda time_s: [min(time_s, 2)], "duration_s": 6},
        {"image_seed": 100},
    ],
)
def test_fingerprint_with_equal_start_and_name_but_other_content_differs(original, tmp_path, options):
    other = read_fingerprint(build_bag(**options).write_recording(tmp_path / "bag"))
    assert not is_same_recording(read_fingerprint(original), other)
    assert not is_same_recording(other, read_fingerprint(original))


@pytest.mark.parametrize(
    ("first_topics", "second_topics", "is_same"),
    [
        ({"/a": 30}, {"/b": 30}, False),
        ({"/a": 30}, {"/a": 50}, False),
        ({"/a": 30, "/b": 30}, {"/a": 30, "/c": 30}, False),
        ({"/a": 30, "/b": 30}, {"/a": 30}, True),
    ],
)
def test_fingerprint_with_equal_images_matches_only_filtered_copy(tmp_path, first_topics, second_topics, is_same):
    fingerprints = []
    for name, rates_hz in (("first", first_topics), ("second", second_topics)):
        bag = BagBuilder().add_images("/cam", make_sample_times(2, 5)).add_mark(1, "start")
        for topic, rate_hz in rates_hz.items():
            bag.add_joint_states(topic, make_sample_times(2, rate_hz), ["a"], lambda time_s: [time_s])
        fingerprints.append(read_fingerprint(bag.write_recording(tmp_path / name)))
    assert is_same_recording(*fingerprints) == is_same


# Indexing verifies a chunk of small messages. A chunk of large ones is verified only when it is read.
@pytest.mark.parametrize("image_side", [16, 200])
def test_fingerprint_with_flipped_bit_under_checksum_matches(tmp_path, image_side):
    bag = build_bag().add_images(
        "/raw", make_sample_times(4, 30), lambda frame: make_noise_image(frame, image_side, image_side), raw=True
    )
    path = bag.write_external_mcap(
        tmp_path / "bag.mcap", chunk_size=20 * image_side**2, compression=CompressionType.NONE
    )
    intact, content = read_fingerprint(path), bytearray(path.read_bytes())
    for message in [message for message in bag.messages if message.topic == "/joint_states"][60:63]:
        content[content.index(message.payload) + 40] ^= 128
    (tmp_path / "damaged.mcap").write_bytes(content)
    assert is_same_recording(intact, read_fingerprint(tmp_path / "damaged.mcap"))


def test_fingerprint_index_finds_only_the_same_recording(original, tmp_path):
    index = FingerprintIndex()
    index.add_fingerprint(read_fingerprint(build_bag().write_recording(tmp_path / "a", RIG_TEXT + "#")), "other rig")
    index.add_fingerprint(read_fingerprint(build_bag(duration_s=3).write_recording(tmp_path / "b")), "shorter")
    assert index.find_matches(read_fingerprint(original)) == ["shorter"]
