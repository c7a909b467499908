"""Live rows, and how their frames and values are filled in from the buffers."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from clapboard.common.arrays import NS_PER_S, Bools, Floats32, Ints
from clapboard.common.names import STATE
from clapboard.messages.deserializer import Buffer
from clapboard.messages.streams import ImageMessage
from clapboard.timeline.live.buffers import SourceBuffer
from clapboard.timeline.live.camera_buffer import CameraBuffer, LiveFrame
from clapboard.timeline.live.rig_buffers import RigBuffers
from clapboard.timeline.live.scheduler import ReadyRow
from clapboard.timeline.poses.rows import align_quaternion_signs, link_deltas
from clapboard.timeline.rows import Provenance
from clapboard.timeline.tracks import Series, is_action_key
from clapboard.timeline.values.features import sample_source
from clapboard.timeline.values.publishers import CONFLICT_SUMMARY
from clapboard.timeline.values.resample import find_nearest, find_neighbors, resample_series


@dataclass(frozen=True)
class LiveRow:
    """One aligned row. The dictionaries are keyed by feature."""

    time_ns: int
    # A feature that has no value yet is absent, and so is an action that has timed out.
    values: dict[str, Floats32] = field(default_factory=dict)
    frames: dict[str, LiveFrame] = field(default_factory=dict)
    # `time_ns` minus the capture time of the feature's most distant sample.
    ages_ns: dict[str, int] = field(default_factory=dict)
    # The reasons that the observation is invalid, for the user. Empty in a valid row.
    stale: list[str] = field(default_factory=list)

    @property
    def payloads(self) -> dict[str, Buffer]:
        """The serialized message of each camera."""
        return {feature: frame.payload for feature, frame in self.frames.items()}

    def get_image(self, feature: str) -> ImageMessage:
        """Return the undecoded image of the camera `feature`."""
        return self.frames[feature].image

    # Public spellings from release 0.1.0.
    picture = get_image
    pictures = payloads


def format_timeout(topic: str) -> str:
    """Return the message that reports a dropout of `topic`."""
    return f"{topic} is silent"


def build_live_rows(buffers: RigBuffers, ready_rows: Sequence[ReadyRow], fps: float) -> list[LiveRow]:
    """Return a complete row for each of `ready_rows`, and release the frames that later rows cannot use."""
    if not ready_rows:
        return []
    rows = [LiveRow(row.time_ns, stale=[*map(format_timeout, row.timed_out_topics)]) for row in ready_rows]
    times_ns = np.array([row.time_ns for row in rows], dtype=np.int64)
    for feature, camera in buffers.cameras.items():
        _fill_frames(rows, times_ns, feature, camera)
    numeric = _prepare_series(buffers, rows[0].time_ns)
    for feature, sources in buffers.sources.items():
        _fill_values(rows, times_ns, NS_PER_S / fps, feature, sources, numeric.get(feature, ()))
    for row in rows:
        row.stale[:] = dict.fromkeys(row.stale)
    return rows


def _prepare_series(buffers: RigBuffers, time_ns: int) -> dict[str, tuple[Series, ...]]:
    """Return the series of each feature that has all its values, prepared for rows that start at `time_ns`."""
    numeric = {
        feature: [align_quaternion_signs(series) for source in sources for series in source.get_series()]
        for feature, sources in buffers.sources.items()
        if all(source.get_series() for source in sources)
    }
    if STATE in buffers.sources and STATE not in numeric:
        # A delta has no state to start from.
        numeric = {key: group for key, group in numeric.items() if not any(series.source.delta for series in group)}
    return link_deltas(buffers.branch_selector.select_branches(numeric, time_ns))


def _fill_frames(rows: Sequence[LiveRow], times_ns: Ints, feature: str, camera: CameraBuffer) -> None:
    """Add the nearest frame of `camera` to each row, and mark the rows that are too far from any frame as stale."""
    capture_ns, message_index = camera.get_frame_times()
    if not len(capture_ns):
        return
    nearest_indexes = find_nearest(capture_ns, times_ns)
    for row, index in zip(rows, nearest_indexes.tolist(), strict=True):
        row.ages_ns[feature] = row.time_ns - int(capture_ns[index])
        if frame := camera.find_frame(int(message_index[index])):
            row.frames[feature] = frame
        # A row in the middle of the longest allowed interval is half the timeout from either frame.
        if frame is None or abs(row.ages_ns[feature]) > camera.dropout_timeout_ns / 2:
            row.stale.append(format_timeout(camera.config.topic))
    # One earlier frame is retained, in case the next clock fit shifts the capture times.
    camera.release_frames(int(message_index[max(nearest_indexes[-1] - 1, 0) :].min()))


def _fill_values(
    rows: Sequence[LiveRow],
    times_ns: Ints,
    period_ns: float,
    feature: str,
    sources: Sequence[SourceBuffer],
    feature_series: Sequence[Series],
) -> None:
    """Add the resampled values of `feature` to each row. `feature_series` is empty if the feature is incomplete.

    An observation that is timed out, is incomplete or has two publishers makes a row stale. Such an action is omitted.
    """
    source_values, max_ages_ns = [], np.zeros(len(rows), np.int64)
    errors: list[list[str]] = [[] for _ in rows]
    remaining_series = iter(feature_series)
    for source in sources:
        # An incomplete feature has no values, but its other sources still report their errors.
        source_series = [next(remaining_series, series) for series in source.get_series()]
        if not source_series:
            continue
        values, provenances = sample_source(source_series, times_ns, period_ns)
        source_values.append(values)
        if inputs := source_series[0].derivation and source_series[0].inputs:
            source_series, provenances = list(inputs), [resample_series(series, times_ns)[1] for series in inputs]
        for series, provenance in zip(source_series, provenances, strict=True):
            ages_ns = times_ns - provenance.capture_ns
            max_ages_ns = np.where(np.abs(ages_ns) > np.abs(max_ages_ns), ages_ns, max_ages_ns)
            for row_index in np.flatnonzero(_mask_timed_out_rows(series, provenance, times_ns)):
                errors[row_index].append(format_timeout(series.topic))
            if series.conflicts:
                for row_errors in errors:
                    row_errors.append(f"{series.topic} {CONFLICT_SUMMARY}")
    incomplete = [source.missing_reason for source in sources if not source.get_series()]
    all_values = np.hstack([np.empty((len(rows), 0)), *source_values]).astype(np.float32)
    is_action = is_action_key(feature)
    for row, row_values, age_ns, row_errors in zip(rows, all_values, max_ages_ns.tolist(), errors, strict=True):
        if feature_series and not (is_action and row_errors):
            row.values[feature], row.ages_ns[feature] = row_values, age_ns
        if not is_action:
            row.stale.extend([*incomplete, *row_errors])


def _mask_timed_out_rows(series: Series, provenance: Provenance, times_ns: Ints) -> Bools:
    """Return a mask of the rows whose sample is further away than the dropout timeout.

    An old sample is valid along a trajectory, or if the source has `on_silence: hold` or `zero`. A sample from the
    future (a negative age) is never valid beyond the timeout.
    """
    ages_ns = times_ns - provenance.capture_ns
    if series.is_ramp is not None and len(series.is_ramp):
        before, after = find_neighbors(series.capture_ns, times_ns)
        ages_ns[series.is_ramp[before] & (after > before)] = 0
    return (np.abs(ages_ns) if series.source.on_silence == "gap" else -ages_ns) > series.dropout_timeout_ns
