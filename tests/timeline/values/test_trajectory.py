"""JointTrajectory actions follow the path that the controller commands."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.interpolate import BPoly

from clapboard.common.arrays import NS_PER_MS
from clapboard.common.names import ACTION, STATE
from clapboard.timeline.values.trajectory import compute_commanded_path
from tests.support.bags import BagBuilder, make_sample_times, to_timestamp_ns
from tests.support.clock_streams import to_timestamps_ns
from tests.support.live_rows import build_verified_rows, get_row_times_s


def build_bag(trajectories, duration_s=0.1, position=0.0):
    """Return a constant state, and `trajectories`: {start_s: {time_from_start_s: position}}."""
    bag = BagBuilder().add_joint_states("/j", make_sample_times(duration_s, 20), ["a"], lambda _: [position])
    for start_s, positions in trajectories.items():
        points = [{"positions": [value], "time_from_start": round(s * 1e9)} for s, value in positions.items()]
        fields = {"joint_names": ["a"], "points": points}
        bag.add_message("/t", "trajectory_msgs/msg/JointTrajectory", start_s, fields)
    return bag


@pytest.mark.parametrize(
    ("trajectories", "rig_keys", "expected"),
    [
        ({0: {2: 1.2}}, "", [0.2, 0.45, 0.7, 0.95, 1.2]),
        ({0: {2: 1}}, "initial: 0", [0, 0.25, 0.5, 0.75, 1]),
        ({0: {2: 1.2}}, "scale: 10", [2, 4.5, 7, 9.5, 12]),
        ({0: {0: 0, 1: 0.5, 2: 1}, 0.5: {1.5: 1}}, "", [0, 0.25, 0.5, 0.75, 1]),
        ({0: {0: 0, 1: 0.5, 2: 1}, 0.5: {1: -0.25}}, "", [0, 0.25, 0, -0.25, -0.25]),
        ({0: {0: 0, 2: 1}, 1.2: {0: 7}}, "", [0, 0.25, 0.5, 7, 7]),
        ({0: {0: 3, 0.5: 3.1}, 1: {1: -3}}, "wrap: 6.4", [3, 3.1, 3.1, -3.15, -3]),
        ({0: {0: 0, 1: 2.8, 2: -2.8}}, "", [0, 1.4, 2.8, 0, -2.8]),
        ({0: {0: -3.1}, 1: {1: 3.1}}, "", [-3.1, -3.1, -3.1, 0, 3.1]),
        ({0: {0: 3, 0.45: 3.1, 0.55: -3.12, 1: -3}}, "", [3, np.pi - 0.01, -3, -3, -3]),
        ({0: {0.1: 1}, 0.5: {2: 2}, 1: {0.5: 3}}, "method: previous", [1, 1, 1, 3, 3]),
    ],
)
def test_trajectory_action_ramps_from_setpoint_at_its_start(build_timeline, trajectories, rig_keys, expected):
    action = f"{ACTION}: {{topic: /t, on_silence: hold, {rig_keys}}}"
    timeline = build_timeline(build_bag(trajectories, position=0.2), action, f"{STATE}: {{topic: /j}}")
    values = timeline.sample_feature(ACTION, to_timestamps_ns([0, 0.5, 1, 1.5, 2]))[:, 0]
    assert values == pytest.approx(expected)


@pytest.mark.parametrize("first_stamp_ns", [0, to_timestamp_ns(0)])
def test_trajectory_stamped_in_future_replaces_previous_at_its_stamp(build_timeline, first_stamp_ns):
    bag = build_bag({}, duration_s=2)
    for receive_s, stamp_ns, position in ((0, first_stamp_ns, 2), (0.5, to_timestamp_ns(1), -1)):
        points = [{"positions": [position], "time_from_start": 2000 * NS_PER_MS}]
        fields = {"header": {"stamp": stamp_ns}, "joint_names": ["a"], "points": points}
        bag.add_message("/t", "trajectory_msgs/msg/JointTrajectory", receive_s, fields)
    timeline = build_timeline(bag, f"{STATE}: {{topic: /j}}", f"{ACTION}: {{topic: /t}}")
    rows = build_verified_rows(bag, timeline, 0.1, 1.9)
    assert rows.values[ACTION][:, 0] == pytest.approx(1 - np.abs(get_row_times_s(rows) - 1), abs=1e-6)
    assert timeline.warnings == ()


def test_live_trajectory_longer_than_buffer_equals_export(build_timeline):
    bag = build_bag({0.1: {2: 1, 8: 4}, 3: {4: 0}, 5.5: {1: 1}}, duration_s=7)
    timeline = build_timeline(bag, f"{STATE}: {{topic: /j}}", f"{ACTION}: {{topic: /t}}")
    rows = build_verified_rows(bag, timeline, 0.2, 6.4)
    expected = np.interp(get_row_times_s(rows), [0.1, 3, 5.5, 6.5], [0, 1.45, 1.45 * 1.5 / 4, 1])
    assert rows.values[ACTION][:, 0] == pytest.approx(expected, abs=1e-6)
    assert timeline.find_gaps(to_timestamp_ns(0.2), to_timestamp_ns(6.4)) == []


def test_live_streamed_points_equal_export(build_timeline):
    bag = build_bag({time_s: {0.8: np.sin(time_s)} for time_s in make_sample_times(4, 20)}, duration_s=4)
    build_verified_rows(bag, build_timeline(bag, f"{STATE}: {{topic: /j}}", f"{ACTION}: {{topic: /t}}"), 0.1, 3.8)


@pytest.mark.parametrize("order", [2, 3])
def test_trajectory_with_derivatives_follows_splines_in_export_and_live(build_timeline, order):
    # {start_s: {time_from_start_s: (position, velocity, acceleration)}}
    trajectories = {
        0.1: {0.5: (1, 2, -3), 2: (0, 0, 0)},
        1: {1: (-1, 1, 4)},
        1.4: {0.8: (2, 0, 1)},
        1.7: {0.4: (1, 1, 0), 0.9: (3,)},
        2.3: {0.5: (0, 0, 0)},
        3: {1: (1, 0, 0)},
        3.5: {3: (2, 0, 0)},
        6: {0.3: (0, 0, 0)},
    }
    bag, splines, state = build_bag({}, duration_s=6.6), {}, [0, 0, 0]
    for (start_s, states), end_s in zip(trajectories.items(), [*trajectories, 7][1:], strict=True):
        keys, points = ("positions", "velocities", "accelerations")[:order], []
        splines[start_s], origin_s = {}, 0
        for time_s, target in states.items():
            fields = {key: [9, value] for key, value in zip(keys, target, strict=False)}
            points.append(fields | {"time_from_start": round(time_s * 1e9)})
            size = min(order, len(state), len(target))
            spline = BPoly.from_derivatives([start_s + origin_s, start_s + time_s], [state[:size], target[:size]])
            splines[start_s][start_s + time_s], state, origin_s = spline, target, time_s
        running = [spline for time_s, spline in splines[start_s].items() if time_s > end_s]
        state = [float(running[0](end_s, k)) for k in range(3)] if running else [state[0], 0, 0]
        fields = {"joint_names": ["b", "a"], "points": points}
        bag.add_message("/t", "trajectory_msgs/msg/JointTrajectory", start_s, fields)
    # The controller rejects this.
    bag.add_message("/t", "trajectory_msgs/msg/JointTrajectory", 4, {"joint_names": ["b", "a"], "points": []})

    def compute_expected(time_s):
        segments = splines[max(start_s for start_s in splines if start_s <= time_s)]
        end_s = min((end_s for end_s in segments if end_s > time_s), default=max(segments))
        return 2 * float(segments[end_s](min(time_s, end_s))) + 1

    action = f"{ACTION}: {{topic: /t, joints: [a], scale: 2, offset: 1, on_silence: hold}}"
    rows = build_verified_rows(bag, build_timeline(bag, f"{STATE}: {{topic: /j}}", action), 0.15, 6.4)
    assert rows.values[ACTION][:, 0] == pytest.approx(list(map(compute_expected, get_row_times_s(rows))), abs=1e-5)


POINTS = st.dictionaries(st.integers(0, 30), st.integers(-9, 9), min_size=1, max_size=4)


@given(st.lists(st.tuples(st.integers(0, 60), POINTS), min_size=1, max_size=8))
def test_commanded_path_equals_stepwise_controller(trajectories):
    rows = [
        (start * NS_PER_MS, offset * NS_PER_MS, value, index)
        for index, (start, points) in enumerate(trajectories)
        for offset, value in sorted(points.items())
    ]
    start_ns, offset_ns, values, indexes = np.array(rows).T
    path = compute_commanded_path(start_ns, offset_ns, values[:, None] * 1.0, indexes, None, lambda *_: np.array([5.0]))

    times, setpoints = [0], [5.0]
    starts = [start for start, _ in trajectories]
    for index, (start, (_, points)) in enumerate(zip(starts, trajectories, strict=True)):
        end = min([*starts[index + 1 :], 200])
        if start >= end:
            continue
        vertices = {start: np.interp(start, times, setpoints)} | {start + t: v for t, v in points.items()}
        times, setpoints = zip(*sorted(vertices.items()), strict=True)
        for time in range(start, end):
            vertex = np.searchsorted(path.time_ns, time * NS_PER_MS, side="right") - 1
            ramp = slice(vertex, vertex + 1 + path.is_ramp[vertex])
            actual = np.interp(time * NS_PER_MS, path.time_ns[ramp], path.values[ramp, 0])
            assert actual == pytest.approx(np.interp(time, times, setpoints), abs=1e-4)
