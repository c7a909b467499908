"""Pools the camera latencies of an existing dataset with the measurements of the recordings that are added to it."""

from collections import Counter
from collections.abc import Collection, Sequence
from math import sqrt

from clapboard.common.arrays import NS_PER_MS
from clapboard.export.plan import PlannedRecording
from clapboard.rig.calibration import Calibration, Latency
from clapboard.rig.model import Rig
from clapboard.timeline.clocks.model import ClockModel
from clapboard.timeline.latency.result import MAX_POOLABLE_ERROR_MS, CameraMeasurement, LagEstimate
from clapboard.timeline.latency.selection import select_latencies

# Only this many of the latest stored recordings are pooled, which leaves the pool room for the new ones.
MAX_STORED_RECORDING_COUNT = 16
# The standard error of a latency that is stored without one.
DEFAULT_ERROR_MS = 1.0


def select_appended_latencies(
    stored_entries: Sequence[PlannedRecording],
    measurements: Sequence[dict[str, CameraMeasurement]],
    rigs: Sequence[Rig],
    calibrations: Sequence[Calibration],
) -> list[dict[str, Latency]]:
    """Like `select_latencies`, with the latencies of `stored_entries` as the measurements of earlier recordings."""
    calibrated_features = {feature for calibration in calibrations for feature in calibration.latency}
    known = [(entry, latencies) for entry in stored_entries if (latencies := _select_known(entry, calibrated_features))]
    known = known[-MAX_STORED_RECORDING_COUNT:]
    # Latencies that were not measured separately have the same error, so together they count as one measurement.
    shared_counts = Counter(
        feature for _, latencies in known for feature, latency in latencies.items() if latency.source != "measured"
    )
    stored_rigs = [entry.restore_rig().rig for entry, _ in known]
    stored_measurements = [
        {
            feature: _restore_measurement(
                latency,
                rig.cameras[feature].topic,
                entry.info.shared_clock_topics,
                1 if latency.source == "measured" else shared_counts[feature],
            )
            for feature, latency in latencies.items()
            if feature in rig.cameras
        }
        for (entry, latencies), rig in zip(known, stored_rigs, strict=True)
    ]
    return select_latencies(
        [*stored_measurements, *measurements], [*stored_rigs, *rigs], [*[Calibration()] * len(known), *calibrations]
    )[len(known) :]


def _select_known(entry: PlannedRecording, calibrated_features: Collection[str]) -> dict[str, Latency]:
    """Return the latencies that `entry` applies. One that was not measured yields to a current calibration."""
    return {
        feature: latency
        for feature, latency in entry.info.latency.items()
        if latency.source in ("measured", "pooled") or not (latency.source == "none" or feature in calibrated_features)
    }


def _restore_measurement(
    latency: Latency, topic: str, shared_clock_topics: Collection[str], sharing_count: int
) -> CameraMeasurement:
    """Return the measurement that `latency` stands for. `sharing_count` stored latencies have the same error."""
    arrival_ms = latency.exposure_to_arrival_ms
    clock = ClockModel(
        topic,
        "shared" if topic in shared_clock_topics else "foreign",
        delay_ns=0 if arrival_ms is None else round((arrival_ms - latency.latency_ms) * NS_PER_MS),
        has_valid_arrivals=arrival_ms is not None,
    )
    error_ms = min((latency.uncertainty_ms or DEFAULT_ERROR_MS) * sqrt(sharing_count), MAX_POOLABLE_ERROR_MS)
    # The next recording continues from the latency that this one ended with.
    lag_ms = latency.changes[-1].latency_ms if latency.changes else latency.latency_ms
    # The leader offset is omitted, because new episodes must get the latency that the stored ones have.
    return CameraMeasurement(LagEstimate("found", lag_ms, error_ms), clock)
