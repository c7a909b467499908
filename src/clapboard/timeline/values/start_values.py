"""The value of a command before its first message, for controllers that hold the measured position until then."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from clapboard.common.arrays import Floats
from clapboard.rig.features import InitialCommand, Source
from clapboard.rig.naming import strip_position_suffix

if TYPE_CHECKING:
    from clapboard.timeline.tracks import Series


def starts_from_state(source: Source, type_name: str) -> bool:
    """Return whether `source` has `initial: state`, which is the default for a gripper's goals."""
    if source.initial is not None or source.on_silence != "hold":
        return source.initial == "state"
    # A live topic's type is unknown until its first message, so the field path identifies a goal too.
    return "GripperCommand" in type_name or any("goal.command.position" in path for path in source.fields or ())


def select_initial_command(config: InitialCommand, state: "Sequence[Series]") -> Floats | None:
    """Return the value that `config` gives for its joint's first position in `state`, or None if it gives none."""
    for series in state:
        for index, (name, column) in enumerate(zip(series.names, series.columns, strict=True)):
            joint = series.source.joints[column - series.first_column] if series.source.joints else name
            if config.joint in (name, strip_position_suffix(name), joint) and len(series.values):
                command = config.select_command(float(series.values[0, index]))
                return None if command is None else np.array([command])
    return None


def read_measured_positions(source: Source, names: Sequence[str], state: "Sequence[Series]", time_ns: int) -> Floats:
    """Return the position in `state` of each column of `source`, whose `names` those are, in the units of `source`.

    Columns are matched by joint name or column name, and one without a match is NaN. The last sample at or before
    `time_ns` is used, or else the first.
    """
    positions: dict[str, float] = {}
    for series in state:
        measured = series.source
        if measured.is_pose or measured.field != source.field or not len(series.capture_ns):
            continue
        sample = series.values[max(int(np.searchsorted(series.capture_ns, time_ns, side="right")) - 1, 0)]
        factors, offsets = measured.get_conversion(series.source_column_count)
        for name, feature_column, value in zip(series.names, series.columns, sample.tolist(), strict=True):
            if factors[column := feature_column - series.first_column]:
                keys = {strip_position_suffix(name), measured.joints[column] if measured.joints else name}
                positions |= dict.fromkeys(keys, (value - offsets[column]) / factors[column])
    message_values = [
        positions.get(joint, positions.get(strip_position_suffix(name), np.nan))
        for joint, name in zip(source.joints or names, names, strict=True)
    ]
    factors, offsets = source.get_conversion(len(names))
    values: Floats = np.array(message_values) * np.array(factors) + np.array(offsets)
    return values
