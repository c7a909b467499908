"""Adapts a rig so that it produces the features of an existing dataset. Both `--like` and rollout use this."""

from collections.abc import Mapping
from dataclasses import replace

from clapboard.dataset.model import DatasetSpec
from clapboard.images.headers import is_depth_camera
from clapboard.rig.features import Size
from clapboard.rig.loader import RigFile
from clapboard.rig.model import Rig
from clapboard.rig.naming import infer_camera_role, pair_cameras


def match_camera_keys(rig: Rig, spec: DatasetSpec) -> dict[str, str]:
    """Map camera keys of `rig` to different keys of `spec`, where the names leave only one possible match."""
    # No image has been read yet, so the name decides. A wrong guess fails later, when the specs are compared.
    roles = {
        key: infer_camera_role(key, is_depth_camera(f"{key} {camera.topic}")) for key, camera in rig.cameras.items()
    }
    return pair_cameras(roles, {key: infer_camera_role(key, shape.depth) for key, shape in spec.cameras.items()})


def rename_cameras(rig_file: RigFile, new_keys: Mapping[str, str]) -> RigFile:
    """Return `rig_file` with the cameras renamed by `new_keys`, keeping their order and their calibrated latencies."""
    rig, calibration = rig_file.rig, rig_file.calibration
    features = {new_keys.get(key, key): feature for key, feature in rig.features.items()}
    latencies = {
        new_keys.get(key, key): latency for key, latency in calibration.latency.items() if key not in new_keys.values()
    }
    return replace(
        rig_file,
        rig=rig.model_copy(update={"features": features}),
        calibration=calibration.model_copy(update={"latency": latencies}),
    )


def adapt_rig(rig: Rig, spec: DatasetSpec) -> Rig:
    """Return `rig` with the frame rate, robot type and image sizes of `spec`."""
    resized_cameras = {
        key: camera.model_copy(update={"resize": Size(width=shape.width, height=shape.height)})
        for key, camera in rig.cameras.items()
        if (shape := spec.cameras.get(key))
    }
    return rig.model_copy(
        update={"fps": spec.fps, "robot_type": spec.robot_type, "features": rig.features | resized_cameras}
    )
