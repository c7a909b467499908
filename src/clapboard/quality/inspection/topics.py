"""Summarize each topic's rate, losses, dropouts and clock, with or without a rig."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from clapboard.common.arrays import NS_PER_MS, NS_PER_S, Ints
from clapboard.common.rates import compute_rate_hz
from clapboard.errors import ClapboardError
from clapboard.quality.inspection.model import TopicSummary
from clapboard.recording.reader import Recording
from clapboard.recording.topic import Topic, TopicKind
from clapboard.rig.features import Camera, Source, TopicTimingConfig
from clapboard.rig.sections import GapLimits
from clapboard.timeline.clocks.model import ClockModel, StampFault, StreamTimestamps
from clapboard.timeline.clocks.timebase import Timebase, fit_streams
from clapboard.timeline.timeline import Timeline
from clapboard.timeline.tracks import compute_dropout_timeout_ns


class TopicAnalysis(NamedTuple):
    """The result of `analyze_topics`."""

    summaries: list[TopicSummary]
    timebase: Timebase
    # About the timeline's clocks, or about every clock if there is no timeline.
    warnings: list[str]


class _TopicTiming(NamedTuple):
    config: TopicTimingConfig
    clock: ClockModel
    # Sorted.
    capture_ns: Ints


class _ClockFits(NamedTuple):
    timings: dict[str, _TopicTiming]
    timebase: Timebase
    warnings: list[str]


def analyze_topics(recording: Recording, timeline: Timeline | None) -> TopicAnalysis:
    """Summarize every topic. Those in `timeline` use its clocks; other image and numeric topics are fitted here."""
    timings: dict[str, _TopicTiming] = {}
    features_by_topic: dict[str, list[str]] = defaultdict(list)
    for track in timeline.tracks if timeline else ():
        name = recording.get_topic(track.topic).name
        timings.setdefault(name, _TopicTiming(track.config, track.clock, track.capture_ns))
        features_by_topic[name].append(track.feature)
    sensor_topics = [
        topic
        for topic in recording.topics.values()
        if len(topic) and topic.kind is not TopicKind.OTHER and "clapboard/" not in topic.name
    ]
    timebase, warnings = Timebase(), list[str]()
    if any(topic.name not in timings for topic in sensor_topics):
        fitted_timings, timebase, warnings = _fit_clocks(recording, sensor_topics)
        timings = fitted_timings | timings
    if timeline:
        timebase, warnings = timeline.timebase, list(timeline.warnings)
    limits = timeline.rig.gaps if timeline else GapLimits()
    summaries = [
        _summarize_topic(topic, features_by_topic[name], timings.get(name), limits)
        for name, topic in recording.topics.items()
    ]
    return TopicAnalysis(summaries, timebase, warnings)


def _fit_clocks(recording: Recording, topics: list[Topic]) -> _ClockFits:
    """Fit the clocks of `topics` with default timing options. If that fails, the error is the only warning."""
    streams = [_build_default_timestamps(topic) for topic in topics]
    try:
        timebase, fits = fit_streams(streams, recording.clock_pairs, recording.sim_clock)
    except ClapboardError as error:
        return _ClockFits({}, Timebase(), [str(error)])
    timings = {
        topic.name: _TopicTiming(stream.config, fit.clock, np.sort(fit.fitted_ns))
        for topic, stream, fit in zip(topics, streams, fits, strict=True)
    }
    # The Clocks table already shows which topics have no header.
    corrections = [fit.clock.describe_correction() for fit in fits if fit.clock.stamp_fault is not StampFault.MISSING]
    return _ClockFits(timings, timebase, [*timebase.warnings, *filter(None, corrections)])


def _build_default_timestamps(topic: Topic) -> StreamTimestamps:
    is_camera = topic.kind is TopicKind.IMAGE
    config = (Camera if is_camera else Source).model_construct(topic=topic.name)
    return StreamTimestamps(config, topic.times.stamp_ns, topic.times.receive_ns, is_camera, is_sampled=False)


def _summarize_topic(topic: Topic, features: list[str], timing: _TopicTiming | None, limits: GapLimits) -> TopicSummary:
    """Return the counts and rate of `topic` and, if it has `timing`, its dropouts and clock."""
    times_ns = timing.capture_ns if timing else np.sort(topic.times.receive_ns)
    intervals_ns = np.diff(times_ns)
    measurements: dict[str, Any] = {}
    if intervals_ns.sum():
        measurements["rate_hz"] = round(compute_rate_hz(times_ns), 2)
        measurements["max_interval_s"] = round(int(intervals_ns.max()) / NS_PER_S, 3)
    if timing:
        config, clock = timing.config, timing.clock
        allows_dropouts = isinstance(config, Source) and config.on_silence != "gap"
        timeout_ns = np.inf if allows_dropouts else compute_dropout_timeout_ns(config, limits, times_ns)
        measurements |= {"dropout_count": int((intervals_ns > timeout_ns).sum()), "clock_kind": clock.kind}
        # These two kinds do not use the header timestamps, so they have no offset.
        if clock.kind not in ("receive", "wall"):
            measurements |= {
                "offset_ms": round(clock.offset_ns / NS_PER_MS, 1),
                "drift_ms_per_s": round(clock.drift_ms_per_s, 3),
                "step_count": clock.step_count,
                "delay_ms": round(clock.delay_ns / NS_PER_MS, 1),
            }
    return TopicSummary(
        name=topic.name,
        type_name=topic.type_name,
        message_count=len(topic),
        lost_count=topic.lost_count,
        corrupt_count=int(topic.image_stream.is_corrupt.sum()) if topic.kind is TopicKind.IMAGE and len(topic) else 0,
        decode_error=topic.decode_error,
        features=tuple(dict.fromkeys(features)),
        **measurements,
    )
