"""Identify what a source's columns measure, from its message type and names, to choose defaults that suit them."""

import re
from collections.abc import Sequence
from functools import lru_cache

from clapboard.rig.features import Source

# Forces and inertial measurements, which carry vibration far above the rate of any dataset.
_WIDEBAND_TYPE_PATTERN = re.compile(r"[/.](Wrench|Accel|Imu|IMU)\w*$")
_WIDEBAND_NAME_PATTERN = re.compile(
    r"(?<![a-z])(wrench|forces?|torques?|efforts?|tau|f_ext|ft|imu|acc|accel\w*|gyro\w*)(?![a-z])", re.IGNORECASE
)
# The messages of these types say nothing about their content, so the topic and feature names have to.
_GENERIC_TYPE_PATTERN = re.compile(r"MultiArray|Float\d\d|Vector3")
_VELOCITY_PATTERN = re.compile(r"twist|velocit|jointjog", re.IGNORECASE)
_ORIENTATION_PATTERN = re.compile(r"orientation|quat|rpy|euler|roll|pitch|yaw", re.IGNORECASE)


@lru_cache(maxsize=256)
def find_wideband_columns(feature: str, source: Source, type_name: str, names: tuple[str, ...]) -> frozenset[int]:
    """Return the indexes into `names`, all columns of `source`, of the forces, torques and inertial measurements."""
    if type_name.endswith("/Bool"):  # A flag, such as `torque_enabled`.
        return frozenset()
    paths = _match_field_paths(source, names)
    is_generic = _GENERIC_TYPE_PATTERN.search(type_name)
    is_wideband_source = (
        source.field == "effort"
        or _WIDEBAND_TYPE_PATTERN.search(type_name)
        or (source.fields and all(map(_WIDEBAND_NAME_PATTERN.search, source.fields)))
        or (is_generic and _WIDEBAND_NAME_PATTERN.search(f"{feature} {source.topic}"))
    )
    # The name of a joint, such as `ft_sensor_joint`, does not say which quantity is read.
    has_descriptive_names = is_generic or (source.fields and not source.joints) or "Joint" not in type_name
    return frozenset(
        column
        for column, path in enumerate(paths)
        if is_wideband_source or (has_descriptive_names and _WIDEBAND_NAME_PATTERN.search(path))
        if not _ORIENTATION_PATTERN.search(path) or "Joint" in type_name
    )


def is_velocity_source(source: Source, type_name: str) -> bool:
    """Return whether every column of `source` is a velocity."""
    if source.field == "velocity" or source.on_silence == "zero" or _VELOCITY_PATTERN.search(type_name):
        return True
    return bool(source.fields) and all(map(_VELOCITY_PATTERN.search, source.fields or ()))


def _match_field_paths(source: Source, names: Sequence[str]) -> Sequence[str]:
    """Return each column's field path if the rig lists one per column, and otherwise `names`."""
    return source.fields if source.fields and len(source.fields) == len(names) else names
