"""Histograms of sampled video pixels, from which a camera's statistics are computed."""

from pathlib import Path

import cv2
import numpy as np

from clapboard.common.arrays import Ints
from clapboard.dataset.video.container import open_video, translate_video_errors
from clapboard.dataset.video.pixel_levels import DEPTH_CODE_COUNT, RGB_LEVELS, count_levels
from clapboard.images.image import Array, split_yuv_planes

# Every eighth frame is sampled, at about this width. LeRobot also computes camera statistics from a sample.
FRAME_STRIDE = 8
SAMPLED_WIDTH_PX = 160


class PixelHistogram:
    """Counts the sampled pixels of a video of `frame_count` frames in `counts`, which is [channels, bins].

    Each sampled frame is weighted by the number of frames that it represents, so histograms of videos with different
    lengths can be added.
    """

    def __init__(self, frame_count: int, is_depth: bool) -> None:
        self._frame_count = frame_count
        self._is_depth = is_depth
        self.counts: Ints = np.zeros((1, DEPTH_CODE_COUNT) if is_depth else (3, len(RGB_LEVELS)), np.int64)

    def add_frame(self, frame_index: int, pixels: Array) -> None:
        """Count `pixels`, which are planar YUV 4:2:0 or depth codes, if `frame_index` is one of the sampled frames."""
        if frame_index % FRAME_STRIDE:
            return
        stride = max(1, pixels.shape[1] // SAMPLED_WIDTH_PX)
        samples = pixels[::stride, ::stride, None] if self._is_depth else _sample_rgb(pixels, stride)
        weight = min(FRAME_STRIDE, self._frame_count - frame_index)
        self.counts += weight * count_levels(samples, self.counts.shape[1])


def _sample_rgb(yuv: Array, stride: int) -> Array:
    """Return about every `stride`th pixel on both axes as RGB. Only the sampled pairs of rows are converted."""
    luma, chroma_blue, chroma_red = split_yuv_planes(yuv)
    # One row of each chroma plane belongs to two rows of luma.
    planes = (luma.reshape(len(chroma_blue), -1), chroma_blue, chroma_red)
    sampled_yuv = np.concatenate([plane[:: max(1, stride // 2)].ravel() for plane in planes]).reshape(-1, yuv.shape[1])
    return cv2.cvtColor(sampled_yuv, cv2.COLOR_YUV2RGB_I420)[::2, ::stride]


def compute_video_histogram(path: Path, frame_count: int, depth: bool) -> Ints:
    """Return the histogram of a video file that holds one episode. Only the sampled keyframes are decoded.

    `depth` says whether the file holds depth codes instead of color.
    """
    histogram = PixelHistogram(frame_count, depth)
    with translate_video_errors(path), open_video(path) as container:
        stream = container.streams.video[0]
        frame_index = 0
        for packet_index, packet in enumerate(container.demux(stream)):
            # The empty packet at the end flushes the decoder.
            if packet.size and (packet_index % FRAME_STRIDE or not packet.is_keyframe):
                continue
            for frame in stream.decode(packet):
                plane = frame.planes[0]
                pixels: Array = (
                    np.ndarray((frame.height, frame.width), "<u2", plane, strides=(plane.line_size, 2))
                    if depth
                    else frame.to_ndarray(format="yuv420p")
                )
                histogram.add_frame(frame_index, pixels)
                frame_index += FRAME_STRIDE
    return histogram.counts
