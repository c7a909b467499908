"""Synthetic camera images of a textured scene, for the tests of camera views."""

from functools import cache

import cv2
import numpy as np

from clapboard.images.views.view import build_view

WIDTH, HEIGHT, MARGIN = 160, 120, 60


@cache
def _generate_background(scene):
    noise = np.random.default_rng(scene).normal(0, 1, (HEIGHT + 2 * MARGIN, WIDTH + 2 * MARGIN))
    return 120 + 200 * cv2.GaussianBlur(noise, (0, 0), 2)


def render_scene(scene=0, shift=(0, 0), rotation_deg=0, scale=1, object_x=None, gain=1):
    """Return a grayscale image of the background `scene`, from a camera that is displaced by `shift` pixels.

    With `object_x`, a textured object that covers a quarter of the image starts at that column.
    """
    matrix = cv2.getRotationMatrix2D((MARGIN + WIDTH / 2, MARGIN + HEIGHT / 2), rotation_deg, scale)
    matrix[:, 2] -= np.add(shift, MARGIN)
    image = cv2.warpAffine(_generate_background(scene), matrix, (WIDTH, HEIGHT))
    if object_x is not None:
        image[30:90, object_x : object_x + 80] = _generate_background(99)[:60, :80]
    return (gain * image).clip(0, 255).astype(np.uint8)


def build_fixed_view(scene=0, **options):
    """Return the view of `render_scene` with the same arguments."""
    return build_view([render_scene(scene, **options)])


def render_wrist_frame(seed):
    """Return an image of a gripper in front of a random part of a scene."""
    image = render_scene(1, shift=np.random.default_rng(seed).uniform(-MARGIN, MARGIN, 2))
    image[90:, 50:110] = render_scene(2)[90:, 50:110]
    return image


def build_wrist_view(seed=0):
    """Return the view of a wrist camera in a take."""
    return build_view([render_wrist_frame(12 * seed + index) for index in range(12)])


def convert_to_rgb(gray):
    """Return `gray` with three equal channels."""
    return cv2.cvtColor(gray, cv2.COLOR_GRAY2RGB)
