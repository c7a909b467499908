"""Implementations of the `Clip` protocol that read images from a dataset's files."""

import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import av
import numpy as np
import xxhash
from av.container import InputContainer
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter
from numpy.typing import NDArray

from clapboard.common.arrays import Floats32, Pixels
from clapboard.common.files.identity import FileIdentity
from clapboard.dataset.errors import CorruptDatasetError, translate_read_errors
from clapboard.dataset.model import CameraShape
from clapboard.dataset.video.container import open_video, translate_video_errors
from clapboard.dataset.video.pixel_levels import DEPTH_CODE_COUNT, compute_depth_levels_m

if TYPE_CHECKING:
    from clapboard.dataset.lerobot.data_file import DataFile

# FFmpeg's AVCOL_SPC_BT709.
BT709_COLORSPACE = 1
MAX_IDLE_CONTAINERS = 16
MAX_CACHED_DATA_FILES = 4
# Added to a seek target, so that rounding does not select the keyframe before it.
SEEK_MARGIN_ROWS = 0.01
# How much earlier to seek again when a seek lands after the requested frame.
SEEK_BACKOFF_S = 1
ClipT = TypeVar("ClipT", bound="FileClip")


@dataclass(frozen=True)
class FileClip:
    """Rows `start` to `stop - 1` of one camera's images in the file at `path`. A subclass decodes them."""

    path: Path
    shape: CameraShape
    start: int
    stop: int

    @property
    def corrupt_frames(self) -> frozenset[int]:
        """Always empty, because an image that fails to decode raises `CorruptDatasetError`."""
        return frozenset()

    def __len__(self) -> int:
        return self.stop - self.start

    def compute_digest(self) -> str:
        """Return a digest that changes if the file, the row range or any decoding parameter does."""
        with translate_read_errors(self.path):
            file_values = [str(self.path), *FileIdentity.from_path(self.path)]
        clip_values = [self.shape.width, self.shape.height, self.shape.depth, self.start, self.stop]
        encoded = json.dumps([file_values, clip_values, self._list_decoding_parameters()], sort_keys=True).encode()
        return xxhash.xxh3_128_hexdigest(encoded)

    def slice_rows(self: ClipT, start: int, stop: int) -> ClipT:
        """Return rows `start` to `stop - 1` of this clip as a new clip."""
        return replace(self, start=self.start + start, stop=min(self.start + stop, self.stop))

    def rgb_frames(self) -> Iterator[Pixels]:
        """Yield each row's image as uint8 [height, width, 3]."""
        raise NotImplementedError

    def yuv_frames(self) -> Iterator[Pixels]:
        """Yield each row's image as limited-range BT.601 planar 4:2:0, without an odd last row or column."""
        return (self._convert_to_yuv(rgb) for rgb in self.rgb_frames())

    def depth_frames(self) -> Iterator[Floats32]:
        """Yield each row's depth image as [height, width] in meters, with 0 where there is no reading."""
        raise CorruptDatasetError(f"{self.path} holds color images, not depth.", path=self.path)

    def _list_decoding_parameters(self) -> list[object]:
        """Return the subclass's JSON values that select or change the pixels, for `compute_digest`."""
        raise NotImplementedError

    def _convert_to_yuv(self, rgb: Pixels) -> Pixels:
        from clapboard.images.geometry import Geometry
        from clapboard.images.image import RgbImage, allocate_yuv

        shape = self.shape.trim_to_even()
        crop_box = (0, 0, shape.width, shape.height)
        geometry = Geometry(crop_box=crop_box, rotation_deg=0, width=shape.width, height=shape.height)
        yuv = allocate_yuv(geometry)
        RgbImage(rgb).write_yuv(geometry, yuv)
        return yuv

    def _validate_size(self, width: int, height: int) -> None:
        if (width, height) != (self.shape.width, self.shape.height):
            raise ValueError(f"an image is {width}x{height}, not {self.shape.width}x{self.shape.height}")

    def _decode_image(self, encoded: bytes) -> Pixels:
        """Decode a JPEG or PNG to RGB, and check that it has the clip's size."""
        rgb = decode_image(encoded)
        self._validate_size(rgb.shape[1], rgb.shape[0])
        return rgb


def decode_image(encoded: bytes) -> Pixels:
    """Decode a JPEG or PNG to uint8 [height, width, 3] RGB. Raises ValueError if it is invalid."""
    import cv2

    bgr = cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_COLOR) if encoded else None
    if bgr is None:
        raise ValueError("an image does not decode")
    return np.asarray(cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB), np.uint8)


@dataclass(frozen=True)
class VideoClip(FileClip):
    """Images in an MP4 file. Row r of the episode is the frame that is presented at `from_s + r / fps`."""

    from_s: float = 0.0
    fps: float = 30.0
    # The feature's `info` block, which has the depth scale.
    info: dict[str, Any] = field(default_factory=dict)

    def get_row_time_s(self, row: int) -> float:
        """Return the time in the video of the episode's `row`."""
        return self.from_s + row / self.fps

    def iter_video_frames(self) -> Iterator[av.VideoFrame]:
        """Yield each row's decoded frame. Raises CorruptDatasetError if the video has no frame at a row's time."""
        if not len(self):
            return
        with translate_video_errors(self.path), _borrow_container(self.path) as container:
            row = self.start
            # Half a row, or half a frame if the video has a higher rate than the rows.
            tolerance_rows = 0.5 * min(1, self.fps / float(container.streams.video[0].average_rate or self.fps))
            for time_rows, frame in self._decode_from_keyframe(container):
                if time_rows < row - tolerance_rows:
                    continue
                if time_rows > row + tolerance_rows:
                    break
                self._validate_size(frame.width, frame.height)
                yield frame
                row += 1
                if row == self.stop:
                    return
            raise ValueError(f"it has no frame at {self.get_row_time_s(row):.3f} s, for row {row} of an episode")

    def _decode_from_keyframe(self, container: InputContainer) -> Iterator[tuple[float, av.VideoFrame]]:
        """Yield (time in rows, frame) to the end of the video, from a keyframe at or before the clip's first row."""
        stream = container.streams.video[0]
        time_base_s = float(stream.time_base or 0)
        start_rows = self.start + SEEK_MARGIN_ROWS
        seek_pts = round((self.from_s + start_rows / self.fps) / time_base_s)
        while True:
            container.seek(max(seek_pts, 0), stream=stream)
            for frame_index, frame in enumerate(container.decode(stream)):
                time_rows = ((frame.pts or 0) * time_base_s - self.from_s) * self.fps
                # With B-frames, the keyframe that a seek finds can be presented after the requested frame.
                if frame_index == 0 and time_rows > start_rows and seek_pts > 0:
                    break
                yield time_rows, frame
            else:
                return
            seek_pts -= round(SEEK_BACKOFF_S / time_base_s)

    def rgb_frames(self) -> Iterator[Pixels]:
        """Yield each row's image as uint8 [height, width, 3], converted by the video's color space and range."""
        reformatter = VideoReformatter()
        return (_convert_to_rgb(frame, reformatter) for frame in self.iter_video_frames())

    def yuv_frames(self) -> Iterator[Pixels]:
        """Yield each row's image as limited-range BT.601 planar 4:2:0. Other formats are converted through RGB."""
        reformatter = VideoReformatter()
        for frame in self.iter_video_frames():
            if is_bt601_yuv420(frame):
                yield np.asarray(frame.to_ndarray(), np.uint8)
            else:
                yield self._convert_to_yuv(_convert_to_rgb(frame, reformatter))

    def iter_depth_codes(self) -> Iterator[NDArray[np.uint16]]:
        """Yield each row's depth image as [height, width] 12-bit codes."""
        for frame in self.iter_video_frames():
            if frame.format.name != "gray12le":
                raise CorruptDatasetError(f"{self.path} holds {frame.format.name} images, not depth.", path=self.path)
            codes = np.frombuffer(frame.planes[0], np.uint16).reshape(frame.height, -1)[:, : frame.width]
            yield np.minimum(codes, DEPTH_CODE_COUNT - 1)

    def depth_frames(self) -> Iterator[Floats32]:
        """Yield each row's depth image as [height, width] in meters. Code 0, which means no reading, becomes 0."""
        levels_m = compute_depth_levels_m(self.info).astype(np.float32)
        levels_m[0] = 0
        return (levels_m[codes] for codes in self.iter_depth_codes())

    def _list_decoding_parameters(self) -> list[object]:
        return ["video", float(self.from_s), float(self.fps), self.info]


def is_bt601_yuv420(frame: av.VideoFrame) -> bool:
    """Return whether `frame` is limited-range BT.601 4:2:0 with even sides, which all LeRobot decoders read alike."""
    return (
        frame.width % 2 == frame.height % 2 == 0
        and frame.format.name == "yuv420p"
        and frame.color_range != ColorRange.JPEG
        and frame.colorspace != BT709_COLORSPACE
    )


def _convert_to_rgb(frame: av.VideoFrame, reformatter: VideoReformatter) -> Pixels:
    rgb_frame = reformatter.reformat(
        frame,
        format="rgb24",
        src_colorspace=Colorspace.ITU709 if frame.colorspace == BT709_COLORSPACE else Colorspace.ITU601,
        src_color_range="JPEG" if frame.color_range == ColorRange.JPEG else "MPEG",
        dst_color_range="JPEG",
    )
    return np.asarray(rgb_frame.to_ndarray(), np.uint8)


# Open containers that no reader is using, least recently used first.
_idle_containers: dict[object, InputContainer] = {}
_idle_containers_lock = threading.Lock()


@contextmanager
def _borrow_container(path: Path) -> Iterator[InputContainer]:
    """Yield an open container of `path` for exclusive use, and then return it to the pool of idle containers.

    Opening a video costs more than decoding one frame of it.
    """
    # A forked process must not share a file offset with its parent.
    key = (os.getpid(), path, FileIdentity.from_path(path))
    with _idle_containers_lock:
        container = _idle_containers.pop(key, None)
    if container is None:
        container = open_video(path)
        # Decoder threads do not survive the fork of a data loader.
        container.streams.video[0].codec_context.thread_count = 1
    yield container
    with _idle_containers_lock:
        _idle_containers[key] = container
        if len(_idle_containers) > MAX_IDLE_CONTAINERS:
            del _idle_containers[next(iter(_idle_containers))]


@dataclass(frozen=True)
class ParquetClip(FileClip):
    """PNG or JPEG images in the column `key` of a data file, which is how LeRobot stores cameras without video."""

    key: str = ""
    episode_index: int = 0

    def rgb_frames(self) -> Iterator[Pixels]:
        """Yield each row's image as uint8 [height, width, 3]."""
        with translate_read_errors(self.path):
            data_file = _open_data_file(self.path, FileIdentity.from_path(self.path), self.key)
            column = data_file.read_episode_rows(self.episode_index, [self.key])[self.key]
            for row in range(self.start, self.stop):
                yield self._decode_image(column[row].as_py()["bytes"])

    def _list_decoding_parameters(self) -> list[object]:
        return ["parquet", self.key, self.episode_index]


@lru_cache(maxsize=MAX_CACHED_DATA_FILES)
def _open_data_file(path: Path, identity: FileIdentity, key: str) -> "DataFile":
    """Open `path`. `identity` and `key` only extend the cache key, so that each column caches its own row group."""
    from clapboard.dataset.lerobot.data_file import DataFile

    return DataFile(path)
