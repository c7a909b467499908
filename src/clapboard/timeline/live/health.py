"""The rate, age and clock of each live stream, for diagnostics."""

from dataclasses import dataclass, replace

import numpy as np

from clapboard.common.rates import compute_rate_hz
from clapboard.rig.features import Source
from clapboard.rig.sections import GapLimits
from clapboard.timeline.clocks.hypotheses import list_unsettled_ambiguities
from clapboard.timeline.clocks.model import ClockModel
from clapboard.timeline.live.buffers import RETENTION_NS, TimestampBuffer
from clapboard.timeline.live.camera_buffer import CameraBuffer
from clapboard.timeline.live.rig_buffers import RigBuffers
from clapboard.timeline.tracks import compute_dropout_timeout_ns


@dataclass(frozen=True)
class StreamHealth:
    """The status of one stream. The defaults describe a stream that has sent nothing."""

    feature: str
    topic: str
    rate_hz: float = 0.0
    # The time since the latest arrival.
    age_ns: int | None = None
    # Whether the stream should have sent a message by now.
    is_timed_out: bool = True
    # None until the clock has been fitted.
    clock: ClockModel | None = None
    latency_ns: int = 0
    # Set if the clock is ambiguous by more than a row. Only export measures the lags that can decide it.
    clock_warning: str = ""


def compute_rig_health(buffers: RigBuffers, now_ns: int, fps: float) -> list[StreamHealth]:
    """Return the status of every stream in `buffers` at `now_ns`, which is on the clock of the receive times."""
    statuses = [_compute_health(key, buffer, buffers.gap_limits, now_ns) for key, buffer in buffers.iter_streams()]
    for source in buffers.all_sources:
        if not source.column_buffers:
            # A source without messages still has series if the rig gives it an initial value.
            statuses.append(StreamHealth(source.feature, source.source.topic, is_timed_out=not source.get_series()))
    topics = [status.topic for status in statuses]
    warnings = {
        topic: ambiguity.format_undecided()
        for _, buffer in buffers.iter_streams()
        for ambiguity in list_unsettled_ambiguities(buffer.timebase.ambiguities, topics, fps)
        for topic in ambiguity.topics
    }
    return [replace(status, clock_warning=warnings.get(status.topic, "")) for status in statuses]


def _compute_health(feature: str, buffer: TimestampBuffer, limits: GapLimits, now_ns: int) -> StreamHealth:
    """Return the rate, age, timeout state and clock of the stream in `buffer` at `now_ns`."""
    config, receive_ns = buffer.config, buffer.times.receive_ns
    if not len(receive_ns):
        return StreamHealth(feature, config.topic)
    age_ns = now_ns - int(receive_ns[-1])
    timeout_ns = compute_dropout_timeout_ns(config, limits, receive_ns)
    recent_ns = np.unique(receive_ns[receive_ns > now_ns - RETENTION_NS])
    if len(recent_ns):
        # Time beyond the timeout extends the last interval, so the rate falls during a dropout.
        recent_ns[-1] = max(int(receive_ns[-1]), now_ns - timeout_ns)
    allows_dropouts = isinstance(config, Source) and config.on_silence != "gap"
    return StreamHealth(
        feature,
        config.topic,
        rate_hz=compute_rate_hz(recent_ns),
        age_ns=age_ns,
        is_timed_out=age_ns > timeout_ns and not allows_dropouts,
        clock=buffer.clock if buffer.is_fitted else None,
        latency_ns=buffer.latency_ns if isinstance(buffer, CameraBuffer) else 0,
    )
