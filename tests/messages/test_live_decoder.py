import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mcap_ros2._dynamic import generate_dynamic

from clapboard.messages.live_decoder import LiveDecoder
from clapboard.messages.serializer import generate_schema_text, serialize_message
from clapboard.messages.streams import MessageTimes
from clapboard.rig.features import Source

JOINT_STATE = "sensor_msgs/msg/JointState"
CDR_HEADER = b"\0\1\0\0"


def make_times(message_count):
    return MessageTimes(*[np.arange(message_count)] * 3)


@st.composite
def draw_joint_state(draw):
    names = draw(st.lists(st.sampled_from(["a", "b", "cc", "dd", "wrist"]), unique=True))
    values = st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=len(names), max_size=len(names))
    arrays = st.just([]) | values
    header = {"stamp": draw(st.integers(0, 2 * 10**18)), "frame_id": draw(st.text("aé肩 ", max_size=5))}
    return {"header": header, "name": names, "position": draw(arrays), "velocity": draw(arrays)}


@settings(max_examples=100)
@given(st.lists(draw_joint_state(), max_size=20), st.sampled_from(["position", "velocity"]))
def test_bulk_joint_decoding_matches_mcap_ros2(messages, field):
    payloads = [serialize_message(JOINT_STATE, message) for message in messages]
    decode_reference = generate_dynamic(JOINT_STATE, generate_schema_text(JOINT_STATE))[JOINT_STATE]
    expected_values = [
        (index, name, value)
        for index, message in enumerate(map(decode_reference, payloads))
        for name, value in zip(message.name, getattr(message, field), strict=False)
    ]
    decoder = LiveDecoder(JOINT_STATE, generate_schema_text(JOINT_STATE))
    data = decoder.read_numeric_source(Source(topic="/x", field=field), payloads, make_times(len(payloads)))
    actual_values = [
        (index, data.names[column], value)
        for stream in data.streams
        for index, row in zip(stream.times.message_index, stream.values, strict=True)
        for column, value in zip(stream.columns, row, strict=True)
    ]
    assert sorted(actual_values) == sorted(expected_values)
    assert decoder.read_stamps_ns(payloads).tolist() == [message["header"]["stamp"] for message in messages]


@given(st.lists(st.binary(max_size=80).map(CDR_HEADER.__add__) | st.binary(max_size=6), max_size=6))
def test_arbitrary_bytes_are_reported_and_do_not_affect_valid_message(arbitrary_payloads):
    payloads = [*arbitrary_payloads, serialize_message(JOINT_STATE, {"name": ["elbow"], "position": [0.5]})]
    decoder = LiveDecoder(JOINT_STATE, generate_schema_text(JOINT_STATE))
    assert len(decoder.read_stamps_ns(payloads)) == len(payloads)
    data = decoder.read_numeric_source(Source(topic="/x", joints=("elbow",)), payloads, make_times(len(payloads)))
    (stream,) = data.streams
    assert stream.values.tolist() == [[0.5]]
    assert stream.times.message_index.tolist() == [len(arbitrary_payloads)]
    if not all(payload.startswith((b"\0\0", b"\0\1")) for payload in arbitrary_payloads):
        assert "malformed messages (it " in data.warnings[0]


@pytest.mark.parametrize("joints", [None, ("a", "b", "grip")])
def test_columns_keep_their_order_across_calls(joints):
    decoder, source = LiveDecoder(JOINT_STATE), Source(topic="/j", joints=joints)
    first, second = (
        decoder.read_numeric_source(source, [serialize_message(JOINT_STATE, fields)], make_times(1))
        for fields in ({"name": ["a", "b"], "position": [1, 2]}, {"name": ["grip", "b", "a"], "position": [9, 4, 3]})
    )
    assert first.streams[0].columns == (0, 1)
    assert first.streams[0].values.tolist() == [[1, 2]]
    assert second.names == ("a", "b", "grip")
    assert second.streams[0].values.tolist() == [[3, 4, 9]]
    assert decoder.read_numeric_source(source, [], make_times(0)).streams == ()
