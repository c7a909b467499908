"""The in-memory form of a dataset, which every writer takes and the reader returns."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from numpy.typing import NDArray

from clapboard.common.arrays import Ints
from clapboard.images.clip import Clip
from clapboard.rig.timing import ImageTiming

Codec = Literal["h264", "av1"]
DatasetFormat = Literal["lerobot", "lerobot-v2.1", "hdf5", "npz"]
# RGBA. A longer axis of a stored image is its height or width, which tells the two channel orders apart.
MAX_CHANNEL_COUNT = 4


@dataclass(frozen=True)
class Column:
    """A numeric feature. If `names` is None, it is one scalar per row, such as next.done."""

    # One name per value of a row.
    names: tuple[str, ...] | None
    # The name of a NumPy dtype. Exports use float32, bool and int64.
    dtype: str = "float32"

    @property
    def width(self) -> int:
        """The number of values per row."""
        return len(self.names) if self.names else 1


@dataclass(frozen=True)
class CameraShape:
    """The image size of a camera feature in pixels, and whether it holds depth instead of color."""

    width: int
    height: int
    depth: bool = False

    def trim_to_even(self) -> "CameraShape":
        """Return the shape without an odd last row or column, which 4:2:0 video cannot store."""
        return replace(self, width=self.width // 2 * 2, height=self.height // 2 * 2)


@dataclass(frozen=True)
class DatasetSpec:
    """The frame rate, robot type, features and codec that all episodes of a dataset share."""

    fps: float
    robot_type: str | None
    # Both are keyed by feature, such as "observation.state".
    columns: dict[str, Column]
    cameras: dict[str, CameraShape]
    codec: Codec = "h264"
    # Feature entries of a reference dataset's info.json. They are written verbatim, so that the two datasets merge.
    entries: dict[str, dict[str, Any]] = field(default_factory=dict, compare=False)


class Stage(NamedTuple):
    """A subtask as LeRobot's SARM stores it. Rows count from the episode's start, and both ends are included."""

    name: str
    first_row: int
    last_row: int


# By SARM's level: "sparse" or "dense".
StagesByLevel = dict[str, tuple[Stage, ...]]
# The (first row, name) of each subtask, from row 0. Each lasts until the next. Rows without a subtask have the name "".
RowSubtasks = tuple[tuple[int, str], ...]


@dataclass(frozen=True)
class Episode:
    """One episode of `length` rows: its labels, its numeric values, and a lazily decoded clip per camera."""

    task: str
    length: int
    # By feature: [length, width], or [length] for a scalar.
    values: dict[str, NDArray[Any]]
    clips: dict[str, Clip]
    success: bool = True
    held_out: bool = False
    # One task per row, if the task changes within an imported episode.
    row_tasks: tuple[str, ...] | None = None
    # Equal for all episodes of one take, which a split keeps together. None if the source has no takes.
    take_id: str | None = None
    # By feature: an Arrow array of language annotations or strings. Only an imported LeRobot dataset has them.
    text_columns: dict[str, Any] = field(default_factory=dict)
    # HDF5 and npz files store it with each episode, and an import compares it. None if it is unknown.
    image_timing: ImageTiming | None = None
    # Empty if it has none. A LeRobot writer derives the language column and SARM's stages from them.
    subtasks: RowSubtasks = ()
    # The stages of an imported LeRobot dataset, which replace those of `subtasks`.
    stages: StagesByLevel = field(default_factory=dict)


@dataclass(frozen=True)
class EncodedVideo:
    """The encoded video of one camera in one episode."""

    # Consecutive episodes of a v3.0 dataset may share a file, which then holds exactly those episodes, in order.
    path: Path
    frame_count: int
    # Counts of sampled pixels: [3, 256] by red, green and blue level, or [1, 4096] by 12-bit depth code.
    histogram: Ints
    # Indices of the source frames that failed to decode, and were replaced by an adjacent frame.
    corrupt_frames: frozenset[int]
    # The feature's `info` block in info.json.
    info: dict[str, Any]
