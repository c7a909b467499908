"""A camera's view: the edges that stay at the same pixels in several frames, independent of the lighting."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from clapboard.common.arrays import Floats32, Pixels

# Every image is stretched to this size, so that cameras of different sizes can be compared.
VIEW_WIDTH_PX, VIEW_HEIGHT_PX = 128, 96
# The number of frames to sample, evenly spaced, from a take or an episode.
VIEW_FRAME_COUNT = 12
# Gray levels added before the logarithm, so that noise in dark regions is not amplified.
BLACK_OFFSET = 16
FINE_SIGMA_PX, COARSE_SIGMA_PX, CONTRAST_SIGMA_PX = 0.8, 2.4, 3.0
# Local contrast under this fraction of the brightness is attenuated, as noise or compression artifacts.
NOISE_CONTRAST = 0.002
# `View.quantized_edges` holds the edge map multiplied by this.
QUANTIZATION_SCALE = 40
# A view with a lower `edge_energy` is black, white or covered.
MIN_EDGE_ENERGY = 0.02
# A camera is fixed if averaging its frames retains this fraction of their edge energy, and nine tenths of the frames
# are within MAX_FIXED_JITTER_PX of the average. A wrist camera fails the first condition, and a head camera the second.
MIN_FIXED_ENERGY_FRACTION = 0.4
MAX_FIXED_JITTER_PX = 0.44
# Above this, one take cannot tell a fixed camera that shakes with its table from a head that moves little.
MAX_STEADY_JITTER_PX = 0.33
JITTER_SEARCH_RADIUS_PX = 3


@dataclass(frozen=True, eq=False)
class View:
    """The result of `build_view`."""

    # Shape [VIEW_HEIGHT_PX, VIEW_WIDTH_PX]. 8 bits, because `check` retains one view per camera and episode.
    quantized_edges: NDArray[np.int8]
    # False if the camera moved between the frames, as one on a wrist or a head does.
    is_fixed: bool
    # False if it is only nearly fixed.
    is_steady: bool = True

    @property
    def edges(self) -> Floats32:
        """The mean of the frames' band-pass images, each of which has a local variance of about 1."""
        return np.divide(self.quantized_edges, QUANTIZATION_SCALE, dtype=np.float32)

    @property
    def edge_energy(self) -> float:
        """The mean square of `edges`: 0 for a uniform image, and about 1 for a static, fully textured one."""
        return float(np.square(self.edges).mean())

    @property
    def is_blank(self) -> bool:
        """Whether the view has too few edges to be compared."""
        return self.edge_energy < MIN_EDGE_ENERGY


def build_view(gray_frames: Sequence[Pixels]) -> View:
    """Return the view in one or more full-range grayscale frames of any size."""
    frame_edges = np.array([_extract_edges(gray) for gray in gray_frames])
    edges = frame_edges.mean(axis=0)
    retains_edges = np.square(edges).mean() >= MIN_FIXED_ENERGY_FRACTION * np.square(frame_edges).mean()
    jitter_px = 0.0 if retains_edges else math.inf
    if retains_edges and len(frame_edges) > 1:
        jitter_px = float(np.quantile([_measure_jitter_px(edges, frame) for frame in frame_edges], 0.9))
    quantized_edges = np.clip(np.round(edges * QUANTIZATION_SCALE), -127, 127).astype(np.int8)
    return View(quantized_edges, jitter_px <= MAX_FIXED_JITTER_PX, jitter_px <= MAX_STEADY_JITTER_PX)


def average_views(views: Sequence[View]) -> View:
    """Return the mean of `views` of one camera, in which objects that moved between them have less weight."""
    mean_edges = np.mean([view.quantized_edges for view in views], axis=0, dtype=np.float32)
    return View(np.round(mean_edges).astype(np.int8), is_camera_fixed(views))


def is_camera_fixed(views: Collection[View]) -> bool:
    """Return whether most of `views` of one camera are fixed."""
    return 2 * sum(view.is_fixed for view in views) > len(views)


def _extract_edges(gray: Pixels) -> Floats32:
    """Return the band-pass filtered logarithm of `gray`, divided by its local contrast."""
    resized = cv2.resize(gray, (VIEW_WIDTH_PX, VIEW_HEIGHT_PX), interpolation=cv2.INTER_AREA)
    levels = np.log(resized.astype(np.float32) + BLACK_OFFSET)
    band = cv2.GaussianBlur(levels, (0, 0), FINE_SIGMA_PX) - cv2.GaussianBlur(levels, (0, 0), COARSE_SIGMA_PX)
    variance = cv2.GaussianBlur(band * band, (0, 0), CONTRAST_SIGMA_PX)
    return np.asarray(band / np.sqrt(variance + NOISE_CONTRAST**2), np.float32)


def _measure_jitter_px(mean_edges: Floats32, frame_edges: Floats32) -> float:
    """Return the subpixel distance between two edge maps, up to JITTER_SEARCH_RADIUS_PX."""
    radius = JITTER_SEARCH_RADIUS_PX
    scores = cv2.matchTemplate(mean_edges, frame_edges[radius:-radius, radius:-radius], cv2.TM_CCORR)
    x, y = cv2.minMaxLoc(scores)[3]
    if min(x, y) == 0 or max(x, y) == 2 * radius:
        return radius
    offsets = []
    for index, (before, peak, after) in ((x, scores[y, x - 1 : x + 2]), (y, scores[y - 1 : y + 2, x])):
        # The vertex of the parabola through the three scores.
        offsets.append(index - radius + (after - before) / (2 * (2 * peak - before - after) + 1e-6))
    return float(np.hypot(*offsets))
