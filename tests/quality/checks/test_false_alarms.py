"""Kinds of valid data that resemble defects. Each has no finding, and a real defect in it is still found."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from clapboard.common.names import ACTION, STATE
from clapboard.dataset.lerobot import layout
from clapboard.quality.checks.episode import check_episode, estimate_motion_baseline
from clapboard.quality.checks.runner import check_dataset
from clapboard.rig.poses import POSITION_NAMES, ROTATION_NAMES
from tests.support.datasets import edit_json, make_episodes, write_dataset

FPS = 30
TIMES_S = np.arange(6 * FPS) / FPS
ROWS = np.arange(len(TIMES_S))


def build_motion(frequencies):
    """Return one sine wave of amplitude 1 per column, with `frequencies` in rad/s."""
    return np.sin(TIMES_S[:, None] * frequencies)


def delay_rows(values, row_count):
    return values[np.maximum(ROWS - row_count, 0)]


def list_warnings(state, action=None, state_names=None, action_names=None, clean_state=None):
    """Return the checks that warn about one episode, against a baseline from it or from `clean_state`."""
    values = {STATE: state} if action is None else {STATE: state, ACTION: action}
    names = {key: [f"joint_{index}" for index in range(array.shape[1])] for key, array in values.items()}
    names = {key: {STATE: state_names, ACTION: action_names}[key] or names[key] for key in names}
    baseline = estimate_motion_baseline([values if clean_state is None else values | {STATE: clean_state}], names, FPS)
    findings = baseline.findings + check_episode(values, baseline, FPS)
    return sorted({finding.check for finding in findings if finding.severity != "info"})


@pytest.mark.parametrize("interval_rows", [2, 3.7, 6, 10])
def test_check_slow_feedback_reports_only_a_real_jump(interval_rows):
    action = build_motion([1, 3])
    state = delay_rows(action, 2)
    state[:, 1] = state[(ROWS // interval_rows * interval_rows).astype(int), 1]
    assert list_warnings(state, action) == []
    faulty_state = state + np.outer(ROWS > 80, [0, 4])
    assert "jump" in list_warnings(faulty_state, action, clean_state=state)


def test_check_joint_with_its_own_lag_reports_only_a_stall():
    action = build_motion([1, 1.3, 0.7, 1.7, 0])
    action[:, 4] = np.tanh(6 * np.sin(TIMES_S)) + 0.5 * np.sin(TIMES_S / 2)
    state = np.c_[delay_rows(action[:, :4], 1), delay_rows(action[:, 4], 15)]
    assert list_warnings(state, action) == []
    stalled_state = np.c_[state[:, :4], state[np.minimum(ROWS, 60), 4]]
    assert "not_following" in list_warnings(stalled_state, action, clean_state=state)


@pytest.mark.parametrize("rest_position", [0, -2, 90])
@pytest.mark.parametrize("is_interpolated", [False, True])
def test_check_single_encoder_counts_report_only_a_real_spike(rest_position, is_interpolated):
    counts = np.repeat([0, 1, 0, 1, 2, 1, 0, -1, 0], 20).astype(float)
    if is_interpolated:
        counts = 0.7 * counts + 0.3 * delay_rows(counts, 1)
    state = np.c_[60 * build_motion([1, 2]), rest_position + counts * 360 / 4096]
    assert list_warnings(state) == []
    assert list_warnings(state + np.outer(ROWS == 50, [0, 0, 30]), clean_state=state) == ["spike"]


@pytest.mark.parametrize(("period", "start"), [(2 * np.pi, -np.pi), (2 * np.pi, 0), (360, 0), (360, -180)])
def test_check_wrapped_angle_reports_only_a_real_jump(period, start):
    def wrap_angles(angles):
        return (angles - start) % period + start

    angles = start + period / 10 * build_motion([1, 2])
    action, state = wrap_angles(angles), wrap_angles(delay_rows(angles, 3))
    assert list_warnings(state, action) == []
    faulty_state = wrap_angles(delay_rows(angles, 3) + np.outer(ROWS > 80, [0, period / 8]))
    assert "jump" in list_warnings(faulty_state, action, clean_state=state)


@pytest.mark.parametrize("form", ROTATION_NAMES)
@pytest.mark.parametrize("position_scale", [1, 1000])
def test_check_downward_tool_pose_has_no_warnings(form, position_scale):
    rotations = Rotation.from_euler("xyz", [np.pi, 0, 0] + [0.05, 0.05, 0.8] * build_motion([2, 3, 1]))
    quaternions = rotations.as_quat()
    vectors = rotations.as_rotvec()
    vectors *= np.where(vectors[:, :1] < 0, 1 - 2 * np.pi / rotations.magnitude()[:, None], 1)
    columns = {
        "quaternion": quaternions * np.sign(quaternions[:, :1]),
        "rotation_vector": vectors,
        "rpy": rotations.as_euler("xyz"),
        "rot6d_rows": rotations.as_matrix()[:, :2].reshape(-1, 6),
        "rot6d_columns": rotations.inv().as_matrix()[:, :2].reshape(-1, 6),
    }
    action = np.c_[position_scale * (0.4 + 0.1 * build_motion([1, 1.5, 2])), columns[form]]
    names = [f"ee.{name}" for name in POSITION_NAMES + ROTATION_NAMES[form]]
    assert list_warnings(delay_rows(action, 2), action, names, names) == []


def test_check_quaternion_sign_flip_advises_rotation_key():
    quaternions = Rotation.from_euler("z", 0.2 * build_motion([1])).as_quat() * np.where(ROWS > 90, -1, 1)[:, None]
    values = {STATE: np.c_[0.1 * build_motion([1, 2, 3]), quaternions]}
    baseline = estimate_motion_baseline([values], {STATE: POSITION_NAMES + ROTATION_NAMES["quaternion"]}, FPS)
    (finding,) = check_episode(values, baseline, FPS)
    assert finding.check == "jump"
    assert "`rotation`" in finding.advice


@pytest.mark.parametrize("action_names", [["x", "y", "z"], ["dx", "dy", "dz"], ["a", "b", "c"]])
def test_check_joystick_deltas_have_no_warnings(action_names):
    levels = np.random.default_rng(0).choice([-1, -0.4, 0, 0.5, 1], (9, 3))
    action = np.repeat(levels, 20, axis=0)
    state = 0.4 + 0.002 * delay_rows(np.cumsum(action, axis=0), 1)
    assert list_warnings(state, action, ["x", "y", "z"], action_names) == []


def test_check_deltas_on_a_circle_have_no_warnings():
    state = 0.1 * np.c_[np.cos(2 * TIMES_S), np.sin(2 * TIMES_S)]
    assert list_warnings(state, np.gradient(state, axis=0), ["x", "y"], ["x", "y"]) == []


@pytest.mark.parametrize("force_names", [["force.x", "force.z"], ["fx", "fz"], ["force.z[-1]", "force.z[0]"]])
def test_check_contact_forces_report_only_a_joint_spike(force_names):
    forces = np.outer(np.select([ROWS < 40, ROWS < 90, ROWS == 120, ROWS > 150], [0, 20, 60, 10], 0), [1, 2])
    state, names = np.c_[build_motion([1, 2]), forces], ["shoulder", "elbow", *force_names]
    assert list_warnings(state, state_names=names) == []
    faulty_state = state + np.outer(ROWS == 50, [0, 2, 0, 0])
    assert list_warnings(faulty_state, state_names=names, clean_state=state) == ["spike"]


def test_check_rarely_used_switch_has_no_findings():
    episodes = [{ACTION: np.c_[build_motion([1, 2]), (ROWS > 90) & is_used]} for is_used in (True, False, False)]
    baseline = estimate_motion_baseline(episodes, {ACTION: ["shoulder", "elbow", "vacuum"]}, FPS)
    assert check_episode(episodes[0], baseline, FPS) == []


def test_check_groot_statistics_file_has_no_findings(tmp_path):
    def rewrite_as_groot(stats):
        for key in [key for key in stats if "images" in key]:
            del stats[key]
        stats["__fingerprints__"] = {ACTION: "sha256:00"}

    write_dataset(tmp_path / "dataset", version="v2.1")
    edit_json(tmp_path / "dataset" / layout.STATS_FILE, rewrite_as_groot)
    checks = {finding.check for finding in check_dataset(tmp_path / "dataset", "none").findings}
    assert checks.isdisjoint({"unreadable_metadata", "statistics", "untrainable"})


def test_check_statistics_of_larger_dataset_is_warning_with_foreign_advice(tmp_path):
    episodes = make_episodes((40, 40, 40))
    write_dataset(tmp_path / "whole", episodes)
    write_dataset(tmp_path / "part", episodes[:1])
    (tmp_path / "whole" / layout.STATS_FILE).replace(tmp_path / "part" / layout.STATS_FILE)
    findings = [entry for entry in check_dataset(tmp_path / "part", "none").findings if entry.check == "statistics"]
    assert {finding.severity for finding in findings} == {"warning"}
    assert "Export" not in findings[0].advice


@pytest.mark.parametrize(
    ("name", "expected_warnings"),
    [
        ("kinova_drawer", {"action_timing", "statistics"}),
        ("so101_cube_to_bowl", {"idle", "saturation", "statistics"}),
        ("unitree_g1", set()),
    ],
)
def test_check_real_dataset_reports_only_its_true_defects(name, expected_warnings, samples):
    result = check_dataset(samples / "real" / name, "none", workers=1)
    assert result.count_findings("error") == 0
    assert {finding.check for finding in result.findings if finding.severity == "warning"} == expected_warnings
