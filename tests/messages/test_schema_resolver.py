import pytest
from mcap.writer import Writer

from clapboard.errors import ClapboardError
from clapboard.messages.schema import SCHEMA_SEPARATOR
from clapboard.messages.serializer import serialize_message
from clapboard.recording.reader import open_recording
from clapboard.rig.features import Source
from tests.support.bag_formats import write_humble_db3
from tests.support.bags import build_simple_bag, to_timestamp_ns

CUSTOM_DEFINITIONS = {
    "acme_msgs/msg/Grip": "std_msgs/Header header\nacme_msgs/Finger[] fingers",
    "acme_msgs/msg/Finger": "float32 force",
}
GRIP_SOURCE = Source(topic="/grip", fields=("fingers[1].force",))
FORCE_IDL = (
    f"{SCHEMA_SEPARATOR}\nIDL: acme/msg/Force\nmodule acme {{ module msg {{ struct Force {{ double newtons; }}; }}; }};"
)


@pytest.fixture
def bag_path(tmp_path):
    """A bag without definitions, with standard topics and the custom /grip."""
    bag = build_simple_bag(0.1)
    bag.definitions = CUSTOM_DEFINITIONS
    bag.add_stamped_message("/grip", "acme_msgs/msg/Grip", 0, {"fingers": [{"force": 1.5}, {"force": 2}]})
    return write_humble_db3(bag, tmp_path / "bag")


def write_msg_file(workspace, name, text):
    directory = workspace / "src" / "acme_msgs" / "msg"
    directory.mkdir(parents=True, exist_ok=True)
    (directory / f"{name}.msg").write_text(text)


def test_missing_definition_blocks_only_its_topic(bag_path):
    recording = open_recording(bag_path)
    assert len(recording.read_numeric_source(Source(topic="/joint_states")).streams[0].values) == 11
    with pytest.raises(ClapboardError, match=r"lacks the definition of acme_msgs/msg/Grip.*--msg-folder"):
        recording.read_numeric_source(GRIP_SOURCE)


def test_msg_directory_resolves_type_once_it_has_every_dependency(bag_path, tmp_path):
    workspace = tmp_path / "workspace"
    write_msg_file(workspace, "Grip", "\ufeffint32 OPEN = 1 # a=b\r\nHeader header\r\nFinger[<=5] fingers  # x\r\n")
    with pytest.raises(ClapboardError, match="acme_msgs/msg/Finger"):
        open_recording(bag_path, [workspace]).read_numeric_source(GRIP_SOURCE)
    write_msg_file(workspace, "Finger", "float32 force 0.5")
    (stream,) = open_recording(bag_path, [workspace]).read_numeric_source(GRIP_SOURCE).streams
    assert stream.values.tolist() == [[2]]
    assert stream.times.stamp_ns.tolist() == [to_timestamp_ns(0)]


@pytest.fixture
def mixed_schema_recording(tmp_path):
    with (tmp_path / "a.mcap").open("wb") as file:
        writer = Writer(file)
        writer.start()
        for topic, encoding, schema in (
            ("/idl", "cdr", ("acme/msg/Force", "ros2idl", FORCE_IDL.encode())),
            ("/empty", "cdr", ("std_msgs/msg/Float64", "ros2msg", b"")),
            ("/flat", "flatbuffer", ("acme.Force", "flatbuffer", b"\xff")),
        ):
            channel_id = writer.register_channel(topic, encoding, writer.register_schema(*schema))
            writer.add_message(channel_id, 1, serialize_message("std_msgs/msg/Float64", {"data": 2.5}), 1)
        writer.finish()
    return open_recording(tmp_path / "a.mcap")


@pytest.mark.parametrize("topic", ["/idl", "/empty"])
def test_idl_or_empty_schema_is_resolved(mixed_schema_recording, topic):
    assert mixed_schema_recording.read_numeric_source(Source(topic=topic)).streams[0].values.tolist() == [[2.5]]


def test_unsupported_encoding_is_named_in_error(mixed_schema_recording):
    with pytest.raises(ClapboardError, match="encoded as 'flatbuffer'"):
        mixed_schema_recording.read_numeric_source(Source(topic="/flat"))
