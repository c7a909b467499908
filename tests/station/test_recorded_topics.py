"""The topics that are recorded for a rig, and live detection of their dropouts and losses."""

import pytest

from clapboard.rig.loader import parse_rig
from clapboard.station.recorded_topics import DropoutDetector, LossDetector, list_recorded_topics

RIG_TEXT = """
features:
  observation.images.top: {topic: top/image_raw/compressed}
  observation.state: {topic: /joint_states}
  action: {topic: /grip, fields: [data], on_silence: hold}
record: [/ft/*]
episodes: {task_topic: /task}
"""
CAMERA_TOPIC = "/top/image_raw/compressed"


def build_running_detector(rig_text=RIG_TEXT):
    """Return a detector that has seen 20 s of a 30 Hz camera and 1 Hz joint states."""
    detector = DropoutDetector(parse_rig(rig_text, "rig"))
    for index in range(600):
        detector.on_message(CAMERA_TOPIC, index / 30)
    for time_s in range(21):
        detector.on_message("/joint_states", time_s)
    return detector


def test_recorded_topics_include_standard_and_listed_topics():
    assert set(list_recorded_topics(parse_rig(RIG_TEXT, "rig"), "/left")) == {
        *("top/image_raw/compressed", "/joint_states", "/grip", "/ft/*", "/task", "top/camera_info", "/clock"),
        *("/tf", "/tf_static", "/diagnostics", "/left/tf", "/left/tf_static", "/left/diagnostics"),
        *("/robot_description", "/left/robot_description"),
    }


def test_continuous_topics_start_timed_out_and_held_ones_do_not():
    assert DropoutDetector(parse_rig(RIG_TEXT, "rig")).find_timed_out_topics(0) == [CAMERA_TOPIC, "/joint_states"]


def test_timeout_scales_with_topic_period():
    detector = build_running_detector()
    assert detector.find_timed_out_topics(20.3) == []
    assert detector.find_timed_out_topics(20.9) == [CAMERA_TOPIC]
    assert detector.find_timed_out_topics(24) == [CAMERA_TOPIC, "/joint_states"]


def test_timeout_uses_the_rigs_gap_periods():
    assert build_running_detector(RIG_TEXT + "gaps: {periods: 6}").find_timed_out_topics(24) == [CAMERA_TOPIC]


@pytest.mark.parametrize(
    ("topic", "is_inferred", "lost_count", "is_fault"),
    [
        ("/joint_states", False, 1, True),
        ("/grip", False, 1, True),
        ("/ft/left", False, 50, False),
        ("/joint_states", True, 3, False),
        ("/joint_states", True, 15, True),
        ("/grip", True, 50, False),
    ],
    ids=["counted", "counted on held topic", "not exported", "skipped periods", "inferred", "held topic pauses"],
)
def test_loss_detector_reports_only_losses_that_affect_export(topic, is_inferred, lost_count, is_fault):
    detector = LossDetector(parse_rig(RIG_TEXT, "rig"), is_inferred)
    # A 100 Hz stream, reported at 5 Hz, has its losses at 20 s.
    for index in range(110):
        detector.update_counts(topic, 20 * index, lost_count * (index >= 100), index / 5)
    assert detector.find_lossy_topics(22) == [topic] * is_fault
    assert detector.find_lossy_topics(25) == []
