"""The results of timeline queries: aligned rows, their provenance, and gaps."""

from dataclasses import dataclass
from enum import Enum

from clapboard.common.arrays import Bools, Floats32, Ints

# The message index of a value that comes from the rig's `initial`.
NO_MESSAGE_INDEX = -1


@dataclass(frozen=True)
class Provenance:
    """The messages of one stream that each row was computed from. The arrays have one entry per row."""

    feature: str
    topic: str
    # The indexes on the topic of the first and last message used. They are equal if there is only one, and
    # NO_MESSAGE_INDEX if none is.
    before_index: Ints
    after_index: Ints
    # The capture time of the nearer message. The row's time minus this is the sample's age.
    capture_ns: Ints

    def merge_samples(self, samples_per_row: int) -> "Provenance":
        """Return one entry for each `samples_per_row` entries, which spans their messages and has the last's time."""
        first, last = slice(0, None, samples_per_row), slice(samples_per_row - 1, None, samples_per_row)
        return Provenance(
            self.feature, self.topic, self.before_index[first], self.after_index[last], self.capture_ns[last]
        )


@dataclass(frozen=True)
class Rows:
    """The aligned rows of one time interval."""

    time_ns: Ints
    # The [row, column] values of each numeric feature.
    values: dict[str, Floats32]
    # For each camera feature, the index on its topic of the frame that each row uses.
    frames: dict[str, Ints]
    # True for a row whose lead frame substitutes for a lost one, or where a row was inserted or dropped to preserve
    # the real duration.
    is_adjusted: Bools
    provenance: tuple[Provenance, ...]

    def __len__(self) -> int:
        return len(self.time_ns)


class GapKind(str, Enum):
    """The cause of a gap. The values appear in JSON output."""

    # The stream has no messages for longer than its timeout.
    DROPOUT = "silence"
    # The stream has messages, but they do not follow the robot.
    FROZEN = "frozen"
    # Too many frames are missing, scattered over the whole interval.
    LOST_FRAMES = "lost_frames"
    # The stream's messages fail a checksum, or lie in an unreadable part of the file.
    CORRUPT = "corrupt"
    # The messages alternate between two publishers of the same joints.
    PUBLISHER_CONFLICT = "publishers"
    # The recorder's clock stepped backward, and the bag mixes the messages from before and after the step.
    CLOCK_STEP = "clock_step"

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True)
class Gap:
    """An interval in which a stream has no valid value."""

    feature: str
    topic: str
    start_ns: int
    end_ns: int
    # For the user, such as "/cam/wrist silent for 0.40 s".
    reason: str
    kind: GapKind = GapKind.DROPOUT

    @property
    def is_splittable(self) -> bool:
        """Whether a take can be split around this gap.

        A LOST_FRAMES gap spans the whole queried interval. After splitting around other gaps, query each segment again.
        """
        return self.kind != GapKind.LOST_FRAMES
