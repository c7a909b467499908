"""Measures how closely the state of a replay followed the recorded one."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
from pydantic import BaseModel, Field

from clapboard.common.arrays import Floats
from clapboard.common.names import STATE
from clapboard.rig.features import Source
from clapboard.rig.model import Rig
from clapboard.rig.naming import strip_position_suffix

if TYPE_CHECKING:
    from clapboard.timeline.poses.transforms import Poses


class TrackingError(BaseModel):
    """The difference between the replayed and the recorded state, in one column or one part of a pose."""

    name: str = Field(description="A column of the state, in the dataset's units, or a pose's position or rotation.")
    rms: float = Field(description="The root mean square of the error.")
    max: float = Field(description="The largest absolute error.")
    final: float = Field(description="The absolute error in the last row.")
    recorded_range: float = Field(description="The extent of the recorded motion, for scale.")


class ReplayReport(BaseModel):
    """The result of a replay."""

    source: str = Field(description="The take or episode.")
    speed: float = Field(description="The speed, as a multiple of the recorded one.")
    failure: str = Field(default="", description="Why the replay did not finish. Otherwise it is empty.")
    errors: list[TrackingError] = Field(default=[], description="One entry per column of the state that both have.")


def decode_state_poses(
    rig: Rig, source: Source, names: Sequence[str], states: Floats
) -> tuple[list[int], "Poses"] | None:
    """Return the column indices and the poses of the state's pose `source`, or None unless `names` has all of it."""
    # Imported here because it loads SciPy.
    from clapboard.rollout.poses.columns import PoseColumns

    if source.names and len(source.names) < 6:
        # It has only an orientation.
        return None
    columns = PoseColumns(source, rig.sources[STATE])
    if not set(columns.names) <= set(names):
        return None
    indices = [names.index(name) for name in columns.names]
    return indices, columns.decode_poses(states[:, indices])


def match_columns(names: Sequence[str], other_names: Sequence[str]) -> dict[int, int]:
    """Return the index in `other_names` by the index in `names`, for the columns that both have."""
    other_indices = {strip_position_suffix(name): index for index, name in enumerate(other_names)}
    keys = map(strip_position_suffix, names)
    return {index: other_indices[key] for index, key in enumerate(keys) if key in other_indices}


def compute_tracking_errors(rig: Rig, names: Sequence[str], recorded: Floats, replayed: Floats) -> list[TrackingError]:
    """Compare two [row, column] arrays of the state of `rig`. Rows with a value that is not finite are skipped.

    A pose is compared as a distance and an angle, since its columns can differ where the poses are equal.
    """
    is_valid = np.isfinite(recorded).all(axis=1) & np.isfinite(replayed).all(axis=1)
    if not is_valid.any():
        return []
    return [
        TrackingError(
            name=name, rms=np.sqrt(np.mean(errors**2)), max=errors.max(), final=errors[-1], recorded_range=extent
        )
        for name, errors, extent in _iter_errors(rig, names, recorded[is_valid], replayed[is_valid])
    ]


def _iter_errors(
    rig: Rig, names: Sequence[str], recorded: Floats, replayed: Floats
) -> Iterator[tuple[str, Floats, float]]:
    """Yield each quantity's name, its absolute error in each row, and the extent of its recorded values."""
    pose_indices: set[int] = set()
    for source in (source for source in rig.sources[STATE] if source.is_pose):
        if decoded := decode_state_poses(rig, source, names, np.vstack([recorded, replayed])):
            indices, poses = decoded
            pose_indices.update(indices)
            expected, actual = poses[: len(recorded)], poses[len(recorded) :]
            label = source.tf.child if source.tf else source.topic
            distances_m = np.linalg.norm(actual.positions - expected.positions, axis=1)
            yield f"{label} position, m", distances_m, float(np.linalg.norm(np.ptp(expected.positions, axis=0)))
            inverse = expected.rotations.inv()
            angles_rad, extents_rad = (
                (other * inverse).magnitude() for other in (actual.rotations, expected.rotations[0])
            )
            yield f"{label} rotation, rad", angles_rad, float(extents_rad.max())
    for index, name in enumerate(names):
        if index not in pose_indices:
            yield name, np.abs(replayed[:, index] - recorded[:, index]), float(np.ptp(recorded[:, index]))
