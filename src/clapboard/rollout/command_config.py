"""Derives the arbiter's topics and axes from a rig, and rejects a rig that cannot be controlled safely."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from clapboard.common.arrays import Floats
from clapboard.common.names import STATE
from clapboard.common.text import format_truncated_list
from clapboard.errors import ClapboardError, format_choices
from clapboard.messages.protocol.topics import ARBITER_NAME
from clapboard.rig.features import Source
from clapboard.rig.model import Rig
from clapboard.rig.naming import strip_position_suffix
from clapboard.rig.policy import DEFAULT_RAMP_FRACTION, ActionLimit, CommandMessage, PolicySettings
from clapboard.rollout.arbiter import Arbiter
from clapboard.rollout.axis import Axis
from clapboard.rollout.command_encoder import CommandEncoder

if TYPE_CHECKING:
    from clapboard.rollout.poses.config import PoseCommand

# After a stall, one command moves no further than this many command periods would.
MAX_STEP_PERIODS = 3
MAX_LISTED_FIELDS = 8
VELOCITY_TYPE_PATTERN = re.compile(r"Twist|Accel|JointJog")

# Returns the definition of a message type. An empty string suffices for a standard type.
SchemaLookup = Callable[[str], str]


class UnitConversion(NamedTuple):
    """dataset value = factor * message value + offset"""

    factor: float
    offset: float


class _CommandColumn(NamedTuple):
    """One column of the action, and the part of a message that carries it."""

    name: str
    source: Source
    type_name: str
    conversion: UnitConversion
    # The position of the column among the `column_count` columns of `source`.
    column_index: int
    column_count: int


@dataclass(frozen=True)
class CommandConfig:
    """The validated command interface of a rig."""

    settings: PolicySettings
    # The fields of the command messages. A pose source is replaced by the fields of its pose or twist.
    sources: tuple[Source, ...]
    # One per command topic.
    encoders: tuple[CommandEncoder, ...]
    # The columns of the first encoder, then those of the second, and so on.
    axes: tuple[Axis, ...]
    poses: tuple["PoseCommand", ...]

    def build_arbiter(self) -> Arbiter:
        """Return a paused arbiter for these axes."""
        settings = self.settings
        max_step_s, effectors = MAX_STEP_PERIODS / settings.rate_hz, [pose.effector for pose in self.poses]
        return Arbiter(self.axes, settings.stale_s, settings.disarm_timeout_s, max_step_s, effectors)

    def require_action_columns(self, names: Sequence[str], subject: str) -> None:
        """Raise unless the rig can command the columns `names`. `subject` names their origin in the error."""
        keys = list(map(strip_position_suffix, names))
        pose_axes = {axis for pose in self.poses for axis in pose.effector.axes}
        rig_keys = [axis.key for axis in self.axes if axis not in pose_axes]
        for pose in self.poses:
            pose_keys = pose.effector.action_keys
            rig_keys += pose_keys
            if 0 < len(missing_keys := [key for key in pose_keys if key not in keys]) < len(pose_keys):
                raise ClapboardError(
                    f"{subject} lacks {', '.join(missing_keys)} of the pose on {pose.effector.topic}.",
                    "Give that source the dataset's 'rotation', 'delta' and 'names'.",
                )
        for name, key in zip(names, keys, strict=True):
            if key not in rig_keys:
                advice = format_choices(name, rig_keys, "columns")
                raise ClapboardError(f"{subject} commands '{name}', which the rig lacks.", advice)

    def iter_action_poses(self, names: Sequence[str]) -> Iterator[tuple["PoseCommand", list[int]]]:
        """Yield each pose among the action columns `names`, with the indices of its columns."""
        keys = list(map(strip_position_suffix, names))
        for pose in self.poses:
            if pose.effector.action_keys[0] in keys:
                yield pose, [keys.index(key) for key in pose.effector.action_keys]

    def remove_rotation_jumps(self, names: Sequence[str], actions: Floats, reference: Floats) -> Floats:
        """Return `actions`, whose columns are `names`, with each rotation continuous from the action `reference`."""
        actions = np.array(actions)
        for pose, indices in self.iter_action_poses(names):
            actions[:, indices] = pose.effector.action.remove_jumps(actions[:, indices], reference[indices])
        return actions

    def encode_messages(self, command: Sequence[float], stamp_ns: int) -> Iterator[bytes]:
        """Yield one serialized message per encoder for `command`, which has one value per axis."""
        start_index = 0
        for encoder in self.encoders:
            end_index = start_index + len(encoder.column_names)
            yield encoder.encode_message(command[start_index:end_index], stamp_ns)
            start_index = end_index


def require_policy_settings(rig: Rig) -> PolicySettings:
    """Return the rig's `policy` section, or raise if it has none."""
    if rig.policy is None:
        raise ClapboardError(
            "The rig has no limits, so no policy may control it.",
            "Add a limit for each column of the action, as in:\n"
            "  policy:\n    limits:\n      elbow: {min: -1.5, max: 1.5, max_speed: 1}",
        )
    return rig.policy


def build_command_config(rig: Rig, get_schema_text: SchemaLookup = lambda _: "") -> CommandConfig:
    """Return the command interface of `rig`. Raises ClapboardError unless every column can be limited and stopped."""
    settings = require_policy_settings(rig)
    if not rig.commands:
        raise ClapboardError("The rig's action is not read from a topic.", "Name the command topic in policy.commands.")
    if ARBITER_NAME in rig.devices:
        raise ClapboardError(
            f"`clapboard arm {ARBITER_NAME}` starts a rollout.", f"Give the device '{ARBITER_NAME}' another name."
        )
    poses = _build_pose_commands(rig, settings, get_schema_text)
    sources_by_topic: dict[str, list[Source]] = {}
    for source in rig.commands:
        if source.threshold is not None or source.samples_per_row > 1:
            key = "samples_per_row" if source.threshold is None else "threshold"
            raise ClapboardError(
                f"The action's '{key}' on {source.topic} cannot be reversed to give a command.",
                "Describe that topic's messages in policy.commands, with `scale` and `offset` as for an export.",
            )
        message_source = poses[source.topic].message_source if source.is_pose else source
        sources_by_topic.setdefault(source.topic, []).append(message_source)
    for topic in settings.messages:
        if topic not in sources_by_topic:
            advice = format_choices(topic, sources_by_topic, "topics")
            raise ClapboardError(f"policy.messages: no command is sent to {topic}.", advice)
    encoders = tuple(
        _build_encoder(settings, sources, poses.get(topic), get_schema_text)
        for topic, sources in sources_by_topic.items()
    )
    pose_axes = {axis.name: axis for pose in poses.values() for axis in pose.effector.axes}
    scalar_names = [name for encoder in encoders for name in encoder.column_names if name not in pose_axes]
    _require_unique_names([*scalar_names, *(name for pose in poses.values() for name in pose.effector.action.names)])
    limits = _match_limits(settings, scalar_names)
    axes: list[Axis] = []
    for encoder, sources in zip(encoders, sources_by_topic.values(), strict=True):
        topic_axes = [
            pose_axes.get(column.name) or _build_axis(rig, column, limits[strip_position_suffix(column.name)])
            for column in _iter_columns(encoder, sources)
        ]
        if encoder.unset_fields and any(axis.rest_value is None for axis in topic_axes):
            raise ClapboardError(
                f"The action omits {format_truncated_list(encoder.unset_fields, MAX_LISTED_FIELDS)} of "
                f"{encoder.topic}, and zero is not a safe position.",
                "Describe the whole message in policy.commands.",
            )
        axes += topic_axes
    message_sources = tuple(source for sources in sources_by_topic.values() for source in sources)
    return CommandConfig(settings, message_sources, encoders, tuple(axes), tuple(poses.values()))


def list_ramp_start_sources(rig: Rig) -> list[Source]:
    """Return the sources of observation.state that the ramp of a single column can start from."""
    return [source for source in rig.sources.get(STATE, ()) if not source.is_pose]


def get_unit_conversions(source: Source) -> dict[str, UnitConversion]:
    """Return the conversion of each column of `source` by name, or nothing for a pose or for unlisted columns."""
    if source.is_pose or not (names := source.names or source.joints):
        return {}
    factors, offsets = source.get_conversion(len(names))
    return {
        strip_position_suffix(name): UnitConversion(factor, offset)
        for name, factor, offset in zip(names, factors, offsets, strict=True)
    }


def _build_pose_commands(rig: Rig, settings: PolicySettings, get_schema_text: SchemaLookup) -> dict[str, "PoseCommand"]:
    """Return the command of each pose source of `rig.commands`, by topic."""
    poses: dict[str, PoseCommand] = {}
    for source in (source for source in rig.commands if source.is_pose):
        # Imported here because it loads SciPy.
        from clapboard.rollout.poses.config import build_pose_command

        if source.topic in poses:
            raise ClapboardError(f"The action has two poses on {source.topic}.", "Give each its own command topic.")
        message = settings.messages.get(source.topic, CommandMessage())
        schema_text = get_schema_text(message.type) if message.type else ""
        poses[source.topic] = build_pose_command(rig, source, message, schema_text)
    for topic in settings.poses:
        if topic not in poses:
            advice = format_choices(topic, poses, "topics") if poses else "Give the action's source 'rotation'."
            raise ClapboardError(f"policy.poses: no pose is sent to {topic}.", advice)
    return poses


def _build_encoder(
    settings: PolicySettings, sources: list[Source], pose: "PoseCommand | None", get_schema_text: SchemaLookup
) -> CommandEncoder:
    """Return the encoder for `sources`, which share a topic. The type is inferred if policy.messages has none."""
    if pose:
        return CommandEncoder(
            sources, pose.type_name, get_schema_text(pose.type_name), pose.frame_id, pose.message_source
        )
    first_source = sources[0]
    message = settings.messages.get(first_source.topic, CommandMessage())
    if message.type:
        type_name = message.type
    elif first_source.joints and not first_source.fields:
        type_name = "sensor_msgs/msg/JointState"
    elif first_source.fields and first_source.fields[0].partition("[")[0] == "data":
        type_name = "std_msgs/msg/Float64MultiArray"
    else:
        raise ClapboardError(
            f"The message type of {first_source.topic} cannot be inferred.",
            "Give the type that the robot expects, as in:\n"
            f"  policy:\n    messages:\n      {first_source.topic}: {{type: geometry_msgs/msg/Twist}}",
        )
    return CommandEncoder(sources, type_name, get_schema_text(type_name), message.frame_id)


def _require_unique_names(names: Iterable[str], location: str = "The action") -> None:
    if duplicates := [name for name, count in Counter(map(strip_position_suffix, names)).items() if count > 1]:
        raise ClapboardError(f"{location} names '{duplicates[0]}' twice.", "Give each column its own name.")


def _match_limits(settings: PolicySettings, column_names: list[str]) -> dict[str, ActionLimit]:
    """Return the limits by column name without `.pos`. Raises unless they match `column_names` one to one."""
    _require_unique_names(settings.limits, "policy.limits")
    limits = {strip_position_suffix(name): limit for name, limit in settings.limits.items()}
    column_keys = set(map(strip_position_suffix, column_names))
    for name in limits:
        if name not in column_keys:
            advice = format_choices(name, column_names, "columns") if column_names else ""
            raise ClapboardError(
                f"policy.limits: the action has no column '{name}'{' outside its poses' if settings.poses else ''}.",
                advice or "Remove it.",
            )
    if missing_names := [name for name in column_names if strip_position_suffix(name) not in limits]:
        raise ClapboardError(
            f"policy.limits lacks {', '.join(missing_names)}.", "Every column of the action needs limits."
        )
    return limits


def _iter_columns(encoder: CommandEncoder, sources: Sequence[Source]) -> Iterator[_CommandColumn]:
    for source, names in zip(sources, encoder.names_by_source, strict=True):
        factors, offsets = source.get_conversion(len(names))
        for index, name in enumerate(names):
            conversion = UnitConversion(factors[index], offsets[index])
            yield _CommandColumn(name, source, encoder.type_name, conversion, index, len(names))


def _build_axis(rig: Rig, column: _CommandColumn, limit: ActionLimit) -> Axis:
    """Return a velocity axis if `limit` has max_acceleration, and else a position axis. Raises if that is unsafe."""
    source = column.source
    if source.field == "effort" or "Wrench" in column.type_name:
        raise ClapboardError(
            f"'{column.name}' is a force, and no force is safe when commands stop.", "Command positions instead."
        )
    if limit.max_acceleration:
        return _build_velocity_axis(column, limit, limit.max_acceleration)
    if source.field == "velocity" or source.on_silence == "zero" or VELOCITY_TYPE_PATTERN.search(column.type_name):
        raise ClapboardError(
            f"policy.limits: '{column.name}' is a velocity.", "Give it 'max_acceleration', not 'max_speed'."
        )
    assert limit.max_speed
    return Axis(
        column.name,
        limit.min,
        limit.max,
        max_rate=limit.max_speed,
        ramp_rate=limit.ramp_speed or DEFAULT_RAMP_FRACTION * limit.max_speed,
        state_column=limit.state,
        initial_value=_resolve_ramp_start(rig, column, limit),
        is_streamed=source.on_silence == "gap",
    )


def _build_velocity_axis(column: _CommandColumn, limit: ActionLimit, max_acceleration: float) -> Axis:
    """Return the acceleration-limited axis of a velocity `column`. Raise if `limit` excludes its rest value."""
    # The dataset value that is zero in the message.
    rest_value = column.conversion.offset
    if not limit.min <= rest_value <= limit.max:
        raise ClapboardError(
            f"policy.limits: '{column.name}' could never stop.", f"Put {rest_value:g} between 'min' and 'max'."
        )
    return Axis(
        column.name,
        limit.min,
        limit.max,
        max_rate=max_acceleration,
        ramp_rate=max_acceleration,
        rest_value=rest_value,
        is_streamed=column.source.on_silence == "gap",
    )


def _resolve_ramp_start(rig: Rig, column: _CommandColumn, limit: ActionLimit) -> float | None:
    """Return the assumed start value of a position `column`, or None if observation.state measures it.

    Raises if a ramp would start from a value that is missing, is not a position, or is in another unit.
    """
    name, state_name = column.name, strip_position_suffix(limit.state or column.name)
    state_sources = list_ramp_start_sources(rig)
    state_conversions = {
        key: conversion for source in state_sources for key, conversion in get_unit_conversions(source).items()
    }
    initial_values = column.source.get_column_values("initial", column.column_count)
    is_listed_in_state = state_name in state_conversions
    for source in state_sources:
        # A source that lists no names may turn out to have any column that no other source lists.
        has_names = source.names or source.joints
        may_provide_column = state_name in get_unit_conversions(source) if has_names else not is_listed_in_state
        if may_provide_column and source.field != "position":
            raise ClapboardError(
                f"A ramp starts from the position of '{name}', but '{state_name}' of {STATE} is its {source.field}.",
                f"Give that source other `names`, and add the joint's position to {STATE}.",
            )
    if not limit.state and state_conversions.get(state_name, column.conversion) != column.conversion:
        raise ClapboardError(
            f"'{name}' is converted differently in {STATE} and in the action, so a ramp could start with a jump.",
            f"If both conversions give the same unit, add 'state: {name}' to its limits.",
        )
    are_all_names_known = all(source.names or source.joints for source in state_sources)
    if not is_listed_in_state and are_all_names_known and (limit.state or initial_values is None):
        raise ClapboardError(
            f"A ramp starts from the position of '{name}', but {STATE} has no column '{state_name}'.",
            "Name one as 'state' in its limits if it has the same unit, or give its source a number as 'initial'. "
            f"{format_choices(state_name, state_conversions, 'columns')}",
        )
    return initial_values[column.column_index] if initial_values and not is_listed_in_state else None
