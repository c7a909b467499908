"""Measure the command-to-state and image-to-state lags that decide between hypotheses about clocks."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import product
from math import sqrt
from typing import NamedTuple

import numpy as np

from clapboard.common.arrays import NS_PER_MS, NS_PER_S, Ints
from clapboard.timeline.clocks.decision import Combination, LagMeasurement
from clapboard.timeline.clocks.model import ClockModel
from clapboard.timeline.clocks.statistics import estimate_robust_std
from clapboard.timeline.latency.command_lag import estimate_command_tracking
from clapboard.timeline.latency.joint_trajectory import build_joint_trajectory
from clapboard.timeline.latency.measure import COMMAND_LAG_MARGIN_S, DEFAULT_BUDGET_S, measure_latencies
from clapboard.timeline.latency.motion_windows import (
    extract_joint_samples,
    find_commanded_series,
    find_measured_series,
    find_motion_windows,
)
from clapboard.timeline.timeline import Timeline
from clapboard.timeline.tracks import MAX_STATE_LATENCY_NS, Series

# A lag is searched within a limited range, so it may be found only under another hypothesis. This many are tried.
MAX_SEARCHED_COMBINATION_COUNT = 4
MAX_IMAGE_ERROR_MS = 12.0
# The lag of a real joint varies with its motion by at least this much.
MIN_COMMAND_ERROR_MS = 1.0


class _Lag(NamedTuple):
    lag_ms: float
    standard_error_ms: float


def measure_clock_evidence(
    timeline: Timeline, build_alternative: Callable[[Mapping[int, ClockModel]], Timeline], can_decode_images: bool
) -> list[LagMeasurement]:
    """Return the lags between the state and each command and camera that an ambiguity of `timeline` affects.

    `timeline` has the default fits, and `build_alternative` returns it with other clock models. If a delay has a
    trend, each lag is measured at both the start and the end of the motion.
    """
    ambiguities = timeline.timebase.ambiguities
    affected_topics = {topic for item in ambiguities for hypothesis in item.hypotheses for topic in hypothesis.shifts}
    defaults = tuple(item.hypotheses[0] for item in ambiguities)
    searched = [defaults] + [
        (*defaults[:index], hypothesis, *defaults[index + 1 :])
        for index, item in enumerate(ambiguities)
        for hypothesis in item.hypotheses[1:]
    ]

    @cache
    def get_timeline(combination: Combination) -> Timeline:
        clocks = {index: clock for hypothesis in combination for index, clock in hypothesis.clocks.items()}
        return build_alternative(clocks) if clocks else timeline

    lags = []
    for template, feature, times_ns in _iter_requests(timeline, any(item.has_trend for item in ambiguities)):
        topics = {template.earlier_topic, template.later_topic}
        if topics.isdisjoint(affected_topics) or (template.is_image and not can_decode_images):
            continue
        measure_lag = _measure_image_lag if template.is_image else _measure_command_lag
        relevant = [item for item in searched[1:] if any(topics & hypothesis.shifts.keys() for hypothesis in item)]
        for combination in [defaults, *relevant][:MAX_SEARCHED_COMBINATION_COUNT]:
            if lag := measure_lag(get_timeline(combination), template, feature, times_ns):
                lag_ms = lag.lag_ms - template.predict_lag_ms(combination)
                lags.append(template._replace(lag_ms=lag_ms, standard_error_ms=lag.standard_error_ms))
                break
    return lags


def _iter_requests(timeline: Timeline, has_trend: bool) -> Iterator[tuple[LagMeasurement, str, Ints]]:
    """Yield each lag to measure with a value of 0, the feature of its command or camera, and the times to use."""
    measured = find_measured_series(timeline)
    commands = dict.fromkeys((series.topic, series.feature) for series in find_commanded_series(timeline))
    for state_topic in dict.fromkeys(series.topic for series in measured):
        parts_ns = _select_motion_times(_select_topic(measured, state_topic), has_trend)
        for times_ns, (topic, feature) in product(parts_ns, commands):
            if topic != state_topic:
                yield LagMeasurement(topic, state_topic, 0, 0, int(times_ns[len(times_ns) // 2])), feature, times_ns
        for times_ns, (feature, track) in product(parts_ns, timeline.cameras.items()):
            delay_ns = track.clock.delay_ns if track.clock.has_valid_arrivals else np.inf
            template = LagMeasurement(
                state_topic,
                track.topic,
                lag_ms=0,
                standard_error_ms=0,
                time_ns=int(times_ns[len(times_ns) // 2]),
                is_image=True,
                min_lag_ms=-(delay_ns + MAX_STATE_LATENCY_NS) / NS_PER_MS,
                rig_latency_ms=track.camera.latency_ms,
            )
            yield template, feature, times_ns


def _select_topic(all_series: Iterable[Series], topic: str) -> tuple[Series, ...]:
    return tuple(series for series in all_series if series.topic == topic)


def _select_motion_times(state: Sequence[Series], has_trend: bool) -> list[Ints]:
    """Return the sample times of the first motion of `state`, and with `has_trend` also those of its last."""
    capture_ns = state[0].capture_ns
    duration_s = int(capture_ns[-1] - capture_ns[0]) / NS_PER_S
    windows = find_motion_windows(state, capture_ns, duration_s + 1 if has_trend else DEFAULT_BUDGET_S)
    if not windows:
        return []
    times_ns = capture_ns[np.concatenate(windows)]
    if not has_trend:
        return [times_ns]
    count = min(len(times_ns) // 2, round(DEFAULT_BUDGET_S * NS_PER_S / float(np.median(np.diff(times_ns)))))
    return [times_ns[:count], times_ns[-count:]]


def _measure_command_lag(timeline: Timeline, request: LagMeasurement, feature: str, times_ns: Ints) -> _Lag | None:
    """Return the median lag of the joints that track a command of `request` distinctly, or None if none does."""
    # The start and the end of a stream would look like motion.
    state_ns = _select_topic(find_measured_series(timeline), request.later_topic)[0].capture_ns
    margin_ns = round(COMMAND_LAG_MARGIN_S * NS_PER_S)
    times_ns = times_ns[(times_ns > state_ns[0] + margin_ns) & (times_ns < state_ns[-1] - margin_ns // 2)]
    if not len(times_ns):
        return None
    origin_ns = int(times_ns[0])
    spans_ns = [(origin_ns - margin_ns, int(times_ns[-1]) + margin_ns)]
    times_s = (times_ns - origin_ns) / NS_PER_S
    commands = [series for series in find_commanded_series(timeline) if series.feature == feature]
    joints, commanded = (
        build_joint_trajectory(
            [extract_joint_samples(series, spans_ns, origin_ns) for series in _select_topic(all_series, topic)],
            times_s,
            COMMAND_LAG_MARGIN_S,
        )
        for all_series, topic in (
            (find_measured_series(timeline), request.later_topic),
            (commands, request.earlier_topic),
        )
    )
    tracking = estimate_command_tracking(joints, commanded, times_s)
    if tracking is None or not tracking.is_distinct.any():
        return None
    lags_ms = 1000 * tracking.lags_s[tracking.is_distinct]
    return _Lag(float(np.median(lags_ms)), max(estimate_robust_std(lags_ms) / sqrt(len(lags_ms)), MIN_COMMAND_ERROR_MS))


def _measure_image_lag(timeline: Timeline, request: LagMeasurement, feature: str, times_ns: Ints) -> _Lag | None:
    """Return the lag of the camera `feature` behind the state topic of `request`, or None if it is not found."""
    track = timeline.cameras[feature]
    track = replace(track, camera=track.camera.model_copy(update={"latency_ms": None}))
    # Without a trend all frames remain, so that export finds this measurement in the cache.
    if any(ambiguity.has_trend for ambiguity in timeline.timebase.ambiguities):
        track = track.exclude_frames((track.fitted_ns < times_ns[0]) | (track.fitted_ns > times_ns[-1]))
    numeric = {
        key: _select_topic(all_series, request.earlier_topic) if key.startswith("observation") else all_series
        for key, all_series in timeline.numeric.items()
    }
    estimate = measure_latencies(replace(timeline, cameras={feature: track}, numeric=numeric))[feature].estimate
    is_found = estimate.status in ("found", "after_arrival") and estimate.standard_error_ms <= MAX_IMAGE_ERROR_MS
    # The lag of a camera that sees the leader arm is relative to the commands, and says nothing about the state.
    return _Lag(estimate.lag_ms, estimate.standard_error_ms) if is_found and estimate.reference == "joints" else None
