"""Changes of latency within a recording, and the measurement of one camera through another."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from clapboard.rig.calibration import Calibration, Latency, LatencyChange
from clapboard.timeline.latency.estimator.change_points import find_change_times, find_lag_path
from clapboard.timeline.latency.estimator.lag_search import LagSearch
from clapboard.timeline.latency.measure import measure_latencies
from clapboard.timeline.latency.selection import select_latencies
from tests.support.bags import build_simple_bag, make_sample_times, to_timestamp_ns
from tests.support.worlds.motion import generate_random_motion
from tests.support.worlds.recordings import CAMERA, RIG_TEXT, TimestampModel, build_bag, load_timeline, make_world

DURATION_S = 16


@pytest.fixture(scope="module")
def world():
    return make_world("wrist", 1, None, DURATION_S, generate_random_motion, None, rate_hz=15, joint_count=3)


def load_corrected_timeline(directory):
    timeline = load_timeline(directory)
    (latencies,) = select_latencies([measure_latencies(timeline)], [timeline.rig], [Calibration()])
    return timeline.with_latencies(latencies)


@pytest.mark.slow
@pytest.mark.parametrize("latencies_s", [(0.03, 0.13), (0.09, 0.04)])
def test_latency_that_changes_during_a_recording_is_followed(tmp_path, world, latencies_s):
    bag = build_bag(world, TimestampModel(latencies_s[0]), span_s=(0, 9))
    build_bag(world, TimestampModel(latencies_s[1]), span_s=(9, np.inf), bag=bag)
    timeline = load_corrected_timeline(bag.write_recording(tmp_path / "take", rig_text=RIG_TEXT))
    errors_ns = timeline.lead_camera.capture_ns - list(map(to_timestamp_ns, world.exposures_s))
    assert np.abs(errors_ns).max() < 8e6
    assert any("changes during the recording" in warning for warning in timeline.warnings)


@pytest.mark.slow
def test_camera_that_does_not_follow_the_joints_is_measured_through_another(tmp_path, world):
    """Both cameras see a drifting scene. Only the first also moves with the joints."""
    rng, times_s = np.random.default_rng(0), make_sample_times(DURATION_S, 1000)
    scene_path_px = 60 * generate_random_motion(rng, times_s, 2)
    texture = cv2.resize(rng.integers(256, size=(20, 20), dtype=np.uint8), (160, 120), interpolation=cv2.INTER_CUBIC)

    def render_scene(time_s):
        transform = np.c_[np.eye(2), scene_path_px[round(1000 * time_s)]]
        return cv2.warpAffine(texture, transform, (160, 120), borderMode=cv2.BORDER_REFLECT)

    def encode_image(image):
        return cv2.imencode(".jpg", image)[1].tobytes()

    jpegs = []
    for time_s, jpeg in zip(world.exposures_s, world.jpegs, strict=True):
        image = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_REDUCED_GRAYSCALE_2)
        image[:40] = render_scene(time_s)[:40]
        jpegs.append(encode_image(image))
    bag = build_bag(replace(world, jpegs=jpegs), TimestampModel(0.04))
    for time_s in make_sample_times(DURATION_S - 0.1, 15):
        fields = {"format": "jpeg", "data": encode_image(render_scene(time_s))}
        bag.add_stamped_message("/side", "sensor_msgs/msg/CompressedImage", time_s, fields, 0.1, stamp_offset_s=0.09)
    rig_text = f"{RIG_TEXT}  observation.images.side: {{topic: /side}}\n"
    latencies = load_corrected_timeline(bag.write_recording(tmp_path / "take", rig_text=rig_text)).latencies
    assert latencies[CAMERA].latency_ms == pytest.approx(40, abs=5)
    assert latencies["observation.images.side"].latency_ms == pytest.approx(90, abs=5)
    assert "another camera" in latencies["observation.images.side"].note


def test_increase_of_latency_keeps_exposures_in_order(tmp_path):
    timeline = load_timeline(build_simple_bag(3).write_recording(tmp_path / "take"))
    track = timeline.lead_camera
    latency = Latency(latency_ms=0, changes=(LatencyChange(start_ns=int(track.fitted_ns[45]), latency_ms=200),))
    capture_ns = timeline.with_latencies({track.feature: latency}).lead_camera.capture_ns
    assert (np.diff(capture_ns) > 0).all()
    assert (track.fitted_ns - capture_ns)[[0, 45, -1]].tolist() == [0, 200_000_000, 200_000_000]


@pytest.mark.parametrize(("lasting_window_count", "expected_count"), [(4, 1), (12, 2)])
def test_change_without_displaced_timestamps_or_a_pause_must_last(lasting_window_count, expected_count):
    """A short excursion is merged into the segment before it, whose fit then finds no change."""
    peak_indexes = [4] * 12 + [0] * lasting_window_count + [4] * 12
    times_s = 1.25 * np.arange(1, len(peak_indexes) + 1)
    search = LagSearch(0.025 * np.arange(10), times_s, 6 * np.eye(10)[peak_indexes])
    frame_times_s = make_sample_times(times_s[-1] + 1.25, 30)
    assert len(find_change_times(search, frame_times_s, frame_times_s)) == expected_count


def test_lag_path_ignores_one_outlying_window_and_follows_a_lasting_change():
    peak_indexes = [2, 2, 7, 2, 2, 5, 5, 5]
    assert find_lag_path(6 * np.eye(10)[peak_indexes]).tolist() == [2, 2, 2, 2, 2, 5, 5, 5]
