"""A sharpness measure: the ratio of fine to coarse detail, which depends little on the lighting or the scene.

It is computed at two scales. The single-pixel scale detects the slightest blur, but counts the edges of compression
blocks as detail, especially in a smooth image. At a scale of a few pixels, those edges have little effect.
"""

import cv2
import numpy as np

from clapboard.common.arrays import Bools, Floats, Pixels

SCALE_COUNT = 2
# Per scale: an image is blurred below this fraction of the camera's median sharpness.
MIN_RELATIVE_SHARPNESS = (0.6, 0.72)
# Per scale: no camera in focus measures less. A single clean edge measures 0.7 at the second scale.
MIN_ABSOLUTE_SHARPNESS = (0.12, 0.45)
GAUSSIAN_SIGMAS_PX = (0.8, 1.6, 3.2)


def measure_sharpness(gray: Pixels) -> tuple[float, float]:
    """Return the sharpness of the grayscale image `gray` at the fine and at the coarse scale."""
    # In floating point, because rounding errors would count as detail.
    levels = gray.astype(np.float32)
    fine, medium, coarse = (cv2.GaussianBlur(levels, (0, 0), sigma) for sigma in GAUSSIAN_SIGMAS_PX)
    # Adding one gray level to each denominator makes a uniform image measure 0.
    return (
        cv2.norm(gray, cv2.blur(gray, (3, 3))) / (cv2.norm(gray, cv2.blur(gray, (9, 9))) + 1),
        cv2.norm(fine, medium) / (cv2.norm(medium, coarse) + 1),
    )


def detect_blur(sharpness: Floats, median_sharpness: Floats) -> Bools:
    """Return whether each frame is blurred, from `sharpness` of shape [frames, SCALE_COUNT].

    Compression artifacts can only raise the measure, so a low value at either scale is sufficient.
    """
    thresholds = np.maximum(median_sharpness * MIN_RELATIVE_SHARPNESS, MIN_ABSOLUTE_SHARPNESS)
    return np.asarray((sharpness < thresholds).any(axis=1))
