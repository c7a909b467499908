"""Writes the selected columns of a feature as rig sources, with their names and their handling of dropouts."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from clapboard.common.arrays import NS_PER_S
from clapboard.rig.features import Source
from clapboard.rig.poses import POSITION_NAMES, ROTATION_NAMES, TF_TOPIC, RotationForm
from clapboard.rig.sections import GapLimits
from clapboard.station.rig_generator.names import Role, split_tokens
from clapboard.station.rig_generator.numeric.action import ActionPlan
from clapboard.station.rig_generator.numeric.candidates import Candidate, Choice, Column, Kind
from clapboard.station.rig_generator.numeric.evidence import compute_error, pair_samples
from clapboard.station.rig_generator.yaml_writer import RigEntry
from clapboard.station.topic_sample import TopicSample
from clapboard.timeline.poses.branches import select_canonical_sign

# A topic counts as continuous if it has this rate, and starts and ends within this time of the other streams.
MIN_CONTINUOUS_RATE_HZ = 2
MAX_EDGE_OFFSET_S = 2
# It has no singularity, and the other forms can be derived from it.
ROTATION_FORM: RotationForm = "quaternion"
POSE_NAMES = (*POSITION_NAMES, *ROTATION_NAMES[ROTATION_FORM])
# A command has its joint's units if this quantile of their difference is within this fraction of the joint's range.
UNIT_ERROR_QUANTILE = 0.8
MAX_UNIT_ERROR_FRACTION = 0.3
# The most commands that `initial` lists.
MAX_INITIAL_COMMAND_COUNT = 16
_ELEMENT_PATH_PATTERN = re.compile(r"(.*)\[(\d+)\](.*)")


class TimeSpan(NamedTuple):
    """The receive times that the main streams share."""

    start_ns: int
    end_ns: int


def build_measurement_entries(choices: Sequence[Choice], span: TimeSpan) -> list[RigEntry]:
    """Return one rig source per choice, and assign each choice its unique column `names`."""
    _assign_names(choices)
    return [_build_entry(choice, span) for choice in choices]


def build_action_entries(plan: ActionPlan, state: Sequence[Choice], span: TimeSpan) -> list[RigEntry]:
    """Return the action's sources, with columns in the order and with the names of those of `state` that they drive."""
    state_columns = [column for choice in state for column in choice.columns]
    state_names = _get_names_by_column(state)
    _assign_names(plan.choices)
    names = _get_names_by_column(plan.choices)
    # The lengths differ if only one of two poses has a rotation.
    names |= {
        column: state_names[target]
        for column, target in plan.targets.items()
        if len(names[column]) == len(state_names[target])
    }

    # (position in the state, choice, column). The choice is None for a column that comes from the next state.
    slots: list[tuple[int, Choice | None, Column]] = [
        (state_columns.index(column), None, column) for column in plan.next_state_columns
    ]
    for choice in plan.choices:
        driven_indexes = [
            index
            for index, item in enumerate(state_columns)
            if plan.driven_topics.get(item) == choice.candidate.topic.name
        ]
        is_base = choice.candidate.kind == Kind.TWIST and "cmd_vel" in choice.candidate.topic.name
        default_index = len(state_columns) if is_base or not driven_indexes else driven_indexes[-1]
        for column in choice.columns:
            index = state_columns.index(plan.targets[column]) if column in plan.targets else default_index
            slots.append((index, choice, column))
    entries = []
    for choice_or_none, group in groupby(sorted(slots, key=lambda slot: slot[0]), key=lambda slot: slot[1]):
        columns = [column for _, _, column in group]
        if choice_or_none is None:
            joints = [name for column in columns for name in state_names[column]]
            reason = "no command drives it, so its action is its state in the next row"
            entries.append(RigEntry({"from": "next_state", "joints": joints}, [f"{reason.capitalize()}."], reason))
            continue
        part = replace(choice_or_none, columns=columns, names=[name for column in columns for name in names[column]])
        entries.append(entry := _build_entry(part, span))
        is_held_position = entry.settings.get("on_silence") == "hold" and part.candidate.kind <= Kind.GRIPPER
        if is_held_position and all(column in plan.targets for column in columns):
            _configure_initial_command(entry, [(column, plan.targets[column]) for column in columns])
    return entries


def find_longest_dropout_s(topic: TopicSample, span: TimeSpan) -> float | None:
    """Return the longest time without a message, or None if `topic` is continuous by export's default gap limits."""
    if not len(topic):
        return (span.end_ns - span.start_ns) / NS_PER_S
    edge_offset_s = max(int(topic.receive_ns[0]) - span.start_ns, span.end_ns - int(topic.receive_ns[-1])) / NS_PER_S
    max_interval_s, rate_hz = float(topic.intervals_s.max(initial=0)), topic.nominal_rate_hz
    if rate_hz >= MIN_CONTINUOUS_RATE_HZ and edge_offset_s < MAX_EDGE_OFFSET_S:
        timeout_ns = GapLimits().compute_timeout_ns(Source(topic=topic.name), NS_PER_S / rate_hz)
        if max_interval_s <= timeout_ns / NS_PER_S:
            return None
    return max(max_interval_s, edge_offset_s)


def _assign_names(choices: Sequence[Choice]) -> None:
    """Set `names` of each of `choices`. Names that several choices share get a prefix."""
    default_names = {choice: _get_default_names(choice) for choice in choices}
    name_counts = Counter(name for names in default_names.values() for name in names)
    for choice, names in default_names.items():
        choice.names = names
        if any(name_counts[name] > 1 for name in names):
            conflicts = [other for other in choices if other is not choice and set(default_names[other]) & set(names)]
            prefix = _find_distinguishing_prefix(choice.candidate, [other.candidate for other in conflicts])
            choice.names = [f"{prefix}_{name}" for name in names]


def _get_default_names(choice: Choice) -> list[str]:
    if choice.candidate.kind == Kind.POSE:
        return list(POSITION_NAMES if choice.candidate.orientation is None else POSE_NAMES)
    return [column.name for column in choice.columns]


def _get_names_by_column(choices: Sequence[Choice]) -> dict[Column, list[str]]:
    """Return the dataset's names for each column. The last column of a pose also stands for its rotation."""
    names_by_column: dict[Column, list[str]] = {}
    for choice in choices:
        names_by_column |= {column: [name] for column, name in zip(choice.columns, choice.names, strict=False)}
        names_by_column[choice.columns[-1]] = choice.names[len(choice.columns) - 1 :]
    return names_by_column


def _find_distinguishing_prefix(candidate: Candidate, others: Sequence[Candidate]) -> str:
    """Return the side of `candidate`, or else the tokens of its topic or frame that `others` lack."""
    if candidate.side and all(other.side != candidate.side for other in others):
        return candidate.side
    tokens, *other_tokens = (
        split_tokens(item.settings["tf"]["child"] if "tf" in item.settings else item.topic.name)
        for item in (candidate, *others)
    )
    common_tokens = set(tokens).intersection(*other_tokens)
    return "_".join([token for token in tokens if token not in common_tokens] or tokens)


def _build_entry(choice: Choice, span: TimeSpan) -> RigEntry:
    """Return the rig source for `choice`, omitting default settings, with a comment that explains it."""
    candidate, topic = choice.candidate, choice.candidate.topic
    settings: dict[str, Any] = {} if "tf" in candidate.settings and topic.name == TF_TOPIC else {"topic": topic.name}
    selectors = [column.selector for column in choice.columns]
    if candidate.has_joint_names:
        settings["joints"] = selectors
    elif candidate.kind <= Kind.GRIPPER:
        if not candidate.array_path or choice.columns != candidate.columns:
            settings["fields"] = _merge_element_paths(selectors)
        elif candidate.array_path != "data":
            settings["fields"] = [candidate.array_path]
    settings |= candidate.settings
    if candidate.orientation is not None:
        settings["rotation"] = ROTATION_FORM
        if candidate.role == Role.STATE:
            # Gives every recording of this rig the same sign.
            settings["rotation_reference"] = (select_canonical_sign(candidate.orientation).round(2) + 0.0).tolist()
    has_default_names = candidate.has_joint_names or ("fields" not in settings and candidate.kind != Kind.ARRAY)
    if not has_default_names or choice.names != _get_default_names(choice):
        settings["names"] = choice.names
    rate = f" at {round(topic.nominal_rate_hz, 1):g} Hz" if topic.nominal_rate_hz and "tf" not in settings else ""
    reason = f"{topic.short_type_name}{rate}: {choice.reason}"
    entry = RigEntry(settings, [f"{reason}.", *candidate.comments], reason)
    if candidate.role == Role.STATE and candidate.array_path:
        entry.comments.append("Its messages do not name their values: check that these names are its joints, in order.")
    if (dropout_s := find_longest_dropout_s(topic, span)) is not None:
        _configure_dropouts(entry, candidate, dropout_s)
    entry.comments = [" ".join(entry.comments)]
    return entry


def _merge_element_paths(paths: Sequence[str]) -> list[str]:
    """Return `paths` with each run of consecutive array elements as a slice, such as `motor_state[15:29].q`."""
    matches = [match for path in paths if (match := _ELEMENT_PATH_PATTERN.fullmatch(path))]
    if len(matches) < len(paths):
        return list(paths)
    merged_paths = []
    for _, group in groupby(enumerate(matches), key=lambda item: int(item[1][2]) - item[0]):
        first, *rest = (match for _, match in group)
        merged_paths.append(f"{first[1]}[{first[2]}:{int(rest[-1][2]) + 1}]{first[3]}" if rest else first[0])
    return merged_paths


def _configure_dropouts(entry: RigEntry, candidate: Candidate, dropout_s: float) -> None:
    """Set `on_silence` in `entry` for a `candidate` that pauses for up to `dropout_s`, and explain it in a comment."""
    pause = f"It pauses for up to {dropout_s:.2g} s" if len(candidate.topic) else "It sent nothing while it was sampled"
    is_command = candidate.role != Role.STATE
    if is_command and candidate.is_velocity:
        entry.settings |= {"on_silence": "zero", "initial": 0}
        entry.comments.append(f"{pause}, like a velocity behind a deadman switch. If those are dropouts, write gap.")
    elif is_command or candidate.kind == Kind.GRIPPER:
        entry.settings["on_silence"] = "hold"
        entry.comments.append(f"{pause}, like a value that is sent only on change. If those are dropouts, write gap.")
    else:
        entry.comments.append(f"{pause}. Export excludes a take with a gap, or with --on-gap split divides it there.")


def _has_same_unit(command: Column, joint: Column) -> bool:
    """Return whether `command` is a position in the unit of `joint`. Without samples to compare, that is assumed."""
    if command.topic.short_type_name == "Bool":
        return False
    error = compute_error(command, joint, UNIT_ERROR_QUANTILE)
    return error == np.inf or error <= _compute_unit_tolerance(joint)


def _compute_unit_tolerance(joint: Column) -> float:
    return MAX_UNIT_ERROR_FRACTION * (joint.value_range if joint.is_moving else abs(float(joint.values[0])))


def _configure_initial_command(entry: RigEntry, pairs: Sequence[tuple[Column, Column]]) -> None:
    """Set the value of `entry` before its first message. `pairs` has each of its held commands and that one's joint."""
    # Named joints have their joints' units by convention, even if they lag far behind a sparse command.
    if "joints" in entry.settings or 2 * sum(_has_same_unit(*pair) for pair in pairs) > len(pairs):
        entry.settings["initial"] = "state"
        return
    if len(pairs) > 1:
        return
    ((command, joint),) = pairs
    # With the joint's name, a GripperCommand would start from a position in the wrong unit.
    (joint_name,) = entry.settings["names"]
    entry.settings["names"] = [f"{joint_name}_command"]
    commands, positions = pair_samples(command, joint)
    # An analog command has too many values to list, so evenly spaced ones stand for them.
    levels = np.unique(commands)[:: -(-len(set(commands)) // MAX_INITIAL_COMMAND_COUNT) or 1]
    position_by_command = {float(level): float(np.median(positions[commands == level])) for level in levels}
    tolerance, first_position = _compute_unit_tolerance(joint), float(joint.values[0])
    if command.topic.short_type_name == "Bool" and len(levels) == 1:
        ((level, position),) = position_by_command.items()
        if abs(position - first_position) > tolerance:
            position_by_command[1 - level] = first_position
    # Commands that the joint does not tell apart say nothing about the one that it started under.
    is_ambiguous = len(position_by_command) > 1 and np.ptp(list(position_by_command.values())) <= tolerance
    if not position_by_command or not tolerance or is_ambiguous:
        entry.comments.append(f"Its unit is not that of {joint.name}. Set `initial` to its value before a message.")
        return
    entry.settings["initial"] = {
        "joint": joint_name,
        "commands": list(position_by_command),
        "positions": [float(f"{position:.4g}") for position in position_by_command.values()],
        "tolerance": float(f"{tolerance:.2g}"),
    }
    entry.comments.append(f"`initial` selects the command by the first position of {joint_name} in each recording.")
