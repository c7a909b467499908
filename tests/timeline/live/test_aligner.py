"""Live rows, from recorded messages that are replayed on a simulated clock."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clapboard.common.names import ACTION, STATE
from clapboard.errors import ClapboardError
from clapboard.rig.calibration import Latency
from clapboard.rig.loader import parse_rig
from clapboard.timeline.live import LiveAligner
from tests.support.bags import JOINT_NAMES, RIG_TEXT, BagBuilder, make_sample_times, to_timestamp_ns
from tests.support.clock_streams import to_timestamps_ns
from tests.support.live_rows import replay_bag
from tests.support.timelines import CAMERA, build_bag_timeline, compute_wave

POLL_HZ = 200


def build_bag(duration_s=3, camera_stamp_offset_s=0.0, state_end_s=None, command_end_s=None):
    """Return a 30 Hz camera that arrives 40 ms late, with a 100 Hz state and command."""
    frames_s = make_sample_times(duration_s, 30, 0.0031)
    bag = BagBuilder().add_images("/cam/compressed", frames_s, delay_s=0.04, stamp_offset_s=camera_stamp_offset_s)
    bag.add_joint_states("/joint_states", make_sample_times(state_end_s or duration_s, 100), JOINT_NAMES, compute_wave)
    commands_s = make_sample_times(command_end_s or duration_s, 100, 0.005)
    return bag.add_joint_states("/command", commands_s, JOINT_NAMES, compute_wave)


def create_aligner(rig_text=RIG_TEXT, **options):
    return LiveAligner(parse_rig(rig_text, "rig"), **options)


def collect_rows(bag, aligner, end_s=3.2):
    return [row for _, row in replay_bag(bag, aligner, make_sample_times(end_s, POLL_HZ))]


def assert_rows_equal_export(bag, live_rows, timeline, fps):
    exported = timeline.build_rows(to_timestamp_ns(0.1), to_timestamp_ns(2.9), fps)
    payloads = [payload for _, topic, payload in bag.messages if topic == "/cam/compressed"]
    rows_by_time = {row.time_ns: row for row in live_rows}
    for index, time_ns in enumerate(exported.time_ns.tolist()):
        row = rows_by_time[time_ns]
        assert not row.stale
        assert row.payloads[CAMERA] == payloads[exported.frames[CAMERA][index]]
        for feature, values in exported.values.items():
            assert np.array_equal(row.values[feature], values[index])


@pytest.mark.parametrize("fps", [30, 100, 24])
def test_live_rows_on_shared_clock_equal_exported_rows(tmp_path, fps):
    bag = build_bag()
    assert_rows_equal_export(bag, collect_rows(bag, create_aligner(fps=fps)), build_bag_timeline(bag, tmp_path), fps)


def test_live_rows_on_foreign_clock_equal_exported_rows(tmp_path):
    bag, latencies = build_bag(camera_stamp_offset_s=2.0), {CAMERA: Latency(latency_ms=40)}
    timeline = build_bag_timeline(bag, tmp_path).with_latencies(latencies)
    assert_rows_equal_export(bag, collect_rows(bag, create_aligner(latencies=latencies)), timeline, 30)


@pytest.mark.parametrize("stamp_offset_s", [0.03, -0.12, -0.9, 5.0, None])
def test_saved_latency_with_shifted_stamps_recovers_exposures(stamp_offset_s):
    aligner = create_aligner(latencies={CAMERA: Latency(latency_ms=30, exposure_to_arrival_ms=40)})
    rows = collect_rows(build_bag(camera_stamp_offset_s=stamp_offset_s), aligner)
    exposure_ns = to_timestamps_ns(make_sample_times(3, 30, 0.0031))
    assert len(rows) >= 88
    assert max(np.abs(exposure_ns - row.time_ns).min() for row in rows) < 1e6


def summarize_rows(rows):
    return [(row.time_ns, row.payloads, row.values[STATE].tolist()) for row in rows]


@pytest.fixture(scope="module")
def short_bag():
    return build_bag(1.5)


@pytest.fixture(scope="module")
def short_bag_rows(short_bag):
    return collect_rows(short_bag, create_aligner(), end_s=2)


@settings(max_examples=15)
@given(st.lists(st.floats(0.001, 0.4), min_size=1, max_size=8))
def test_live_rows_are_independent_of_poll_times(short_bag, short_bag_rows, intervals_s):
    polls_s = np.cumsum(np.resize(intervals_s, 2000))
    polled_rows = replay_bag(short_bag, create_aligner(), [*polls_s[polls_s < 1.6], 1.6])
    assert summarize_rows(row for _, row in polled_rows) == summarize_rows(short_bag_rows)


def test_live_row_without_action_is_ready_at_first_poll_after_frame():
    polled_rows = replay_bag(build_bag(command_end_s=1), create_aligner(), make_sample_times(3, POLL_HZ))
    later_rows = [(poll_ns, row) for poll_ns, row in polled_rows if row.time_ns > to_timestamp_ns(1.2)]
    assert len(later_rows) > 50
    for poll_ns, row in later_rows:
        assert poll_ns - row.time_ns <= 45.1e6
        assert not row.stale
        assert ACTION not in row.values


def test_live_rows_after_state_dropout_are_stale():
    rows = collect_rows(build_bag(state_end_s=1), create_aligner(), end_s=3)
    assert {tuple(row.stale) for row in rows if row.time_ns > to_timestamp_ns(1)} == {("/joint_states is silent",)}
    assert not any(row.stale for row in rows if row.time_ns < to_timestamp_ns(1))


def test_stream_health_after_state_dropout_reports_only_state():
    aligner = create_aligner()
    collect_rows(build_bag(state_end_s=1), aligner, end_s=3)
    health = {stream.topic: stream for stream in aligner.compute_stream_health(to_timestamp_ns(3))}
    assert [topic for topic, stream in health.items() if stream.is_timed_out] == ["/joint_states"]
    assert health["/cam/compressed"].rate_hz == pytest.approx(30, abs=0.5)


def test_live_rows_combine_two_publishers_with_initial_values():
    rig_text = RIG_TEXT.replace(
        "/command, joints: [a, b]", "/command, joints: [a, b], on_silence: hold, initial: [7, 8]"
    )
    bag = BagBuilder().add_images("/cam/compressed", make_sample_times(2, 30))
    bag.add_joint_states("/joint_states", [0], JOINT_NAMES, [[0, 0]])
    bag.add_joint_states("/joint_states", make_sample_times(2, 100, 0.01), ["b"], lambda t: [-t])
    bag.add_joint_states("/joint_states", make_sample_times(2, 50, 0.013), ["a"], lambda t: [t])
    bag.add_joint_states("/command", [1.01], ["b"], [[3]])
    rows = [row for row in collect_rows(bag, create_aligner(rig_text)) if row.time_ns < to_timestamp_ns(1.9)]
    times_s = np.array([(row.time_ns - to_timestamp_ns(0)) / 1e9 for row in rows])
    assert np.allclose([row.values[STATE] for row in rows], np.c_[times_s, -times_s], atol=1e-6)
    assert [row.values[ACTION].tolist() for row in rows] == [[7, 8 if time_s < 1.01 else 3] for time_s in times_s]


def test_aligner_after_backward_clock_step_restarts(short_bag, short_bag_rows):
    aligner = create_aligner()
    collect_rows(short_bag, aligner, end_s=2)
    assert aligner.poll_rows(to_timestamp_ns(0)) == []
    assert summarize_rows(collect_rows(short_bag, aligner, end_s=2)) == summarize_rows(short_bag_rows)


def test_aligner_with_numeric_topic_as_camera_raises(short_bag):
    with pytest.raises(ClapboardError, match="/joint_states is not an image topic"):
        collect_rows(short_bag, create_aligner(RIG_TEXT.replace("/cam/compressed", "/joint_states")))
