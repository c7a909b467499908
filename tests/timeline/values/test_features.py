"""The columns of a row: averages, peaks, several samples per row, thresholds and gripper actions."""

import numpy as np
import pytest

from clapboard.common.names import ACTION, STATE
from clapboard.errors import ClapboardError
from tests.support.bags import BagBuilder, make_sample_times
from tests.support.live_rows import build_verified_rows, get_row_times_s

FORCE = "observation.force"
GOAL_TYPE = "control_msgs/msg/GripperCommandActionGoal"
GOAL_DEFINITIONS = {
    GOAL_TYPE: "std_msgs/Header header\ncontrol_msgs/GripperCommandGoal goal",
    "control_msgs/msg/GripperCommandGoal": "control_msgs/GripperCommand command",
    "control_msgs/msg/GripperCommand": "float64 position\nfloat64 max_effort",
}


def compute_vibration(time_s):
    return 5 + np.sin(2 * np.pi * 61 * time_s)


def build_wrench_bag(compute_force, times_s):
    bag = BagBuilder()
    for time_s in times_s:
        fields = {"wrench": {"force": {"z": compute_force(time_s)}}}
        bag.add_stamped_message("/w", "geometry_msgs/msg/WrenchStamped", time_s, fields)
    return bag


@pytest.mark.parametrize(
    ("type_name", "make_fields", "rig_keys", "column"),
    [
        ("geometry_msgs/msg/WrenchStamped", lambda z: {"wrench": {"force": {"z": z}}}, "names: [a, b, c, d, e, f]", 2),
        ("sensor_msgs/msg/Imu", lambda z: {"orientation": {"w": 1}, "linear_acceleration": {"z": z}}, "", -1),
        ("sensor_msgs/msg/JointState", lambda z: {"name": ["a"], "effort": [z]}, "field: effort", 0),
        ("geometry_msgs/msg/Vector3Stamped", lambda z: {"vector": {"z": z}}, "", 2),
        ("sensor_msgs/msg/JointState", lambda z: {"name": ["a"], "position": [z]}, "method: mean", 0),
    ],
)
def test_vibration_faster_than_rows_is_not_aliased(build_timeline, type_name, make_fields, rig_keys, column):
    bag = BagBuilder()
    for time_s in make_sample_times(1, 500):
        bag.add_stamped_message("/w", type_name, time_s, make_fields(compute_vibration(time_s)))
    rows = build_verified_rows(bag, build_timeline(bag, f"{FORCE}: {{topic: /w, {rig_keys}}}"), 0.1, 0.9)
    assert np.abs(rows.values[FORCE][:, column] - 5).max() < 0.02


@pytest.mark.parametrize(("rate_hz", "rig_keys"), [(20, ""), (30, ""), (200, "method: linear")])
def test_force_that_is_slow_or_linear_is_interpolated_at_row_time(build_timeline, rate_hz, rig_keys):
    bag = build_wrench_bag(lambda time_s: time_s, make_sample_times(1, rate_hz))
    rows = build_verified_rows(bag, build_timeline(bag, f"{FORCE}: {{topic: /w, {rig_keys}}}"), 0.1, 0.9)
    assert rows.values[FORCE][:, 2] == pytest.approx(get_row_times_s(rows), abs=1e-6)


def test_mean_with_uneven_samples_weights_by_time(build_timeline):
    bag = build_wrench_bag(lambda time_s: time_s, np.sort(np.random.default_rng(0).uniform(0, 1, 300)))
    rows = build_verified_rows(bag, build_timeline(bag, f"{FORCE}: {{topic: /w, method: mean}}"), 0.1, 0.9)
    assert rows.values[FORCE][:, 2] == pytest.approx(get_row_times_s(rows) - 1 / 60, abs=1e-6)
    (provenance,) = rows.provenance
    assert (provenance.before_index[1:] <= provenance.after_index[:-1]).all()


@pytest.mark.parametrize("impact_s", [0.5, 0.535])
def test_peak_with_one_sample_impact_keeps_its_sign_in_one_row(build_timeline, impact_s):
    bag = build_wrench_bag(lambda time_s: -40 if abs(time_s - impact_s) < 1e-6 else 1, make_sample_times(1, 200))
    rows = build_verified_rows(bag, build_timeline(bag, f"{FORCE}: {{topic: /w, method: peak}}"), 0.1, 0.9)
    is_impact = np.arange(len(rows)) == np.searchsorted(get_row_times_s(rows), impact_s - 1e-6)
    assert rows.values[FORCE][:, 2].tolist() == np.where(is_impact, -40, 1).tolist()


def test_samples_per_row_gives_even_samples_up_to_row_time(build_timeline):
    bag = build_wrench_bag(lambda time_s: time_s, make_sample_times(1, 90))
    source = "{topic: /w, fields: [wrench.force.y, wrench.force.z], names: [y, z], samples_per_row: 3}"
    timeline = build_timeline(bag, f"{FORCE}: {source}")
    rows = build_verified_rows(bag, timeline, 0.1, 0.9)
    assert timeline.get_column_names(FORCE) == ("y[0]", "z[0]", "y[1]", "z[1]", "y[2]", "z[2]")
    expected = get_row_times_s(rows)[:, None] - np.array([2, 1, 0]) / 90
    assert rows.values[FORCE][:, 1::2] == pytest.approx(expected, abs=1e-6)


def build_gripper_bag(goals):
    """Return an arm with a command, a finger that closes at 0.01 per second from 0.04, and `goals` by time."""
    times_s, bag = make_sample_times(2, 50), BagBuilder(GOAL_DEFINITIONS)
    bag.add_joint_states("/j", times_s, ["arm", "finger"], lambda time_s: [time_s, 0.04 - 0.01 * time_s])
    bag.add_joint_states("/c", times_s, ["arm"], lambda _: [7])
    bag.types["/goal"] = GOAL_TYPE
    for time_s, position in goals.items():
        bag.add_stamped_message("/goal", GOAL_TYPE, time_s, {"goal": {"command": {"position": position}}})
    return bag


@pytest.mark.parametrize(
    ("rig_keys", "expected"),
    [
        ("", (0.04, 0.008, 0.03)),
        ("initial: state, convert: m_to_mm", (40, 8, 30)),
        ("initial: 0.5", (0.5, 0.008, 0.03)),
        ("threshold: 0.02, scale: -2, offset: 1", (-1, 1, -1)),
    ],
)
def test_gripper_goals_are_held_and_start_from_state(build_timeline, rig_keys, expected):
    bag = build_gripper_bag({0.51: 0.008, 1.51: 0.03})
    goals = f"{{topic: /goal, fields: [goal.command.position], names: [finger], on_silence: hold, {rig_keys}}}"
    timeline = build_timeline(bag, f"{ACTION}: [{{topic: /c}}, {goals}]", f"{STATE}: {{topic: /j, scale: 3}}")
    rows = build_verified_rows(bag, timeline, 0.1, 1.9)
    expected_values = np.take(expected, np.searchsorted([0.51, 1.51], get_row_times_s(rows)))
    assert rows.values[ACTION][:, 1] == pytest.approx(expected_values)
    assert timeline.find_gaps(timeline.start_ns, timeline.end_ns) == []


def test_gripper_without_any_goal_keeps_first_measured_position(build_timeline):
    goals = "{topic: /goal, fields: [goal.command.position], names: [finger], on_silence: hold}"
    timeline = build_timeline(build_gripper_bag({}), f"{ACTION}: {goals}", f"{STATE}: {{topic: /j}}")
    assert timeline.sample_feature(ACTION, [timeline.end_ns]).item() == pytest.approx(0.04)


def test_next_state_beside_command_fills_only_its_columns(build_timeline):
    bag = build_gripper_bag({})
    parts = "{from: next_state, joints: [finger]}, {topic: /c}, "
    parts += "{from: next_state, joints: [finger], names: [is_closed], threshold: 0.03, scale: -1, offset: 1}"
    state = f"{STATE}: {{topic: /j, joints: [arm, finger], names: [arm, gripper]}}"
    timeline = build_timeline(bag, state, f"{ACTION}: [{parts}]")
    rows = build_verified_rows(bag, timeline, 0.1, 1.9)
    next_finger = rows.values[STATE][1:, 1]
    assert timeline.get_column_names(ACTION) == ("gripper", "arm", "is_closed")
    assert np.array_equal(rows.values[ACTION][:-1].T, [next_finger, 0 * next_finger + 7, next_finger <= 0.03])


def test_next_state_with_unknown_joint_lists_state_columns(build_timeline):
    features = f"{STATE}: {{topic: /j}}", f"{ACTION}: [{{topic: /c}}, {{from: next_state, joints: [fingers]}}]"
    with pytest.raises(ClapboardError, match=r"no column 'fingers'.*arm, finger"):
        build_timeline(build_gripper_bag({}), *features).get_column_names(ACTION)


def test_initial_state_with_unknown_joint_lists_state_columns(build_timeline):
    goals = "{topic: /goal, fields: [goal.command.position], names: [grip], on_silence: hold, initial: state}"
    with pytest.raises(ClapboardError, match=r"no position for each of grip.*arm, finger"):
        build_timeline(build_gripper_bag({1: 0.01}), f"{STATE}: {{topic: /j}}", f"{ACTION}: {goals}")
