"""The motion checks of one episode. `clapboard check` and `clapboard review` both call these, so they agree."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clapboard.common.arrays import Floats
from clapboard.common.names import ACTION, STATE
from clapboard.quality.checks.findings import Finding, format_list
from clapboard.quality.checks.tables.joint_baseline import JointBaseline, check_column_units, estimate_joint_baseline
from clapboard.quality.checks.tables.motion import MIN_ROW_COUNT, check_idle, check_motion
from clapboard.quality.checks.tables.rates import detect_rate_actions
from clapboard.quality.checks.tables.sensor_limits import estimate_resolution
from clapboard.quality.checks.tables.tracking import TrackingBaseline, check_tracking, estimate_tracking_baseline

# A joint's range counts as at least this many encoder counts, so that a single count is below every threshold.
MIN_RANGE_COUNTS = 64

# Feature key to an array of shape [rows, columns], or [rows] for a scalar feature.
EpisodeValues = Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class MotionBaseline:
    """The typical motion of a set of episodes, against which each episode is compared."""

    # By feature key. Empty if no episode was usable.
    joints: dict[str, JointBaseline] = field(default_factory=dict)
    # None unless columns of the state follow columns of the action.
    tracking: TrackingBaseline | None = None
    # Defects that the episodes have in common, such as an action in another unit than the state.
    findings: list[Finding] = field(default_factory=list)

    @property
    def primary_feature(self) -> str | None:
        """The feature that represents the robot's motion: the state, or the action if there is no state."""
        return next((key for key in (STATE, ACTION) if key in self.joints), None)


def estimate_motion_baseline(
    episodes: Iterable[EpisodeValues], column_names: Mapping[str, Sequence[str]], fps: float
) -> MotionBaseline:
    """Estimate the baseline of each feature in `column_names` from sample `episodes`, whose rows are at `fps`.

    Episodes with fewer than MIN_ROW_COUNT rows or with non-finite values are ignored.
    """
    samples = []
    for values in episodes:
        arrays = _convert_to_float_matrices(values, column_names)
        if all(len(array) >= MIN_ROW_COUNT and np.isfinite(array).all() for array in arrays.values()):
            samples.append(arrays)
    if not samples:
        return MotionBaseline()
    joints = {
        key: estimate_joint_baseline(names, [sample[key] for sample in samples]) for key, names in column_names.items()
    }
    tracking = None
    findings: list[Finding] = []
    if STATE in joints and ACTION in joints:
        state_wrap, action_wrap = joints[STATE].wrap, joints[ACTION].wrap
        pairs = [
            (state_wrap.unwrap_angles(sample[STATE]), action_wrap.unwrap_angles(sample[ACTION])) for sample in samples
        ]
        is_rate = joints[ACTION].is_rate | detect_rate_actions(joints[STATE], joints[ACTION], pairs)
        joints[ACTION] = replace(joints[ACTION], is_rate=is_rate)
        tracking, findings = estimate_tracking_baseline(joints[STATE], joints[ACTION], pairs, fps)
    for key, baseline in joints.items():
        findings += check_column_units(key, baseline)
        if names := tuple(baseline.select_names((baseline.wrap.period > 0) & baseline.is_continuous)):
            message = f"{key} has angles that wrap around: {format_list(names)}."
            findings.append(Finding("wrapped_angle", "info", message, key, joints=names))
    return MotionBaseline(joints, tracking, findings)


def check_episode(values: EpisodeValues, baseline: MotionBaseline, fps: float) -> list[Finding]:
    """Return the unit, spike, jump, saturation, idle and tracking findings of one episode, with `episode` unset.

    `values` must be finite, with rows at `fps`. The idle and tracking checks are skipped if it lacks a feature of
    `baseline` or has fewer than MIN_ROW_COUNT rows.
    """
    arrays = _convert_to_float_matrices(values, [key for key in baseline.joints if key in values])
    arrays = {key: array for key, array in arrays.items() if len(array) >= MIN_ROW_COUNT}
    joints = {key: _widen_to_resolution(baseline.joints[key], array) for key, array in arrays.items()}
    findings = [finding for key in arrays for finding in check_motion(key, arrays[key], joints[key], fps)]
    if baseline.tracking is None and ACTION in joints and joints[ACTION].is_rate.any():
        # Under velocity control, releasing the joystick stops the arm as abruptly as a limit does.
        findings = [finding for finding in findings if finding.check != "saturation"]
    primary_feature = baseline.primary_feature
    if primary_feature is None or len(arrays) < len(baseline.joints):
        return findings
    unwrapped = {key: joints[key].wrap.unwrap_angles(array) for key, array in arrays.items()}
    findings += check_idle(primary_feature, unwrapped[primary_feature], joints[primary_feature], fps)
    if baseline.tracking and not has_mixed_units(findings):
        findings += check_tracking(unwrapped[STATE], unwrapped[ACTION], joints[STATE], baseline.tracking, fps)
    return findings


def _widen_to_resolution(baseline: JointBaseline, values: Floats) -> JointBaseline:
    """Return `baseline` with a scale of at least MIN_RANGE_COUNTS of the encoder counts that `values` shows."""
    resolution = np.where(baseline.is_binary, 0, estimate_resolution(values))
    return replace(baseline, scale=np.maximum(baseline.scale, MIN_RANGE_COUNTS * resolution))


def has_mixed_units(findings: Iterable[Finding]) -> bool:
    """Return whether an episode's state or action is in another unit, which makes comparing its trajectory useless."""
    return any(finding.check == "mixed_units" and finding.feature in (STATE, ACTION) for finding in findings)


def _convert_to_float_matrices(values: EpisodeValues, keys: Iterable[str]) -> dict[str, Floats]:
    """Return the features `keys` of `values` as float64 arrays of shape [rows, columns]."""
    return {key: np.asarray(values[key] if values[key].ndim > 1 else values[key][:, None], np.float64) for key in keys}
