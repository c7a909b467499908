"""The console and export agree on takes with a follower gap, or with a dropout of a depth camera."""

import json

import numpy as np
import pytest

from clapboard.episodes.settings import AcceptanceRules
from clapboard.export.pipeline import export_dataset
from clapboard.export.settings import ExportSettings
from clapboard.quality.inspection.summary import inspect_recording
from tests.support.bags import RIG_TEXT, make_sample_times, to_timestamp_ns
from tests.support.station.live_recording import (
    add_take,
    build_session,
    compute_export_reasons,
    get_final_reasons,
    monitor_recording,
)

DURATION_S = 8
ACTION_SOURCE = "{topic: /command, joints: [a, b]}"


def add_follower_statuses(bag, mode, start_s, end_s, arm_name="arm", command_topic="/command"):
    """Add the statuses of a follower that is in `mode` from `start_s` to `end_s`, and follows otherwise."""
    for time_s in make_sample_times(DURATION_S, 10):
        current_mode = mode if start_s <= time_s < end_s else "following"
        status = {"arm": arm_name, "commands": command_topic, "mode": current_mode}
        bag.add_scalar("/clapboard/followers", time_s, json.dumps(status))
    return bag


def build_follower_session(mode, start_s, end_s, **options):
    return add_follower_statuses(build_session(DURATION_S), mode, start_s, end_s, **options)


def validate_take(bag, directory, rig_text=RIG_TEXT):
    """Add a take from 2 s to 4 s, and return the console's exclusion reason after asserting that export's is equal."""
    [reason] = get_final_reasons(monitor_recording(add_take(bag, 2, 4), directory, rig_text, flush_period_s=1))
    assert [reason] == compute_export_reasons(directory, rig_text)
    return reason


def export_sidecar(recording_directory, output_directory, **options):
    settings = ExportSettings(output_directory, format="npz", worker_count=1, **options)
    return export_dataset([recording_directory], settings).sidecar


@pytest.mark.parametrize(
    ("mode", "start_s", "end_s", "expected_reason"),
    [
        ("disarmed", 0, 9, "arm was disarmed for 2.0 s"),
        ("holding", 3.45, 9, "arm was holding still for 0.6 s"),
        ("ramping", 1, 2.95, "arm was catching up for 1.0 s"),
        ("disarmed", 0, 2.05, None),
        ("disarmed", 4.05, 9, None),
    ],
)
def test_follower_gap_inside_take_excludes_it(tmp_path, mode, start_s, end_s, expected_reason):
    bag = add_follower_statuses(build_follower_session(mode, start_s, end_s), "following", 0, 9, arm_name="other")
    reason = validate_take(bag.add_scalar("/clapboard/followers", 3, "not a status"), tmp_path)
    assert expected_reason in reason if expected_reason else reason is None


def test_follower_of_another_command_topic_is_ignored(tmp_path):
    assert validate_take(build_follower_session("disarmed", 0, 9, command_topic="/other"), tmp_path) is None


def test_follower_is_ignored_if_action_is_next_state(tmp_path):
    rig_text = RIG_TEXT.replace(ACTION_SOURCE, "{from: next_state}")
    assert validate_take(build_follower_session("disarmed", 0, 9), tmp_path, rig_text) is None


@pytest.mark.parametrize(("pause_end_s", "is_accepted"), [(3.05, True), (1, False)])
def test_follower_gap_is_ignored_while_rollout_is_paused(tmp_path, pause_end_s, is_accepted):
    bag = build_follower_session("disarmed", 0, 2.95)
    paused = {"driver": "nobody", "turn": 0, "since_ns": to_timestamp_ns(0)}
    running = {"driver": "policy", "turn": 1, "since_ns": to_timestamp_ns(pause_end_s)}
    for time_s in make_sample_times(DURATION_S, 5):
        bag.add_scalar("/clapboard/control", time_s, json.dumps(running if time_s > pause_end_s else paused))
    assert (validate_take(bag, tmp_path) is None) == is_accepted


@pytest.mark.parametrize(("topic", "is_accepted"), [("/depth/image_raw", True), ("/thermal/image_raw", False)])
def test_mono16_camera_dropout_is_ignored_only_for_depth(tmp_path, topic, is_accepted):
    bag = build_session(DURATION_S)
    for index, time_s in enumerate(make_sample_times(DURATION_S, 30)):
        if not 2.5 < time_s < 3.5:
            image = {"width": 4, "height": 4, "step": 8, "encoding": "mono16", "data": np.full(32, index, np.uint8)}
            bag.add_stamped_message(topic, "sensor_msgs/msg/Image", time_s, image)
    rig_text = f"{RIG_TEXT}  observation.images.second: {{topic: {topic}}}\n"
    assert (validate_take(bag, tmp_path, rig_text) is None) == is_accepted


@pytest.mark.slow
def test_export_excludes_or_splits_take_with_follower_gap(tmp_path):
    bag = add_take(add_take(build_follower_session("holding", 3.95, 4.95), 1, 2), 3, 7)
    directory = bag.write_recording(tmp_path / "recording")
    sidecar = export_sidecar(directory, tmp_path / "whole")
    assert [episode.take_number for episode in sidecar.episodes] == [0]
    assert "so the state does not follow the action" in sidecar.excluded_takes[0].reason
    sidecar = export_sidecar(directory, tmp_path / "split", acceptance=AcceptanceRules("split"))
    assert [episode.duration_s for episode in sidecar.episodes] == pytest.approx([1, 0.9, 2], abs=0.04)


def test_inspect_lists_follower_gap(tmp_path):
    directory = add_take(build_follower_session("holding", 3.95, 4.95), 3, 7).write_recording(tmp_path / "recording")
    (gap,) = inspect_recording(directory).gaps
    assert gap.start_s == pytest.approx(3.9, abs=0.02)
    assert gap.duration_s == pytest.approx(1.1, abs=0.02)


@pytest.mark.parametrize(("joints", "expected_takes"), [((), [0]), (("a", "b"), [0, 1])])
def test_follower_is_ignored_if_its_joints_are_not_exported(tmp_path, joints, expected_takes):
    bag = build_follower_session("disarmed", 3, 9, command_topic="/left")
    bag.add_joint_states("/left", make_sample_times(DURATION_S, 100), ["c"], lambda _: [0])
    rig_text = RIG_TEXT.replace(ACTION_SOURCE, f"[{ACTION_SOURCE}, {{topic: /left, joints: [c]}}]")
    directory = add_take(add_take(bag, 1, 2), 4, 5).write_recording(tmp_path / "recording", rig_text)
    sidecar = export_sidecar(directory, tmp_path / "dataset", joints=joints)
    assert [episode.take_number for episode in sidecar.episodes] == expected_takes
