"""Prepare series for the rows of one episode or one live batch: select each rotation's branch, and each delta's state.

SciPy is imported only if a pose source has already imported it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from clapboard.common.arrays import Floats, Ints
from clapboard.common.names import STATE
from clapboard.errors import ClapboardError
from clapboard.rig.poses import DeltaFrame, RotationForm
from clapboard.timeline.poses.branches import MAX_NORM_ERROR, make_continuous, select_reference
from clapboard.timeline.tracks import Series, is_action_key
from clapboard.timeline.values.resample import find_nearest

if TYPE_CHECKING:
    from clapboard.timeline.poses.derivation import PoseDerivation

# An action shares the branch of an observation whose quaternion has at least this |dot product| with its own, which is
# a rotation of at most 90 degrees.
MIN_SHARED_BRANCH_COSINE = 0.5**0.5

SeriesByFeature = Mapping[str, Sequence[Series]]
# An xyzw quaternion for each rotation, keyed by its feature and the name of its last column, as in `action/wz`.
RotationReferences = Mapping[str, Sequence[float]]
# A reference only selects a branch, so it is stored with few digits.
REFERENCE_DECIMALS = 3
# The number of evenly spaced samples that the default reference of a dataset is selected from.
REFERENCE_SAMPLE_COUNT = 256


class _Rotation(NamedTuple):
    """The value of a rotation at the first row."""

    form: RotationForm
    # Either sign.
    quaternion: Floats
    # In `form`, on the selected branch.
    values: Floats


def get_pose(series: Series) -> "PoseDerivation | None":
    """Return how `series` is computed, if it is that of a pose source."""
    return cast("PoseDerivation | None", series.derivation)


def align_quaternion_signs(series: Series) -> Series:
    """Return `series` without sign changes in its plain quaternion columns, starting from the canonical sign."""
    for columns in _list_orientations(series):
        quaternions = series.values[:, columns]
        aligned = make_continuous(quaternions, "quaternion", _find_reference(series, columns))
        if not np.array_equal(aligned, quaternions):
            series = replace(series, values=series.values.copy())
            series.values[:, columns] = aligned
    return series


class BranchSelector:
    """Puts each rotation on the branch nearest to its reference, and an action's on that of the state.

    A rotation's reference is the value that the previous `select_branches` gave it. At first it is the entry in
    `initial_references`, or else the one from `find_initial_references`.
    """

    def __init__(self, initial_references: RotationReferences | None = None) -> None:
        self._initial_references = initial_references or {}
        self._references: dict[str, Floats] = {}

    def select_branches(self, numeric: SeriesByFeature, time_ns: int) -> dict[str, tuple[Series, ...]]:
        """Return `numeric` with each rotation on the branch that is nearest to its reference at `time_ns`.

        A branch is one of the equivalent representations of a rotation, such as the quaternions q and -q. The
        quaternion signs within each series of `numeric` must already be consistent.
        """
        selected, observed = {}, list[_Rotation]()
        for feature in sorted(numeric, key=lambda feature: (is_action_key(feature), feature != STATE)):
            rotations: list[_Rotation] = []
            candidates = observed if is_action_key(feature) else []
            selected[feature] = tuple(
                self._select_series_branches(series, time_ns, candidates, rotations) for series in numeric[feature]
            )
            if not is_action_key(feature):
                observed += rotations
        return {feature: selected[feature] for feature in numeric}

    def _select_series_branches(
        self, series: Series, time_ns: int, candidates: Sequence[_Rotation], rotations: list[_Rotation]
    ) -> Series:
        """Return `series` on its branches, and append them to `rotations`, those of the feature's earlier series."""
        times_ns, pose = np.array([time_ns]), get_pose(series)
        for key, columns in _list_rotations(series):
            if pose:
                form, first_rotation = pose.form, pose.compute_poses(times_ns)[0].rotations
                quaternion = first_rotation.as_quat()[0]
            else:
                form, quaternion = "quaternion", series.values[find_nearest(series.capture_ns, times_ns)[0], columns]
            # The observation in the same position comes first, so that each arm of two follows its own state.
            matches = (
                candidate.values
                for candidate in (*candidates[len(rotations) :], *candidates)
                if candidate.form == form and abs(candidate.quaternion @ quaternion) >= MIN_SHARED_BRANCH_COSINE
            )
            if (reference := next(matches, self._references.get(key))) is None:
                reference = np.array(self._initial_references.get(key) or _find_reference(series, columns))
                reference = pose.encode_reference(reference) if pose else reference
            if pose:
                values = replace(pose, reference=reference).encode_continuously(first_rotation)[0]
                series = replace(series, derivation=replace(pose, reference=values))
            elif (values := quaternion) @ reference < 0:
                values, series = -quaternion, replace(series, values=series.values.copy())
                series.values[:, columns] *= -1
            self._references[key] = values
            rotations.append(_Rotation(form, quaternion, values))
        return series


def find_initial_references(numeric: SeriesByFeature) -> dict[str, list[float]]:
    """Return each rotation's `rotation_reference`, or else the quaternion that `select_reference` gives."""
    return {
        key: _find_reference(series, columns, REFERENCE_SAMPLE_COUNT).round(REFERENCE_DECIMALS).tolist()
        for feature_series in numeric.values()
        for series in feature_series
        for key, columns in _list_rotations(series)
    }


def list_quaternion_names(numeric: SeriesByFeature) -> dict[str, tuple[str, list[str]]]:
    """Return the feature and the xyzw column names of each quaternion, keyed as `RotationReferences` is."""
    return {
        key: (feature, [series.names[column] for column in columns or range(-4, 0)])
        for feature, feature_series in numeric.items()
        for series in feature_series
        if (pose := get_pose(series)) is None or pose.form == "quaternion"
        for key, columns in _list_rotations(series)
    }


def link_deltas(numeric: SeriesByFeature) -> dict[str, tuple[Series, ...]]:
    """Return `numeric` with each `delta` pose linked to the pose of the state that it starts from.

    A feature's poses are paired with the state's in order. Raises ClapboardError if that is ambiguous.
    """
    origins = _list_poses(numeric.get(STATE, ()))
    linked = {}
    for feature, feature_series in numeric.items():
        poses, replacements = _list_poses(feature_series), {}
        for index, pose in enumerate(poses):
            if not pose.source.delta:
                continue
            if len(origins) not in (1, len(poses)) or (len(origins) == 1 < sum(bool(p.source.delta) for p in poses)):
                raise ClapboardError(
                    f"'delta' of {pose.source.topic} is a step from a pose in {STATE}, but that has {len(origins)} "
                    f"poses and {feature} has {len(poses)}.",
                    f"Give {STATE} one source with 'tf' or 'rotation' for each pose of {feature}, in the same order.",
                )
            origin = origins[min(index, len(origins) - 1)]
            _require_same_frame(pose, origin)
            replacements[id(pose)] = replace(pose, origin=origin)
        linked[feature] = tuple(
            replace(series, derivation=replacements[id(series.derivation)])
            if id(series.derivation) in replacements
            else series
            for series in feature_series
        )
    return linked


def compute_state_steps(
    state: Sequence[Series], times_ns: Ints, next_times_ns: Ints, frame: DeltaFrame
) -> dict[str, Floats]:
    """Return, by column name, the steps in `frame` of each pose of `state` from `times_ns` to `next_times_ns`."""
    steps: dict[str, Floats] = {}
    for series in state:
        if pose := get_pose(series):
            steps.update(zip(series.names, pose.compute_row_steps(times_ns, next_times_ns, frame).T, strict=True))
    if not steps:
        raise ClapboardError(
            f"'delta' of next_state applies to poses, and {STATE} has none.",
            "Give the state's pose source 'tf' or 'rotation', or remove 'delta'.",
        )
    return steps


def _list_poses(feature_series: Sequence[Series]) -> list["PoseDerivation"]:
    return [pose for series in feature_series if (pose := get_pose(series)) and not pose.is_twist]


def _require_same_frame(pose: "PoseDerivation", origin: "PoseDerivation") -> None:
    """Raise unless the state `origin` has the frame of the action `pose`, and a position if `pose` has one."""
    if pose.position_names and not origin.position_names:
        raise ClapboardError(
            f"'delta' of {pose.source.topic} needs a position in {STATE}, and {origin.source.topic} has none.",
            "Read the state from a topic with a whole pose, or with 'tf'.",
        )
    if pose.frame and origin.frame and pose.frame != origin.frame:
        raise ClapboardError(
            f"'delta' needs one frame, but {pose.source.topic} is in '{pose.frame}' and {STATE} in '{origin.frame}'.",
            f"Read the state with 'tf: {{parent: {pose.frame}, child: FRAME}}'.",
        )


def _list_rotations(series: Series) -> list[tuple[str, list[int]]]:
    """Return the key and the indexes into `series.names` of each absolute rotation. Those of a pose are empty."""
    if series.derivation:
        return [] if series.source.delta else [(f"{series.feature}/{series.names[-1]}", [])]
    return [(f"{series.feature}/{series.names[columns[-1]]}", columns) for columns in _list_orientations(series)]


def _list_orientations(series: Series) -> list[list[int]]:
    """Return the columns of each plain quaternion of `series` that means the same when it is negated."""
    source, orientations = series.source, []
    if series.quaternions and len(series.values) and source.threshold is None and not np.any(source.offset):
        for columns in map(list, series.quaternions):
            norms = np.linalg.norm(series.values[[0, len(series.values) // 2, -1]][:, columns], axis=1)
            if norms.any() and (abs(norms[norms > 0] - 1) <= MAX_NORM_ERROR).all():
                orientations.append(columns)
    return orientations


def _find_reference(series: Series, columns: list[int], sample_count: int = 1) -> Floats:
    """Return the source's `rotation_reference`, or else select one from `sample_count` orientations of `series`."""
    if series.source.rotation_reference:
        return np.divide(series.source.rotation_reference, np.linalg.norm(series.source.rotation_reference))
    if pose := get_pose(series):
        times_ns = series.capture_ns if len(series.capture_ns) else np.zeros(1, np.int64)
        indexes = np.linspace(0, len(times_ns) - 1, sample_count, dtype=np.int64)
        return select_reference(pose.compute_poses(times_ns[indexes])[0].rotations.as_quat())
    quaternions = series.values[:, columns]
    quaternions = quaternions[quaternions.any(axis=1)]
    return select_reference(quaternions[np.linspace(0, len(quaternions) - 1, sample_count, dtype=np.int64)])
