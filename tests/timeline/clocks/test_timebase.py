"""The choice of the timeline's clock: steps of the recorder's clock, simulations and replays."""

from dataclasses import replace

import numpy as np
import pytest

from clapboard.errors import ClapboardError
from tests.support.bags import START_NS, BagBuilder, make_sample_times
from tests.support.clock_streams import SyntheticStream, compute_max_error, fit_synthetic_streams, to_timestamps_ns
from tests.support.timelines import load_timeline

# Each maps header time to the recorder's clock.
REPLAY_CLOCKS = {
    "half speed": lambda t: 2 * t,
    "three times": lambda t: 5000 + t / 3,
    "nearly real time": lambda t: 5000 + t * 1.02,
    "varying speed": lambda t: 5000 + 1.5 * t + np.sin(t / 3),
    "paused": lambda t: 5000 + t + 4 * (t > 11),
}


@pytest.mark.parametrize("step_s", [-40, -3, -0.1, 0.03, 0.5, 3600])
def test_wall_step_with_clock_pairs_is_undone(step_s):
    def read_wall_clock(t):
        return t + step_s * (t > 12.3456)

    pair_times_s = np.arange(31.0)
    result = fit_synthetic_streams(
        SyntheticStream(30, read_wall_clock, delay_s=0.12, wall=read_wall_clock),
        SyntheticStream(100, read_wall_clock, wall=read_wall_clock),
        SyntheticStream(50, lambda t: t + 9, wall=read_wall_clock),
        clock_pairs=np.c_[to_timestamps_ns(pair_times_s) - START_NS, to_timestamps_ns(read_wall_clock(pair_times_s))],
    )
    assert compute_max_error(*result.errors_ms[:2]) == 0
    assert compute_max_error(result.errors_ms[2]) < 1.5
    marks_s = np.array([2.0, 12.0, 13.0, 25.0])
    mapped_marks_ns = result.timebase.map_receive_times(to_timestamps_ns(read_wall_clock(marks_s)))
    assert np.array_equal(mapped_marks_ns, to_timestamps_ns(marks_s))
    assert "stepped" in result.timebase.warnings[0]


@pytest.mark.parametrize("step_s", [-0.15, -0.7, -3])
def test_backward_wall_step_in_external_bag_is_undone(tmp_path, step_s):
    bag = BagBuilder()
    for topic, rate_hz in (("/fast", 100), ("/slow", 30)):
        for time_s in make_sample_times(5, rate_hz):
            bag.add_joint_states(topic, [time_s + step_s * (time_s > 2.505)], ["time"], [[time_s]])
    path = bag.write_external_mcap(tmp_path / "a.mcap", sort_by_time=False)
    timeline = load_timeline(path, "features: {observation.state: {topic: /fast}, observation.slow: {topic: /slow}}")
    assert "stepped" in timeline.warnings[0]
    for series in timeline.tracks:
        assert compute_max_error(series.capture_ns - to_timestamps_ns(series.values[:, 0])) < 1e6


def build_shifted_stream(rate_hz, shift_s):
    """Return a stream whose stamps and arrivals are both `shift_s` later from 12 s on."""

    def shift_times(times_s):
        return times_s + shift_s * (times_s > 12)

    return SyntheticStream(rate_hz, shift_times, wall=shift_times)


def build_joint_stream(message_count):
    """Return a stream at 100 Hz that has `message_count` copies of its message at 12 s."""
    stream = SyntheticStream(100)
    counts = np.where(np.arange(len(stream.true_ns)) == 1200, message_count, 1)
    stamp_ns, arrival_ns, stream.true_ns = (
        times_ns.repeat(counts)
        for times_ns in (stream.timestamps.stamp_ns, stream.timestamps.arrival_ns, stream.true_ns)
    )
    stream.timestamps = replace(stream.timestamps, stamp_ns=stamp_ns, arrival_ns=arrival_ns)
    return stream


@pytest.mark.parametrize(
    "streams",
    [
        [build_shifted_stream(15, -0.05), build_joint_stream(2)],
        [build_shifted_stream(15, -0.05), build_shifted_stream(12, -0.05), build_joint_stream(0)],
        [build_shifted_stream(30, 0.045), build_shifted_stream(31, 0.045)],
    ],
    ids=["latency drop and repeated state", "latency drop of two cameras and lost state", "overrun of one loop"],
)
def test_phase_change_with_another_cause_is_not_a_wall_step(streams):
    assert not fit_synthetic_streams(*streams, clock_pairs=np.empty((0, 2), np.int64)).timebase.wall_steps


@pytest.mark.parametrize("replay", REPLAY_CLOCKS)
def test_replay_maps_streams_and_marks_to_header_time(replay):
    wall = REPLAY_CLOCKS[replay]
    result = fit_synthetic_streams(
        SyntheticStream(30, delay_s=0.05, wall=wall),
        SyntheticStream(100, wall=wall),
        SyntheticStream(50, None, wall=wall),
    )
    assert compute_max_error(*result.errors_ms[:2]) == 0
    assert np.percentile(np.abs(result.errors_ms[2]), 99) < 3
    marks_s = np.array([3.0, 20.0])
    mapped_marks_ns = result.timebase.map_receive_times(to_timestamps_ns(wall(marks_s)))
    assert compute_max_error(mapped_marks_ns - to_timestamps_ns(marks_s)) < 2e6


def test_clock_topic_maps_wall_stamped_stream_to_header_time():
    wall, ticks_s = lambda t: 5000 + 2 * t, np.arange(0, 30, 0.01)
    sim_clock = np.c_[to_timestamps_ns(wall(ticks_s)), to_timestamps_ns(ticks_s)]
    streams = SyntheticStream(30, wall=wall), SyntheticStream(100, wall, wall=wall)
    result = fit_synthetic_streams(*streams, sim_clock=sim_clock)
    assert [clock.kind for clock in result.clocks] == ["shared", "wall"]
    assert compute_max_error(*result.errors_ms) < 0.1


def test_simulation_reset_keeps_timeline_continuous():
    streams = [SyntheticStream(rate_hz, lambda t: t % 17, wall=lambda t: 5000 + 2 * t) for rate_hz in (30, 100)]
    assert compute_max_error(*fit_synthetic_streams(*streams).errors_ms) < 3


@pytest.mark.parametrize(
    ("camera_wall", "joints_wall"),
    [
        (np.zeros_like, np.zeros_like),
        (lambda t: t / 1e6, lambda t: t / 1e6),
        (lambda t: t / 40, lambda t: 1 + t / 900),
    ],
    ids=["constant", "written in a loop", "written topic by topic"],
)
def test_invalid_receive_times_leave_stamps_unchanged(camera_wall, joints_wall):
    camera = SyntheticStream(30, wall=lambda t: 9e6 + camera_wall(t))
    joints = SyntheticStream(100, wall=lambda t: 9e6 + joints_wall(t))
    assert compute_max_error(*fit_synthetic_streams(camera, joints).errors_ms) == 0


def test_stream_without_stamps_or_receive_times_raises():
    with pytest.raises(ClapboardError, match="nothing says when"):
        fit_synthetic_streams(SyntheticStream(30, wall=np.zeros_like), SyntheticStream(100, None, wall=np.zeros_like))


def test_sample_simulator_bag_is_aligned_on_header_time(samples):
    rig_text = "features: {observation.state: {topic: /joint_states}, observation.imu: {topic: /imu/data}}"
    timeline = load_timeline(samples / "bags/sim_time_mcap", rig_text)
    assert (timeline.start_ns, timeline.end_ns) == (101_550_000_000, 194_800_000_000)
    assert "header time" in timeline.warnings[0]
    assert abs(len(timeline.build_rows(timeline.start_ns, timeline.end_ns, 30)) - 93.25 * 30) <= 1
