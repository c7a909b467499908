"""Schemas and classes of installed message types."""

import pytest

pytest.importorskip("rclpy")

from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from clapboard.errors import ClapboardError
from clapboard.nodes.support import message_types


@pytest.mark.parametrize("has_msg_files", [True, False], ids=["from_msg_files", "from_class"])
@pytest.mark.parametrize(
    "type_name",
    [
        "sensor_msgs/msg/CameraInfo",
        "diagnostic_msgs/msg/DiagnosticArray",
        "rcl_interfaces/msg/ParameterDescriptor",
        "rcl_interfaces/msg/ParameterValue",
        "std_msgs/msg/Empty",
    ],
)
def test_schema_text_has_type_hash_of_reference(type_name, has_msg_files, monkeypatch):
    if not has_msg_files:
        monkeypatch.setattr(message_types, "_read_msg_file", lambda _: None)
    typestore = get_typestore(Stores.EMPTY)
    typestore.register(get_types_from_msg(message_types.build_schema_text(type_name), type_name))
    assert typestore.hash_rihs01(type_name) == get_typestore(Stores.ROS2_JAZZY).hash_rihs01(type_name)


def test_load_message_class_of_missing_type_names_the_package():
    with pytest.raises(ClapboardError, match="Source the workspace that has acme_msgs"):
        message_types.load_message_class("acme_msgs/msg/Grip")
