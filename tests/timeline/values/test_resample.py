"""The values of numeric sources between, before and after their messages."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clapboard.common.names import ACTION, STATE
from clapboard.rig.features import Source
from clapboard.timeline.clocks.model import ClockModel
from clapboard.timeline.tracks import Series
from clapboard.timeline.values.resample import resample_series
from tests.support.bags import BagBuilder, build_simple_bag, make_sample_times, to_timestamp_ns
from tests.support.clock_streams import to_timestamps_ns
from tests.support.timelines import build_bag_timeline


def sample_source(bag, directory, source_keys, times_s, feature=STATE):
    """Return the values at `times_s` of a `feature` that is read from `bag` with the rig keys `source_keys`."""
    timeline = build_bag_timeline(bag, directory, f"features:\n  {feature}: {{{source_keys}}}\n")
    return timeline.sample_feature(feature, to_timestamps_ns(times_s))


def test_resample_joints_from_two_publishers_in_rig_order(tmp_path):
    bag = BagBuilder().add_joint_states("/j", make_sample_times(1, 50), ["c", "a"], lambda t: [3 * t, t])
    bag.add_joint_states(
        "/j", make_sample_times(1, 100, 0.003), ["b"], lambda t: [2 * t], stamp_offset_s=5.0, delay_s=0
    )
    values = sample_source(bag, tmp_path, "topic: /j, joints: [a, b, c]", [0.511])
    assert values[0] == pytest.approx([0.511, 1.022, 1.533])


@pytest.mark.parametrize(
    ("angles", "expected"), [((170, -170), [175, -175]), ((350, 10), [355, 5]), ((10, 30), [15, 25])]
)
def test_resample_wrapped_angle_takes_shorter_arc(tmp_path, angles, expected):
    bag = BagBuilder().add_joint_states("/j", [0, 0.04], ["a"], [[angle] for angle in angles])
    assert sample_source(bag, tmp_path, "topic: /j, wrap: 360", [0.01, 0.03])[:, 0] == pytest.approx(expected)


def test_resample_quaternion_takes_shorter_arc(tmp_path):
    bag = BagBuilder()
    for time_s, z, w in ((0, 0, 1), (0.04, -np.sin(1), -np.cos(1))):
        fields = {"pose": {"orientation": {"z": z, "w": w}}}
        bag.add_stamped_message("/pose", "geometry_msgs/msg/PoseStamped", time_s, fields)
    values = sample_source(bag, tmp_path, "topic: /pose, fields: [pose.orientation]", [0.01])
    assert values[0] == pytest.approx([0, 0, np.sin(0.25), np.cos(0.25)])


@pytest.mark.parametrize(
    ("rig_keys", "expected"),
    [
        ("on_silence: hold, initial: 9", [9, 1, 1, 1, 2, 2]),
        ("on_silence: zero", [0, 1, 1, 0, 2, 0]),
        ("on_silence: zero, max_gap_s: 5", [0, 1, 1, 1, 2, 2]),
    ],
)
def test_resample_during_dropout_follows_on_silence(tmp_path, rig_keys, expected):
    bag = build_simple_bag(0.1).add_scalar("/grip", 1, 1.0).add_scalar("/grip", 9, 2.0)
    timeline = build_bag_timeline(bag, tmp_path, f"features:\n  action: {{topic: /grip, {rig_keys}}}")
    assert timeline.sample_feature(ACTION, to_timestamps_ns([0.5, 1, 1.05, 5, 9, 12]))[:, 0].tolist() == expected
    assert timeline.find_gaps(to_timestamp_ns(0), to_timestamp_ns(12)) == []


@pytest.mark.parametrize(
    ("feature", "rig_keys", "times_s", "expected"),
    [
        (STATE, "joints: [a]", [0.5, 1.5, 1.75, 3], [5, 100, 150, 200]),
        (ACTION, "", [0.5, 1.2, 1.75, 3], [5, 12, 150, 200]),
    ],
)
def test_resample_trajectory_is_preempted_by_next_one(tmp_path, feature, rig_keys, times_s, expected):
    bag = BagBuilder()
    for time_s, positions in ((0, {0: 0, 1: 10, 2: 20, 3: 30}), (1.4, {0.1: 100, 0.6: 200})):
        points = [{"positions": [value], "time_from_start": round(s * 1e9)} for s, value in positions.items()]
        fields = {"joint_names": ["a"], "points": points}
        bag.add_stamped_message("/t", "trajectory_msgs/msg/JointTrajectory", time_s, fields)
    values = sample_source(bag, tmp_path, f"topic: /t, on_silence: hold, {rig_keys}", times_s, feature)
    assert values[:, 0] == pytest.approx(expected)


def test_series_with_repeated_stamp_keeps_only_new_values(tmp_path):
    bag = BagBuilder().add_joint_states("/j", make_sample_times(0.1, 100), ["a"], lambda t: [0])
    for time_s in (0.11, 0.12, 0.13):
        bag.add_joint_states("/j", [time_s], ["a"], [[5]], stamp_offset_s=0.1 - time_s)
    (series,) = build_bag_timeline(bag, tmp_path, "features: {observation.state: {topic: /j}}").get_series(STATE)
    assert np.array_equal(series.capture_ns[-2:], to_timestamps_ns([0.1, 0.11]))
    assert series.values[-2:, 0].tolist() == [0, 5]


@st.composite
def generate_series(draw):
    capture_ns = np.cumsum(draw(st.lists(st.integers(1, 200), min_size=1, max_size=30)))
    values = np.array(draw(st.lists(st.integers(-99, 99), min_size=len(capture_ns), max_size=len(capture_ns))), float)
    source = Source(topic="/t", method=draw(st.sampled_from(["linear", "nearest", "previous"])))
    message_index = np.arange(len(values))
    return Series(STATE, source, ("a",), (0,), capture_ns, values[:, None], message_index, ClockModel("/t"), 100)


QUERY_TIMES_NS = st.lists(st.integers(-50, 3000), min_size=1, max_size=30).map(np.array)


@given(generate_series(), QUERY_TIMES_NS)
def test_resample_stays_between_adjacent_samples(series, times_ns):
    values, provenance = resample_series(series, times_ns)
    before, after = series.values[provenance.before_index], series.values[provenance.after_index]
    assert (np.minimum(before, after) <= values).all()
    assert (values <= np.maximum(before, after)).all()
    intervals_ns = series.capture_ns[provenance.after_index] - series.capture_ns[provenance.before_index]
    assert (intervals_ns <= series.dropout_timeout_ns).all()
    if series.method != "linear":
        assert np.array_equal(before, after)


@given(generate_series(), QUERY_TIMES_NS)
def test_resample_is_independent_of_other_query_times(series, times_ns):
    separate_values = [resample_series(series, times_ns[row : row + 1])[0] for row in range(len(times_ns))]
    assert np.array_equal(resample_series(series, times_ns)[0], np.concatenate(separate_values))


def test_flag_named_after_torque_is_not_averaged(build_timeline):
    bag = BagBuilder().add_scalar("/torque_enabled", 0, False).add_scalar("/torque_enabled", 0.01, True)
    timeline = build_timeline(bag, f"{STATE}: {{topic: /torque_enabled}}")
    assert timeline.get_series(STATE)[0].averaged_columns == ()
