"""Validates the bytes of a V4L2 buffer, and converts them to what the camera node publishes."""

from typing import NamedTuple

import cv2
import numpy as np
import videodev2 as v4l2

from clapboard.devices.cameras.jpeg import extract_complete_jpeg
from clapboard.devices.cameras.v4l2.device import PixelFormat


class _RawLayout(NamedTuple):
    """How OpenCV reads an uncompressed format."""

    # None if the pixels are already BGR.
    conversion_code: int | None
    bytes_per_pixel: int
    # Rows in the buffer per row of the image. 4:2:0 formats store their chroma below the luma.
    row_ratio: float = 1
    # Whether U and V are separate planes, whose stride is half of the luma's.
    is_planar: bool = False


JPEG_FOURCCS = (v4l2.V4L2_PIX_FMT_MJPEG, v4l2.V4L2_PIX_FMT_JPEG)
# In order of preference.
_RAW_LAYOUTS = {
    v4l2.V4L2_PIX_FMT_YUYV: _RawLayout(cv2.COLOR_YUV2BGR_YUYV, 2),
    v4l2.V4L2_PIX_FMT_UYVY: _RawLayout(cv2.COLOR_YUV2BGR_UYVY, 2),
    v4l2.V4L2_PIX_FMT_BGR24: _RawLayout(None, 3),
    v4l2.V4L2_PIX_FMT_RGB24: _RawLayout(cv2.COLOR_RGB2BGR, 3),
    v4l2.V4L2_PIX_FMT_NV12: _RawLayout(cv2.COLOR_YUV2BGR_NV12, 1, 1.5),
    v4l2.V4L2_PIX_FMT_NV21: _RawLayout(cv2.COLOR_YUV2BGR_NV21, 1, 1.5),
    v4l2.V4L2_PIX_FMT_YUV420: _RawLayout(cv2.COLOR_YUV2BGR_I420, 1, 1.5, is_planar=True),
    v4l2.V4L2_PIX_FMT_YVU420: _RawLayout(cv2.COLOR_YUV2BGR_YV12, 1, 1.5, is_planar=True),
    v4l2.V4L2_PIX_FMT_XBGR32: _RawLayout(cv2.COLOR_BGRA2BGR, 4),
    v4l2.V4L2_PIX_FMT_ABGR32: _RawLayout(cv2.COLOR_BGRA2BGR, 4),
    v4l2.V4L2_PIX_FMT_SBGGR8: _RawLayout(cv2.COLOR_BayerBGGR2BGR, 1),
    v4l2.V4L2_PIX_FMT_SGBRG8: _RawLayout(cv2.COLOR_BayerGBRG2BGR, 1),
    v4l2.V4L2_PIX_FMT_SGRBG8: _RawLayout(cv2.COLOR_BayerGRBG2BGR, 1),
    v4l2.V4L2_PIX_FMT_SRGGB8: _RawLayout(cv2.COLOR_BayerRGGB2BGR, 1),
    v4l2.V4L2_PIX_FMT_GREY: _RawLayout(cv2.COLOR_GRAY2BGR, 1),
}
# For each `format` of the rig, the pixel formats that can provide it, in order of preference.
FOURCCS_BY_FORMAT = {"mjpeg": JPEG_FOURCCS, "uncompressed": (*_RAW_LAYOUTS, *JPEG_FOURCCS)}


def extract_jpeg(data: bytes, pixel_format: PixelFormat) -> bytes | None:
    """Return the JPEG in `data`, or None if it is incomplete or its size differs from that of `pixel_format`."""
    jpeg = extract_complete_jpeg(data)
    return jpeg.data if jpeg and (jpeg.width, jpeg.height) == (pixel_format.width, pixel_format.height) else None


def convert_to_bgr(data: bytes, pixel_format: PixelFormat) -> bytes | None:
    """Return `data` as rows of BGR pixels without padding, or None if it is incomplete."""
    fourcc, width, height, stride_bytes = pixel_format
    if fourcc in JPEG_FOURCCS:
        jpeg = extract_jpeg(data, pixel_format)
        decoded = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR) if jpeg else None
        return None if decoded is None else decoded.tobytes()
    code, bytes_per_pixel, row_ratio, is_planar = _RAW_LAYOUTS[fourcc]
    row_count, stride_bytes = round(height * row_ratio), stride_bytes or width * bytes_per_pixel
    if len(data) < row_count * stride_bytes:
        return None
    pixels = np.ndarray((row_count, width, bytes_per_pixel), np.uint8, data, strides=(stride_bytes, bytes_per_pixel, 1))
    if is_planar and stride_bytes != width:
        chroma = np.ndarray((height, width // 2), np.uint8, data, height * stride_bytes, (stride_bytes // 2, 1))
        pixels = np.concatenate([pixels[:height], chroma.reshape(-1, width, 1)])
    return (pixels if code is None else cv2.cvtColor(pixels, code)).tobytes()
