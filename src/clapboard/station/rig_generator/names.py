"""What the names of topics, types, joints and frames say about their use. The values can overrule this evidence."""

import re
from collections.abc import Iterable
from enum import IntEnum, auto
from itertools import takewhile

from clapboard.rig.naming import GRIPPER_WORDS, SIDE_WORDS, split_words

_COMMAND_WORDS = {
    "commanded", "target", "targets", "goal", "desired", "setpoint", "reference", "equilibrium", "action", "actions",
}  # fmt: skip
# Drivers also append these to other words, as in `lowcmd`.
_COMMAND_SUFFIXES = ("cmd", "cmds", "command", "commands")
# These indicate a command only in a name without any of _MEASUREMENT_SUFFIXES, unlike /ros2_control/joint_states.
_WEAK_COMMAND_WORDS = {"ctrl", "control"}
_MEASUREMENT_SUFFIXES = ("state", "states", "measured", "current", "actual")
# The last word of the topics on which an action server reports.
_ACTION_REPORT_WORDS = {"feedback", "result", "status"}
_LEADER_WORDS = {"leader", "master", "gello", "teleop"}
_FOLLOWER_WORDS = {"follower", "puppet", "slave"}
_COMMAND_TYPE_PATTERN = re.compile(r"JointTrajectory|JointJog|.*(Cmd|Command|Goal|[Rr]obot_?[Oo]utput)(_|Stamped)?")

_END_EFFECTOR_WORDS = GRIPPER_WORDS | {"knuckle", "robotiq", "fingers", "grippers"}
# A side that precedes one of these words is a side of a gripper and not of the robot.
_GRIPPER_PART_WORDS = {"finger", "knuckle", "inner", "outer", "jaw", "tip", "pad", "carriage"}
_BASE_WORDS = {"wheel", "wheels", "caster", "steer", "steering", "odom", "odometry"}
# The poses of these are not the robot's.
_SCENE_WORDS = {
    "object", "objects", "marker", "aruco", "apriltag", "tag", "cube", "box", "hmd", "headset", "vr", "quest", "oculus",
    "vive", "initialpose",
}  # fmt: skip
# The words of a tool's frame or pose topic, from the tool's tip to the arm's flange.
_TOOL_WORD_RANKS = {"tcp": 0, "ee": 1, "eef": 1, "effector": 1, "tool": 2, "grasp": 3, "hand": 4, "flange": 5}


class Role(IntEnum):
    """Who produces a topic. For the action, a command ranks before a leader."""

    COMMAND = auto()
    # The device that the operator moves. Its position is only a substitute for a command that was not recorded.
    LEADER = auto()
    STATE = auto()


def infer_role(topic: str, short_type_name: str) -> Role:
    """Return the role that the name `topic` and the message type `short_type_name` indicate."""
    words = split_words(topic)
    if words and words[-1] in _ACTION_REPORT_WORDS and _LEADER_WORDS.isdisjoint(words):
        return Role.STATE
    is_measurement = any(word.endswith(_MEASUREMENT_SUFFIXES) for word in words)
    if (
        _COMMAND_TYPE_PATTERN.fullmatch(short_type_name)
        or any(word in _COMMAND_WORDS or word.endswith(_COMMAND_SUFFIXES) for word in words)
        or (not is_measurement and not _WEAK_COMMAND_WORDS.isdisjoint(words))
    ):
        return Role.COMMAND
    return Role.LEADER if is_leader_name(topic) else Role.STATE


def is_leader_name(topic: str) -> bool:
    """Return whether `topic` belongs to the operator's device. /teleop/follower/joint_states does not."""
    return has_any_word(topic, _LEADER_WORDS) and not has_any_word(topic, _FOLLOWER_WORDS)


def has_any_word(name: str, words: Iterable[str]) -> bool:
    """Return whether one of the lowercase `words` is a whole word of `name`."""
    return not set(split_words(name)).isdisjoint(words)


def is_end_effector_name(name: str) -> bool:
    """Return whether the joint or topic `name` is part of a gripper."""
    return has_any_word(name, _END_EFFECTOR_WORDS)


def get_gripper_prefix(joint: str) -> list[str]:
    """Return the tokens that precede the gripper's part in the name `joint`, such as `arm2` in `arm2_left_finger`."""
    tokens = takewhile(lambda token: not is_end_effector_name(token), split_tokens(joint))
    return [token for token in tokens if token.lower() not in SIDE_WORDS | _GRIPPER_PART_WORDS]


def is_mobile_base_name(name: str) -> bool:
    """Return whether the joint or topic `name` is part of a mobile base."""
    return has_any_word(name, _BASE_WORDS) or "cmd_vel" in name


def is_scene_name(topic: str) -> bool:
    """Return whether `topic` tracks an object or the operator, and not the robot."""
    return has_any_word(topic, _SCENE_WORDS)


def find_tool_rank(name: str) -> int | None:
    """Return how far from the tool's tip the frame or topic `name` is, from 0. None if it does not name a tool."""
    return min((_TOOL_WORD_RANKS[word] for word in split_words(name) if word in _TOOL_WORD_RANKS), default=None)


def find_arm_side(name: str) -> str | None:
    """Return `left` or `right` if `name` belongs to that arm. `left_finger` has no side, and `left_gripper` has."""
    words = split_words(name)
    for word, next_word in zip(words, [*words[1:], ""], strict=False):
        if word in SIDE_WORDS and next_word not in _GRIPPER_PART_WORDS:
            return word
    return None


def split_tokens(name: str) -> list[str]:
    """Return the runs of letters and digits in `name`. Unlike `split_words`, this distinguishes arm1 from arm2."""
    return re.findall(r"[^\W_]+", name)


def count_shared_tokens(first: str, second: str) -> int:
    """Return the number of tokens that the names `first` and `second` share."""
    return len(set(split_tokens(first)) & set(split_tokens(second)))


def are_sibling_topics(first: str, second: str) -> bool:
    """Return whether the topics differ only by a number or a letter, as /arm1/joints and /arm2/joints do."""
    first_stem, second_stem = (re.sub(r"\d+|(?<=_)[a-z](?=/)", "", topic) for topic in (first, second))
    return first_stem == second_stem and first != second
