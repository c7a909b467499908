"""`arrival` timing, offline and live."""

import numpy as np
import pytest

from clapboard.common.names import STATE
from clapboard.rig.calibration import Latency
from clapboard.rig.timing import ImageTiming
from tests.support.bags import JOINT_NAMES, BagBuilder, make_sample_times, to_timestamp_ns
from tests.support.timelines import CAMERA, build_bag_timeline, compute_wave
from tests.timeline.live.test_aligner import assert_rows_equal_export, build_bag, collect_rows, create_aligner

ARRIVAL = ImageTiming("arrival")
# The camera of `build_bag` delivers after 40 ms, at 30 Hz.
EXPECTED_AGE_MS = 56.7


@pytest.mark.parametrize("fps", [30, 100, 24])
def test_arrival_rows_show_newest_frame_that_has_arrived(tmp_path, fps):
    timeline = build_bag_timeline(build_bag(), tmp_path).with_timing(ARRIVAL)
    rows = timeline.build_rows(to_timestamp_ns(0.5), to_timestamp_ns(2.5), fps)
    newest_frames = np.searchsorted(timeline.cameras[CAMERA].arrival_ns, rows.time_ns, side="right") - 1
    assert timeline.image_ages_ms == {CAMERA: EXPECTED_AGE_MS}
    assert np.array_equal(rows.frames[CAMERA], newest_frames)


def test_arrival_rows_do_not_depend_on_latency_or_camera_clock(tmp_path):
    def build_state(name, stamp_offset_s, latency_ms):
        timeline = build_bag_timeline(build_bag(camera_stamp_offset_s=stamp_offset_s), tmp_path / name)
        timeline = timeline.with_latencies({CAMERA: Latency(latency_ms=latency_ms)}).with_timing(ARRIVAL)
        return timeline.build_rows(to_timestamp_ns(0.5), to_timestamp_ns(2.5), 30).values[STATE]

    expected = build_state("shared", 0, 0)
    assert build_state("foreign", 2, 40) == pytest.approx(expected, abs=1e-3)
    assert build_state("uncorrected", 2, 0) == pytest.approx(expected, abs=1e-3)


def test_arrival_camera_dropout_is_gap_of_rows_that_would_show_it(tmp_path):
    frames_s = np.array([time_s for time_s in make_sample_times(3, 30) if not 1 < time_s < 1.5])
    bag = BagBuilder().add_images("/cam/compressed", frames_s)
    for topic in ("/joint_states", "/command"):
        bag.add_joint_states(topic, make_sample_times(3, 100), JOINT_NAMES, compute_wave)
    timeline = build_bag_timeline(bag, tmp_path).with_timing(ImageTiming("arrival", {CAMERA: 300}))
    assert timeline.find_gaps(timeline.start_ns, to_timestamp_ns(1.25)) == []
    (gap,) = timeline.find_gaps(timeline.start_ns, timeline.end_ns)
    assert abs(gap.end_ns - to_timestamp_ns(1.8)) < 1_000_000


@pytest.mark.parametrize("image_ages_ms", [{}, {CAMERA: 20}, {CAMERA: 90}])
@pytest.mark.parametrize("fps", [30, 24])
def test_live_arrival_rows_equal_exported_rows(tmp_path, fps, image_ages_ms):
    bag, image_timing = build_bag(), ImageTiming("arrival", image_ages_ms)
    timeline = build_bag_timeline(bag, tmp_path).with_timing(image_timing)
    live_rows = collect_rows(bag, create_aligner(fps=fps, image_timing=image_timing))
    assert_rows_equal_export(bag, live_rows, timeline, fps)
