"""Selects a generated rig's action: for each part of the state, the best command that drives it, or its next value."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from clapboard.station.rig_generator.names import (
    Role,
    count_shared_tokens,
    get_gripper_prefix,
    has_any_word,
    is_leader_name,
    is_mobile_base_name,
)
from clapboard.station.rig_generator.numeric.candidates import (
    Candidate,
    Choice,
    Column,
    Kind,
    are_sides_compatible,
    get_rate_rank,
)
from clapboard.station.rig_generator.numeric.evidence import (
    MIN_CORRELATION,
    compute_correlation,
    compute_error,
    find_default_order,
    is_clearly_moving,
    is_contradicted,
    match_columns,
)
from clapboard.station.rig_generator.numeric.state import is_same_arm
from clapboard.station.topic_sample import MIN_STREAM_MESSAGE_COUNT

# A gripper joint with this correlation to another is linked to it mechanically, and needs no column of its own.
MIN_MIMIC_CORRELATION = 0.995
# An array that matches no joints is a command of the arm only if its topic has one of these words.
_ARM_COMMAND_WORDS = {"arm", "joint", "joints", "controller", "position", "velocity", "effort", "action", "hand"}


@dataclass(eq=False)
class Link:
    """A command, with the evidence of what it drives."""

    command: Candidate
    # The state's column for each column of `command` that has one.
    targets: dict[Column, Column]
    # How `targets` was found, as a phrase.
    evidence: str
    # The state's arm columns on the command's side, if it drives them as a whole: a twist, or an unmatched array.
    implied_targets: list[Column] = field(default_factory=list)

    @property
    def driven_columns(self) -> list[Column]:
        """All columns of the state that the command drives."""
        return [*self.targets.values(), *self.implied_targets]

    @property
    def is_contradicted(self) -> bool:
        """Whether the state moves without following the command."""
        return not self.command.is_velocity and is_contradicted(list(self.targets.items()))

    @property
    def is_idle(self) -> bool:
        """Whether the command stays still while the state moves, as that of an inactive controller does."""
        command = self.command
        if not len(command.topic) or (command.is_gripper and len(command.topic) < MIN_STREAM_MESSAGE_COUNT):
            return False
        if command.is_velocity:
            is_still = not any(column.values.any() for column in command.columns)
        else:
            is_still = command.is_constant or (not command.is_moving and self.is_contradicted)
        return is_still and is_clearly_moving(self.driven_columns)


@dataclass
class ActionPlan:
    """The sources of the action's columns."""

    choices: list[Choice] = field(default_factory=list)
    # The state's column for each selected command column that has one.
    targets: dict[Column, Column] = field(default_factory=dict)
    # The state's columns that a selected command drives, and the topic of that command.
    driven_topics: dict[Column, str] = field(default_factory=dict)
    # The state's columns whose action is their value in the next row.
    next_state_columns: list[Column] = field(default_factory=list)
    # Gripper joints that add nothing to another joint of their gripper, which is in the action.
    mimic_columns: list[Column] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def plan_action(
    commands: Sequence[Candidate], state: Sequence[Choice], exclusion_reasons: dict[str, str]
) -> ActionPlan:
    """Return the action for `state` from the candidates `commands`. Adds to `exclusion_reasons`."""
    links = [link for command in commands if (link := link_command(command, state))]
    plan = ActionPlan()
    for link in sorted(links, key=lambda link: _rank_link(link, commands)):
        if reason := _find_rejection_reason(link, plan):
            exclusion_reasons[link.command.topic.name] = reason
            continue
        columns = [column for column in link.command.columns if _is_column_needed(column, link, plan)]
        if not columns:
            exclusion_reasons[link.command.topic.name] = "better commands drive all of its joints"
            continue
        origin = (
            "a leader's position, as no command drives its joints" if link.command.role == Role.LEADER else "a command"
        )
        if link.command.kind == Kind.CONTROLLER_REFERENCE:
            origin = "the controller's setpoint in each cycle"
        plan.choices.append(Choice(link.command, columns, "; ".join(filter(None, [origin, link.evidence]))))
        if link.is_contradicted and not link.command.is_gripper:
            plan.warnings.append(
                f"WARNING: the state does not follow {link.command.topic.name}, which is the best command that was "
                "found. Check that it drives this robot, in the state's frame and as absolute values."
            )
        plan.targets |= {column: link.targets[column] for column in columns if column in link.targets}
        for column in link.driven_columns:
            plan.driven_topics.setdefault(column, link.command.topic.name)
    if plan.choices:
        _add_next_state_columns(plan, state)
    return plan


def link_command(command: Candidate, state: Sequence[Choice]) -> Link | None:
    """Return what `command` drives in `state`. None if it is not a command of this robot's motion."""
    # The state of the nearest namespace comes first, and so wins a tie.
    choices = sorted(
        (choice for choice in state if are_sides_compatible(choice.candidate.side, command.side)),
        key=lambda choice: -count_shared_tokens(choice.candidate.topic.name, command.topic.name),
    )
    columns = [item for choice in choices for item in choice.columns if are_sides_compatible(item.side, command.side)]
    poses = [choice for choice in choices if choice.candidate.kind == Kind.POSE]
    joint_choices = [choice for choice in choices if choice.candidate.kind <= Kind.GRIPPER]
    if command.kind > Kind.TWIST:
        return None
    if is_mobile_base_name(command.topic.name) and command.kind == Kind.TWIST:
        base_columns = [item for item in columns if is_mobile_base_name(f"{item.topic.name}/{item.name}")]
        return Link(command, {}, "the base's velocity", base_columns)
    if command.kind == Kind.POSE and poses:
        pose = min(poses, key=lambda choice: compute_pose_error(command, choice.candidate))
        return Link(command, dict(zip(command.columns, pose.columns, strict=True)), "the target of the state's pose")
    if command.kind <= Kind.GRIPPER:
        if link := _link_by_name(command, joint_choices):
            return link
        if len(command.columns) == 1 and command.is_gripper:
            return _link_gripper(
                command, [item for choice in joint_choices for item in choice.columns if item in columns]
            )
        if link := _link_by_value(command, joint_choices):
            return link
    implied_targets = [
        column for column in columns if column.is_gripper == command.is_gripper and not is_mobile_base_name(column.name)
    ]
    if command.kind != Kind.ARRAY:
        return Link(command, {}, "", implied_targets)
    has_joint_count = any(find_default_order(command.columns, choice.columns) for choice in joint_choices)
    if state and not (has_joint_count or command.is_gripper or has_any_word(command.topic.name, _ARM_COMMAND_WORDS)):
        return None
    return Link(command, {}, "its values match no joint, so replace their names with the joints'", implied_targets)


def compute_pose_error(command: Candidate, pose: Candidate) -> float:
    """Return the sum over x, y and z of the median distance between the positions of `command` and `pose`."""
    return sum(map(compute_error, command.columns, pose.columns))


def _link_by_name(command: Candidate, state: Sequence[Choice]) -> Link | None:
    """Match joint names, or the indexes of two arrays of motors with equal lengths."""
    if command.array_path:
        return None
    if command.kind == Kind.ARRAY:
        state = [choice for choice in state if len(choice.candidate.columns) == len(command.columns)]
    targets = {}
    for column in command.columns:
        if joints := [joint for choice in state for joint in choice.columns if joint.name == column.name]:
            # Several arms have this joint. Its own is in the nearest namespace, or else follows it best.
            targets[column] = min(
                joints,
                key=lambda joint, column=column: (  # type: ignore[misc]
                    -count_shared_tokens(joint.topic.name, command.topic.name),
                    compute_error(column, joint),
                ),
            )
    return Link(command, targets, "it has the state's joints") if targets else None


def _link_gripper(command: Candidate, joints: Sequence[Column]) -> Link:
    """Match a gripper's command to the gripper joint in `joints` that follows it best, or to the first."""
    (column,) = command.columns
    grippers = [joint for joint in joints if joint.is_gripper]
    if not grippers:
        return Link(command, {}, "")
    # Rounded so that the first of two linked fingers wins.
    target = min(
        grippers,
        key=lambda joint: (-round(compute_correlation(column, joint), 1), round(compute_error(column, joint), 3)),
    )
    return Link(command, {column: target}, f"it drives {target.name}")


def _link_by_value(command: Candidate, state: Sequence[Choice]) -> Link | None:
    """Match columns to the joints that follow them, or else a nameless JointState to the joints in their order."""
    groups = [choice.columns for choice in state]
    if len(groups) > 1:
        groups.append([column for columns in groups for column in columns])
    if not command.is_velocity:
        matches = [joints for group in groups if (joints := match_columns(command.columns, group))]
        if matches:
            joints = min(matches, key=lambda joints: sum(map(compute_error, command.columns, joints)))
            evidence = "each value is matched to the joint that follows it"
            return Link(command, dict(zip(command.columns, joints, strict=True)), evidence)
    # The order of a MultiArray is a controller's parameter, and often differs from that of the state.
    if command.kind == Kind.ARRAY and command.array_path != "data":
        for group in groups:
            if joints := find_default_order(command.columns, group):
                evidence = "it has no names, and is assumed to be in the state's order"
                return Link(command, dict(zip(command.columns, joints, strict=True)), evidence)
    return None


def _rank_link(link: Link, commands: Sequence[Candidate]) -> tuple[float, ...]:
    """Return a sort key that puts first the link whose command, among `commands`, best suits the action."""
    command = link.command
    return (
        link.is_contradicted,
        # A live topic that has not sent a message may never do so.
        not len(command.topic),
        command.role,
        # A command in a leader's namespace may be meant for the leader's own motors.
        is_leader_name(command.topic.name),
        not link.targets,
        command.is_velocity,
        command.kind,
        get_rate_rank(command, commands),
        -len(command.columns),
    )


def _find_rejection_reason(link: Link, plan: ActionPlan) -> str | None:
    """Return why the command of `link` is not added to `plan`, which holds all better commands. None to add it."""
    command = link.command
    is_gripper = command.is_gripper
    if link.is_idle:
        return "it is constant while the robot moves"
    main_columns = [column for column in link.driven_columns if is_gripper or not column.is_gripper]
    driving_topics = [plan.driven_topics[column] for column in main_columns if column in plan.driven_topics]
    if link.targets:
        # A leader's remaining joints, such as its gripper, may have other units than the follower's.
        if driving_topics and command.role == Role.LEADER:
            return f"a leader's position; {driving_topics[0]} is what the follower receives"
        is_covered = all(column in plan.driven_topics for column in link.driven_columns)
        return f"{driving_topics[0]} is a better command for its joints" if is_covered and driving_topics else None
    if command.has_joint_names and command.role == Role.COMMAND:
        return None
    for choice in plan.choices:
        other = choice.candidate
        is_same_part = other.is_gripper == is_gripper and (
            is_mobile_base_name(other.topic.name) == is_mobile_base_name(command.topic.name)
        )
        # Several arrays can each drive a part of the robot.
        if is_same_part and is_same_arm(other, command) and not other.kind == command.kind == Kind.ARRAY:
            return f"{other.topic.name} is a better command"
    return None


def _is_column_needed(column: Column, link: Link, plan: ActionPlan) -> bool:
    """Return whether the command `column` adds to the action something that `plan` does not already command."""
    if column in link.targets:
        return link.targets[column] not in plan.driven_topics
    if link.targets and (link.command.role == Role.LEADER or link.command.kind == Kind.ARRAY):
        # A leader's joint that the follower lacks is a command only if it is a trigger.
        return column.is_gripper
    return not link.command.has_joint_names or not any(
        other.name == column.name
        for choice in plan.choices
        if is_same_arm(choice.candidate, link.command)
        for other in choice.columns
    )


def _add_next_state_columns(plan: ActionPlan, state: Sequence[Choice]) -> None:
    """Give each gripper, and each other part of `state` that moves, an action if no command in `plan` drives it."""
    has_arm_command = any(
        not is_mobile_base_name(choice.candidate.topic.name) and not all(column.is_gripper for column in choice.columns)
        for choice in plan.choices
    )
    has_base_command = any(is_mobile_base_name(choice.candidate.topic.name) for choice in plan.choices)
    for choice in state:
        if choice.candidate.kind > Kind.POSE:
            continue
        columns = [
            item for item in choice.columns if item not in plan.driven_topics and not is_mobile_base_name(item.name)
        ]
        arm_columns = [column for column in columns if not column.is_gripper]
        if is_clearly_moving(arm_columns) or not (has_arm_command or has_base_command):
            plan.next_state_columns += arm_columns
        for column in columns:
            if not column.is_gripper:
                continue
            if _is_mimic_joint(column, plan):
                plan.mimic_columns.append(column)
            elif not _has_unlinked_gripper(plan, column):
                plan.next_state_columns.append(column)


def _is_mimic_joint(joint: Column, plan: ActionPlan) -> bool:
    """Return whether the gripper joint `joint` only follows another joint of its gripper that `plan` already has."""
    for other in (*plan.driven_topics, *plan.next_state_columns):
        is_same_gripper = get_gripper_prefix(other.name) == get_gripper_prefix(joint.name) and other.side == joint.side
        if other.is_gripper and other.topic is joint.topic and is_same_gripper:
            correlation = compute_correlation(joint, other)
            # A command for one joint moves the whole gripper, possibly through a nonlinear linkage.
            is_commanded = other in plan.driven_topics and (correlation >= MIN_CORRELATION or not joint.is_moving)
            if is_commanded or correlation >= MIN_MIMIC_CORRELATION:
                return True
    return False


def _has_unlinked_gripper(plan: ActionPlan, joint: Column) -> bool:
    """Return whether `plan` has a gripper column on the side of `joint` that is not linked to the state."""
    return any(
        column.is_gripper and column not in plan.targets and are_sides_compatible(column.side, joint.side)
        for choice in plan.choices
        for column in choice.columns
    )
