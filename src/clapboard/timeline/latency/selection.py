"""Select each camera's latency from the rig, its own measurement, pooled measurements or the calibration file."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from clapboard.common.arrays import NS_PER_MS, NS_PER_S
from clapboard.rig.calibration import MAX_LATENCY_MS, Calibration, Latency, LatencyChange
from clapboard.rig.model import Rig
from clapboard.timeline.clocks.model import ClockModel, transfer_latency_ms
from clapboard.timeline.latency import pooling
from clapboard.timeline.latency.result import (
    MAX_POOLABLE_ERROR_MS,
    MAX_PRECISE_ERROR_MS,
    CameraMeasurement,
    LagEstimate,
    LagReference,
    SearchScore,
)

# Correct timestamps are common and must stay unchanged. A lag counts as zero within ZERO_LAG_SIGMAS standard errors,
# limited to ZERO_LAG_RANGE_MS, and always within MIN_ZERO_LAG_SIGMAS.
ZERO_LAG_SIGMAS = 4.0
ZERO_LAG_RANGE_MS = (3.0, 6.0)
MIN_ZERO_LAG_SIGMAS = 1.0
# Pooling stops at this standard error, so that adding recordings does not change the latency of previous ones.
POOL_TARGET_ERROR_MS = 0.7
MAX_POOLED_MEASUREMENT_COUNT = 64
# A recording's own precise lag is used as it is, unless its standard error exceeds both this multiple of the pool's
# and this limit.
POOL_PREFERENCE_RATIO = 2
POOL_PREFERENCE_ERROR_MS = 1.0
# A lag with a larger standard error is more likely to be wrong than to differ from those of the other recordings.
MIN_OUTLIER_ERROR_MS = 9.0
# A camera that cannot be measured is assumed to have at most this latency.
MAX_PLAUSIBLE_LATENCY_MS = 150
# A calibration needs this fraction of the measured lags to agree.
MIN_AGREEING_FRACTION = 0.75
MIN_REPORTED_BACKLASH_MS = 1
MAX_RESIDUAL_BACKLASH_RATIO = 3
# A lag that may be the leader arm's is applied if it would then be off by at most this.
MAX_LEADER_OFFSET_MS = 8
REFERENCE_NOTES: dict[LagReference, str] = {
    "joints": "",
    "commands": ", measured against the commands because the camera sees the leader arm",
    "camera": ", measured through the images of another camera",
}


class _PoolKey(NamedTuple):
    """Identifies one physical camera across recordings."""

    robot_type: str | None
    feature: str
    topic: str


class _MeasuredLag(NamedTuple):
    """The best estimate for one camera of one recording, from its own images and those of other recordings."""

    estimate: LagEstimate
    source: Literal["measured", "pooled"]
    # Completes "the images lag the joints by ... ms".
    evidence: str
    # Of the pool, or else of `estimate`.
    mean_error_ms: float
    is_negligible: bool


def select_latencies(
    measurements: Sequence[dict[str, CameraMeasurement]], rigs: Sequence[Rig], calibrations: Sequence[Calibration]
) -> list[dict[str, Latency]]:
    """Return a latency for every camera of every recording, with its source and an explanatory note.

    The three arguments and the result have one entry per recording, and the dictionaries are keyed by feature.
    docs/guide/latency.md lists the order of precedence.
    """
    measurements = [
        {feature: _flag_leader_arm(camera, calibration.latency.get(feature)) for feature, camera in cameras.items()}
        for cameras, calibration in zip(measurements, calibrations, strict=True)
    ]
    locations: dict[_PoolKey, list[int]] = {}
    for index, (cameras, rig) in enumerate(zip(measurements, rigs, strict=True)):
        for feature, measurement in cameras.items():
            locations.setdefault(_PoolKey(rig.robot_type, feature, measurement.clock.topic), []).append(index)
    lags: list[dict[str, _MeasuredLag]] = [{} for _ in measurements]
    for key, indexes in locations.items():
        neighbor_lags_ms = [
            [camera.estimate.lag_ms for camera in measurements[index].values() if camera.estimate.is_poolable]
            for index in indexes
        ]
        camera_lags = _pool_recordings([measurements[index][key.feature] for index in indexes], neighbor_lags_ms)
        for index, lag in zip(indexes, camera_lags, strict=True):
            if lag:
                lags[index][key.feature] = lag
    return list(map(_select_recording_latencies, measurements, lags, rigs, calibrations))


def pool_measurements(measurements: Sequence[CameraMeasurement]) -> CameraMeasurement:
    """Return one camera's pooled estimate, relative to the timestamps of the last poolable one of `measurements`."""
    target = next((camera for camera in reversed(measurements) if camera.estimate.is_poolable), measurements[-1])
    estimates = [_transfer_estimate(measurement, target.clock) for measurement in measurements]
    return replace(target, estimate=pooling.pool_estimates(estimates))


def combine_measurements(measurements: Sequence[CameraMeasurement]) -> Latency:
    """Return one camera's latency from its `measurements`, relative to the timestamps of the last poolable one."""
    target = pool_measurements(measurements)
    pooled = target.estimate
    if not pooled.is_poolable:
        return _build_unmeasured_latency(target, ())
    accepted = [_reject_imprecise_outlier(camera, target) for camera in measurements]
    usable = [_transfer_estimate(camera, target.clock) for camera in accepted if camera.estimate.is_poolable]
    lags_ms = [estimate.lag_ms for estimate in usable] + [change.lag_ms for lag in usable for change in lag.changes]
    agreeing_count = sum(pooling.are_lags_consistent(estimate, pooled) for estimate in usable)
    if agreeing_count < MIN_AGREEING_FRACTION * len(lags_ms):
        lags = ", ".join(f"{lag_ms:.0f}" for lag_ms in lags_ms)
        return Latency(latency_ms=0, source="none", note=f"not measured: the recordings disagree ({lags} ms)")
    lag = _describe_own_lag(pooled, target.clock)
    if len(measurements) > 1:
        lag = lag._replace(source="pooled", evidence=_format_recording_count(max(agreeing_count, 1)))
    return _build_measured_latency(lag, target)


def transfer_lag_ms(measurement: CameraMeasurement, target_clock: ClockModel) -> float:
    """Return the lag of `measurement` relative to the timestamps of another recording, which `target_clock` models.

    Where the timestamps differ, the delay from exposure to arrival is assumed to be the same in both recordings.
    """
    lag_ms, source_clock = measurement.estimate.lag_ms, measurement.clock
    if not (source_clock.has_valid_arrivals and target_clock.has_valid_arrivals):
        return lag_ms
    arrival_ms = lag_ms + source_clock.delay_ns / NS_PER_MS
    if source_clock.kind == target_clock.kind == "shared":
        if _is_lag_negligible(lag_ms, measurement.estimate.standard_error_ms, source_clock):
            return lag_ms
        latency = Latency.model_construct(latency_ms=lag_ms, exposure_to_arrival_ms=arrival_ms)
        return transfer_latency_ms(latency, target_clock)
    return arrival_ms - target_clock.delay_ns / NS_PER_MS


def _flag_leader_arm(measurement: CameraMeasurement, calibrated: Latency | None) -> CameraMeasurement:
    """Set the status "leader" if the lag is smaller than `calibrated` by about the command lag."""
    estimate = measurement.estimate
    if estimate.status != "found" or not estimate.leader_offset_ms or calibrated is None or calibrated.source == "none":
        return measurement
    shortfall_ms = transfer_latency_ms(calibrated, measurement.clock) - estimate.lag_ms
    is_leader = abs(shortfall_ms - estimate.leader_offset_ms) < estimate.leader_offset_ms / 2
    return replace(measurement, estimate=replace(estimate, status="leader")) if is_leader else measurement


def _transfer_estimate(measurement: CameraMeasurement, target_clock: ClockModel) -> LagEstimate:
    """Return the estimate of `measurement`, with its lag and search curve relative to `target_clock`."""
    estimate = measurement.estimate
    if not (shift_ms := transfer_lag_ms(measurement, target_clock) - estimate.lag_ms):
        return estimate
    curve = tuple(SearchScore(point.lag_ms + shift_ms, point.score) for point in estimate.search_curve)
    return replace(estimate, lag_ms=estimate.lag_ms + shift_ms, search_curve=curve)


def _pool_recordings(
    measurements: Sequence[CameraMeasurement], neighbor_lags_ms: Sequence[Sequence[float]]
) -> list[_MeasuredLag | None]:
    """Return one camera's lag in each recording. `neighbor_lags_ms` has the lags of each recording's cameras."""
    clock = measurements[0].clock
    first_estimates = [_transfer_estimate(camera, clock) for camera in measurements[:MAX_POOLED_MEASUREMENT_COUNT]]
    supported_lags_ms = pooling.find_supported_lags_ms(first_estimates)
    confirmed = []
    for measurement, lags_ms in zip(measurements, neighbor_lags_ms, strict=True):
        shift_ms = measurement.estimate.lag_ms - transfer_lag_ms(measurement, clock)
        lags_ms = [*lags_ms, *(lag_ms + shift_ms for lag_ms in supported_lags_ms)]
        confirmed.append(replace(measurement, estimate=pooling.confirm_weak_lag(measurement.estimate, lags_ms)))
    majority = pool_measurements(confirmed[:MAX_POOLED_MEASUREMENT_COUNT])
    confirmed = [_reject_imprecise_outlier(measurement, majority) for measurement in confirmed]
    pool = [camera for camera in confirmed if camera.estimate.is_poolable][:MAX_POOLED_MEASUREMENT_COUNT]
    if not pool:
        return [None] * len(measurements)
    lags: list[_MeasuredLag | None] = []
    anchor = pool[0]
    for measurement in confirmed:
        # Recordings are pooled with those that agree with them, or else with the last measured one before them.
        anchor = measurement if measurement.estimate.is_poolable else _select_final_segment(anchor)
        lags.append(_predict_lag(measurement, anchor, pool))
    return lags


def _reject_imprecise_outlier(measurement: CameraMeasurement, majority: CameraMeasurement) -> CameraMeasurement:
    """Set the status "weak" if the lag is imprecise, and contradicts the much more precise `majority`."""
    estimate = measurement.estimate
    max_error_ms = max(MIN_OUTLIER_ERROR_MS, POOL_PREFERENCE_RATIO * majority.estimate.standard_error_ms)
    if not estimate.is_poolable or estimate.standard_error_ms <= max_error_ms:
        return measurement
    is_consistent = pooling.are_lags_consistent(estimate, _transfer_estimate(majority, measurement.clock))
    return measurement if is_consistent else replace(measurement, estimate=replace(estimate, status="weak"))


def _select_final_segment(measurement: CameraMeasurement) -> CameraMeasurement:
    """Return `measurement` with the lag after its last change."""
    if not measurement.estimate.changes:
        return measurement
    _, lag_ms, error_ms = measurement.estimate.changes[-1]
    estimate = replace(measurement.estimate, lag_ms=lag_ms, standard_error_ms=error_ms, changes=())
    return replace(measurement, estimate=estimate)


def _predict_lag(
    measurement: CameraMeasurement, anchor: CameraMeasurement, pool: Sequence[CameraMeasurement]
) -> _MeasuredLag:
    """Return the lag of `measurement`, given `anchor` and the first members of `pool` that agree with it."""
    estimate, clock = measurement.estimate, measurement.clock
    anchor_estimate = estimate if anchor is measurement else _transfer_estimate(anchor, clock)
    members, precision = [anchor_estimate], 0.0
    for camera in pool:
        member = replace(camera.estimate, lag_ms=transfer_lag_ms(camera, clock))
        if precision < POOL_TARGET_ERROR_MS**-2 and pooling.are_lags_consistent(member, anchor_estimate):
            precision += max(member.standard_error_ms, pooling.MIN_STANDARD_ERROR_MS) ** -2
            if camera is not anchor:
                members.append(member)
    pooled = pooling.pool_lags(members)
    max_error_ms = max(POOL_PREFERENCE_RATIO * pooled.standard_error_ms, POOL_PREFERENCE_ERROR_MS)
    is_sufficient = estimate.is_precise and estimate.standard_error_ms <= max_error_ms
    if anchor is measurement and (len(members) == 1 or is_sufficient or estimate.changes):
        return _describe_own_lag(estimate, clock)
    lag_ms, error_ms = pooled.predict_lag(estimate)
    return _MeasuredLag(
        LagEstimate("found", lag_ms, error_ms, leader_offset_ms=pooled.leader_offset_ms),
        "pooled",
        _format_recording_count(len(members)),
        pooled.standard_error_ms,
        _is_lag_negligible(lag_ms, error_ms, clock, pooled.backlash_ms)
        and _is_lag_negligible(pooled.lag_ms, pooled.standard_error_ms, clock, pooled.backlash_ms),
    )


def _describe_own_lag(estimate: LagEstimate, clock: ClockModel) -> _MeasuredLag:
    evidence = f"over {estimate.frame_count} frames{REFERENCE_NOTES[estimate.reference]}"
    if estimate.backlash_ms >= MIN_REPORTED_BACKLASH_MS:
        evidence += f", not counting {estimate.backlash_ms:.0f} ms of backlash"
    is_negligible = _is_lag_negligible(estimate.lag_ms, estimate.standard_error_ms, clock, estimate.backlash_ms)
    return _MeasuredLag(estimate, "measured", evidence, estimate.standard_error_ms, is_negligible)


def _format_recording_count(count: int) -> str:
    return "in one recording" if count == 1 else f"in {count} recordings"


def _select_recording_latencies(
    cameras: Mapping[str, CameraMeasurement], lags: Mapping[str, _MeasuredLag], rig: Rig, calibration: Calibration
) -> dict[str, Latency]:
    """Apply the order of precedence to each camera of one recording, so that no two cameras end up further apart."""
    calibrated = {feature: latency for feature, latency in calibration.latency.items() if latency.source != "none"}
    unknown_features = [feature for feature in calibration.latency if feature not in rig.cameras]
    cameras, lags = dict(cameras), dict(lags)
    follower_lags_ms = [lag.estimate.lag_ms for lag in lags.values() if not lag.estimate.leader_offset_ms]
    for feature, candidate in list(lags.items()):
        if feature not in calibrated and _may_be_leader_lag(candidate, follower_lags_ms):
            estimate = replace(lags.pop(feature).estimate, status="leader")
            cameras[feature] = replace(cameras[feature], estimate=estimate)
    corrections_ms = [lag.estimate.lag_ms for lag in lags.values() if not lag.is_negligible]
    latencies = {}
    for feature, measurement in cameras.items():
        lag, clock = lags.get(feature), measurement.clock
        if (configured_ms := rig.cameras[feature].latency_ms) is not None:
            latencies[feature] = _build_latency(configured_ms, None, clock, "rig", "latency_ms in the rig")
        elif feature in calibrated and not (lag and _overrides_calibration(lag, calibrated[feature], clock)):
            note = f"from the calibration file, since {measurement.describe_failure()}"
            latency_ms, error_ms = transfer_latency_ms(calibrated[feature], clock), calibrated[feature].uncertainty_ms
            latencies[feature] = _build_latency(latency_ms, error_ms, clock, "calibration", note)
        elif lag:
            # A small lag that is closer to another camera's correction than to zero is applied with it.
            if any(lag.estimate.lag_ms / correction_ms > 0.5 for correction_ms in corrections_ms):
                lag = lag._replace(is_negligible=False)
            latencies[feature] = _build_measured_latency(lag, measurement)
        else:
            latencies[feature] = _build_unmeasured_latency(measurement, unknown_features)

    unmeasured = {feature: cameras[feature] for feature, latency in latencies.items() if latency.source == "none"}
    is_measured = {feature: latency.source in ("measured", "pooled") for feature, latency in latencies.items()}
    for feature, latency in latencies.items():
        neighbors = [name for name, other in unmeasured.items() if _may_separate(latency, cameras[feature], other)]
        if neighbors and is_measured[feature] and feature not in calibrated:
            note = (
                f"not applied: {latency.note}, but correcting this camera alone could move it away from "
                f"{', '.join(neighbors)}, whose latency is unknown; set latency_ms for that camera in the rig"
            )
            latencies[feature] = Latency(latency_ms=0, source="none", note=note)
    return latencies


def _may_be_leader_lag(lag: _MeasuredLag, follower_lags_ms: Sequence[float]) -> bool:
    """Return whether the arm in view is undecided, by `lag` itself and by the other cameras' `follower_lags_ms`.

    The cameras of a rig have similar latencies, so those decide for the follower if they are nearer to its value.
    """
    lag_ms, offset_ms = lag.estimate.lag_ms, lag.estimate.leader_offset_ms
    is_follower = bool(follower_lags_ms and np.mean(follower_lags_ms) < lag_ms + offset_ms / 2)
    return offset_ms > MAX_LEADER_OFFSET_MS and not lag.is_negligible and not is_follower


def _overrides_calibration(lag: _MeasuredLag, calibrated: Latency, clock: ClockModel) -> bool:
    """Return whether `lag` is precise, changes during the recording, or contradicts `calibrated`."""
    expected = LagEstimate("found", transfer_latency_ms(calibrated, clock), calibrated.uncertainty_ms or 0.0)
    is_consistent = pooling.are_lags_consistent(lag.estimate, expected)
    return lag.mean_error_ms <= MAX_PRECISE_ERROR_MS or bool(lag.estimate.changes) or not is_consistent


def _may_separate(latency: Latency, measurement: CameraMeasurement, unmeasured: CameraMeasurement) -> bool:
    """Return whether applying `latency` could increase the offset between its camera and an `unmeasured` one.

    It does if the unknown latency is closer to `latency` than to zero. That needs comparable timestamps, and matters
    only if the other camera shows motion.
    """
    clock, estimate = unmeasured.clock, unmeasured.estimate
    if not latency.latency_ms or clock.kind != measurement.clock.kind:
        return False
    if estimate.status == "leader":
        lags_ms = (estimate.lag_ms, estimate.lag_ms + estimate.leader_offset_ms)
        return any(lag_ms / latency.latency_ms > 0.5 for lag_ms in lags_ms)
    if not estimate.window_count:
        return False
    min_latency_ms = -clock.delay_ns / NS_PER_MS if clock.has_valid_arrivals else -MAX_PLAUSIBLE_LATENCY_MS
    return min_latency_ms < latency.latency_ms / 2 < MAX_PLAUSIBLE_LATENCY_MS


def _build_unmeasured_latency(measurement: CameraMeasurement, unknown_features: Sequence[str]) -> Latency:
    """Return no latency, with the reason. `unknown_features` are calibrated names that match no camera."""
    estimate = measurement.estimate
    note = f"not measured: {measurement.describe_failure()}"
    if estimate.status == "leader" and estimate.standard_error_ms <= MAX_POOLABLE_ERROR_MS:
        follower_ms, leader_ms = round(estimate.lag_ms), round(estimate.lag_ms + estimate.leader_offset_ms)
        note += (
            f"; give the camera latency_ms: {follower_ms} if it sees the follower, or {leader_ms} if only the leader"
        )
    if unknown_features:
        note += f"; the calibration file names {', '.join(unknown_features)}, but not this camera"
    return Latency(latency_ms=0, source="none", note=note)


def _is_lag_negligible(lag_ms: float, standard_error_ms: float, clock: ClockModel, backlash_ms: float = 0.0) -> bool:
    """Return whether `lag_ms` counts as zero. The limit is lower for arrival-based times, which are rarely exact."""
    if clock.kind != "shared":
        return abs(lag_ms) <= standard_error_ms
    # Joints differ in backlash, so the model removes only a part of its effect.
    if 0 < lag_ms <= MAX_RESIDUAL_BACKLASH_RATIO * backlash_ms:
        return True
    limit_ms = float(np.clip(ZERO_LAG_SIGMAS * standard_error_ms, *ZERO_LAG_RANGE_MS))
    return abs(lag_ms) <= max(limit_ms, MIN_ZERO_LAG_SIGMAS * standard_error_ms)


def _build_measured_latency(lag: _MeasuredLag, measurement: CameraMeasurement) -> Latency:
    """Return the latency for `lag`, relative to the timestamps of `measurement`. A negligible lag becomes zero."""
    estimate, clock = lag.estimate, measurement.clock
    note = f"the images lag the joints by {estimate.lag_ms:.1f} ± {estimate.standard_error_ms:.1f} ms {lag.evidence}"
    if lag.is_negligible:
        note += ", which is treated as zero"
    changes = []
    for time_s, lag_ms, error_ms in estimate.changes:
        note += f", then by {lag_ms:.1f} ± {error_ms:.1f} ms"
        latency_ms = 0.0 if _is_lag_negligible(lag_ms, error_ms, clock) else round(lag_ms, 1)
        changes.append(LatencyChange(start_ns=measurement.origin_ns + round(time_s * NS_PER_S), latency_ms=latency_ms))
    if offset_ms := round(estimate.leader_offset_ms, 1) or None:
        note += f"; by {offset_ms:.0f} ms more if only the leader arm is in view"
    latency_ms = 0.0 if lag.is_negligible else estimate.lag_ms
    latency = _build_latency(latency_ms, estimate.standard_error_ms, clock, lag.source, note)
    return latency.model_copy(update={"leader_offset_ms": offset_ms, "changes": tuple(changes) or None})


def _build_latency(
    latency_ms: float,
    standard_error_ms: float | None,
    clock: ClockModel,
    source: Literal["rig", "measured", "pooled", "calibration"],
    note: str,
) -> Latency:
    """Return a `Latency` in range. Unless the rig sets it, it is rounded and puts no exposure after its arrival."""
    delay_ms = clock.delay_ns / NS_PER_MS
    if source != "rig":
        if clock.has_valid_arrivals:
            latency_ms = max(latency_ms, min(-delay_ms - clock.state_delay_ns / NS_PER_MS, 0.0))
        # Adding 0.0 turns -0.0 into 0.0.
        latency_ms = round(latency_ms, 1) + 0.0
    arrival_ms = round(latency_ms + delay_ms, 1)
    return Latency(
        latency_ms=min(max(latency_ms, -MAX_LATENCY_MS), MAX_LATENCY_MS),
        uncertainty_ms=None if standard_error_ms is None else max(round(standard_error_ms, 1), 0.1),
        exposure_to_arrival_ms=arrival_ms if clock.has_valid_arrivals and abs(arrival_ms) <= MAX_LATENCY_MS else None,
        source=source,
        note=note,
    )
