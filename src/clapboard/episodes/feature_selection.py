"""Select the features of a rig that an export contains. Only these can cause a gap that excludes a take."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from clapboard.common.names import ACTION, STATE
from clapboard.errors import ClapboardError
from clapboard.images.stream_info import read_stream_info
from clapboard.recording.reader import Recording
from clapboard.rig.features import Camera
from clapboard.rig.model import Rig
from clapboard.timeline.timeline import Timeline


@dataclass(frozen=True)
class FeatureSelection:
    """The result of `select_exported_features` for one recording."""

    # The rig with only the features that the dataset gets.
    exported_rig: Rig
    # The rig to build the timeline from. It also has the features that only segmentation or latency measurement reads.
    timeline_rig: Rig
    # The keys of the depth cameras that `include_depth` would add.
    excluded_depth_cameras: tuple[str, ...] = ()
    # Whether depth cameras were selected without `include_depth`, because there is no other feature to export.
    is_depth_only: bool = False

    def restrict_timeline(self, timeline: Timeline) -> Timeline:
        """Return `timeline`, which was built from `timeline_rig`, with only the exported features."""
        if self.exported_rig.features.keys() == self.timeline_rig.features.keys():
            return timeline
        cameras = {key: timeline.cameras[key] for key in self.exported_rig.cameras}
        numeric = {key: timeline.numeric[key] for key in self.exported_rig.sources}
        return replace(timeline, rig=self.exported_rig, cameras=cameras, numeric=numeric)


def select_exported_features(
    recording: Recording,
    rig: Rig,
    *,
    include_depth: bool = False,
    required: Collection[str] = (),
    excluded: Collection[str] = (),
    needs_lead_camera: bool = False,
) -> FeatureSelection:
    """Select every feature of `rig` except those in `excluded` and the depth cameras.

    A depth camera is selected with `include_depth`, or if its key is in `required`. With `needs_lead_camera`, the
    timeline keeps its first camera even if that is excluded, since annotations count that camera's frames. A camera
    with no readable image counts as a color camera, so that it causes a gap or an error later.
    """
    timeline_cameras: list[str] = []
    depth_cameras: list[str] = []
    for key, camera in rig.cameras.items():
        if key in excluded and (timeline_cameras or not needs_lead_camera):
            continue
        if include_depth or key in required or not _has_depth_images(recording, camera):
            timeline_cameras.append(key)
        elif key not in excluded:
            depth_cameras.append(key)
    exported_keys = rig.features.keys() - {*depth_cameras, *excluded}
    is_depth_only = bool(depth_cameras) and not exported_keys
    if is_depth_only:
        exported_keys, depth_cameras = set(depth_cameras), []
    motion_keys = rig.sources.keys() & {STATE, ACTION, rig.episodes.idle.feature}
    return FeatureSelection(
        exported_rig=_restrict_rig(rig, exported_keys),
        timeline_rig=_restrict_rig(rig, {*exported_keys, *timeline_cameras, *motion_keys}),
        excluded_depth_cameras=tuple(depth_cameras),
        is_depth_only=is_depth_only,
    )


def _has_depth_images(recording: Recording, camera: Camera) -> bool:
    try:
        return read_stream_info(recording.get_image_stream(camera.topic)).is_depth
    except ClapboardError:
        return False


def _restrict_rig(rig: Rig, feature_keys: Collection[str]) -> Rig:
    features = {key: feature for key, feature in rig.features.items() if key in feature_keys}
    return rig.model_copy(update={"features": features})
