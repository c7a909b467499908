"""The data types that readers return: numeric streams as arrays, and image streams as times and file offsets."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from clapboard.common.arrays import Bools, Floats, Ints

if TYPE_CHECKING:
    from clapboard.messages.codec import Codec


class ReceivedMessage(NamedTuple):
    """A serialized message with what the middleware reports about it."""

    payload: bytes
    # Wall-clock times on the subscriber's and the publisher's computer.
    receive_ns: int
    publish_ns: int
    # The publisher's sequence number, or 0 if it is not reported.
    sequence: int


@dataclass(frozen=True)
class MessageTimes:
    """The times of a stream's samples: one array element per sample, in arrival order."""

    # header.stamp; 0 if the type has no header.
    stamp_ns: Ints
    # On the recorder's wall clock (MCAP log_time).
    receive_ns: Ints
    # The index of the sample's message on its topic, from 0.
    message_index: Ints

    def __len__(self) -> int:
        return len(self.receive_ns)

    def select_samples(self, selection: Ints | Bools | slice) -> "MessageTimes":
        """Return the times of the samples at `selection`: indexes, a mask or a slice."""
        return MessageTimes(self.stamp_ns[selection], self.receive_ns[selection], self.message_index[selection])


@dataclass(frozen=True)
class NumericStream:
    """The columns of a source that always arrive in the same messages. Values are finite, in the dataset's units."""

    times: MessageTimes
    # Indexes into `NumericData.names`.
    columns: tuple[int, ...]
    # [len(times), len(columns)]
    values: Floats
    # For a trajectory: each sample's time relative to the time of its message.
    time_from_start_ns: Ints | None = None
    # For a trajectory of positions: [len(times), velocity or acceleration, len(columns)], with NaN where a point lacks
    # them. None if all points do.
    derivatives: Floats | None = None


@dataclass(frozen=True)
class NumericData:
    """All samples of one source of the rig. Joints from several publishers form several streams."""

    topic: str
    names: tuple[str, ...]
    streams: tuple[NumericStream, ...]
    # The (x, y, z, w) column indexes of each orientation.
    quaternion_columns: tuple[tuple[int, int, int, int], ...] = ()
    # Messages for the user about excluded samples, such as those that are not finite.
    warnings: tuple[str, ...] = ()
    # Each distinct, non-empty `header.frame_id` of a stamped pose, twist or transform. Empty for other types.
    frames: tuple[str, ...] = ()


@dataclass(frozen=True)
class ImageMessage:
    """An image as it was published, not yet decoded."""

    # Image.encoding, or the format of a compressed image or video packet, exactly as published.
    encoding: str
    data: bytes | memoryview
    is_compressed: bool
    # The remaining fields describe raw images only. `step` is the number of bytes per row.
    width: int = 0
    height: int = 0
    step: int = 0
    is_big_endian: bool = False


@dataclass(frozen=True)
class ImageRefs:
    """The locations of image messages on disk. Any process that can access `files` can pass this to `read_images`."""

    files: tuple[str, ...]
    # One record per message, in a format that is private to `clapboard.recording.image_reader`.
    locations: NDArray[Any]
    codec: "Codec"

    def __len__(self) -> int:
        return len(self.locations)

    def select_frames(self, selection: Ints | Bools | slice) -> "ImageRefs":
        """Return the references at `selection`: frame indexes, a mask or a slice."""
        return ImageRefs(self.files, self.locations[selection], self.codec)


@dataclass(frozen=True)
class ImageStream:
    """Every message of a camera topic. Each array is indexed by frame."""

    topic: str
    times: MessageTimes
    refs: ImageRefs
    # Found corrupt without decoding, such as a truncated JPEG or a raw image with too few bytes.
    is_corrupt: Bools
    # The image data is byte for byte that of the previous frame.
    is_repeated: Bools
    # A content hash for cache keys. It does not change when the recording grows or is moved.
    digests: NDArray[np.uint64]
