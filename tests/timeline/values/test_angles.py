"""Angles that wrap are recognized from the data, and other signals are not."""

import numpy as np
import pyarrow.parquet as pq
import pytest

from clapboard.common.names import STATE
from clapboard.timeline.values.angles import detect_wrap_periods
from tests.support.bags import BagBuilder, make_sample_times
from tests.support.live_rows import build_verified_rows, get_row_times_s

TAU = 2 * np.pi
RNG = np.random.default_rng(0)
RAMP = np.linspace(0, 1, 200)


def detect_period(values):
    values = np.asarray(values, float)[:, None]
    periods = detect_wrap_periods(values, np.ptp(values, axis=0), np.ones(1))
    return 0 if periods is None else periods[0]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ((20 * RAMP + np.pi) % TAU - np.pi, TAU),
        ((200 * RAMP) % TAU, TAU),
        (np.fmod(15 * RAMP, TAU), TAU),
        (np.fmod(20 * RAMP - 10, TAU), TAU),
        ((20 * RAMP + TAU) % (2 * TAU) - TAU, 2 * TAU),
        ((RNG.normal(0, 1e-4, 100) + TAU) % TAU - np.pi, TAU),
        ([359.5, 359.8, 0.57, 0.9], 360),
        ([179.9, -179.9], 360),
        (np.rint(4000 + 300 * RAMP) % 4096, 4096),
        (np.arange(-9, 10, 6.0), 0),
        ([0, 0, 6, 6, 0], 0),
        ([0, 0, 255, 255], 0),
        (3.1 * np.sin(30 * RAMP), 0),
        (RNG.uniform(-np.pi, np.pi, 5000) * RNG.uniform(0.5, 1, 5000), 0),
        (RNG.normal(0, 1.5, 5000), 0),
    ],
)
def test_detect_wrap_periods_by_signal_gives_period(values, expected):
    assert detect_period(values) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("range_start", "rig_keys", "factor", "offset"),
    [
        (-np.pi, "", 1, 0),
        (0, "convert: rad_to_deg", 180 / np.pi, 0),
        (-1, "scale: -2, offset: 5", -2, 5),
        (-np.pi, "method: mean", 1, 0),
    ],
)
def test_rows_at_seam_without_wrap_key_stay_on_visited_angles(build_timeline, range_start, rig_keys, factor, offset):
    def compute_angle(time_s):
        return range_start + 0.02 * np.sin(9 * time_s) % TAU

    bag = BagBuilder().add_joint_states("/j", make_sample_times(1.5, 40), ["a", "b"], lambda t: [compute_angle(t), t])
    timeline = build_timeline(bag, f"{STATE}: {{topic: /j, {rig_keys}}}")
    rows = build_verified_rows(bag, timeline, 0.1, 1.4)
    angles = (rows.values[STATE][:, 0] - offset) / factor
    errors = (angles - compute_angle(get_row_times_s(rows)) + np.pi) % TAU - np.pi
    assert np.abs(errors).max() < (0.004 if "mean" in rig_keys else 0.0003)
    assert any(warning.startswith("'a' of /j wraps") for warning in timeline.warnings)


def test_euler_angles_in_array_are_not_interpolated_across_seam(build_timeline):
    bag = BagBuilder()
    for time_s in make_sample_times(1, 50):
        roll = (360 + 3 * np.sin(20 * time_s)) % 360 - 180
        bag.add_stamped_message("/rpy", "geometry_msgs/msg/Vector3Stamped", time_s, {"vector": {"x": roll}})
    rows = build_verified_rows(bag, build_timeline(bag, f"{STATE}: {{topic: /rpy}}"), 0.1, 0.9)
    assert (np.abs(rows.values[STATE][:, 0]) >= 177).all()


def test_wrap_zero_in_rig_disables_detection(build_timeline):
    bag = BagBuilder().add_joint_states("/j", [0, 0.04], ["a"], [[359], [1]])
    timeline = build_timeline(bag, f"{STATE}: {{topic: /j, wrap: 0}}")
    assert timeline.sample_feature(STATE, [timeline.start_ns + 20_000_000]).item() == 180


def test_real_kinova_joints_are_interpolated_between_their_samples(build_timeline, samples):
    table = pq.read_table(samples / "real/kinova_drawer/data/chunk-000/episode_000000.parquet")
    joints = np.array(table[STATE].to_pylist())
    bag = BagBuilder().add_joint_states("/j", np.arange(len(joints)) / 15, list("abcdefgh"), joints)
    timeline = build_timeline(bag, f"{STATE}: {{topic: /j}}")
    rows = timeline.build_rows(timeline.start_ns, timeline.end_ns, 40)
    assert np.abs((np.diff(rows.values[STATE], axis=0) + 180) % 360 - 180).max() < 1
    assert timeline.get_series(STATE)[0].wrap.tolist() == [360, 360, 0, 0, 0, 0, 0, 0]


def test_angle_resting_on_seam_with_wrap_zero_is_not_publisher_conflict(build_timeline):
    bag = BagBuilder().add_joint_states("/j", np.arange(100) / 100, ["a"], RNG.normal(0, 0.001, (100, 1)) % TAU)
    assert build_timeline(bag, f"{STATE}: {{topic: /j, wrap: 0}}").get_series(STATE)[0].conflicts == ()


@pytest.mark.parametrize("names", ["qx, qy, qz, qw", "ee.qw.pos, ee.qz.pos, ee.qy.pos, ee.qx.pos"])
def test_named_quaternion_in_array_is_not_interpolated_across_sign_change(build_timeline, names):
    bag, quaternion = BagBuilder(), np.array([0.8, 0.6, 0, 0])
    for index, time_s in enumerate(make_sample_times(1, 50)):
        bag.add_message("/q", "std_msgs/msg/Float64MultiArray", time_s, {"data": quaternion * (-1) ** index})
    timeline = build_timeline(bag, f"{STATE}: {{topic: /q, names: [{names}]}}")
    rows = timeline.build_rows(timeline.start_ns, timeline.end_ns, 30)
    assert np.abs(rows.values[STATE] - quaternion).max() < 1e-6


def test_detect_wrap_periods_of_cyclic_counter_gives_none():
    assert detect_period(np.arange(100) % 7) == 0
