"""Split a stream at the steps of its clock, and classify each segment as on the shared or on a foreign clock."""

from dataclasses import dataclass, replace

import numpy as np

from clapboard.common.arrays import NS_PER_MS, Ints
from clapboard.timeline.clocks.envelope import (
    MAX_DELIVERY_DELAY_NS,
    MIN_DELIVERY_DELAY_NS,
    ClockMap,
    DelayEnvelope,
    DelayTrend,
    is_delivery_delay,
)
from clapboard.timeline.clocks.model import StreamTimestamps
from clapboard.timeline.clocks.stamp_validation import MIN_CLOCK_STEP_NS, find_clock_steps, select_distinct_stamps
from clapboard.timeline.clocks.statistics import estimate_median, estimate_robust_std

# Minimum delays that differ by up to this much are considered equal.
DELAY_TOLERANCE_NS = 3 * NS_PER_MS
# The envelope has a trend if its total change exceeds this multiple of its noise.
MIN_TREND_NOISE_RATIO = 8
# A delay that changes faster than this, but stays in the delivery range, is attributed to a queue and not to a clock.
MAX_IN_RANGE_DRIFT_RATE = 0.0025
# A trend is attributed to CPU load if the median delay outgrows the minimum delay by this fraction of the trend.
MIN_LOAD_EXCESS_FRACTION = 0.25
# Congestion can delay most of a recording. The clock is foreign only if even the fastest tenth of windows is late.
FAST_WINDOW_PERCENTILE = 10
# A stamp interval is irregular if it differs from a whole number of periods by this many standard deviations.
MIN_PHASE_ERROR_STDS = 6
# In a clock step, the delay changes by the opposite of the stamps' jump, to within this fraction of the jump.
MAX_STEP_MISMATCH_FRACTION = 0.25
# A clock offset is constant. A delay whose median absolute deviation exceeds this is a queue's backlog.
MIN_BACKLOG_DEVIATION_NS = 30 * NS_PER_MS


@dataclass(frozen=True, eq=False)
class StreamSegment:
    """The messages of one stream between two steps of its clock. Segments hash and compare by identity."""

    topic: str
    stamp_ns: Ints
    arrival_ns: Ints
    envelope: DelayEnvelope
    is_foreign: bool = False
    # The part of the delay that is known to be transport, from a time when the stream was on the shared clock.
    known_delay_ns: int = 0

    def __len__(self) -> int:
        return len(self.stamp_ns)

    def compute_residual_envelope(self, clock_map: ClockMap) -> DelayEnvelope:
        """Return the envelope of the delay that remains after the stamps are corrected by `clock_map`."""
        return DelayEnvelope.from_timestamps(clock_map(self.stamp_ns), self.arrival_ns)


def segment_stream(stream: StreamTimestamps) -> list[StreamSegment]:
    """Return the classified segments of `stream`, whose stamps must be usable and whose arrival times are precise."""
    segments = _split_at_steps(stream, MIN_CLOCK_STEP_NS)
    if stream.config.clock:
        return [replace(segment, is_foreign=stream.config.clock == "foreign") for segment in segments]
    segments = [replace(segment, is_foreign=_has_foreign_clock(segment)) for segment in segments]
    segments = _reclassify_by_neighbors(segments)
    known_delay_ns = _estimate_transport_delay_ns(segments)
    return [replace(segment, known_delay_ns=known_delay_ns) for segment in segments]


def segment_stream_on_header_time(stream: StreamTimestamps) -> list[StreamSegment]:
    """Return the classified segments of `stream`, whose arrival times were mapped onto header time.

    That mapping is approximate, so only offsets and steps beyond MAX_DELIVERY_DELAY_NS are detected.
    """
    segments = _split_at_steps(stream, MAX_DELIVERY_DELAY_NS)
    if stream.config.clock:
        return [replace(segment, is_foreign=stream.config.clock == "foreign") for segment in segments]
    return [
        replace(segment, is_foreign=abs(segment.envelope.min_delay_ns) > MAX_DELIVERY_DELAY_NS) for segment in segments
    ]


def _split_at_steps(stream: StreamTimestamps, min_step_ns: int) -> list[StreamSegment]:
    """Return unclassified segments. A stream with `clock: shared` in the rig is never split."""
    stamp_ns, arrival_ns = select_distinct_stamps(stream)
    indexes = [] if stream.config.clock == "shared" else find_clock_steps(stamp_ns, arrival_ns, min_step_ns).tolist()
    return [
        StreamSegment(stream.config.topic, stamps, arrivals, DelayEnvelope.from_timestamps(stamps, arrivals))
        for stamps, arrivals in zip(np.split(stamp_ns, indexes), np.split(arrival_ns, indexes), strict=True)
    ]


def _has_foreign_clock(segment: StreamSegment) -> bool:
    """Return whether the segment's own delay envelope shows an offset or a drift that transport cannot explain."""
    envelope = segment.envelope
    trend = envelope.fit_trend()
    if trend.change_ns > max(DELAY_TOLERANCE_NS, MIN_TREND_NOISE_RATIO * trend.noise_ns):
        if not (is_delivery_delay(trend.first_ns) and is_delivery_delay(trend.last_ns)):
            return True
        return abs(trend.slope) < MAX_IN_RANGE_DRIFT_RATE and not _is_load_trend(segment, trend)
    fast_delay_ns = np.sort(envelope.delay_ns)[len(envelope) * FAST_WINDOW_PERCENTILE // 100]
    return envelope.min_delay_ns < MIN_DELIVERY_DELAY_NS or bool(fast_delay_ns > MAX_DELIVERY_DELAY_NS)


def _is_load_trend(segment: StreamSegment, trend: DelayTrend) -> bool:
    """Return whether `trend` is caused by changing CPU load.

    Load changes the median delay by more than the minimum delay, while clock drift changes both equally.
    """
    elapsed_ns = segment.stamp_ns - segment.stamp_ns[0]
    detrended_ns = segment.arrival_ns - segment.stamp_ns - trend.slope * elapsed_ns
    first_half_ns, second_half_ns = (estimate_median(half) for half in np.array_split(detrended_ns, 2))
    excess_ns = (second_half_ns - first_half_ns) * np.sign(trend.slope)
    return bool(excess_ns > MIN_LOAD_EXCESS_FRACTION * trend.change_ns)


def _reclassify_by_neighbors(segments: list[StreamSegment]) -> list[StreamSegment]:
    """Correct two cases that a segment's own envelope cannot reveal.

    A segment in the delivery range is foreign if a clock step moved its delay away from the last shared segment's.
    A late segment is shared if it is a backlog that is followed by a shared segment.
    """
    result: list[StreamSegment] = []
    last_shared: StreamSegment | None = None
    for index, segment in enumerate(segments):
        is_foreign = segment.is_foreign
        is_next_shared = index + 1 < len(segments) and not segments[index + 1].is_foreign
        if last_shared is not None and not is_foreign and _is_clock_step(segments[index - 1], segment):
            is_foreign = abs(segment.envelope.min_delay_ns - last_shared.envelope.min_delay_ns) > DELAY_TOLERANCE_NS
        elif is_next_shared and _is_backlog(segment.envelope):
            is_foreign = False
        result.append(replace(segment, is_foreign=is_foreign))
        if not is_foreign:
            last_shared = segment
    return result


def _is_clock_step(before: StreamSegment, after: StreamSegment) -> bool:
    """Return whether the boundary between two adjacent segments can only be a clock step, not a change in transport.

    That is so if the stamps go backward, or if they change phase while the arrivals do not. A queue that drops
    messages advances the stamps by a whole number of periods.
    """
    interval_ns = int(after.stamp_ns[0] - before.stamp_ns[-1])
    regular_intervals_ns = np.diff(before.stamp_ns)
    period_ns = estimate_median(regular_intervals_ns)
    if interval_ns <= 0 or period_ns <= 0:
        return interval_ns <= 0
    phase_error_ns = abs(interval_ns - max(round(interval_ns / period_ns), 1) * period_ns)
    if phase_error_ns <= max(DELAY_TOLERANCE_NS, MIN_PHASE_ERROR_STDS * estimate_robust_std(regular_intervals_ns)):
        return False
    stamp_jump_ns = interval_ns - period_ns
    delay_change_ns = after.envelope.min_delay_ns - before.envelope.min_delay_ns
    return abs(stamp_jump_ns + delay_change_ns) < MAX_STEP_MISMATCH_FRACTION * abs(stamp_jump_ns)


def _is_backlog(envelope: DelayEnvelope) -> bool:
    """Return whether the delay is positive and varies too much to be a clock offset."""
    deviation_ns = estimate_median(np.abs(envelope.delay_ns - envelope.min_delay_ns))
    return envelope.min_delay_ns > 0 and deviation_ns > MIN_BACKLOG_DEVIATION_NS


def _estimate_transport_delay_ns(segments: list[StreamSegment]) -> int:
    """Return the delay of the first shared segment, or else the stream's initial delay. Returns 0 if out of range."""
    delay_ns = next((segment.envelope.min_delay_ns for segment in segments if not segment.is_foreign), None)
    if delay_ns is None:
        delay_ns = segments[0].envelope.fit_trend().first_ns
    return max(delay_ns, 0) if is_delivery_delay(delay_ns) else 0
