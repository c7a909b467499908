"""Blur detection in the presence of JPEG artifacts and low light."""

import cv2
import numpy as np
import pytest

from clapboard.quality.checks.video.image_quality import (
    SAMPLE_RATE_HZ,
    FrameAnalyzer,
    check_image_quality,
    estimate_camera_baseline,
)
from clapboard.sim.render import SimCamera
from clapboard.sim.runner import PlannedTake, run_scripted_takes


@pytest.fixture(scope="module")
def sharp_image():
    tick = next(iter(run_scripted_takes([PlannedTake()], 0, rest_s=0.1)))
    return cv2.cvtColor(SimCamera("world", (160, 120)).render_bgr(tick.state), cv2.COLOR_BGR2GRAY)


def measure_still_video(gray, jpeg_quality):
    """Return the metrics of two seconds of `gray`, compressed at `jpeg_quality`."""
    jpeg = cv2.imencode(".jpg", gray, [cv2.IMWRITE_JPEG_QUALITY, jpeg_quality])[1]
    decoded, analyzer = cv2.imdecode(jpeg, cv2.IMREAD_GRAYSCALE), FrameAnalyzer()
    for index in range(2 * SAMPLE_RATE_HZ):
        analyzer.add_frame(index / SAMPLE_RATE_HZ, decoded)
    return analyzer.compute_metrics(np.zeros(0, bool), 30)


def is_reported_as_blurred(metrics, baseline_metrics):
    findings = check_image_quality("world", metrics, estimate_camera_baseline([baseline_metrics]))
    return any(finding.check == "blurred" for finding in findings)


@pytest.mark.parametrize("jpeg_quality", [15, 40, 95])
@pytest.mark.parametrize("sigma_px", [1.6, 3.2])
def test_blur_with_compression_artifacts_is_detected(sharp_image, sigma_px, jpeg_quality):
    blurred = measure_still_video(cv2.GaussianBlur(sharp_image, (0, 0), sigma_px), jpeg_quality)
    assert is_reported_as_blurred(blurred, measure_still_video(sharp_image, jpeg_quality))


@pytest.mark.parametrize(("brightness_divisor", "jpeg_quality"), [(1, 15), (4, 95)])
def test_blur_in_compressed_or_dim_image_is_not_reported(sharp_image, brightness_divisor, jpeg_quality):
    degraded = measure_still_video(sharp_image // brightness_divisor, jpeg_quality)
    assert not is_reported_as_blurred(degraded, measure_still_video(sharp_image, 95))


def test_blur_in_every_episode_is_detected(sharp_image):
    blurred = measure_still_video(cv2.GaussianBlur(sharp_image, (0, 0), 3.2), 60)
    assert is_reported_as_blurred(blurred, blurred)
