"""The series of a pose source. Its inputs are resampled first, each at its own times, and then combined."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial.transform import Rotation

from clapboard.common.arrays import NS_PER_S, Floats, Ints
from clapboard.errors import ClapboardError
from clapboard.rig.features import UNIT_CONVERSION_FACTORS, Source
from clapboard.rig.model import Rig
from clapboard.rig.poses import POSITION_NAMES, ROTATION_NAMES, DeltaFrame, RotationForm, format_delta_name
from clapboard.timeline.poses.branches import make_continuous, select_canonical_rpy, select_canonical_sign
from clapboard.timeline.poses.models import PoseModel, TwistModel
from clapboard.timeline.poses.transforms import Poses, compute_steps, encode_rotations
from clapboard.timeline.poses.twists import accumulate_steps, exponentiate_twists
from clapboard.timeline.row_times import slice_interval
from clapboard.timeline.rows import Provenance
from clapboard.timeline.tracks import Series
from clapboard.timeline.values.resample import resample_series

# Full-rate values are computed this many samples at a time, which bounds the memory of the intermediate arrays.
BATCH_SAMPLE_COUNT = 1 << 15


@dataclass(frozen=True)
class PoseDerivation:
    """Computes the columns of the pose `source` from `inputs`, whose columns are those that `model` expects."""

    source: Source
    # The series with the most samples is first.
    inputs: tuple[Series, ...]
    model: PoseModel | TwistModel
    row_period_ns: int
    # The unscaled rotation that the first resampled one is nearest to. None selects the canonical branch.
    reference: Floats | None = None
    # The state that a `delta` starts from. Without it, the pose is absolute.
    origin: "PoseDerivation | None" = None

    @property
    def form(self) -> RotationForm:
        return self.source.rotation or "quaternion"

    @property
    def is_twist(self) -> bool:
        return isinstance(self.model, TwistModel)

    @property
    def frame(self) -> str:
        """The frame that the pose is expressed in, or "" if it is unknown."""
        return self.model.frame if isinstance(self.model, PoseModel) else ""

    @property
    def position_names(self) -> tuple[str, ...]:
        """The names of the position columns, which a message with only an orientation lacks."""
        return POSITION_NAMES if isinstance(self.model, TwistModel) or self.model.has_position else ()

    def resample(self, times_ns: Ints) -> tuple[Floats, Provenance]:
        """Return the [time, column] values at the sorted `times_ns`, and the provenance of the fastest input.

        A twist is integrated from each time to the next, and over one row period from the last.
        """
        if self.is_twist:
            return self.encode_steps(self._integrate_twists(times_ns)), resample_series(self.inputs[0], times_ns)[1]
        poses, provenance = self.compute_poses(times_ns)
        if self.origin and self.source.delta:
            steps = compute_steps(self.origin.compute_poses(times_ns)[0], poses, self.source.delta)
            return self.encode_steps(steps), provenance
        return self._convert(poses.positions, self.encode_continuously(poses.rotations)), provenance

    def compute_poses(self, times_ns: Ints) -> tuple[Poses, Provenance]:
        """Return the absolute poses at `times_ns`, in meters, and the provenance of the fastest input."""
        assert isinstance(self.model, PoseModel)
        inputs, provenance = self._resample_inputs(times_ns)
        poses = self.model.compute_poses(inputs, times_ns)
        return Poses(poses.positions * self._meters_per_unit, poses.rotations), provenance

    def encode_continuously(self, rotations: Rotation) -> Floats:
        """Return the unscaled columns of `rotations`, without jumps, starting on the branch of `reference`."""
        reference = self.reference
        if reference is None:
            reference = self.encode_reference(select_canonical_sign(rotations[0].as_quat()))
        return make_continuous(encode_rotations(rotations, self.form), self.form, reference)

    def encode_reference(self, quaternion: Floats) -> Floats:
        """Return the unscaled columns of the xyzw `quaternion`, on the branch that its sign selects."""
        if self.form == "quaternion":
            return quaternion
        if self.form == "rotation_vector" and (sine := float(np.linalg.norm(quaternion[:3]))):
            return np.asarray(quaternion[:3] / sine * 2 * np.arctan2(sine, quaternion[3]))
        values: Floats = encode_rotations(Rotation.from_quat([quaternion]), self.form)[0]
        return select_canonical_rpy(values) if self.form == "rpy" else values

    def encode_steps(self, steps: Poses) -> Floats:
        """Return the columns of `steps`. A step is small, so its rotation takes the principal branch."""
        return self._convert(steps.positions, encode_rotations(steps.rotations, self.form))

    def compute_row_steps(self, times_ns: Ints, next_times_ns: Ints, frame: DeltaFrame) -> Floats:
        """Return the columns of the steps in `frame` from `times_ns` to `next_times_ns`, scaled but with no offset."""
        steps = compute_steps(self.compute_poses(times_ns)[0], self.compute_poses(next_times_ns)[0], frame)
        return replace(self, source=self.source.model_copy(update={"offset": 0.0})).encode_steps(steps)

    def compute_full_rate_values(self) -> Floats:
        """Return the columns at each sample of the fastest input: absolute poses, or a twist's step per row period."""
        capture_ns, derivation = self.inputs[0].capture_ns, self
        batches = [np.empty((0, len(self.position_names + ROTATION_NAMES[self.form])))]
        for start in range(0, len(capture_ns), BATCH_SAMPLE_COUNT):
            samples = slice(start, start + BATCH_SAMPLE_COUNT)
            inputs = self._resample_inputs(capture_ns[samples], self.inputs[0].values[samples])[0]
            if isinstance(self.model, TwistModel):
                batches.append(self.encode_steps(self._exponentiate(inputs, self.row_period_ns / NS_PER_S)))
                continue
            poses = self.model.compute_poses(inputs, capture_ns[samples])
            rotations = derivation.encode_continuously(poses.rotations)
            derivation = replace(self, reference=rotations[-1])
            batches.append(self._convert(poses.positions * self._meters_per_unit, rotations))
        return np.concatenate(batches)

    @property
    def _meters_per_unit(self) -> float:
        return UNIT_CONVERSION_FACTORS["mm_to_m"] if self.source.convert == "mm_to_m" else 1.0

    def _resample_inputs(self, times_ns: Ints, first_values: Floats | None = None) -> tuple[Floats, Provenance]:
        """Return all input columns at `times_ns`. `first_values` are those of the first input, if they are known."""
        values = np.empty((len(times_ns), sum(len(series.columns) for series in self.inputs)))
        for series in self.inputs[1:]:
            values[:, series.columns] = resample_series(series, times_ns)[0]
        resampled, provenance = resample_series(self.inputs[0], times_ns if first_values is None else times_ns[:1])
        values[:, self.inputs[0].columns] = resampled if first_values is None else first_values
        return values, provenance

    def _exponentiate(self, inputs: Floats, durations_s: Floats | float) -> Poses:
        assert isinstance(self.model, TwistModel) and self.source.delta
        twists = inputs[:, self.model.columns] * np.repeat([self._meters_per_unit, 1], 3)
        return exponentiate_twists(twists, durations_s, self.source.delta)

    def _integrate_twists(self, times_ns: Ints) -> Poses:
        """Return the integral of the twist from each of `times_ns` to the next, or over one period for the last."""
        assert self.source.delta
        series, bounds_ns = self.inputs[0], np.append(times_ns, times_ns[-1] + self.row_period_ns)
        # The resampled twist is constant or linear between messages, and between a message and its timeout.
        sample_ns = series.capture_ns[slice_interval(series.capture_ns, bounds_ns[0], bounds_ns[-1], margin=1)]
        knots_ns = np.concatenate([bounds_ns, sample_ns, sample_ns + series.dropout_timeout_ns])
        knots_ns = np.unique(knots_ns.clip(bounds_ns[0], bounds_ns[-1]))
        durations_ns = np.diff(knots_ns)
        inputs = self._resample_inputs(knots_ns[:-1] + durations_ns // 2)[0]
        trajectory = accumulate_steps(self._exponentiate(inputs, durations_ns / NS_PER_S), self.source.delta)
        indexes = np.searchsorted(knots_ns, bounds_ns)
        return compute_steps(trajectory[indexes[:-1]], trajectory[indexes[1:]], self.source.delta)

    def _convert(self, positions: Floats, rotations: Floats) -> Floats:
        """Return the dataset's columns. `convert` applies to the position or to the angles, as its units imply."""
        source = self.source
        if source.convert == "m_to_mm":
            positions = positions * UNIT_CONVERSION_FACTORS[source.convert]
        elif source.convert == "rad_to_deg" and self.form in ("rotation_vector", "rpy"):
            rotations = rotations * UNIT_CONVERSION_FACTORS[source.convert]
        values = np.hstack([positions, rotations]) if self.position_names else rotations
        scales, offsets = (np.array(source.get_column_values(key, values.shape[1])) for key in ("scale", "offset"))
        return np.asarray(values * scales + offsets)


def build_pose_series(
    rig: Rig,
    source: Source,
    inputs: Sequence[Series],
    model: PoseModel | TwistModel,
    first_column: int = 0,
    *,
    has_values: bool = True,
) -> Series:
    """Return the series of the pose `source` of `rig`. `first_column` is the index of its first column in the feature.

    Without `has_values`, the full-rate values are NaN, which saves time where the series is only resampled.
    """
    inputs = sorted(inputs, key=lambda series: -len(series.capture_ns))
    derivation = PoseDerivation(source, tuple(inputs), model, round(NS_PER_S / rig.fps))
    if source.on_silence == "zero" and not derivation.is_twist:
        raise ClapboardError(f"{source.topic} has a pose, which cannot be zero.", "Use 'on_silence: hold'.")
    densest_input = inputs[0]
    names = select_pose_names(source, rig.sources[densest_input.feature], derivation.position_names)
    shape = (len(densest_input.capture_ns), len(names))
    return Series(
        densest_input.feature,
        source,
        names,
        columns=tuple(range(first_column, first_column + len(names))),
        capture_ns=densest_input.capture_ns,
        values=derivation.compute_full_rate_values() if has_values else np.broadcast_to(np.nan, shape),
        message_index=densest_input.message_index,
        clock=densest_input.clock,
        dropout_timeout_ns=densest_input.dropout_timeout_ns,
        first_column=first_column,
        source_column_count=len(names),
        derivation=derivation,
    )


def select_pose_names(
    source: Source, feature_sources: Sequence[Source], position_names: tuple[str, ...] = POSITION_NAMES
) -> tuple[str, ...]:
    """Return the column names of `source`. Defaults start with its frame or topic if the feature has several poses."""
    names = position_names + ROTATION_NAMES[source.rotation or "quaternion"]
    if source.names and len(source.names) != len(names):
        raise ClapboardError(
            f"The pose of {source.topic} has {len(names)} columns, and the rig gives {len(source.names)} names.",
            f"Give one name for each of {', '.join(names)}.",
        )
    if sum(other.is_pose and not other.names for other in feature_sources) > 1:
        prefix = source.tf.child if source.tf else source.topic.strip("/").replace("/", "_")
        names = tuple(f"{prefix}.{name}" for name in names)
    return source.names or (tuple(map(format_delta_name, names)) if source.delta else names)
