"""The views file, which holds a station's reference view of each camera."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from clapboard.common.files.operations import write_atomically
from clapboard.common.files.user_files import read_text
from clapboard.errors import ClapboardError, require_known_version
from clapboard.images.views.comparison import ViewChanges, format_displacement
from clapboard.images.views.view import VIEW_HEIGHT_PX, VIEW_WIDTH_PX, View
from clapboard.messages.streams import ImageMessage
from clapboard.rig.loader import RigFile, get_calibration_path

VIEWS_FORMAT_VERSION = 1
MAX_VIEWS_FILE_BYTES = 64 << 20
EDGES_SIZE_BYTES = VIEW_HEIGHT_PX * VIEW_WIDTH_PX


class ReferenceView(NamedTuple):
    """What one camera saw in one take. Both fields are of the images as published, before any crop or rotation."""

    view: View
    # The take's first frame, as a JPEG.
    image: ImageMessage


class _StoredView(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    is_fixed: bool
    is_steady: bool = True
    edges: bytes = Field(min_length=EDGES_SIZE_BYTES, max_length=EDGES_SIZE_BYTES)
    jpeg: bytes


class _VersionedFile(BaseModel):
    format_version: int


class _ViewsFile(_VersionedFile):
    cameras: dict[str, _StoredView]


def get_views_path(rig_file: RigFile, namespace: str) -> Path | None:
    """Return the path of the views file of the station in `namespace`, beside the rig's calibration file.

    Returns None for an embedded rig, which has no directory, and for a simulated one, whose cameras cannot move.
    """
    calibration_path = get_calibration_path(rig_file)
    is_simulated = any(device.type == "sim" for device in rig_file.rig.devices.values())
    if not rig_file.path or not calibration_path or is_simulated:
        return None
    # Stations that share a rig file have different cameras.
    name_parts = [rig_file.path.stem, *filter(None, namespace.split("/")), "views.json"]
    return calibration_path.with_name(".".join(name_parts))


def read_reference_views(path: Path) -> dict[str, ReferenceView]:
    """Return the reference views in `path` by camera feature, or none if it does not exist."""
    if not path.exists():
        return {}
    text = read_text(path, MAX_VIEWS_FILE_BYTES)
    try:
        require_known_version(_VersionedFile.model_validate_json(text).format_version, VIEWS_FORMAT_VERSION, str(path))
        stored_views = _ViewsFile.model_validate_json(text).cameras
    except ValidationError as error:
        detail = error.errors()[0]
        reason = ": ".join([*map(str, detail["loc"]), detail["msg"]])
        raise ClapboardError(
            f"{path} is not a valid views file ({reason}).", "Delete it, and the next good take creates a new one."
        ) from None
    return {
        camera: ReferenceView(
            View(
                np.frombuffer(stored.edges, np.int8).reshape(VIEW_HEIGHT_PX, VIEW_WIDTH_PX),
                stored.is_fixed,
                stored.is_steady,
            ),
            ImageMessage("jpeg", stored.jpeg, is_compressed=True),
        )
        for camera, stored in stored_views.items()
    }


def write_reference_views(path: Path, references: Mapping[str, ReferenceView]) -> None:
    """Replace the views file `path` with `references`, which are keyed by camera feature."""
    cameras = {
        camera: _StoredView(
            is_fixed=view.is_fixed,
            is_steady=view.is_steady,
            edges=view.quantized_edges.tobytes(),
            jpeg=bytes(image.data),
        )
        for camera, (view, image) in references.items()
    }
    write_atomically(path, _ViewsFile(format_version=VIEWS_FORMAT_VERSION, cameras=cameras).model_dump_json(indent=2))


def format_view_changes(changes: ViewChanges) -> dict[str, str]:
    """Return, by camera feature, what has changed and how to undo it."""
    return {
        **{
            camera: f"{camera} shows the view of {other_camera}. Swap their cables, or their devices in the rig."
            for camera, other_camera in changes.swapped.items()
        },
        **{
            camera: f"{camera} has moved {format_displacement(displacement)}. Align it in the live view."
            for camera, displacement in changes.moved.items()
        },
    }
