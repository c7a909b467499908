import errno
import os
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mcap.records import Chunk, Message, Metadata
from mcap.stream_reader import StreamReader
from rosbags.highlevel import AnyReader
from ruamel.yaml import YAML

from clapboard.errors import ClapboardError
from clapboard.messages.serializer import generate_schema_text, serialize_message
from clapboard.messages.streams import ReceivedMessage
from clapboard.recording.reader import open_recording
from clapboard.recording.writer import RecordingWriter
from tests.support.bag_formats import read_with_mcap_library

IMAGE, STRING = "sensor_msgs/msg/CompressedImage", "std_msgs/msg/String"
TOPIC_TYPES = {"/a": STRING, "/b": STRING, "/cam": IMAGE}


def add_topic(writer, name, type_name=STRING, **options):
    return writer.add_topic(name, type_name, generate_schema_text(type_name), **options)


def serialize_string(text):
    return serialize_message(STRING, {"data": text})


def find_only_file(directory):
    (path,) = directory.glob("*.mcap")
    return path


@given(
    st.lists(
        st.tuples(st.sampled_from(list(TOPIC_TYPES)), st.binary(max_size=50), st.integers(1, 2**62), st.booleans())
    )
)
def test_written_messages_are_read_by_mcap_library_in_time_order(tmp_path_factory, writes):
    directory, expected_messages = tmp_path_factory.mktemp("bag"), []
    with RecordingWriter(directory) as writer:
        topic_ids = {name: add_topic(writer, name, type_name) for name, type_name in TOPIC_TYPES.items()}
        for sequence, (topic, payload, receive_ns, should_flush) in enumerate(writes):
            writer.write_message(topic_ids[topic], payload, receive_ns, receive_ns - 1, sequence)
            expected_messages.append((sequence, topic, payload, receive_ns - 1))
            if should_flush:
                writer.flush()
    messages = read_with_mcap_library(find_only_file(directory))
    assert [message.log_time for _, message in messages] == sorted(receive_ns for _, _, receive_ns, _ in writes)
    actual_messages = [(message.sequence, topic, message.data, message.publish_time) for topic, message in messages]
    assert sorted(actual_messages) == expected_messages


def test_split_recording_is_read_by_rosbags(tmp_path):
    with RecordingWriter(tmp_path / "bag", split_bytes=3000) as writer:
        topic_id = add_topic(writer, "/words")
        for index in range(20):
            writer.write_message(topic_id, serialize_string(str(index)), 1000 + index, 0)
            writer.write_clock_pair(index, 1000 + index)
            writer.flush()
    with AnyReader([tmp_path / "bag"]) as reader:
        values = [
            (connection.topic, reader.deserialize(payload, connection.msgtype).data)
            for connection, _, payload in reader.messages()
        ]
    assert [data for topic, data in values if topic == "/words"] == [str(index) for index in range(20)]
    assert [list(data) for topic, data in values if topic != "/words"] == [[index, 1000 + index] for index in range(20)]
    metadata = YAML().load(tmp_path / "bag/metadata.yaml")["rosbag2_bagfile_information"]
    assert metadata["version"] == 5
    assert metadata["message_count"] == 40
    assert metadata["duration"]["nanoseconds"] == 19
    assert len(metadata["files"]) == len(list(tmp_path.glob("bag/*.mcap"))) > 1


def test_file_has_metadata_then_uncompressed_images_then_zstd_marks(tmp_path):
    with RecordingWriter(tmp_path, "the rig", "the calibration") as writer:
        marks_id, camera_id = add_topic(writer, "/clapboard/marks"), add_topic(writer, "/cam", IMAGE)
        writer.write_message(marks_id, serialize_string("stop"), 2, 2)
        writer.write_message(camera_id, b"image", 1, 1)
    with find_only_file(tmp_path).open("rb") as file:
        records = list(StreamReader(file, emit_chunks=True).records)
    values = {"format_version": "1", "recorded_as": tmp_path.name, "rig": "the rig", "calibration": "the calibration"}
    assert records[1] == Metadata(name="clapboard", metadata=values)
    image_chunk, other_chunk = (record for record in records if isinstance(record, Chunk))
    assert image_chunk.compression == ""
    assert other_chunk.compression == "zstd"
    assert image_chunk.data.endswith(b"image")
    assert b"stop" not in image_chunk.data


def test_each_split_has_rig_loss_counts_and_latched_messages(tmp_path):
    messages = [
        ReceivedMessage(serialize_string("first"), 1, 1, 1),
        ReceivedMessage(serialize_string("second"), 2, 2, 2),
    ]
    with RecordingWriter(tmp_path, "the rig", split_bytes=1) as writer:
        for name in ("/tf_static", "/task", "/clapboard/marks"):
            writer.write_messages(add_topic(writer, name, is_latched=True), messages)
        writer.write_loss_counts({"/task": 3})
        writer.flush()
        writer.write_message(add_topic(writer, "/later"), serialize_string("later"), 50, 50)
    last_path = max(tmp_path.glob("*.mcap"))
    expected_texts = [("/later", "later"), ("/task", "second"), ("/tf_static", "first"), ("/tf_static", "second")]
    actual_messages = [(topic, message.data, message.log_time) for topic, message in read_with_mcap_library(last_path)]
    assert sorted(actual_messages) == sorted((topic, serialize_string(text), 50) for topic, text in expected_texts)
    last_split = open_recording(last_path)
    assert last_split.rig_text == "the rig"
    assert last_split.topics["/task"].lost_count == 3


def test_writer_in_nonempty_directory_raises_and_changes_nothing(tmp_path):
    RecordingWriter(tmp_path).close()
    original_contents = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ClapboardError, match="never overwritten"):
        RecordingWriter(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == original_contents


def test_flushed_message_is_counted_and_readable_before_close(tmp_path):
    with RecordingWriter(tmp_path) as writer:
        writer.write_message(add_topic(writer, "/slow"), serialize_string("text"), 1, 1)
        assert writer.written_counts == {"/slow": 0}
        writer.flush()
        assert writer.written_counts == {"/slow": 1}
        assert open_recording(tmp_path).read_texts("/slow") == [(1, "text")]


def test_partial_write_failure_leaves_valid_file_without_stop_mark(tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with RecordingWriter(tmp_path) as writer:
        marks_id, camera_id = add_topic(writer, "/clapboard/marks"), add_topic(writer, "/cam", IMAGE)
        writer.write_message(marks_id, serialize_string("start"), 1, 1)
        writer.flush()
        writer.write_message(camera_id, bytes(1000), 2, 2)
        writer.write_message(marks_id, serialize_string("stop"), 3, 3)
        with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
            writev = os.writev
            patch.setattr(os, "writev", lambda descriptor, buffers: writev(descriptor, buffers[:2]))
            patch.setattr(os, "write", raise_disk_full)
            writer.flush()
    path = find_only_file(tmp_path)
    assert [message.data for _, message in read_with_mcap_library(path)] == [serialize_string("start")]
    with path.open("rb") as file:
        assert sum(isinstance(record, Message) for record in StreamReader(file, validate_crcs=True).records) == 1


def test_chunk_with_more_buffers_than_writev_accepts_is_complete(tmp_path):
    payloads = [struct.pack("i", index) for index in range(3000)]
    # MCAP stores the low 32 bits of a sequence number.
    messages = [ReceivedMessage(payload, index, index, 2**32 + index) for index, payload in enumerate(payloads)]
    with RecordingWriter(tmp_path) as writer:
        writer.write_messages(add_topic(writer, "/cam", IMAGE), messages)
    actual_messages = read_with_mcap_library(find_only_file(tmp_path))
    assert [(message.sequence, message.data) for _, message in actual_messages] == list(enumerate(payloads))
