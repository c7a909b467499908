"""Infer what a camera, joint or topic is from the words in its name.

Only whole words match, so `left_upright` is not on the right and `handheld` is not a hand.
"""

import re
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

RobotSide = Literal["left", "right"]
RotationForm = Literal["quaternion", "rotation_vector", "rpy", "rot6d_rows", "rot6d_columns"]

# The default column names of a pose.
POSITION_NAMES = ("x", "y", "z")
ROTATION_NAMES: dict[RotationForm, tuple[str, ...]] = {
    "quaternion": ("qx", "qy", "qz", "qw"),
    "rotation_vector": ("wx", "wy", "wz"),
    "rpy": ("roll", "pitch", "yaw"),
    "rot6d_rows": ("r00", "r01", "r02", "r10", "r11", "r12"),
    "rot6d_columns": ("r00", "r10", "r20", "r01", "r11", "r21"),
}

SIDE_WORDS = frozenset({"left", "right"})
# A camera with one of these words in its name moves with the end effector.
WRIST_WORDS = frozenset({"wrist", "hand", "gripper", "tool"})
# A joint or topic with one of these words in its name opens and closes a gripper.
GRIPPER_WORDS = frozenset({"gripper", "grip", "finger", "jaw", "thumb", "claw", "suction"})

# Words that drivers join without a separator, as in `wristcam` and `panda_leftfinger`.
_COMPOUND_PARTS = SIDE_WORDS | WRIST_WORDS | GRIPPER_WORDS | {"arm", "cam", "camera", "eye", "joint", "tip"}
# Longest first, so that `gripper` is not read as `grip`. A plural counts as its singular.
_COMPOUND_PART_PATTERN = "(" + "|".join(sorted(_COMPOUND_PARTS, key=len, reverse=True)) + ")s?"


class CameraRole(NamedTuple):
    """What a camera shows and where it is mounted. `side` is None if its name has no side."""

    is_depth: bool
    is_on_wrist: bool
    side: RobotSide | None


def split_words(name: str) -> list[str]:
    """Return the lowercase words of `name`, in order.

    Words are separated by digits, punctuation or camelCase. A run of letters that consists only of known words, such
    as `wristcam`, is split too.
    """
    words: list[str] = []
    for token in re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()):
        parts = re.findall(_COMPOUND_PART_PATTERN, token)
        is_compound = not re.sub(_COMPOUND_PART_PATTERN, "", token)
        words += parts if is_compound else [token]
    return words


def find_side(name: str) -> RobotSide | None:
    """Return the first of `left` and `right` among the words of `name`, or None if it has neither."""
    for word in split_words(name):
        if word in SIDE_WORDS:
            return "left" if word == "left" else "right"
    return None


def is_gripper_name(name: str) -> bool:
    """Return whether the joint, column or topic `name` contains one of GRIPPER_WORDS."""
    return not GRIPPER_WORDS.isdisjoint(split_words(name))


def is_wrist_camera_name(name: str) -> bool:
    """Return whether the camera feature or topic `name` contains one of WRIST_WORDS."""
    return not WRIST_WORDS.isdisjoint(split_words(name))


def strip_position_suffix(name: str) -> str:
    """Return the joint name for the column `name`, without the `.pos` suffix that LeRobot adds."""
    return name.removesuffix(".pos")


def format_delta_name(name: str) -> str:
    """Return the default name of the step of the pose column `name`: `dx` for `x`, and `ee.dwx` for `ee.wx`."""
    prefix, separator, component = name.rpartition(".")
    return f"{prefix}{separator}d{component}"


def infer_camera_role(key: str, is_depth: bool = False) -> CameraRole:
    """Return the role that the camera's feature `key` implies."""
    return CameraRole(is_depth, is_wrist_camera_name(key), find_side(key))


def pair_cameras(cameras: Mapping[str, CameraRole], reference_cameras: Mapping[str, CameraRole]) -> dict[str, str]:
    """Map keys of `cameras` to the differently named keys of `reference_cameras` that have the same role.

    Keys present in both mappings are omitted. Two cameras are paired only if each is the other's only candidate.
    Equal roles are paired first; after that, a camera with no side can pair with a camera on either side.
    """
    pairs: dict[str, str] = {}
    predicates: tuple[Callable[[CameraRole, CameraRole], bool], ...] = (CameraRole.__eq__, _is_equal_but_for_side)
    for is_match in predicates:
        unpaired = [key for key in cameras if key not in reference_cameras and key not in pairs]
        unpaired_references = [key for key in reference_cameras if key not in cameras and key not in pairs.values()]
        candidates = [
            (key, reference_key)
            for key in unpaired
            for reference_key in unpaired_references
            if is_match(cameras[key], reference_cameras[reference_key])
        ]
        for key, reference_key in candidates:
            if sum(other[0] == key or other[1] == reference_key for other in candidates) == 1:
                pairs[key] = reference_key
    return pairs


def _is_equal_but_for_side(first: CameraRole, second: CameraRole) -> bool:
    """Return whether the roles match when a missing side is treated as a wildcard."""
    is_same_kind = (first.is_depth, first.is_on_wrist) == (second.is_depth, second.is_on_wrist)
    return is_same_kind and None in (first.side, second.side)
