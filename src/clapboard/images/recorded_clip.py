"""The `Clip` of a recorded camera."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import repeat
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import xxhash

from clapboard.common.arrays import Floats32, Ints, Pixels
from clapboard.errors import ClapboardError
from clapboard.images.frame_reader import FrameReader
from clapboard.images.geometry import Geometry, compute_geometry
from clapboard.images.headers import UnreadableImageError
from clapboard.messages.streams import ImageStream

if TYPE_CHECKING:
    from clapboard.images.image import Image
    from clapboard.rig.features import Camera

Frame = TypeVar("Frame")

# Increment this whenever the same messages decode to different pixels, so that cached videos are not reused.
PIXELS_VERSION = 1
# The text that is hashed into every dataset's content version. It is a stored format: its words name no Python
# identifiers, and changing any character changes the version of datasets whose content is the same.
_DIGEST_HEADER_FORMAT = (
    "({version:d}, PictureSource(codec={codec!r}, encoding={encoding!r}, width={source_width:d}, "
    "height={source_height:d}, depth={is_depth}, parameter_sets={parameter_sets!r}), "
    "Geometry(box=({box[0]:d}, {box[1]:d}, {box[2]:d}, {box[3]:d}), rotate={rotation_deg:d}, width={width:d}, "
    "height={height:d}), {allows_size_change})"
)
# This many consecutive frames of a different size mean that the camera changed its mode. Fewer count as corrupt.
_MIN_SIZE_CHANGE_FRAME_COUNT = 3
# Sides are integers, so equal aspect ratios can differ by this fraction: 848x480 and 1280x720.
_ASPECT_RATIO_TOLERANCE = 0.01


def build_recorded_clip(stream: ImageStream, camera: "Camera | None", frame_indexes: Ints) -> "RecordedClip":
    """Return the clip whose rows show `frame_indexes` of `stream`, with the crop, rotation and size of `camera`."""
    frame_indexes = np.asarray(frame_indexes, np.int64)
    reader = FrameReader.from_stream(stream, frame_indexes)
    geometry = compute_geometry(camera, reader.stream_info.width, reader.stream_info.height)
    allows_size_change = bool(camera and camera.resize and not camera.crop)
    return RecordedClip(reader, frame_indexes, geometry, allows_size_change)


def read_rgb_frame(stream: ImageStream, camera: "Camera | None", frame_index: int) -> Pixels:
    """Return one frame of `stream` as RGB, [height, width, 3]. Raise `UnreadableImageError` if it is corrupt."""
    clip = build_recorded_clip(stream, camera, np.array([frame_index]))
    (rgb,) = clip.rgb_frames()
    if clip.corrupt_frames:
        raise UnreadableImageError(f"Frame {frame_index} of {stream.topic} is corrupt. Choose another frame.")
    return rgb


@dataclass(frozen=True)
class RecordedClip:
    """A `Clip` that decodes its frames from a recording. That protocol documents the public methods."""

    reader: FrameReader
    # The source frame of each row.
    frame_indexes: Ints
    geometry: Geometry
    # Whether uncropped images are resized, so that frames of any size with the stream's aspect ratio are accepted.
    allows_size_change: bool
    _corrupt_frames: set[int] = field(default_factory=set)

    @property
    def corrupt_frames(self) -> frozenset[int]:
        return frozenset(self._corrupt_frames)

    def __len__(self) -> int:
        return len(self.frame_indexes)

    def compute_digest(self) -> str:
        """Return a hex digest of what determines the pixels: the source frames, their format and the geometry."""
        stream_info = self.reader.stream_info
        header = _DIGEST_HEADER_FORMAT.format(
            version=PIXELS_VERSION,
            codec=stream_info.codec,
            encoding=stream_info.encoding,
            source_width=stream_info.width,
            source_height=stream_info.height,
            is_depth=stream_info.is_depth,
            parameter_sets=stream_info.parameter_sets,
            box=self.geometry.crop_box,
            rotation_deg=self.geometry.rotation_deg,
            width=self.geometry.width,
            height=self.geometry.height,
            allows_size_change=self.allows_size_change,
        )
        digest = xxhash.xxh3_128(header.encode())
        for array in (self.frame_indexes, self.reader.digests, self.reader.is_corrupt):
            digest.update(array.tobytes())
        return digest.hexdigest()

    def slice_rows(self, start: int, stop: int) -> "RecordedClip":
        frame_indexes = self.frame_indexes[start:stop]
        reader = self.reader.select_frames(frame_indexes)
        return RecordedClip(reader, frame_indexes, self.geometry, self.allows_size_change)

    def yuv_frames(self) -> Iterator[Pixels]:
        from clapboard.images.image import allocate_yuv

        yuv = allocate_yuv(self.geometry)

        def render_yuv(image: "Image", geometry: Geometry) -> Pixels:
            image.write_yuv(geometry, yuv)
            return yuv

        return self._iter_rows(render_yuv)

    def rgb_frames(self) -> Iterator[Pixels]:
        return self._iter_rows(lambda image, geometry: image.to_rgb(geometry))

    def depth_frames(self) -> Iterator[Floats32]:
        return self._iter_rows(lambda image, geometry: image.to_meters(geometry))

    def _iter_rows(self, render_frame: "Callable[[Image, Geometry], Frame]") -> Iterator[Frame]:
        """Yield one rendered frame per row, rendering each run of identical frames once.

        A corrupt frame is replaced by the previous valid one, or at the start by the next. With neither, it is black.
        """
        run_starts = np.flatnonzero(np.diff(self.frame_indexes, prepend=-1))
        run_lengths = np.diff(run_starts, append=len(self.frame_indexes)).tolist()
        frame = rendered_image = None
        pending_row_count = 0
        for run_length, decoded in zip(run_lengths, self._iter_images(self.frame_indexes[run_starts]), strict=True):
            pending_row_count += run_length
            if decoded:
                image, geometry = decoded
                if image is not rendered_image:
                    frame, rendered_image = render_frame(image, geometry), image
            if frame is not None:
                yield from repeat(frame, pending_row_count)
                pending_row_count = 0
        if pending_row_count:
            yield from repeat(render_frame(self._build_black_image(), self.geometry), pending_row_count)

    def _iter_images(self, frame_indexes: Ints) -> "Iterator[tuple[Image, Geometry] | None]":
        """Yield each frame's image with its geometry. For a corrupt frame, record its index and yield None."""
        from clapboard.images.image import DepthImage

        wrong_size_frames: list[int] = []
        for frame_index, image in zip(frame_indexes.tolist(), self.reader.iter_images(frame_indexes), strict=True):
            if image is not None and isinstance(image, DepthImage) == self.reader.stream_info.is_depth:
                if geometry := self._find_geometry(image.size):
                    wrong_size_frames.clear()
                    yield image, geometry
                    continue
                wrong_size_frames.append(frame_index)
                if len(wrong_size_frames) >= _MIN_SIZE_CHANGE_FRAME_COUNT:
                    raise self._build_size_change_error(image.size, wrong_size_frames[0])
            self._corrupt_frames.add(frame_index)
            yield None

    def _find_geometry(self, size: tuple[int, int]) -> Geometry | None:
        """Return the geometry for a frame of `size`, (width, height), or None if that size is not accepted."""
        stream_info = self.reader.stream_info
        if size == (stream_info.width, stream_info.height):
            return self.geometry
        if self.allows_size_change and self._has_stream_aspect_ratio(size):
            return replace(self.geometry, crop_box=(0, 0, *size))
        return None

    def _has_stream_aspect_ratio(self, size: tuple[int, int]) -> bool:
        (width, height), stream_info = size, self.reader.stream_info
        return abs(width * stream_info.height / (height * stream_info.width) - 1) <= _ASPECT_RATIO_TOLERANCE

    def _build_size_change_error(self, size: tuple[int, int], frame_index: int) -> ClapboardError:
        (width, height), stream_info = size, self.reader.stream_info
        advice = "Exclude the takes of the later size, with `clapboard review` or --annotations."
        if self._has_stream_aspect_ratio(size):
            advice += " To keep them instead, give the camera a 'resize' and no 'crop' in the rig."
        return ClapboardError(
            f"The images of {self.reader.topic} in {self.reader.refs.files[0]} start at "
            f"{stream_info.width}x{stream_info.height}, but are {width}x{height} at frame {frame_index}. {advice}"
        )

    def _build_black_image(self) -> "Image":
        from clapboard.images.image import DepthImage, YuvImage

        stream_info = self.reader.stream_info
        shape = (stream_info.height, stream_info.width)
        return DepthImage(np.zeros(shape, np.uint16)) if stream_info.is_depth else YuvImage(np.zeros(shape, np.uint8))
