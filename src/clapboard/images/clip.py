"""The interface of one camera's frames for one episode."""

from collections.abc import Iterator
from typing import Protocol

from clapboard.common.arrays import Floats32, Pixels


class Clip(Protocol):
    """A lazy sequence with one frame per dataset row. It is small and picklable, so that any worker can decode it."""

    @property
    def corrupt_frames(self) -> frozenset[int]:
        """The source frame indexes that iterating this object has failed to decode, and replaced with a neighbor."""

    def __len__(self) -> int: ...

    def compute_digest(self) -> str:
        """Return a digest that is equal only for clips with the same pixels in the same order."""

    def slice_rows(self, start: int, stop: int) -> "Clip":
        """Return the clip of the rows from `start` up to, but excluding, `stop`."""

    def yuv_frames(self) -> Iterator[Pixels]:
        """Yield limited-range BT.601 planar 4:2:0 frames, [height * 3 / 2, width]. The buffer may be reused."""

    def rgb_frames(self) -> Iterator[Pixels]:
        """Yield RGB frames, [height, width, 3]."""

    def depth_frames(self) -> Iterator[Floats32]:
        """Yield depth frames, [height, width] in meters with 0 for no reading. Only depth cameras support this."""
