"""Find takes from motion. A take ends when the arm has rested for `rest_s`, or when a configured signal jumps."""

import re
from dataclasses import dataclass
from typing import Literal

import numpy as np

from clapboard.common.arrays import NS_PER_S, Bools, Floats, Ints
from clapboard.common.names import ACTION, STATE
from clapboard.episodes.segmentation.motion import (
    GRID_HZ,
    Motion,
    detect_position_motion,
    detect_velocity_motion,
    find_runs,
)
from clapboard.episodes.segmentation.signals import find_jumps
from clapboard.errors import ClapboardError, format_choices
from clapboard.rig.episodes import IdleConfig
from clapboard.timeline.timeline import Timeline
from clapboard.timeline.values.angles import unwrap_columns

GRID_PERIOD_NS = NS_PER_S // GRID_HZ
# One day. The limit prevents an outlier timestamp from exhausting the memory.
MAX_SAMPLE_COUNT = 24 * 3600 * GRID_HZ
# Other streams show a jump up to this many samples before or after the jump signal does.
JUMP_MARGIN_SAMPLES = 3
# A take this short beside a jump is only the previous take's end, detected late.
MAX_JUMP_REMNANT_SAMPLES = 20
# An action of undeclared kind is a velocity if it is constant and nonzero for more than MIN_CONSTANT_COMMAND_SAMPLES,
# and the state moves during more than MIN_STATE_MOTION_FRACTION of them.
MIN_CONSTANT_COMMAND_SAMPLES = GRID_HZ // 2
MIN_STATE_MOTION_FRACTION = 0.8
VELOCITY_FIELD_PATTERN = re.compile(r"veloc|twist|delta")

SignalKind = Literal["position", "velocity"]


@dataclass(frozen=True)
class Activity:
    """The motion signal of a recording, and the intervals found in it. All intervals include both ends."""

    # Describes `speed` for a plot axis or a message, such as "speed of action".
    label: str
    # The sampling grid, and the speed at each of its times.
    time_ns: Ints
    speed: Floats
    threshold: float
    # [intervals, 2] in which the feature moves.
    motion_intervals_ns: Ints
    # [takes, 2]: the motion intervals, merged across pauses shorter than `rest_s` and split at jumps.
    take_intervals_ns: Ints


def compute_activity(timeline: Timeline, config: IdleConfig | None = None) -> Activity:
    """Detect motion over the entire timeline with `config`, which defaults to the rig's `episodes.idle`."""
    config = config or timeline.rig.episodes.idle
    feature = _select_motion_feature(timeline, config)
    if (timeline.end_ns - timeline.start_ns) // GRID_PERIOD_NS > MAX_SAMPLE_COUNT:
        raise ClapboardError(
            f"{timeline.recording.name} lasts over 24 hours, the limit for motion detection.", "Split the bag."
        )
    time_ns = np.arange(timeline.start_ns, max(timeline.end_ns, timeline.start_ns) + 1, GRID_PERIOD_NS)
    jumps_ns = find_jumps(timeline, config.jump) if config.jump else np.empty((0, 2), np.int64)
    # [jumps, 2]: the last grid index before each jump, and the first after it.
    jump_indexes = (jumps_ns - timeline.start_ns + (0, GRID_PERIOD_NS - 1)) // GRID_PERIOD_NS
    is_near_jump = np.zeros(len(time_ns), bool)
    for before, after in jump_indexes.tolist():
        is_near_jump[max(before - JUMP_MARGIN_SAMPLES, 0) : max(after + JUMP_MARGIN_SAMPLES + 1, 0)] = True
    kind, motion = _detect_feature_motion(timeline, feature, config, time_ns, is_near_jump)

    takes = _merge_motion_runs(motion.is_moving, jump_indexes, round(config.rest_s * GRID_HZ))
    is_remnant = (takes[:, 1] - takes[:, 0] <= MAX_JUMP_REMNANT_SAMPLES) & is_near_jump[takes].any(axis=1)
    return Activity(
        label=f"speed of {feature}" if kind == "position" else f"magnitude of {feature}",
        time_ns=time_ns,
        speed=motion.speed,
        threshold=motion.threshold,
        motion_intervals_ns=time_ns[find_runs(motion.is_moving)],
        take_intervals_ns=time_ns[takes[~is_remnant]],
    )


def _merge_motion_runs(is_moving: Bools, jump_indexes: Ints, rest_samples: int) -> Ints:
    """Return [runs, 2] of `is_moving`, merged across pauses shorter than `rest_samples` but never across a jump."""
    starts = np.maximum(np.r_[0, jump_indexes[:, 1]], 0).tolist()
    stops = np.maximum(np.r_[jump_indexes[:, 0] + 1, len(is_moving)], 0).tolist()
    return np.concatenate(
        [start + find_runs(is_moving[start:stop], rest_samples) for start, stop in zip(starts, stops, strict=True)]
    )


def _select_motion_feature(timeline: Timeline, config: IdleConfig) -> str:
    """Return the configured feature, or else the first recorded one of the action, the state and the others."""
    sources = timeline.rig.sources
    feature = config.feature or next((key for key in (ACTION, STATE, *sources) if key in sources), ACTION)
    if feature not in sources:
        raise ClapboardError(
            f"Motion detection needs a recorded numeric feature, and '{feature}' is not one.",
            f"Set episodes > idle > feature in the rig. {format_choices(feature, sources, 'numeric features')}",
        )
    return feature


def _detect_feature_motion(
    timeline: Timeline, feature: str, config: IdleConfig, time_ns: Ints, is_near_jump: Bools
) -> tuple[SignalKind, Motion]:
    """Sample `feature` at `time_ns`, and detect motion in each column according to its kind."""
    values = timeline.sample_feature(feature, time_ns)
    if config.kind:
        is_velocity = np.full(values.shape[1], config.kind == "velocity")
    else:
        is_velocity = _find_declared_velocities(timeline, feature)
    for series in timeline.get_series(feature):
        if series.wrap is not None:
            # Noise at an angle's seam is not motion.
            values[:, series.columns] = unwrap_columns(values[:, series.columns], series.wrap)
        # A joystick axis commands a velocity by its deflection from its rest value, which is 1 for a trigger.
        if config.kind != "position" and timeline.recording.get_topic(series.topic).type_name.endswith("/Joy"):
            is_velocity[list(series.columns)] = True
            values[:, series.columns] -= np.round(series.values[0]) if len(series.values) else 0
    if is_velocity.all():
        return "velocity", detect_velocity_motion(values, config.threshold, config.rest_s)
    positions = values[:, ~is_velocity] if is_velocity.any() else values
    position_motion = detect_position_motion(positions, config.threshold, config.rest_s, is_near_jump)
    if is_velocity.any():
        # Mixed kinds, such as a twist for the arm and a position for the gripper.
        velocity_motion = detect_velocity_motion(values[:, is_velocity], config.threshold, config.rest_s)
        speed = np.hypot(position_motion.speed, velocity_motion.speed)
        is_moving = position_motion.is_moving | velocity_motion.is_moving
        return "velocity", Motion(speed, position_motion.threshold, is_moving)
    if config.kind is None and feature == ACTION and STATE in timeline.rig.sources:
        velocity_motion = detect_velocity_motion(values, config.threshold, config.rest_s)
        is_constant_command = velocity_motion.is_moving & ~position_motion.is_moving
        if is_constant_command.sum() > MIN_CONSTANT_COMMAND_SAMPLES and not velocity_motion.is_moving.all():
            state = timeline.sample_feature(STATE, time_ns)
            state_motion = detect_position_motion(state, None, config.rest_s, is_near_jump)
            if state_motion.is_moving[is_constant_command].mean() > MIN_STATE_MOTION_FRACTION:
                return "velocity", velocity_motion
    return "position", position_motion


def _find_declared_velocities(timeline: Timeline, feature: str) -> Bools:
    """Return, for each column of `feature`, whether the rig or the message type identifies it as a velocity."""
    is_velocity = np.zeros(sum(len(series.columns) for series in timeline.get_series(feature)), bool)
    for series in timeline.get_series(feature):
        source = series.source
        is_velocity[list(series.columns)] = (
            source.field == "velocity"
            or source.on_silence == "zero"
            or "/Twist" in timeline.recording.get_topic(source.topic).type_name
            or (bool(source.fields) and all(VELOCITY_FIELD_PATTERN.search(path) for path in source.fields or ()))
        )
    return is_velocity
