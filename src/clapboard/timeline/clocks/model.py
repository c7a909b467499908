"""The clock model of a stream, which maps its timestamps onto the timeline. Export and live alignment share it."""

from dataclasses import dataclass
from enum import Enum
from typing import Literal

import numpy as np

from clapboard.common.arrays import NS_PER_MS, NS_PER_S, Ints
from clapboard.rig.calibration import Latency
from clapboard.rig.features import TopicTimingConfig
from clapboard.timeline.clocks.envelope import MAX_DELIVERY_DELAY_NS, ClockMap
from clapboard.timeline.clocks.smoothing import smooth_arrivals

# shared: the stamps are on the timeline's clock, and are used unchanged.
# foreign: the stamps are on another clock, which is fitted to the arrival times.
# receive: the stamps are not used.
# wall: the stamps are on the recorder's clock, while the timeline is on header time (a simulation or a replay).
ClockKind = Literal["shared", "foreign", "receive", "wall"]

# A latency, or a change in latency between runs, of up to this much is treated as zero.
STAMP_SHIFT_TOLERANCE_MS = 3.0
# Smaller drift would be printed as 0.000.
MIN_REPORTED_DRIFT_MS_PER_S = 0.001
SECONDS_PER_DAY = 86_400


class StampFault(Enum):
    """Why a stream's header stamps are not used. Each value completes a sentence whose subject is the topic."""

    DISABLED = "has 'stamp: receive' in the rig"
    MISSING = "has no stamps"
    REPEATED = "repeats its stamps"
    DECREASING = "has stamps that do not run forward"


@dataclass(frozen=True)
class StreamTimestamps:
    """The input to clock fitting: the stamp and arrival time of each message of one stream, in arrival order."""

    config: TopicTimingConfig
    # 0 for a message without a stamp.
    stamp_ns: Ints
    arrival_ns: Ints
    is_camera: bool = False
    # True if a timer samples a continuous signal, so arrival jitter is noise. False for commands, which take effect
    # when they arrive.
    is_sampled: bool = True


@dataclass(frozen=True)
class ClockSegment:
    """The correction for the messages between two steps of a clock."""

    start_arrival_ns: int
    # None if the stamps are used unchanged.
    clock_map: ClockMap | None = None

    def correct_stamps(self, stamp_ns: Ints) -> Ints:
        """Return `stamp_ns` on the timeline."""
        return self.clock_map(stamp_ns) if self.clock_map else stamp_ns


@dataclass(frozen=True)
class DriverSession:
    """A camera's frames between two long dropouts, across which its driver may have restarted with a new offset."""

    start_fitted_ns: int
    # This session's delivery delay minus that of the longest session.
    shift_ns: int


@dataclass(frozen=True)
class ClockModel:
    """How one stream's stamps become fitted times, which are times on the timeline before latency is subtracted."""

    topic: str
    kind: ClockKind = "shared"
    segments: tuple[ClockSegment, ...] = (ClockSegment(0),)
    # From a fitted time to the earliest arrivals. Adding the latency gives the time from exposure to arrival.
    delay_ns: int = 0
    # The first stamp minus its fitted time. It is positive if the stream's clock is ahead.
    offset_ns: int = 0
    # Positive if the stream's clock runs fast.
    drift_ms_per_s: float = 0.0
    # Whether jitter is removed from the arrival times. Only for the kind `receive`.
    is_smoothed: bool = False
    # Set if and only if the kind is `receive`.
    stamp_fault: StampFault | None = None
    # The other topics on the same foreign clock.
    shared_with: tuple[str, ...] = ()
    # False if the receive times are copies of the stamps or otherwise invalid, and so do not bound the exposure time.
    has_valid_arrivals: bool = True
    # For a camera: how late the state's times can be because they were derived from arrival times.
    state_delay_ns: int = 0
    # For a camera whose delivery delay changed across a dropout. Empty otherwise.
    driver_sessions: tuple[DriverSession, ...] = ()

    @property
    def step_count(self) -> int:
        """The number of times that the stream's clock stepped."""
        return len(self.segments) - 1

    def correct_stamps(self, stamp_ns: Ints, arrival_ns: Ints) -> Ints:
        """Return the fitted time of each message. A message whose stamp is 0 gets `arrival_ns` minus `delay_ns`."""
        if self.kind == "receive":
            return smooth_arrivals(arrival_ns) if self.is_smoothed else arrival_ns
        fitted_ns = self.segments[0].correct_stamps(stamp_ns)
        for segment in self.segments[1:]:
            is_in_segment = arrival_ns >= segment.start_arrival_ns
            fitted_ns = fitted_ns.copy()
            fitted_ns[is_in_segment] = segment.correct_stamps(stamp_ns[is_in_segment])
        # The second condition keeps a simulation's first stamp, which really is 0.
        is_missing = (stamp_ns == 0) & (np.abs(arrival_ns - fitted_ns) > MAX_DELIVERY_DELAY_NS)
        return np.where(is_missing, arrival_ns - self.delay_ns, fitted_ns) if is_missing.any() else fitted_ns

    def compute_session_shifts_ns(self, fitted_ns: Ints) -> Ints:
        """Return the amount to add to each of `fitted_ns` so that the longest driver session's latency applies."""
        shifts_ns = np.zeros(len(fitted_ns), np.int64)
        for session in self.driver_sessions:
            shifts_ns[fitted_ns >= session.start_fitted_ns] = session.shift_ns
        return shifts_ns

    def describe_stamps(self) -> str:
        """Return a clause, without a final period, that says what is wrong with the stamps, or "" if nothing is."""
        if self.kind == "shared":
            return ""
        if self.kind == "wall":
            return f"{self.topic} is stamped with the wall clock"
        if self.stamp_fault:
            return f"{self.topic} {self.stamp_fault.value}"
        details = [f"{format_duration(abs(self.offset_ns))} {'ahead' if self.offset_ns > 0 else 'behind'}"]
        if abs(self.drift_ms_per_s) >= MIN_REPORTED_DRIFT_MS_PER_S:
            details.append(f"drifting {self.drift_ms_per_s:+.3f} ms per second")
        if self.step_count:
            details.append(f"stepping {'once' if self.step_count == 1 else f'{self.step_count} times'}")
        return f"{self.topic} is stamped by another clock ({', '.join(details)})"

    def describe_correction(self) -> str:
        """Return a sentence that adds how the stamps were corrected to `describe_stamps`, or "" if they were not."""
        if self.kind == "shared":
            return ""
        if self.kind == "wall":
            correction = "its stamps were mapped onto header time"
        elif self.kind == "receive":
            smoothing = ", with arrival jitter smoothed out" if self.is_smoothed else ""
            correction = f"it is aligned by receive time{smoothing}"
        else:
            other_topics = f", together with {', '.join(self.shared_with)}" if self.shared_with else ""
            correction = f"it was corrected{other_topics}"
        return f"{self.describe_stamps()}; {correction}."


def format_duration(duration_ns: float) -> str:
    """Format `duration_ns` in milliseconds, seconds or days, according to its size."""
    duration_s = duration_ns / NS_PER_S
    if abs(duration_s) >= 2 * SECONDS_PER_DAY:
        return f"{duration_s / SECONDS_PER_DAY:.0f} days"
    return f"{duration_s:.3f} s" if abs(duration_s) >= 1 else f"{duration_s * 1000:.1f} ms"


def transfer_latency_ms(latency: Latency, clock: ClockModel) -> float:
    """Return the latency to subtract from this run's fitted times, given a `latency` measured in another run.

    A driver's stamp offset can change between runs, while the time from exposure to arrival does not. The latency is
    therefore recomputed from `exposure_to_arrival_ms` if `clock` was corrected, or if the stamps have shifted.
    """
    if latency.exposure_to_arrival_ms is None or not clock.has_valid_arrivals:
        return latency.latency_ms
    arrival_based_ms = latency.exposure_to_arrival_ms - clock.delay_ns / NS_PER_MS
    if clock.kind != "shared":
        return arrival_based_ms
    has_shifted = abs(arrival_based_ms - latency.latency_ms) > STAMP_SHIFT_TOLERANCE_MS
    return arrival_based_ms if has_shifted and is_arrival_relative(latency.latency_ms) else latency.latency_ms


def is_arrival_relative(latency_ms: float) -> bool:
    """Return whether a change in delivery delay should be attributed to the stamps of a camera with `latency_ms`.

    A camera with zero latency stamps its exposures correctly, so a change in its delay is attributed to the network.
    """
    return abs(latency_ms) > STAMP_SHIFT_TOLERANCE_MS
