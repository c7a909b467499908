"""Decode uncompressed sensor_msgs/Image data."""

import cv2
import numpy as np

from clapboard.images.headers import compute_raw_row_layout
from clapboard.images.image import Array, DepthImage, Image, RgbImage, YuvImage
from clapboard.messages.image_header import BAYER_PATTERNS, RAW_ENCODINGS, SEMI_PLANAR_ENCODINGS
from clapboard.messages.streams import ImageMessage

_DEMOSAIC_CODES = {pattern: getattr(cv2, f"COLOR_Bayer{pattern.upper()}2RGB") for pattern in BAYER_PATTERNS}
_CHROMA_FIRST_ENCODINGS = ("yuv422", "uyvy")


def decode_raw_image(message: ImageMessage, encoding: str, is_depth: bool) -> Image:
    """Return the image in `message`, without copying its data where possible. `encoding` is in lower case."""
    dtype, channel_count = RAW_ENCODINGS[encoding]
    stored_dtype = np.dtype((">" if message.is_big_endian else "<") + dtype)
    row_count, stride_bytes = compute_raw_row_layout(message, encoding)
    strides = (stride_bytes, channel_count * stored_dtype.itemsize, stored_dtype.itemsize)
    pixels: Array = np.ndarray((row_count, message.width, channel_count), stored_dtype, message.data, strides=strides)
    # OpenCV needs multi-byte values aligned, and in native byte order.
    pixels = np.require(pixels, np.dtype(dtype), "A")

    if encoding in SEMI_PLANAR_ENCODINGS:
        luma = pixels[: message.height, :, 0]
        chroma = tuple(cv2.split(pixels[message.height :].reshape(message.height // 2, -1, 2)))
        return YuvImage(luma, chroma if encoding == "nv12" else chroma[::-1], is_full_range=False, subsampling=(2, 2))
    if channel_count == 2:
        even_bytes, odd_bytes = cv2.split(pixels)
        luma, interleaved = (odd_bytes, even_bytes) if encoding in _CHROMA_FIRST_ENCODINGS else (even_bytes, odd_bytes)
        chroma = tuple(cv2.split(interleaved.reshape(row_count, -1, 2)))
        return YuvImage(luma, chroma, is_full_range=False, subsampling=(2, 1))
    if channel_count == 1:
        return convert_single_channel(pixels[..., 0], encoding, is_depth)
    return RgbImage(_convert_to_uint8(pixels), is_bgr=not encoding.startswith("rgb"))


def convert_single_channel(pixels: Array, encoding: str, is_depth: bool) -> Image:
    """Interpret single-channel `pixels`, raw or from an image file, as depth, a Bayer mosaic or grayscale."""
    if is_depth and pixels.itemsize > 1:
        return DepthImage(pixels)
    if encoding.startswith("bayer_") and (code := _DEMOSAIC_CODES.get(encoding[6:10])) is not None:
        return RgbImage(cv2.cvtColor(_convert_to_uint8(pixels), code))
    return YuvImage(_convert_to_uint8(pixels))


def _convert_to_uint8(pixels: Array) -> Array:
    return pixels if pixels.itemsize == 1 else cv2.convertScaleAbs(pixels, alpha=255 / 65535)
