"""Converts a camera's `camera_info` entry in the calibration file to the fields of a sensor_msgs/CameraInfo."""

from typing import Any

from clapboard.common.names import normalize_topic
from clapboard.errors import ClapboardError
from clapboard.rig.devices import CameraDevice
from clapboard.rig.loader import RigFile

IDENTITY_MATRIX = [1.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0]


def find_camera_info_fields(camera: CameraDevice, rig_file: RigFile) -> dict[str, Any] | None:
    """Return the keyword arguments of a CameraInfo message for `camera`, or None if its lens is not calibrated."""
    for feature, source in rig_file.rig.cameras.items():
        entry = rig_file.calibration.camera_info.get(feature)
        if entry and normalize_topic(source.topic) == normalize_topic(camera.topic):
            try:
                return _convert_entry(entry)
            except (KeyError, TypeError, ValueError):
                raise ClapboardError(
                    f"The camera_info of {feature} in the calibration file is not in ROS's layout. It needs "
                    "image_width, image_height, and camera_matrix and distortion_coefficients with their 'data'."
                ) from None
    return None


def _convert_entry(entry: dict[str, Any]) -> dict[str, Any]:
    """Convert ROS's calibration YAML. A missing rectification or projection matrix is that of a monocular camera."""
    k = _read_matrix(entry, "camera_matrix", size=9)
    monocular_projection = [*k[:3], 0.0, *k[3:6], 0.0, *k[6:], 0.0]
    return {
        "width": int(entry["image_width"]),
        "height": int(entry["image_height"]),
        "distortion_model": str(entry.get("distortion_model", "plumb_bob")),
        "d": _read_matrix(entry, "distortion_coefficients"),
        "k": k,
        "r": _read_matrix(entry, "rectification_matrix", size=9, default=IDENTITY_MATRIX),
        "p": _read_matrix(entry, "projection_matrix", size=12, default=monocular_projection),
    }


def _read_matrix(
    entry: dict[str, Any], key: str, size: int | None = None, default: list[float] | None = None
) -> list[float]:
    """Return the row-major values of the matrix `key`. Raises ValueError unless there are `size` of them."""
    values = default if default and key not in entry else [float(value) for value in entry[key]["data"]]
    if size and len(values) != size:
        raise ValueError(f"{key} has {len(values)} values, not {size}")
    return values
