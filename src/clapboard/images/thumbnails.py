"""Small grayscale versions of recorded frames, for measuring motion and exposure."""

from collections.abc import Iterator

import numpy as np

from clapboard.common.arrays import Ints, Pixels
from clapboard.images.frame_reader import FrameReader
from clapboard.images.image import resize_pixels
from clapboard.messages.streams import ImageStream

# FFmpeg can decode a JPEG directly at 1/2, 1/4 or 1/8 of its size.
MAX_JPEG_DOWNSCALE_LOG2 = 3


def iter_gray_thumbnails(stream: ImageStream, frame_indexes: Ints, max_width: int) -> Iterator[Pixels | None]:
    """Yield each of `frame_indexes` uncropped and unrotated, at most `max_width` wide, or None if it is corrupt.

    All thumbnails have the same size.
    """
    frame_indexes = np.asarray(frame_indexes, np.int64)
    reader = FrameReader.from_stream(stream, frame_indexes)
    stream_info = reader.stream_info
    width = min(max_width, stream_info.width)
    size = (width, max(1, round(stream_info.height * width / stream_info.width)))
    # Downscaling would mix the colors of a Bayer mosaic before it is demosaiced.
    downscale_log2 = 0 if stream_info.encoding.startswith("bayer") else (stream_info.width // width).bit_length() - 1
    for image in reader.iter_images(frame_indexes, min(downscale_log2, MAX_JPEG_DOWNSCALE_LOG2)):
        yield None if image is None else resize_pixels(image.to_gray(), size).copy()
