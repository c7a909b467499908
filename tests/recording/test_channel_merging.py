from clapboard.messages.serializer import generate_schema_text, serialize_message
from clapboard.recording.reader import open_recording
from clapboard.recording.writer import RecordingWriter

STRING, BOOL = "std_msgs/msg/String", "std_msgs/msg/Bool"


def test_latched_message_repeated_in_each_split_counts_once(tmp_path):
    with RecordingWriter(tmp_path, split_bytes=1) as writer:
        task_id = writer.add_topic("/task", STRING, generate_schema_text(STRING), is_latched=True)
        other_id = writer.add_topic("/other", STRING, generate_schema_text(STRING))
        writer.write_message(task_id, serialize_message(STRING, {"data": "wave"}), 10, 10)
        for time_ns in (11, 12, 13):
            writer.flush()
            writer.write_message(other_id, serialize_message(STRING, {"data": "same"}), time_ns, time_ns)
    recording = open_recording(tmp_path)
    assert len(recording.files) == 4
    assert recording.read_texts("/task") == [(10, "wave")]
    assert len(recording.topics["/other"]) == 3


def test_topic_with_two_types_uses_more_frequent_one(tmp_path):
    with RecordingWriter(tmp_path) as writer:
        for type_name, message_count in ((BOOL, 1), (STRING, 2)):
            topic_id = writer.add_topic("/x", type_name, generate_schema_text(type_name))
            for time_ns in range(message_count):
                writer.write_message(topic_id, serialize_message(type_name, {}), time_ns, time_ns)
    recording = open_recording(tmp_path)
    assert recording.topics["/x"].type_name == STRING
    assert recording.warnings == (f"/x also has 1 messages of {BOOL}, which are not used.",)
