"""Decoded images, each in the color space of its source, and their conversion to each output format.

Keeping the source's color space avoids conversions: JPEG and YUV sources reach the video encoder without passing
through RGB.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from clapboard.common.arrays import Floats32, Pixels
from clapboard.images.geometry import CropBox, Geometry
from clapboard.images.headers import UnreadableImageError

Array = NDArray[Any]


class _RangeMapping(NamedTuple):
    """The linear map from JPEG's full range, 0 to 255, to video's limited range."""

    gain: float
    offset: float


_LUMA_RANGE = _RangeMapping(219 / 255, 16.0)
_CHROMA_RANGE = _RangeMapping(224 / 255, 128 * (1 - 224 / 255))
NEUTRAL_CHROMA = 128
# Depth is displayed on a fixed scale, so that a color always means the same distance.
MAX_DISPLAYED_DEPTH_M = 5.0

_ROTATION_CODES = {90: cv2.ROTATE_90_CLOCKWISE, 180: cv2.ROTATE_180, 270: cv2.ROTATE_90_COUNTERCLOCKWISE}


@dataclass(frozen=True)
class Image:
    """The base class of decoded images."""

    # The full-resolution array: luma, interleaved color or depth.
    pixels: Array

    @property
    def size(self) -> tuple[int, int]:
        """The source's (width, height)."""
        return self.pixels.shape[1], self.pixels.shape[0]

    def to_rgb(self, geometry: Geometry) -> Pixels:
        """Return RGB, [height, width, 3], transformed by `geometry`."""
        raise NotImplementedError

    def to_gray(self) -> Pixels:
        """Return the untransformed source as full-range grayscale, [height, width]."""
        raise NotImplementedError

    def write_yuv(self, geometry: Geometry, output: Pixels) -> None:
        """Fill `output`, from `allocate_yuv`, with limited-range BT.601 planar 4:2:0, transformed by `geometry`."""
        raise UnreadableImageError("A depth image cannot be written to a color video. Give it a feature of its own.")

    def to_meters(self, geometry: Geometry) -> Floats32:
        """Return depth, [height, width] in meters with 0 for no reading, transformed by `geometry`."""
        raise UnreadableImageError("The image holds intensity, not depth. Choose a 16UC1 or 32FC1 topic.")


@dataclass(frozen=True)
class YuvImage(Image):
    """BT.601 luma, with Cb and Cr planes at any subsampling. A grayscale image has no chroma planes."""

    chroma_planes: tuple[Array, ...] = ()
    is_full_range: bool = True
    # Luma pixels per chroma sample: (horizontal, vertical).
    subsampling: tuple[int, int] = (1, 1)

    def to_gray(self) -> Pixels:
        return self.pixels if self.is_full_range else _expand_to_full_range(self.pixels, _LUMA_RANGE)

    def write_yuv(self, geometry: Geometry, output: Pixels) -> None:
        luma_output, *chroma_outputs = split_yuv_planes(output)
        self._write_limited_range(_apply_geometry(self.pixels, geometry), _LUMA_RANGE, luma_output)
        if not self.chroma_planes:
            output[geometry.height :] = NEUTRAL_CHROMA
        for plane, chroma_output in zip(self.chroma_planes, chroma_outputs, strict=False):
            transformed = self._transform_chroma(plane, geometry, output_subsampling=2)
            self._write_limited_range(transformed, _CHROMA_RANGE, chroma_output)

    def to_rgb(self, geometry: Geometry) -> Pixels:
        luma = _apply_geometry(self.to_gray(), geometry)
        if not self.chroma_planes:
            return _convert_color(luma, cv2.COLOR_GRAY2RGB)
        planes = self.chroma_planes
        if not self.is_full_range:
            planes = tuple(_expand_to_full_range(plane, _CHROMA_RANGE) for plane in planes)
        cb, cr = (self._transform_chroma(plane, geometry, output_subsampling=1) for plane in planes)
        return _convert_color(cv2.merge([luma, cr, cb]), cv2.COLOR_YCrCb2RGB)

    def _write_limited_range(self, plane: Array, mapping: _RangeMapping, output: Pixels) -> None:
        if self.is_full_range:
            cv2.convertScaleAbs(plane, output, mapping.gain, mapping.offset)
        else:
            output[:] = plane

    def _transform_chroma(self, plane: Array, geometry: Geometry, output_subsampling: int) -> Array:
        """Apply `geometry` to a chroma plane, giving one sample per `output_subsampling` output pixels on each axis."""
        x_step, y_step = self.subsampling
        x, y, width, height = geometry.crop_box
        if x % x_step or width % x_step or y % y_step or height % y_step:
            # The crop box cuts through chroma samples, so upsample first.
            plane = cv2.resize(plane, None, fx=x_step, fy=y_step)
            x_step = y_step = 1
        cropped = _crop_pixels(plane, (x // x_step, y // y_step, width // x_step, height // y_step))
        output_size = (geometry.width // output_subsampling, geometry.height // output_subsampling)
        return resize_pixels(_rotate_pixels(cropped, geometry.rotation_deg), output_size)


@dataclass(frozen=True)
class RgbImage(Image):
    """Interleaved RGB or BGR. An alpha channel is ignored."""

    is_bgr: bool = False

    def to_gray(self) -> Pixels:
        return _convert_color(self.pixels, cv2.COLOR_BGR2GRAY if self.is_bgr else cv2.COLOR_RGB2GRAY)

    def to_rgb(self, geometry: Geometry) -> Pixels:
        transformed = _apply_geometry(self.pixels, geometry)
        return _convert_color(transformed, cv2.COLOR_BGRA2RGB if self.is_bgr else cv2.COLOR_RGBA2RGB)

    def write_yuv(self, geometry: Geometry, output: Pixels) -> None:
        # OpenCV's own 4:2:0 conversion takes each block's chroma from one corner, which shifts and aliases it.
        transformed = _apply_geometry(self.pixels, geometry)
        luma_output, cb_output, cr_output = split_yuv_planes(output)
        cv2.convertScaleAbs(RgbImage(transformed, self.is_bgr).to_gray(), luma_output, *_LUMA_RANGE)
        half_size = resize_pixels(transformed, (geometry.width // 2, geometry.height // 2))
        _, cr, cb = cv2.split(_convert_color(half_size, cv2.COLOR_BGR2YCrCb if self.is_bgr else cv2.COLOR_RGB2YCrCb))
        cv2.convertScaleAbs(cb, cb_output, *_CHROMA_RANGE)
        cv2.convertScaleAbs(cr, cr_output, *_CHROMA_RANGE)


@dataclass(frozen=True)
class DepthImage(Image):
    """Depth as float32 meters or uint16 millimeters."""

    def to_meters(self, geometry: Geometry) -> Floats32:
        rotated = _rotate_pixels(_crop_pixels(self.pixels, geometry.crop_box), geometry.rotation_deg)
        # Interpolating between two depths would create a surface that does not exist.
        resized = cv2.resize(rotated, (geometry.width, geometry.height), interpolation=cv2.INTER_NEAREST_EXACT)
        return _convert_to_meters(resized)

    def to_gray(self) -> Pixels:
        return _convert_depth_to_gray(_convert_to_meters(self.pixels))

    def to_rgb(self, geometry: Geometry) -> Pixels:
        depth_m = self.to_meters(geometry)
        rgb = _convert_color(cv2.applyColorMap(_convert_depth_to_gray(depth_m), cv2.COLORMAP_TURBO), cv2.COLOR_BGR2RGB)
        rgb[depth_m == 0] = 0
        return rgb


def allocate_yuv(geometry: Geometry) -> Pixels:
    """Return an uninitialized planar 4:2:0 buffer for the output size of `geometry`."""
    return np.empty((geometry.height * 3 // 2, geometry.width), np.uint8)


def split_yuv_planes(yuv: Pixels) -> tuple[Pixels, Pixels, Pixels]:
    """Return views of the Y, Cb and Cr planes of a planar 4:2:0 buffer."""
    height, width = len(yuv) * 2 // 3, yuv.shape[1]
    cb, cr = yuv[height:].reshape(2, height // 2, width // 2)
    return yuv[:height], cb, cr


def resize_pixels(pixels: Array, size: tuple[int, int]) -> Array:
    """Resize to `size`, (width, height), by area averaging when shrinking and bilinearly otherwise."""
    height, width = pixels.shape[:2]
    if (width, height) == size:
        return pixels
    if (width, height) == (size[0], 2 * size[1]):
        # 4:2:2 to 4:2:0 chroma, which most cameras need. This is several times faster than cv2.resize.
        return cv2.addWeighted(pixels[0::2], 0.5, pixels[1::2], 0.5, 0)
    is_shrinking = size[0] <= width and size[1] <= height
    return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA if is_shrinking else cv2.INTER_LINEAR)


def _apply_geometry(pixels: Array, geometry: Geometry) -> Array:
    rotated = _rotate_pixels(_crop_pixels(pixels, geometry.crop_box), geometry.rotation_deg)
    return resize_pixels(rotated, (geometry.width, geometry.height))


def _crop_pixels(pixels: Array, crop_box: CropBox) -> Array:
    x, y, width, height = crop_box
    return pixels[y : y + height, x : x + width]


def _rotate_pixels(pixels: Array, clockwise_deg: int) -> Array:
    return cv2.rotate(pixels, _ROTATION_CODES[clockwise_deg]) if clockwise_deg else pixels


def _convert_color(pixels: Array, opencv_code: int) -> Pixels:
    return np.asarray(cv2.cvtColor(pixels, opencv_code), np.uint8)


def _expand_to_full_range(plane: Array, mapping: _RangeMapping) -> Pixels:
    return np.asarray(cv2.addWeighted(plane, 1 / mapping.gain, plane, 0, -mapping.offset / mapping.gain), np.uint8)


def _convert_to_meters(depth: Array) -> Floats32:
    """Convert uint16 millimeters or float32 meters to meters, with 0 in place of invalid readings."""
    if depth.dtype == np.uint16:
        return np.divide(depth, 1000, dtype=np.float32)
    return np.where(np.isfinite(depth) & (depth > 0), depth, np.float32(0))


def _convert_depth_to_gray(depth_m: Floats32) -> Pixels:
    return np.asarray(cv2.convertScaleAbs(depth_m, alpha=255 / MAX_DISPLAYED_DEPTH_M), np.uint8)
