"""The physical values that stored pixel levels stand for, and counting those levels."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from clapboard.common.arrays import Floats, Ints

RGB_LEVELS = np.arange(256) / 255
# Depth video stores 12-bit codes.
DEPTH_CODE_COUNT = 4096
MM_PER_M = 1000
# LeRobot's default depth keys in a camera's `info` block.
DEFAULT_DEPTH_INFO = {
    "video.depth_min": 0.01,
    "video.depth_max": 10.0,
    "video.shift": 3.5,
    "video.use_log": True,
    "depth_unit": "mm",
}


class DepthScale(NamedTuple):
    """The mapping of depth codes to meters. If it is logarithmic, codes are evenly spaced in log(depth + `shift_m`)."""

    min_m: float
    max_m: float
    shift_m: float
    is_logarithmic: bool


def parse_depth_scale(info: Mapping[str, Any]) -> DepthScale:
    """Return the depth scale in a camera's `info` block, with LeRobot's defaults for missing keys."""
    settings: dict[str, Any] = {**DEFAULT_DEPTH_INFO, **info}
    return DepthScale(
        min_m=float(settings["video.depth_min"]),
        max_m=float(settings["video.depth_max"]),
        shift_m=float(settings["video.shift"]),
        is_logarithmic=bool(settings["video.use_log"]),
    )


def is_depth_video(info: Mapping[str, Any]) -> bool:
    """Return whether a camera's `info` block marks it as depth, under either of LeRobot's keys."""
    return bool(info.get("is_depth_map") or info.get("video.is_depth_map"))


def compute_depth_levels_m(info: Mapping[str, Any]) -> Floats:
    """Return the depth in meters of each 12-bit code, for a camera with this `info` block."""
    min_m, max_m, shift_m, is_logarithmic = parse_depth_scale(info)
    if not is_logarithmic:
        return np.linspace(min_m, max_m, DEPTH_CODE_COUNT, dtype=np.float64)
    return np.geomspace(min_m + shift_m, max_m + shift_m, DEPTH_CODE_COUNT, dtype=np.float64) - shift_m


def compute_histogram_levels(info: Mapping[str, Any]) -> Floats:
    """Return the value of each histogram bin, for a camera with this `info` block, in the unit of its statistics."""
    if not is_depth_video(info):
        return RGB_LEVELS
    return compute_depth_levels_m(info) * (1 if info.get("depth_unit") == "m" else MM_PER_M)


def count_levels(pixels: NDArray[Any], bin_count: int) -> Ints:
    """Return the [channels, `bin_count`] histogram of integer `pixels`, whose last axis is the channel."""
    channels = range(pixels.shape[-1])
    return np.array([np.bincount(pixels[..., channel].ravel(), minlength=bin_count) for channel in channels])
