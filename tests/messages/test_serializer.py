import pytest
from mcap_ros2._dynamic import generate_dynamic

from clapboard.errors import ClapboardError
from clapboard.messages.serializer import generate_schema_text, serialize_message


def serialize_and_decode(type_name, fields, definitions=None):
    decode = generate_dynamic(type_name, generate_schema_text(type_name, definitions))[type_name]
    return decode(serialize_message(type_name, fields, definitions))


def test_serialized_message_is_decoded_by_mcap_ros2():
    fields = {"header": {"stamp": 3_000_000_007}, "name": ["肩", "elbow"], "position": [0.5, -1]}
    message = serialize_and_decode("sensor_msgs/msg/JointState", fields)
    assert (message.header.stamp.sec, message.header.stamp.nanosec) == (3, 7)
    assert message.name == ["肩", "elbow"]
    assert list(message.position) == [0.5, -1]
    assert list(message.effort) == []


def test_serialize_omitted_fixed_array_writes_zeros():
    assert list(serialize_and_decode("sensor_msgs/msg/Imu", {}).orientation_covariance) == [0] * 9


def test_serialize_custom_type_uses_given_definition():
    definitions = {"lab/msg/Grip": "geometry_msgs/Point[] tips\nuint8[] blob"}
    message = serialize_and_decode("lab/msg/Grip", {"tips": [{"y": 2.0}], "blob": b"ab"}, definitions)
    assert message.tips[0].y == 2.0
    assert bytes(message.blob) == b"ab"


def test_serialize_misspelled_field_raises_with_suggestion():
    with pytest.raises(ClapboardError, match="Did you mean 'position'"):
        serialize_message("sensor_msgs/msg/JointState", {"positions": [1]})
