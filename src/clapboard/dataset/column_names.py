"""Infers from the column names of a numeric feature which columns form a pose, and which hold rates or forces."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from clapboard.rig.naming import POSITION_NAMES, ROTATION_NAMES, RotationForm, format_delta_name, split_words

# A column with one of these words in its name is not a position.
RATE_WORDS = frozenset(
    {"vel", "velocity", "velocities", "speed", "twist", "linear", "angular", "delta", "accel", "acceleration", "gyro"}
    | {"effort", "force", "torque", "wrench", "imu"}
    | {f"{prefix}{axis}" for prefix in "dfv" for axis in POSITION_NAMES}
    | {split_words(format_delta_name(name))[0] for names in ROTATION_NAMES.values() for name in names}
)
# Robots use these words in the names of ordinary joints too, as in `forearm_twist` and `linear_axis`. They indicate a
# rate only together with an axis.
AXIS_DEPENDENT_WORDS = frozenset({"twist", "linear", "angular"})
# The names of a rig's pose source, and the field names of geometry_msgs/Quaternion and of UR's rotation vector.
ROTATION_SUFFIXES: tuple[tuple[RotationForm, tuple[str, ...]], ...] = (
    *ROTATION_NAMES.items(),
    ("quaternion", ("x", "y", "z", "w")),
    ("rotation_vector", ("rx", "ry", "rz")),
)


class PoseColumns(NamedTuple):
    """The column indices of one pose: three for the position, followed by those of the rotation."""

    start: int
    stop: int
    rotation: RotationForm

    @property
    def rotation_columns(self) -> slice:
        """The columns of the rotation alone."""
        return slice(self.start + len(POSITION_NAMES), self.stop)


def iter_pose_columns(names: Sequence[str]) -> Iterator[PoseColumns]:
    """Yield each run of `names` that ends in x, y and z and then in the components of a rotation, such as `ee.wx`."""
    suffixes = tuple(re.split(r"[\W_]", name.lower())[-1] for name in names)
    for start in range(len(names)):
        for rotation, rotation_suffixes in ROTATION_SUFFIXES if suffixes[start] == POSITION_NAMES[0] else ():
            expected_suffixes = POSITION_NAMES + rotation_suffixes
            if suffixes[start : start + len(expected_suffixes)] == expected_suffixes:
                yield PoseColumns(start, start + len(expected_suffixes), rotation)


def is_rate_name(name: str) -> bool:
    """Return whether the column `name` denotes a velocity, a per-row delta, an acceleration or a force."""
    words = set(split_words(name))
    has_axis = not words.isdisjoint(POSITION_NAMES)
    return not words.isdisjoint(RATE_WORDS if has_axis else RATE_WORDS - AXIS_DEPENDENT_WORDS)
