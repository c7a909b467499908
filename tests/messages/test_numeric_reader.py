import math

import numpy as np
import pytest

from clapboard.common.cache import spill_buffer
from clapboard.errors import ClapboardError
from clapboard.messages.serializer import serialize_message

JOINT_STATE = "sensor_msgs/msg/JointState"
ARM_STATE = {"name": ["elbow", "wrist"], "position": [1, 2]}
NON_FINITE_VELOCITIES = [
    {"name": ["a", "b"], "position": [1, 2], "velocity": [0.1, velocity]} for velocity in (math.nan, 5, math.inf)
]


def get_values_by_column(data):
    """Return {column name: {message index: value}}."""
    return {
        data.names[column]: dict(zip(stream.times.message_index.tolist(), values.tolist(), strict=True))
        for stream in data.streams
        for column, values in zip(stream.columns, stream.values.T, strict=True)
    }


def test_joints_in_varying_order_are_matched_by_name(read_source):
    messages = [{"name": ["a", "b", "c"], "position": [1, 2, 3]}, {"name": ["c", "a", "b"], "position": [3, 1, 2]}]
    assert read_source(JOINT_STATE, messages, joints=("b", "c", "a")).streams[0].values.tolist() == [[2, 3, 1]] * 2
    assert read_source(JOINT_STATE, messages).names == ("a", "b", "c")


def test_joints_from_several_publishers_keep_their_own_times(read_source):
    messages = [
        {"name": ["a", "b"], "position": [1, 2]},
        {"name": ["grip"], "position": [9]},
        {"name": ["wheel", "axle"], "position": [7]},
        {"name": ["b"], "position": [4]},
    ]
    data = read_source(JOINT_STATE, messages, joints=("a", "b", "grip"))
    assert get_values_by_column(data) == {"a": {0: 1}, "b": {0: 2, 3: 4}, "grip": {1: 9}}


def test_message_with_empty_array_gives_no_sample(read_source):
    messages = [{"name": ["a", "b"], "velocity": [1, 2]}, {"name": ["a", "b"], "position": [3, 4]}]
    assert get_values_by_column(read_source(JOINT_STATE, messages)) == {"a": {1: 3}, "b": {1: 4}}
    assert get_values_by_column(read_source(JOINT_STATE, messages, field="velocity")) == {"a": {0: 1}, "b": {0: 2}}


@pytest.mark.parametrize("source_keys", [{}, {"field": "velocity", "joints": ("a",)}])
def test_non_finite_value_outside_selection_is_ignored(read_source, source_keys):
    assert read_source(JOINT_STATE, NON_FINITE_VELOCITIES, **source_keys).warnings == ()


def test_non_finite_selected_value_excludes_sample_with_warning(read_source):
    data = read_source(JOINT_STATE, NON_FINITE_VELOCITIES, field="velocity")
    assert get_values_by_column(data) == {"a": {1: 0.1}, "b": {1: 5}}
    assert data.warnings == ("/arm/topic: excluded 2 samples where 'b' is not finite.",)


def test_transform_is_selected_by_child_frame(read_source):
    messages = [
        {"transforms": [{"child_frame_id": name, "transform": {"translation": {"x": len(name)}}} for name in names]}
        for names in (["base", "tool0"], ["base"], ["tool0"])
    ]
    path = "transforms[tool0].transform.translation.x"
    data = read_source("tf2_msgs/msg/TFMessage", messages, fields=(path,), names=("x",))
    assert get_values_by_column(data) == {"x": {0: 5, 2: 5}}


def test_trajectory_gives_one_sample_per_point(read_source):
    points = [
        {"positions": [1, 2], "time_from_start": 500_000_000},
        {"positions": [3, 4], "time_from_start": 1_000_000_001},
    ]
    messages = [
        {"joint_names": ["a", "b"], "points": points},
        {"joint_names": ["a", "b"], "points": []},
        {"joint_names": ["b", "a"], "points": points},
    ]
    (stream,) = read_source("trajectory_msgs/msg/JointTrajectory", messages).streams
    assert stream.values.tolist() == [[1, 2], [3, 4], [2, 1], [4, 3]]
    assert stream.time_from_start_ns.tolist() == [500_000_000, 1_000_000_001] * 2
    assert stream.times.message_index.tolist() == [0, 0, 2, 2]


def test_malformed_message_is_excluded_with_warning(read_source):
    data = read_source(JOINT_STATE, [ARM_STATE, b"\0\1\0\0junk", ARM_STATE])
    assert get_values_by_column(data)["wrist"] == {0: 2, 2: 2}
    assert "excluded 1 malformed messages" in data.warnings[0]


def test_uninitialized_fast_dds_padding_is_accepted(read_source):
    payload = serialize_message(JOINT_STATE, ARM_STATE) + b"\xaa" * 11
    assert get_values_by_column(read_source(JOINT_STATE, [payload]))["wrist"] == {0: 2}


def test_message_of_longer_type_is_rejected(read_source):
    payload = serialize_message("geometry_msgs/msg/Pose", {"orientation": {"w": 1.0}})
    with pytest.raises(ClapboardError, match="32 bytes more than its definition"):
        read_source("geometry_msgs/msg/Point", [payload])


def test_error_in_message_has_unlocated_error_as_cause(read_source):
    with pytest.raises(ClapboardError, match="message 0 at") as raised:
        read_source(JOINT_STATE, [ARM_STATE | {"name": ["a", "a"]}])
    assert str(raised.value.__cause__).startswith("it lists the joint 'a' twice")


def test_values_spilled_to_disk_are_converted(read_source, monkeypatch):
    monkeypatch.setattr(spill_buffer, "MAX_MEMORY_BYTES", 1000)
    positions = np.arange(600.0).reshape(-1, 2)
    (stream,) = read_source(JOINT_STATE, [{"name": ["a", "b"], "position": row} for row in positions], scale=2).streams
    np.testing.assert_array_equal(stream.values, 2 * positions)
