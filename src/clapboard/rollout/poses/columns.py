"""Converts the dataset columns of a pose source back to poses: the inverse of `PoseDerivation`."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial.transform import Rotation

from clapboard.common.arrays import Floats
from clapboard.errors import ClapboardError
from clapboard.rig.features import UNIT_CONVERSION_FACTORS, Source
from clapboard.rig.naming import POSITION_NAMES, RotationForm
from clapboard.timeline.poses.branches import make_continuous
from clapboard.timeline.poses.derivation import select_pose_names
from clapboard.timeline.poses.transforms import Poses, apply_steps, decode_rotations, encode_rotations


class PoseColumns:
    """The columns of the pose `source`, which is one of a feature's `feature_sources`. Poses are in meters."""

    def __init__(self, source: Source, feature_sources: Sequence[Source]) -> None:
        self.names = select_pose_names(source, feature_sources)
        self.delta_frame = source.delta
        self._form: RotationForm = source.rotation or "quaternion"
        # dataset value = factor * value in meters and radians + offset
        self._factors = np.array(source.get_column_values("scale", len(self.names)))
        self._offsets = np.array(source.get_column_values("offset", len(self.names)))
        if not self._factors.all():
            raise ClapboardError(f"A 'scale' of {source.topic} is 0, which cannot be inverted.", "Remove it.")
        if source.convert == "m_to_mm":
            self._factors[: len(POSITION_NAMES)] *= UNIT_CONVERSION_FACTORS[source.convert]
        elif source.convert == "rad_to_deg" and self._form in ("rotation_vector", "rpy"):
            self._factors[len(POSITION_NAMES) :] *= UNIT_CONVERSION_FACTORS[source.convert]

    def decode_poses(self, values: Floats) -> Poses:
        """Return the poses, or for a delta the steps, of the [row, column] `values`.

        Raises ClapboardError if a rotation is degenerate, as a quaternion of zeros is.
        """
        positions, rotations = self._remove_scale(values)
        return Poses(positions, decode_rotations(rotations, self._form))

    def apply_steps(self, states: Poses, values: Floats) -> Poses:
        """Return the targets that the delta `values` lead to from `states`."""
        assert self.delta_frame
        return apply_steps(states, self.decode_poses(values), self.delta_frame)

    def scale_steps(self, values: Floats, factor: float) -> Floats:
        """Return the columns of the steps `values` with each distance and angle multiplied by `factor`."""
        steps = self.decode_poses(values)
        rotations = Rotation.from_rotvec(factor * steps.rotations.as_rotvec())
        return self._apply_scale(factor * steps.positions, encode_rotations(rotations, self._form))

    def remove_jumps(self, values: Floats, reference: Floats) -> Floats:
        """Return the same poses as `values`, each on the branch nearest to the row before it, or to `reference`.

        Only then can the columns be interpolated and blended as plain numbers.
        """
        positions, rotations = self._remove_scale(values)
        (reference_rotation,) = self._remove_scale(reference)[1]
        return self._apply_scale(positions, make_continuous(rotations, self._form, reference_rotation))

    def _remove_scale(self, values: Floats) -> tuple[Floats, Floats]:
        unscaled = (np.atleast_2d(values) - self._offsets) / self._factors
        return unscaled[:, : len(POSITION_NAMES)], unscaled[:, len(POSITION_NAMES) :]

    def _apply_scale(self, positions: Floats, rotations: Floats) -> Floats:
        return np.asarray(np.hstack([positions, rotations]) * self._factors + self._offsets)
