"""Crop, rotation and output size."""

import numpy as np
import pytest

from clapboard.errors import ClapboardError
from clapboard.images.convert import decode_rgb, read_output_shape
from clapboard.images.geometry import Geometry, compute_geometry
from clapboard.images.recorded_clip import read_rgb_frame
from tests.support.images import make_camera, make_raw_message, record_stream

NOISE = np.random.default_rng(0).integers(256, size=(171, 225, 3), dtype=np.uint8)


def test_crop_selects_exactly_its_pixels():
    camera = make_camera(crop={"x": 3, "y": 5, "width": 21, "height": 10}, rotate=90)
    assert np.array_equal(decode_rgb(make_raw_message("rgb8", NOISE), camera), np.rot90(NOISE[5:15, 3:23], -1))


def test_crop_outside_the_image_is_rejected(tmp_path):
    stream = record_stream(tmp_path, [make_raw_message("rgb8", NOISE)])
    with pytest.raises(ClapboardError, match=r"crop of /cam.*outside its 225x171"):
        read_output_shape(stream, make_camera(crop={"x": 10, "width": 220, "height": 10}))


def test_odd_resize_is_rounded_down():
    geometry = compute_geometry(make_camera(resize={"width": 101, "height": 51}), 225, 171)
    assert geometry == Geometry((0, 0, 225, 171), 0, 100, 50)


@pytest.mark.parametrize("settings", [{}, {"rotate": 90}, {"crop": {"x": 1, "y": 2, "width": 101, "height": 51}}])
def test_resize_to_exported_shape_of_odd_camera_gives_exported_pixels(settings, tmp_path):
    """Rollout and --like set `resize` to the dataset's shape, and must not rescale what export trimmed."""
    message = make_raw_message("rgb8", NOISE)
    exported = read_rgb_frame(record_stream(tmp_path, [message]), make_camera(**settings), 0)
    height, width = exported.shape[:2]
    resized_camera = make_camera(**settings, resize={"width": width, "height": height})
    assert np.array_equal(decode_rgb(message, resized_camera), exported)
