"""What every source of frames delivers."""

from typing import Literal, NamedTuple

# The kernel stamps each frame, so time spent in a buffer does not affect its timestamp.
BUFFER_COUNT = 10

# What a frame's timestamp refers to. This is the `stamp` value in a camera's diagnostics.
StampKind = Literal["kernel", "camera", "arrival", "file"]


class CameraFrame(NamedTuple):
    """A valid frame and its wall-clock timestamp."""

    stamp_ns: int
    # A JPEG, or rows of BGR pixels.
    data: bytes
    width: int
    height: int
    # It counts lost and corrupt frames too, from any start.
    sequence_number: int
