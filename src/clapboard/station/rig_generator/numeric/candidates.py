"""The model that the rig generator ranks: each candidate is one way to read a topic, with a sample of its values."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import Any

import numpy as np

from clapboard.common.arrays import Floats, Ints
from clapboard.station.rig_generator.names import Role, find_arm_side
from clapboard.station.topic_sample import TopicSample

# A column with a smaller range is a placeholder or a stale copy, since even a motionless encoder has more noise.
MAX_CONSTANT_RANGE = 1e-9
# A column with a larger range moves, in radians, meters or any smaller unit.
MIN_MOTION_RANGE = 5e-3
# Rates that differ by less than this factor rank equally.
MIN_RATE_RATIO = 1.5


class Kind(IntEnum):
    """What a candidate contains, in order of preference among candidates with equal evidence."""

    CONTROLLER_REFERENCE = auto()
    JOINT_STATE = auto()
    # Named joints in any other message type.
    OTHER_JOINTS = auto()
    # Joints that are identified only by their index.
    ARRAY = auto()
    GRIPPER = auto()
    POSE = auto()
    TWIST = auto()
    # Another measurement of motion, such as an IMU.
    SENSOR = auto()
    WRENCH = auto()


@dataclass(eq=False)
class Column:
    """One value of a candidate, with its samples in time order."""

    name: str
    # What selects it in a rig source: a joint name or a field path.
    selector: str
    topic: TopicSample
    is_gripper: bool = False
    receive_ns: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    values: Floats = field(default_factory=lambda: np.zeros(0))

    @property
    def value_range(self) -> float:
        """The largest sampled value minus the smallest. 0 without samples."""
        return float(np.ptp(self.values)) if len(self.values) else 0.0

    @property
    def is_constant(self) -> bool:
        """Whether all samples are equal."""
        return self.value_range <= MAX_CONSTANT_RANGE

    @property
    def is_moving(self) -> bool:
        """Whether the samples vary by more than noise."""
        return self.value_range > MIN_MOTION_RANGE

    @property
    def side(self) -> str | None:
        """The arm that it belongs to, `left` or `right`, if its topic's name or its own has one."""
        return find_arm_side(self.topic.name) or find_arm_side(self.name)


@dataclass(eq=False)
class Candidate:
    """One way to read `topic` as a source of a feature."""

    topic: TopicSample
    role: Role
    kind: Kind
    # For a pose, only x, y and z.
    columns: list[Column]
    # The source's keys in the rig, other than `topic` and those that select and name `columns`.
    settings: dict[str, Any] = field(default_factory=dict)
    comments: list[str] = field(default_factory=list)
    # Whether the values are velocities or efforts, which are zero and not held when a command stops.
    is_velocity: bool = False
    # For an ARRAY of numbers: the field path of all its `columns`.
    array_path: str = ""
    # For a POSE: the frame that it is expressed in, if known, and a typical xyzw quaternion.
    frame: str = ""
    orientation: Floats | None = None

    @property
    def has_joint_names(self) -> bool:
        """Whether its messages name their joints."""
        return self.kind <= Kind.OTHER_JOINTS

    @property
    def is_gripper(self) -> bool:
        """Whether all columns belong to a gripper."""
        return all(column.is_gripper for column in self.columns)

    @property
    def is_moving(self) -> bool:
        """Whether any column moves."""
        return any(column.is_moving for column in self.columns)

    @property
    def is_constant(self) -> bool:
        """Whether it has samples, and all of them are equal."""
        return all(column.is_constant and len(column.values) for column in self.columns)

    @property
    def side(self) -> str | None:
        """The arm that its topic's name or its TF frame belongs to, `left` or `right`."""
        return find_arm_side(self.settings["tf"]["child"] if "tf" in self.settings else self.topic.name)


@dataclass(eq=False)
class Choice:
    """The `columns` of `candidate` that a feature uses, in the feature's order, and the reason for using them."""

    candidate: Candidate
    columns: list[Column]
    reason: str
    # The column names in the dataset. Empty until they are assigned, or if the source's defaults apply.
    names: list[str] = field(default_factory=list)


def are_sides_compatible(first: str | None, second: str | None) -> bool:
    """Return whether the sides `first` and `second` can be one arm's. None is compatible with both sides."""
    return first == second or None in (first, second)


def get_rate_rank(candidate: Candidate, competitors: Sequence[Candidate]) -> float:
    """Return a sort key that puts faster candidates first, and is equal for all that are nearly the fastest."""
    max_rate_hz = max(other.topic.nominal_rate_hz for other in competitors)
    rate_hz = candidate.topic.nominal_rate_hz
    return -(max_rate_hz if rate_hz * MIN_RATE_RATIO > max_rate_hz else rate_hz)
