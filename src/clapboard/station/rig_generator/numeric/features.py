"""Assembles the numeric features of a generated rig from the ranked candidates."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from clapboard.common.names import ACTION, STATE
from clapboard.station.rig_generator.names import Role, is_mobile_base_name
from clapboard.station.rig_generator.numeric.action import ActionPlan, plan_action
from clapboard.station.rig_generator.numeric.candidates import Candidate, Choice, Kind
from clapboard.station.rig_generator.numeric.end_effector import select_commanded_poses, select_tool_poses
from clapboard.station.rig_generator.numeric.frames import SampledFrames
from clapboard.station.rig_generator.numeric.sources import (
    TimeSpan,
    build_action_entries,
    build_measurement_entries,
    find_longest_dropout_s,
)
from clapboard.station.rig_generator.numeric.state import (
    filter_columns,
    select_joints,
    select_one_per_side,
    sort_choices,
)
from clapboard.station.rig_generator.yaml_writer import RigEntry

JOINTS_FEATURE = "observation.joints"
POSE_FEATURE = "observation.pose"
WRENCH_FEATURE = "observation.wrench"


@dataclass
class NumericFeatures:
    """The selected sources of the state, the action and further observations."""

    state: list[Choice]
    action: ActionPlan
    # By feature key.
    observations: dict[str, list[Choice]] = field(default_factory=dict)

    def build_entries(self, span: TimeSpan, exclusion_reasons: dict[str, str]) -> dict[str, list[RigEntry]]:
        """Return the sources of each feature that has any, by key. Adds to `exclusion_reasons`."""
        features = {STATE: build_measurement_entries(self.state, span)}
        for key, choices in self.observations.items():
            intermittent = [item for item in choices if find_longest_dropout_s(item.candidate.topic, span) is not None]
            for choice in intermittent:
                exclusion_reasons[choice.candidate.topic.name] = f"it has dropouts, which as {key} would exclude takes"
            features[key] = build_measurement_entries([item for item in choices if item not in intermittent], span)
        features[ACTION] = build_action_entries(self.action, self.state, span)
        if self.state and not features[ACTION]:
            reason = "no command was found, so each row's action is the next row's state, as for a hand-guided robot"
            features[ACTION] = [RigEntry({"from": "next_state"}, [f"{reason.capitalize()}."], reason)]
        return {key: entries for key, entries in features.items() if entries}


def select_numeric_features(
    candidates: Sequence[Candidate], trees: Sequence[SampledFrames], is_live: bool, exclusion_reasons: dict[str, str]
) -> NumericFeatures:
    """Return the features that `candidates` and the TF `trees` give. Adds to `exclusion_reasons`."""
    measurements = [candidate for candidate in candidates if candidate.role == Role.STATE]
    commands = [candidate for candidate in candidates if candidate.role != Role.STATE]
    joints = select_joints(measurements, is_live, exclusion_reasons)
    joint_columns = [column for choice in joints for column in choice.columns]
    grippers = filter_columns(joints, [column for column in joint_columns if column.is_gripper])
    arms = filter_columns(joints, [column for column in joint_columns if not column.is_gripper])

    observations = {}
    if poses := select_commanded_poses(candidates, trees, joints):
        state, observations[JOINTS_FEATURE] = sort_choices([*poses, *grippers]), arms
        commands = _drop_joint_commands(commands, exclusion_reasons)
    elif arms:
        state, observations[POSE_FEATURE] = joints, select_tool_poses(measurements)
        for choice in select_tool_poses([], trees)[:1]:
            frames = choice.candidate.settings["tf"]
            exclusion_reasons[choice.candidate.topic.name] = (
                f"the joints are the state. For the tool's pose, add a source "
                f"{{tf: {{parent: {frames['parent']}, child: {frames['child']}}}}}"
            )
    else:
        state = sort_choices([*(select_tool_poses(measurements, trees) or _select_other_motion(measurements)), *joints])
    if all(choice.candidate.kind != Kind.WRENCH for choice in state):
        wrenches = [item for item in measurements if item.kind == Kind.WRENCH and (is_live or not item.is_constant)]
        observations[WRENCH_FEATURE] = select_one_per_side(wrenches, "the measured force and torque")

    action = plan_action(commands, state, exclusion_reasons)
    _copy_joint_names(action, state)
    return NumericFeatures(_align_state(state, action), action, observations)


def _copy_joint_names(action: ActionPlan, state: Sequence[Choice]) -> None:
    """Name each column of a nameless array in `state` after the named joint command that drives it."""
    nameless_columns = {column for choice in state if choice.candidate.array_path for column in choice.columns}
    for column in (
        column for choice in action.choices if choice.candidate.has_joint_names for column in choice.columns
    ):
        if (target := action.targets.get(column)) in nameless_columns:
            target.name = column.name


def _align_state(state: Sequence[Choice], action: ActionPlan) -> list[Choice]:
    """Return `state` without mimic joints, and with the columns that `action` lacks at the end of their source.

    Trainers that make actions relative subtract the state's column with the same index.
    """
    driven_columns = [column for column in action.driven_topics if not is_mobile_base_name(column.name)]
    action_columns = {*driven_columns, *action.targets.values(), *action.next_state_columns}
    for choice in state:
        if names := [column.name for column in choice.columns if column in action.mimic_columns]:
            choice.candidate.comments.append(
                f"Omitted, since they follow another joint of their gripper: {', '.join(names)}."
            )
        choice.columns = sorted(choice.columns, key=lambda column: column not in action_columns)
    return filter_columns(
        state, [item for choice in state for item in choice.columns if item not in action.mimic_columns]
    )


def _drop_joint_commands(commands: Sequence[Candidate], exclusion_reasons: dict[str, str]) -> list[Candidate]:
    """Return the Cartesian `commands` and the grippers of the others, for a robot whose action is Cartesian."""
    retained = []
    for command in commands:
        if command.kind <= Kind.ARRAY:
            command.columns = [column for column in command.columns if column.is_gripper]
            exclusion_reasons[command.topic.name] = "the arm's action is its Cartesian command"
        if command.columns:
            retained.append(command)
    return retained


def _select_other_motion(measurements: Sequence[Candidate]) -> list[Choice]:
    """Return the best kind of measurement for a robot that reports neither joints nor a tool's pose."""
    others = [candidate for candidate in measurements if candidate.kind >= Kind.POSE]
    best_kind = min((candidate.kind for candidate in others), default=None)
    reason = "the best measurement of motion, since no topic has an arm's joints"
    return select_one_per_side([candidate for candidate in others if candidate.kind == best_kind], reason)
