import numpy as np
import pytest
from rosbags.highlevel import AnyReader
from rosbags.typesys import Stores

from clapboard.errors import ClapboardError
from clapboard.messages.protocol import recording_format
from clapboard.messages.serializer import generate_schema_text, serialize_message
from clapboard.recording.discovery import find_recordings
from clapboard.recording.image_reader import read_images
from clapboard.recording.reader import open_recording
from clapboard.recording.writer import RecordingWriter
from clapboard.rig.features import Source
from tests.support.bag_formats import BAG_WRITERS, load_typestore, write_mcap
from tests.support.bags import (
    RIG_TEXT,
    BagBuilder,
    build_simple_bag,
    encode_jpeg,
    make_noise_image,
    make_sample_times,
    to_timestamp_ns,
)

SAMPLE_MESSAGE_COUNTS = {
    "all_types_mcap": 188,
    "file_zstd_db3_no_metadata": 775,
    "file_zstd_mcap": 6,
    "json_image.mcap": 30,
    "message_zstd_db3": 1127,
    "plain_db3": 4695,
    "ros1_image_codecs/compressed.bag": 4,
    "ros1_image_codecs/compressedDepth.bag": 1,
    "ros1_image_codecs/raw.bag": 4,
    "ros1_joint_states.bag": 2725,
    "sensor_msgs.mcap": 194,
    "sim_time_mcap": 6578,
    "split_mcap": 6074,
}


@pytest.fixture(scope="module")
def bag():
    bag = build_simple_bag(1).add_images("/jpeg", make_sample_times(1, 30), make_noise_image)
    return bag.add_images("/raw", make_sample_times(1, 10), make_noise_image, raw=True)


def assert_joint_states_match(recording):
    times_s = make_sample_times(1, 100)
    (stream,) = recording.read_numeric_source(Source(topic="joint_states", joints=("b", "a"))).streams
    np.testing.assert_array_equal(stream.values, times_s[:, None] * [-2, 1])
    assert stream.times.stamp_ns.tolist() == [to_timestamp_ns(time_s) for time_s in times_s]
    assert stream.times.receive_ns.tolist() == [to_timestamp_ns(time_s + 0.001) for time_s in times_s]


def assert_images_match(stream, encode):
    frames = np.array([9, 0, 10, 10, 3])
    assert not stream.is_corrupt.any()
    assert not stream.is_repeated.any()
    actual_data = [bytes(image.data) for image in read_images(stream.refs.select_frames(frames))]
    assert actual_data == [encode(make_noise_image(frame)) for frame in frames]


@pytest.mark.parametrize("bag_format", BAG_WRITERS)
def test_every_bag_format_gives_same_values_and_images(bag_format, bag, tmp_path):
    path = BAG_WRITERS[bag_format](bag, tmp_path / "bag")
    for _ in ("scanned", "cached"):
        recording = open_recording(path)
        assert recording.warnings == ()
        assert_joint_states_match(recording)
        assert_images_match(recording.get_image_stream("/jpeg"), encode_jpeg)
        assert_images_match(recording.get_image_stream("/raw"), np.ndarray.tobytes)


def test_clapboard_recording_returns_rig_marks_clocks_and_losses(tmp_path):
    # The odd nanosecond values would not survive a conversion to float64.
    mark_ns, clock_ns, pair_ns, sim_ns = (to_timestamp_ns(time_s) + 1 for time_s in (1, 2, 3, 5))
    with RecordingWriter(tmp_path, rig_text=RIG_TEXT, calibration_text="cameras: {}") as writer:
        for topic, type_name, fields, time_ns in (
            ("/cell/clapboard/marks", "std_msgs/msg/String", {"data": '{"task": "拿起"}'}, mark_ns),
            ("/clock", "rosgraph_msgs/msg/Clock", {"clock": sim_ns}, clock_ns),
        ):
            topic_id = writer.add_topic(topic, type_name, generate_schema_text(type_name))
            writer.write_message(topic_id, serialize_message(type_name, fields), time_ns, time_ns)
        writer.write_clock_pair(2**60 + 1, pair_ns)
        writer.write_loss_counts({"/clock": 4})
    recording = open_recording(tmp_path)
    assert recording.is_clapboard_recording
    assert recording.rig_text == RIG_TEXT
    assert recording.calibration_text == "cameras: {}"
    assert recording.read_marks() == [(mark_ns, '{"task": "拿起"}')]
    assert recording.sim_clock.tolist() == [[clock_ns, sim_ns]]
    assert recording.clock_pairs.tolist() == [[2**60 + 1, pair_ns]]
    assert recording.topics["/clock"].lost_count == 4
    assert (recording.start_ns, recording.end_ns) == (mark_ns, pair_ns)


def test_open_recording_of_newer_format_version_raises(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(recording_format, "RECORDING_FORMAT_VERSION", 99)
        directory = build_simple_bag(0.1).write_recording(tmp_path / "take")
    with pytest.raises(ClapboardError, match="format version 99"):
        open_recording(directory)


@pytest.fixture
def namespaced_recording(tmp_path):
    bag = BagBuilder().add_scalar("/left/grip", 0, 1.0).add_scalar("/right/grip", 0, 1.0)
    return open_recording(write_mcap(bag.add_scalar("/left/task", 0, "wave"), tmp_path / "bag"))


def test_get_topic_matches_relative_name_in_one_namespace(namespaced_recording):
    assert namespaced_recording.get_topic("task").name == "/left/task"


def test_get_topic_with_ambiguous_relative_name_raises(namespaced_recording):
    with pytest.raises(ClapboardError, match="matches several topics"):
        namespaced_recording.get_topic("grip")


def test_read_missing_topic_raises_with_existing_names(namespaced_recording):
    with pytest.raises(ClapboardError, match=r"Did you mean '/left/grip'.*/left/grip, /left/task, /right/grip"):
        namespaced_recording.read_numeric_source(Source(topic="/left/grap"))


def test_get_image_stream_of_numeric_topic_raises(namespaced_recording):
    with pytest.raises(ClapboardError, match="not images"):
        namespaced_recording.get_image_stream("/left/grip")


@pytest.mark.slow
def test_every_sample_bag_is_found_and_fully_decoded(sample_bags):
    paths = find_recordings([sample_bags])
    assert [str(path.relative_to(sample_bags)) for path in paths] == list(SAMPLE_MESSAGE_COUNTS)
    for path, expected_count in zip(paths, SAMPLE_MESSAGE_COUNTS.values(), strict=True):
        recording = open_recording(path)
        assert recording.warnings == ()
        assert sum(1 for name in recording.topics for _ in recording.iter_messages(name)) == expected_count, path


def assert_messages_equal(actual, reference):
    """Compare a decoded message with the one that rosbags decodes. NaN equals NaN."""
    if isinstance(actual, list):
        for pair in zip(actual, reference, strict=True):
            assert_messages_equal(*pair)
    elif hasattr(actual, "__dict__"):
        for name, value in vars(actual).items():
            assert_messages_equal(value, getattr(reference, name))
    elif isinstance(actual, np.ndarray):
        assert actual.tobytes() == np.asarray(reference).tobytes()
    else:
        assert actual == reference or (actual != actual and reference != reference)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["all_types_mcap", "sim_time_mcap", "ros1_joint_states.bag", "ros1_image_codecs/raw.bag"]
)
def test_sample_bag_decodes_as_rosbags_does(samples, name):
    recording = open_recording(samples / "bags" / name)
    with AnyReader([samples / "bags" / name], default_typestore=load_typestore(Stores.ROS2_HUMBLE)) as reader:
        for connection in reader.connections:
            reference = [
                [time_ns, reader.deserialize(payload, connection.msgtype)]
                for _, time_ns, payload in reader.messages([connection])
            ]
            assert_messages_equal(list(map(list, recording.iter_messages(connection.topic))), reference)
            if connection.msgtype.endswith("/JointState"):
                (stream,) = recording.read_numeric_source(Source(topic=connection.topic)).streams
                np.testing.assert_array_equal(stream.values, [message.position for _, message in reference])
                stamps = [message.header.stamp for _, message in reference]
                assert stream.times.stamp_ns.tolist() == [stamp.sec * 10**9 + stamp.nanosec for stamp in stamps]


def test_json_sample_images_are_read_as_jpeg(samples):
    stream = open_recording(samples / "bags" / "json_image.mcap").get_image_stream("/image/compressed")
    assert {(image.encoding, bytes(image.data[:2])) for image in read_images(stream.refs)} == {("jpeg", b"\xff\xd8")}
    assert stream.times.stamp_ns[0] == 1747930377 * 10**9
    assert stream.is_repeated.sum() == 9
