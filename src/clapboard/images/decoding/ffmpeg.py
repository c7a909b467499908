"""Open FFmpeg decoders, and convert their frames to `Image`."""

from typing import cast

import av
import numpy as np
from av.video.codeccontext import VideoCodecContext
from av.video.plane import VideoPlane

from clapboard.common.limits import MAX_IMAGE_PIXELS
from clapboard.images.decoding.raw import convert_single_channel
from clapboard.images.headers import is_depth_encoding
from clapboard.images.image import Array, Image, RgbImage, YuvImage
from clapboard.messages.image_header import RAW_ENCODINGS

# Keyed by the suffix of FFmpeg's pixel format name.
_CHROMA_SUBSAMPLING = {"420p": (2, 2), "422p": (2, 1), "444p": (1, 1), "440p": (1, 2), "411p": (4, 1)}
_LUMA_FORMATS = ("yuv420p", "yuvj420p")
# FFmpeg's AVCOL_RANGE_JPEG and AVCOL_SPC_BT709.
_COLOR_RANGE_FULL = 2
_COLORSPACE_BT709 = 1


def open_decoder(codec: str, **options: str) -> VideoCodecContext:
    """Return a single-threaded FFmpeg decoder for `codec`, with error detection and the additional `options`."""
    context = cast(VideoCodecContext, av.CodecContext.create(codec, "r"))
    context.thread_count = 1
    # Without "explode", a truncated image decodes to wrong pixels and no error. With it, the TIFF decoder rejects
    # unknown tags, and the H.264 decoder cannot start inside an open GOP.
    error_detection = "crccheck" if codec in ("tiff", "h264") else "crccheck+explode"
    context.options = {"err_detect": error_detection, "max_pixels": str(MAX_IMAGE_PIXELS), **options}
    return context


def convert_av_frame(frame: av.VideoFrame, encoding: str = "", is_depth: bool = False) -> Image:
    """Return `frame` as an `Image`, without copying its planes where possible.

    `encoding`, the publisher's label, and `is_depth` decide how a single-channel frame is interpreted.
    """
    pixel_format = frame.format.name
    subsampling = _CHROMA_SUBSAMPLING.get(pixel_format.removeprefix("yuv").removeprefix("j"))
    if subsampling and frame.colorspace != _COLORSPACE_BT709:
        luma, *chroma_planes = map(_get_plane_view, frame.planes)
        is_full_range = pixel_format.startswith("yuvj") or frame.color_range == _COLOR_RANGE_FULL
        return YuvImage(luma, tuple(chroma_planes), is_full_range, subsampling)
    if pixel_format == "gray":
        return convert_single_channel(_get_plane_view(frame.planes[0]), encoding, is_depth=False)
    if pixel_format.startswith("gray16"):
        return convert_single_channel(frame.to_ndarray(), encoding, is_depth or is_depth_encoding(encoding))
    # PyAV applies the source's matrix only if the source and destination color spaces differ.
    colorspace = "ITU709" if frame.colorspace == _COLORSPACE_BT709 else "ITU601"
    return RgbImage(
        frame.to_ndarray(
            format="rgb24", src_colorspace=colorspace, dst_colorspace="ITU601", src_color_range=frame.color_range
        )
    )


def convert_packet_frame(frame: av.VideoFrame, encoding: str) -> Image:
    """Return a frame of an H.264 or H.265 topic as an `Image`. `encoding` is that of the packets' `ImageHeader`."""
    if encoding in RAW_ENCODINGS and RAW_ENCODINGS[encoding].channel_count == 1 and frame.format.name in _LUMA_FORMATS:
        return convert_single_channel(_get_plane_view(frame.planes[0]), encoding, is_depth=False)
    return convert_av_frame(frame)


def _get_plane_view(plane: VideoPlane) -> Array:
    return np.ndarray((plane.height, plane.width), np.uint8, plane, strides=(plane.line_size, 1))
