"""What the HDF5 and npz formats share: array names, attributes, and the layout and sampling of images."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clapboard.common.arrays import Floats, Ints
from clapboard.common.names import ACTION, STATE
from clapboard.dataset.lerobot.layout import get_camera_name
from clapboard.dataset.model import CameraShape, DatasetSpec, Episode
from clapboard.dataset.video.pixel_levels import RGB_LEVELS, count_levels
from clapboard.images.clip import Clip

ARRAYS_FORMAT_VERSION = 1
ARRAY_NAMES_BY_FEATURE = {STATE: "states", ACTION: "actions"}
# A level of ISA-L. On camera images it is five times as fast as zlib's fastest level, for files up to 10% larger.
DEFLATE_LEVEL = 2
# Camera statistics sample every fourth image, and every fourth pixel of it on both axes.
SAMPLE_STRIDE = 4
DEPTH_BINS_PER_M = 1000
# Greater depths are counted in the last bin.
MAX_HISTOGRAM_DEPTH_M = 20


def build_array_names(spec: DatasetSpec) -> dict[str, str]:
    """Map each feature key of `spec` to the name of its array."""
    names = {key: ARRAY_NAMES_BY_FEATURE.get(key, key) for key in spec.columns}
    return names | {key: f"images/{get_camera_name(key)}" for key in spec.cameras}


def build_dataset_attributes(spec: DatasetSpec) -> dict[str, Any]:
    """Return the attributes from which `clapboard import` restores `spec`."""
    features = {
        name: {"feature": key, "names": spec.columns[key].names if key in spec.columns else None}
        for key, name in build_array_names(spec).items()
    }
    return {
        "format_version": ARRAYS_FORMAT_VERSION,
        "fps": spec.fps,
        "robot_type": spec.robot_type or "",
        "features": json.dumps(features),
    }


def build_episode_attributes(episode: Episode) -> dict[str, Any]:
    """Return the attributes that store the task, outcome, length, split, take, timing and subtasks of `episode`."""
    attributes = {
        # Neither format can store a NUL in a string.
        "language_instruction": episode.task.replace("\0", " "),
        "success": episode.success,
        "n_steps": episode.length,
        "split": "val" if episode.held_out else "train",
        "take_id": episode.take_id or "",
    }
    if image_timing := episode.image_timing:
        attributes |= {"timing": image_timing.timing, "image_age_ms": json.dumps(dict(image_timing.image_ages_ms))}
    if episode.subtasks:
        attributes["subtasks"] = json.dumps(episode.subtasks)
    return attributes


def get_image_layout(shape: CameraShape) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """Return the array shape and dtype of one stored image: uint8 RGB, or float32 depth in meters."""
    if shape.depth:
        return (shape.height, shape.width), np.dtype(np.float32)
    return (shape.height, shape.width, 3), np.dtype(np.uint8)


def compute_pixel_levels(shape: CameraShape) -> Floats:
    """Return the value of each bin of `ImageSampler.histogram`: meters for depth, and 0 to 1 for color."""
    if shape.depth:
        return np.arange(MAX_HISTOGRAM_DEPTH_M * DEPTH_BINS_PER_M + 1) / DEPTH_BINS_PER_M
    return RGB_LEVELS


class ImageSampler:
    """Yields the images of `clip` as contiguous arrays, and counts a sample of their pixels in `histogram`."""

    def __init__(self, clip: Clip, shape: CameraShape) -> None:
        self._clip = clip
        self._is_depth = shape.depth
        self.histogram: Ints = np.zeros((1 if shape.depth else 3, len(compute_pixel_levels(shape))), np.int64)

    def __iter__(self) -> Iterator[NDArray[Any]]:
        bin_count = self.histogram.shape[1]
        images: Iterator[NDArray[Any]] = self._clip.depth_frames() if self._is_depth else self._clip.rgb_frames()
        for row, image in enumerate(images):
            if row % SAMPLE_STRIDE == 0:
                samples = image[::SAMPLE_STRIDE, ::SAMPLE_STRIDE]
                if self._is_depth:
                    samples = (samples[..., None] * DEPTH_BINS_PER_M).round().clip(max=bin_count - 1).astype(np.int64)
                self.histogram += count_levels(samples, bin_count)
            yield np.ascontiguousarray(image)
