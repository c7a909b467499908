"""The rows that a timeline builds from a recording."""

import numpy as np
import pytest

from clapboard.common.names import ACTION, STATE
from clapboard.errors import ClapboardError
from clapboard.rig.calibration import Latency
from clapboard.sim.scenario import Scenario, Timing
from clapboard.sim.synthesize import synthesize
from tests.support.bags import JOINT_NAMES, RIG_TEXT, BagBuilder, build_simple_bag, make_sample_times, to_timestamp_ns
from tests.support.clock_streams import to_timestamps_ns
from tests.support.timelines import CAMERA, build_bag_timeline, load_timeline


@pytest.fixture(scope="module")
def timeline(tmp_path_factory):
    """Two seconds of a 30 Hz camera, and of a 100 Hz state and action whose first joint equals the time."""
    return build_bag_timeline(build_simple_bag(2), tmp_path_factory.mktemp("timeline"))


def build_rows(timeline, start_s, end_s, fps=30):
    return timeline.build_rows(to_timestamp_ns(start_s), to_timestamp_ns(end_s), fps)


def build_timeline_with_rig_latency(directory, latency_ms):
    """Return a timeline whose camera has `latency_ms` in the rig, and a conflicting measured latency."""
    rig_text = RIG_TEXT.replace("compressed}", f"compressed, latency_ms: {latency_ms}}}")
    return build_bag_timeline(build_simple_bag(1), directory, rig_text).with_latencies({CAMERA: Latency(latency_ms=9)})


def test_rows_with_slow_delivery_pair_state_with_exposure(tmp_path):
    timing = Timing(delay_ms=150, jitter_ms=15)
    truth = synthesize(tmp_path / "sim", Scenario(takes=["success"], size=(64, 48), world=timing, state=timing))
    timeline = load_timeline(truth.directory, truth.rig_text)
    rows = timeline.build_rows(truth.takes[0].start_ns, truth.takes[0].end_ns, 30)
    assert np.array_equal(rows.time_ns, truth.exposure_ns[CAMERA][rows.frames[CAMERA]])
    assert np.abs(rows.values[STATE] - truth.state_at(rows.time_ns)).max() < 1e-3
    assert not rows.is_adjusted.any()
    assert timeline.warnings == ()


def test_rows_interpolate_state_and_hold_action(timeline):
    rows = build_rows(timeline, 0, 0.1)
    assert rows.frames[CAMERA].tolist() == [0, 1, 2, 3]
    assert rows.values[STATE][:, 0] == pytest.approx([0, 1 / 30, 2 / 30, 0.1])
    assert rows.values[ACTION][:, 0] == pytest.approx([0, 0.03, 0.06, 0.1])


def test_rows_provenance_names_interpolated_messages(timeline):
    (state,) = (provenance for provenance in build_rows(timeline, 0, 0.1).provenance if provenance.feature == STATE)
    assert state.before_index.tolist() == [0, 3, 6, 10]
    assert state.after_index.tolist() == [0, 4, 7, 10]
    assert state.capture_ns.tolist() == [to_timestamp_ns(time_s) for time_s in (0, 0.03, 0.07, 0.1)]


def test_rows_at_control_rate_use_state_samples_and_nearest_frames(tmp_path):
    bag = BagBuilder().add_images("/cam/compressed", make_sample_times(1, 30))
    for topic in ("/joint_states", "/command"):
        bag.add_joint_states(topic, make_sample_times(1, 100, 0.002), JOINT_NAMES, lambda t: [t, 0])
    rows = build_rows(build_bag_timeline(bag, tmp_path), 0, 0.1, fps=100)
    assert np.array_equal(rows.time_ns, to_timestamps_ns(make_sample_times(0.1, 100, 0.002)))
    assert rows.frames[CAMERA].tolist() == [0, 0, 1, 1, 1, 2, 2, 2, 2, 3]


def test_rows_with_lost_frame_repeat_neighbor_and_flag_row(timeline):
    timeline = timeline.exclude_frames({CAMERA: [20]})
    rows = timeline.build_rows(timeline.get_frame_time_ns(18), timeline.get_frame_time_ns(22), 30)
    assert rows.frames[CAMERA].tolist() in ([18, 19, 19, 21, 22], [18, 19, 21, 21, 22])
    assert rows.is_adjusted.tolist() == [False, False, True, False, False]


def test_frame_time_of_lost_frame_is_interpolated(timeline):
    assert abs(timeline.exclude_frames({CAMERA: [20]}).get_frame_time_ns(20) - to_timestamp_ns(20 / 30)) <= 1


def test_frame_time_out_of_range_raises(timeline):
    with pytest.raises(ClapboardError, match="frames 0 to 60"):
        timeline.exclude_frames({CAMERA: [20]}).get_frame_time_ns(61)


def test_latency_shifts_row_times_but_not_frames(timeline):
    original = build_rows(timeline, 0.51, 1.51)
    shifted = build_rows(timeline.with_latencies({CAMERA: Latency(latency_ms=2)}), 0.51, 1.51)
    assert np.array_equal(shifted.frames[CAMERA], original.frames[CAMERA])
    assert np.array_equal(shifted.time_ns, original.time_ns - 2_000_000)


def test_latency_in_rig_overrides_measured_latency(tmp_path):
    assert build_timeline_with_rig_latency(tmp_path, 50).get_frame_time_ns(15) == to_timestamp_ns(0.45)


def test_latency_in_rig_is_clamped_to_arrival_time(tmp_path):
    timeline = build_timeline_with_rig_latency(tmp_path, -900)
    assert timeline.get_frame_time_ns(15) == to_timestamp_ns(0.501)
    assert "after their arrival" in timeline.warnings[0]


def test_next_state_action_equals_state_of_following_row(tmp_path):
    rig_text = RIG_TEXT.replace("{topic: /command, joints: [a, b]}", "{from: next_state}")
    timeline = build_bag_timeline(build_simple_bag(1), tmp_path, rig_text)
    rows = build_rows(timeline, 0, 0.5)
    assert np.array_equal(rows.values[ACTION][:-1], rows.values[STATE][1:])
    assert rows.values[ACTION][-1, 0] == pytest.approx(0.5 + 1 / 30)
    assert timeline.get_column_names(ACTION) == ("a", "b")


def test_held_value_from_before_take_is_used(tmp_path):
    bag = build_simple_bag(2).add_scalar("/grip", -30, 1.0).add_scalar("/grip", 1.51, 0.0)
    timeline = build_bag_timeline(bag, tmp_path, RIG_TEXT + "  observation.grip: {topic: /grip, on_silence: hold}\n")
    assert build_rows(timeline, 1, 2).values["observation.grip"][:, 0].tolist() == [1] * 16 + [0] * 15
    assert (timeline.start_ns, timeline.end_ns) == (to_timestamp_ns(0), to_timestamp_ns(2))
    assert timeline.find_gaps(timeline.start_ns, timeline.end_ns) == []


def test_held_command_without_messages_uses_initial_value(tmp_path):
    bag = build_simple_bag(1)
    bag.types["/grip"] = "std_msgs/msg/Float64"
    rig_text = RIG_TEXT + "  action.grip: {topic: /grip, names: [grip], on_silence: hold, initial: 4}\n"
    timeline = build_bag_timeline(bag, tmp_path, rig_text)
    assert build_rows(timeline, 0, 1).values["action.grip"].tolist() == [[4]] * 31
    assert timeline.find_gaps(to_timestamp_ns(0), to_timestamp_ns(1)) == []
    assert "has no messages" in timeline.warnings[-1]
