"""Decides whether a robot is controlled in Cartesian space, and selects the measured pose of each tool."""

from collections.abc import Sequence

from clapboard.station.rig_generator.names import Role, find_tool_rank, has_any_word, is_mobile_base_name
from clapboard.station.rig_generator.numeric.action import compute_pose_error, link_command
from clapboard.station.rig_generator.numeric.candidates import (
    Candidate,
    Choice,
    Kind,
    are_sides_compatible,
    get_rate_rank,
)
from clapboard.station.rig_generator.numeric.evidence import is_tracking
from clapboard.station.rig_generator.numeric.frames import SampledFrames
from clapboard.station.rig_generator.numeric.state import select_one_per_side, sort_choices

# Poses whose errors differ by less than this, in meters, follow a target equally well.
POSE_ERROR_TOLERANCE = 0.02
_MEASURED_POSE_WORDS = {"current", "measured", "actual", "cartesian", "arm"}


def select_commanded_poses(
    candidates: Sequence[Candidate], trees: Sequence[SampledFrames], joints: Sequence[Choice]
) -> list[Choice]:
    """Return the measured pose of each tool that a Cartesian command drives. Empty for a joint-space robot.

    A target pose that a measured pose follows outranks joint commands, which are then computed from it. A twist, or a
    target that no pose follows, is used only if no joint command drives `joints`.
    """
    commands = [item for item in candidates if item.role != Role.STATE and not is_mobile_base_name(item.topic.name)]
    links = [link for command in commands if (link := link_command(command, joints)) and not link.is_idle]
    has_joint_command = any(
        not column.is_gripper for link in links if link.command.kind <= Kind.ARRAY for column in link.driven_columns
    )
    commands = [link.command for link in links]
    if has_joint_command:
        # A leader's pose, and the setpoint that a driver reports, are then computed from the joints.
        commands = [
            item for item in commands if item.role == Role.COMMAND and not has_any_word(item.topic.name, {"state"})
        ]
    choices: list[Choice] = []
    for command in (command for command in commands if command.kind == Kind.POSE):
        poses = [
            pose
            for pose in _list_poses(candidates, trees, command.frame)
            if are_sides_compatible(pose.side, command.side)
        ]
        followers = [pose for pose in poses if all(map(is_tracking, command.columns, pose.columns))]
        if followers:
            pose, reason = _find_best_follower(command, followers), f"the pose that follows {command.topic.name}"
        elif (tools := list(filter(_is_tool_pose, poses))) and not has_joint_command and command.role == Role.COMMAND:
            pose, reason = tools[0], f"the tool's pose, though it does not follow {command.topic.name} closely"
        else:
            continue
        if all((other.candidate.topic, other.candidate.settings) != (pose.topic, pose.settings) for other in choices):
            choices.append(Choice(pose, pose.columns, reason))
    if not choices and not has_joint_command and any(command.kind == Kind.TWIST for command in commands):
        return select_tool_poses(candidates, trees)
    return sort_choices(choices)


def select_tool_poses(candidates: Sequence[Candidate], trees: Sequence[SampledFrames] = ()) -> list[Choice]:
    """Return the pose of each arm's tool: from a topic that is named after it, or else from `trees`."""
    poses = list(filter(_is_tool_pose, _list_poses(candidates, trees, "")))
    return select_one_per_side([pose for pose in poses if "tf" not in pose.settings] or poses, "the tool's pose")


def _list_poses(candidates: Sequence[Candidate], trees: Sequence[SampledFrames], frame: str) -> list[Candidate]:
    """Return the measured poses, best first: those in `frame`, and topics before TF, which is usually slower."""
    poses = [item for item in candidates if item.role == Role.STATE and item.kind == Kind.POSE]
    poses = sorted(poses, key=lambda pose: (pose.is_constant, get_rate_rank(pose, poses)))
    for tree in trees:
        poses += tree.list_tool_candidates(frame) or tree.list_tool_candidates()
    return sorted(poses, key=lambda pose: bool(frame and pose.frame) and pose.frame != frame)


def _find_best_follower(command: Candidate, poses: Sequence[Candidate]) -> Candidate:
    """Return the first of `poses` whose distance from `command` is within POSE_ERROR_TOLERANCE of the smallest."""
    errors = [compute_pose_error(command, pose) for pose in poses]
    return next(pose for pose, error in zip(poses, errors, strict=True) if error <= min(errors) + POSE_ERROR_TOLERANCE)


def _is_tool_pose(pose: Candidate) -> bool:
    name = pose.topic.name
    is_named_tool = find_tool_rank(name) is not None or has_any_word(name, _MEASURED_POSE_WORDS)
    return "tf" in pose.settings or (is_named_tool and not is_mobile_base_name(name))
