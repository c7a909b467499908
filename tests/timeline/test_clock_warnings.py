"""Warnings about clocks that were corrected or are ambiguous."""

import numpy as np
import pytest

from clapboard.recording.reader import open_recording
from tests.support.bags import BagBuilder, make_sample_times
from tests.support.timelines import CAMERA, build_bag_timeline, load_timeline


def build_restart_timeline(directory, second_offset_s, rig_keys=""):
    """Return the timeline of a camera whose stamp offset changes from -0.03 s to `second_offset_s` in a dropout."""
    bag = BagBuilder().add_images("/cam", make_sample_times(3, 30), stamp_offset_s=-0.03)
    bag.add_images("/cam", make_sample_times(8, 30, 5.01), stamp_offset_s=second_offset_s)
    return build_bag_timeline(bag, directory, f"features: {{{CAMERA}: {{topic: /cam, {rig_keys}}}}}")


def test_camera_restart_with_new_offset_warns(tmp_path):
    (warning,) = build_restart_timeline(tmp_path, -0.18).warnings
    assert "150.0 ms further" in warning


def test_camera_restart_with_same_offset_does_not_warn(tmp_path):
    assert build_restart_timeline(tmp_path, -0.03).warnings == ()


@pytest.mark.parametrize("second_offset_s", [-0.03, -0.18])
def test_camera_restart_with_clock_foreign_is_corrected(tmp_path, second_offset_s):
    camera = build_restart_timeline(tmp_path, second_offset_s, "clock: foreign").lead_camera
    assert np.ptp(camera.arrival_ns - camera.capture_ns) < 1e6


def test_sample_single_image_with_old_stamp_is_corrected(samples):
    path = samples / "bags/ros1_image_codecs/raw.bag"
    topic = next(iter(open_recording(path).topics))
    timeline = load_timeline(path, f"features: {{{CAMERA}: {{topic: {topic}}}}}")
    assert "287 days behind" in timeline.warnings[0]
    assert timeline.build_rows(timeline.start_ns, timeline.end_ns, 30).frames[CAMERA].tolist() == [0]
    assert timeline.find_gaps(timeline.start_ns, timeline.end_ns) == []
