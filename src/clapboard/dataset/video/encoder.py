"""Encodes a short clip to MP4 in memory."""

import io
import math
import os
from collections.abc import Iterator
from itertools import chain

import av
import cv2
import numpy as np
from av.video.stream import VideoStream
from numpy.typing import NDArray

from clapboard.common.arrays import Floats32, Ints
from clapboard.common.runtime_tuning import preserve_scheduling_policy
from clapboard.dataset.model import CameraShape, Codec
from clapboard.dataset.video.container import compute_frame_rate
from clapboard.dataset.video.encoder_settings import select_encoder
from clapboard.dataset.video.histogram import PixelHistogram
from clapboard.dataset.video.pixel_levels import DEFAULT_DEPTH_INFO, DEPTH_CODE_COUNT, parse_depth_scale
from clapboard.errors import ClapboardError
from clapboard.images.clip import Clip
from clapboard.images.image import Array

OUTPUT_BUFFER_BYTES = 1 << 20


def encode_clip(clip: Clip, shape: CameraShape, fps: float, codec: Codec) -> tuple[bytes, Ints]:
    """Return `clip` as the bytes of an MP4 file, and its pixel histogram. Every image must have the size of `shape`."""
    frames = _iter_depth_frames(clip) if shape.depth else _iter_color_frames(clip)
    first_pixels, first_frame = next(frames)
    encoder = select_encoder(shape, codec, _compute_detail(first_pixels[: shape.height]))
    # SVT-AV1 otherwise prints a banner for every video.
    os.environ.setdefault("SVT_LOG", "0")
    histogram = PixelHistogram(len(clip), shape.depth)
    output = io.BytesIO()
    with av.open(output, "w", format="mp4", buffer_size=OUTPUT_BUFFER_BYTES) as container:
        stream = container.add_stream(encoder.library, compute_frame_rate(fps), encoder.options)
        assert isinstance(stream, VideoStream)
        context = stream.codec_context
        context.width, context.height, context.pix_fmt = shape.width, shape.height, encoder.pixel_format
        context.thread_count = 1
        try:
            # Run as root, SVT-AV1 takes real-time priority, which would starve a recorder on the same computer.
            with preserve_scheduling_policy():
                container.start_encoding()
        except av.FFmpegError:
            raise ClapboardError(
                f"{encoder.library} cannot encode {shape.width}x{shape.height} images at {fps:g} fps.",
                advice="Give the camera a standard size with 'resize' in the rig, or choose another --codec.",
            ) from None
        packets = []
        for frame_index, (pixels, frame) in enumerate(chain([(first_pixels, first_frame)], frames)):
            if (frame.width, frame.height) != (shape.width, shape.height):
                raise ClapboardError(
                    f"Images of {frame.width}x{frame.height} cannot join a video of {shape.width}x{shape.height}.",
                    advice="Give the camera one size with 'resize' in the rig.",
                )
            histogram.add_frame(frame_index, pixels)
            frame.pts = frame_index
            packets += stream.encode(frame)
        container.mux(packets + stream.encode(None))
    return output.getvalue(), histogram.counts


def quantize_depth(depth_m: Floats32) -> NDArray[np.uint16]:
    """Return `depth_m` as 12-bit codes on LeRobot's default logarithmic scale. A missing reading (0) becomes code 0."""
    min_m, max_m, shift_m, _ = parse_depth_scale(DEFAULT_DEPTH_INFO)
    codes_per_log_unit = (DEPTH_CODE_COUNT - 1) / math.log((max_m + shift_m) / (min_m + shift_m))
    log_depth = np.log((np.clip(depth_m, min_m, max_m) + shift_m) / (min_m + shift_m))
    return np.asarray(np.rint(log_depth * codes_per_log_unit), np.uint16)


def _compute_detail(luma: Array) -> float:
    """Return the mean absolute horizontal gradient of `luma` plus the vertical one, at half resolution."""
    downscaled = cv2.resize(luma, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA).astype(np.int32)
    return float(sum(np.abs(np.diff(downscaled, axis=axis)).sum() for axis in (0, 1)) / downscaled.size)


def _iter_color_frames(clip: Clip) -> Iterator[tuple[Array, av.VideoFrame]]:
    """Yield each image's planar YUV pixels, and a frame that shares their memory where possible."""
    wrapped_buffer = frame = None
    for yuv in clip.yuv_frames():
        # PyAV 15 can wrap a buffer only if the image height is a multiple of 4, which is 6 rows of planar YUV.
        if len(yuv) % 6:
            frame = av.VideoFrame.from_ndarray(yuv, format="yuv420p")
        elif frame is None or yuv is not wrapped_buffer:
            wrapped_buffer = np.ascontiguousarray(yuv)
            frame = av.VideoFrame.from_numpy_buffer(wrapped_buffer, format="yuv420p")
        yield yuv, frame


def _iter_depth_frames(clip: Clip) -> Iterator[tuple[Array, av.VideoFrame]]:
    """Yield each image's 12-bit depth codes, and a frame that holds a copy of them."""
    for depth_m in clip.depth_frames():
        codes = quantize_depth(depth_m)
        frame = av.VideoFrame(codes.shape[1], codes.shape[0], "gray12le")
        plane = frame.planes[0]
        np.ndarray(codes.shape, "<u2", plane, strides=(plane.line_size, 2))[:] = codes
        yield codes, frame
