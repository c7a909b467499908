"""Take validation and stream status, read from a recording that is still being written."""

import pytest

from clapboard.recording.reader import open_recording
from clapboard.recording.tail_reader import TailReader
from clapboard.rig.loader import parse_rig
from clapboard.station.console import recording_monitor
from clapboard.station.console.recording_monitor import RecordingMonitor
from tests.support.bags import JOINT_NAMES, RIG_TEXT, to_timestamp_ns
from tests.support.station.live_recording import (
    CAMERA_TOPIC,
    add_take,
    build_session,
    compute_export_reasons,
    get_final_reasons,
    monitor_recording,
    write_incrementally,
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("faults", "rig_sections", "expected_reason"),
    [
        ({}, "", None),
        ({"dropout_s": (2, 2.5)}, "", "silent for 0.5"),
        ({"freeze_s": (2, 3)}, "", "frozen"),
        ({"dropout_s": (3.9, 5)}, "", "silent for 1.1"),
        ({"freeze_s": (3.8, 5)}, "", "frozen"),
        ({"dropout_s": (4.2, 4.7)}, "", None),
        # The post-roll is shortened at the dropout.
        ({"dropout_s": (4.2, 4.7)}, "episodes: {post_roll_s: 1}", None),
        ({}, "episodes: {min_length_s: 5}", "too short"),
    ],
)
def test_final_validation_matches_export(tmp_path, faults, rig_sections, expected_reason):
    bag = add_take(build_session(9, **faults), 1, 4)
    [reason] = get_final_reasons(monitor_recording(bag, tmp_path, RIG_TEXT + rig_sections, split_bytes=100_000))
    assert len(list(tmp_path.glob("*.mcap"))) > 2
    assert [reason] == compute_export_reasons(tmp_path, RIG_TEXT + rig_sections)
    assert expected_reason in reason if expected_reason else reason is None


def test_stopped_camera_fails_validation_within_half_a_second(tmp_path):
    updates = monitor_recording(add_take(build_session(6, dropout_s=(2, 9)), 1, 5), tmp_path)
    time_s, update = next((time_s, update) for time_s, update in updates.items() if update.validations)
    assert time_s < 5.5
    assert "silent for the last" in update.validations[to_timestamp_ns(1)].exclusion_reason
    assert update.streams[CAMERA_TOPIC].rate_hz == 0
    assert round(update.streams["/command"].rate_hz) == 30


def test_frozen_camera_is_detected_within_one_second(tmp_path):
    updates = monitor_recording(build_session(6, freeze_s=(2, 5)), tmp_path)
    frozen_times_s = [time_s for time_s, update in updates.items() if update.streams[CAMERA_TOPIC].frozen_since_ns]
    assert frozen_times_s[0] == pytest.approx(2.6, abs=0.21)
    assert frozen_times_s[-1] == pytest.approx(5.0, abs=0.21)


def test_camera_that_never_changed_is_not_frozen(tmp_path):
    updates = monitor_recording(build_session(2, freeze_s=(-1, 9)), tmp_path)
    assert not any(update.streams[CAMERA_TOPIC].frozen_since_ns for update in updates.values())


def test_missing_topic_is_named_in_exclusion_reason(tmp_path):
    [reason] = get_final_reasons(monitor_recording(add_take(build_session(3, has_command=False), 1, 2), tmp_path))
    assert "the recording has no topic '/command'" in reason


@pytest.mark.slow
def test_eviction_bounds_memory_but_retains_held_command_and_freeze(tmp_path, monkeypatch):
    rate_hz = 15
    rig_text = RIG_TEXT.replace("/command, joints: [a, b]", "/command, joints: [a, b], on_silence: hold")
    bag = build_session(110, freeze_s=(70, 120), has_command=False, rate_hz=rate_hz)
    bag.add_joint_states("/command", [0.1], JOINT_NAMES, [[1, 2]])
    for start_s in (10, 60, 103):
        add_take(bag, start_s, start_s + 2)
    retained_image_counts, validate_takes = {}, recording_monitor.validate_takes

    def count_images_and_validate(recording, rig, start_times_ns):
        retained_image_counts[min(start_times_ns)] = len(recording.get_topic(CAMERA_TOPIC))
        return validate_takes(recording, rig, start_times_ns)

    monkeypatch.setattr(recording_monitor, "validate_takes", count_images_and_validate)
    reasons = get_final_reasons(monitor_recording(bag, tmp_path, rig_text, flush_period_s=1, split_bytes=400_000))
    assert retained_image_counts[to_timestamp_ns(60)] < 35 * rate_hz
    assert reasons[:2] == compute_export_reasons(tmp_path, rig_text)[:2] == [None, None]
    assert "frozen" in reasons[2]


def test_first_poll_validates_all_earlier_takes(tmp_path):
    add_take(add_take(build_session(9, dropout_s=(4, 4.5)), 1, 2), 3, 5).write_recording(tmp_path)
    update = RecordingMonitor(tmp_path, parse_rig(RIG_TEXT, "rig")).poll_recording(to_timestamp_ns(9))
    assert len(update.new_marks) == 4
    assert [result.exclusion_reason for result in update.validations.values()] == compute_export_reasons(tmp_path)


@pytest.mark.slow
def test_tail_reader_reads_partial_writes_without_loss_or_duplicates(tmp_path):
    complete_directory, growing_directory = tmp_path / "complete" / "take", tmp_path / "take"
    list(write_incrementally(add_take(build_session(3), 1, 2), complete_directory))
    data, write_size = (complete_directory / "take_0.mcap").read_bytes(), 397
    growing_directory.mkdir()
    reader = TailReader(growing_directory)
    with (growing_directory / "take_0.mcap").open("wb", buffering=0) as file:
        for offset in range(0, len(data), write_size):
            file.write(data[offset : offset + write_size])
            reader.poll_files()

    def read_payloads(topic):
        return [(index, bytes(payload)) for index, payload in topic.iter_payloads()]

    recording = reader.build_recording()
    for name, topic in open_recording(complete_directory).topics.items():
        assert read_payloads(recording.get_topic(name)) == read_payloads(topic)
