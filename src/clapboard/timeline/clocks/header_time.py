"""Detect simulations and replays, in which header time replaces the recorder's clock, and map arrivals onto it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from clapboard.common.arrays import NS_PER_MS, NS_PER_S, Ints
from clapboard.errors import ClapboardError
from clapboard.timeline.clocks.envelope import MAX_DELIVERY_DELAY_NS, ClockMap, DelayEnvelope, is_delivery_delay
from clapboard.timeline.clocks.fit import fit_clocks_on_header_time
from clapboard.timeline.clocks.model import ClockModel, ClockSegment, StreamTimestamps
from clapboard.timeline.clocks.stamp_validation import find_clock_steps, find_stamp_fault, select_distinct_stamps
from clapboard.timeline.clocks.statistics import estimate_median

# No hardware clock drifts faster. A larger rate difference means that time itself runs at another speed.
MAX_DRIFT_RATE = 0.005
# A rate difference must accumulate to this much, so that jitter in a short recording does not count.
MIN_ACCUMULATED_DRIFT_NS = 50 * NS_PER_MS
MIN_RATE_MESSAGE_COUNT = 5
# The rate is the median slope over about this many intervals, so that a step or a pause does not affect it.
RATE_INTERVAL_COUNT = 12
# Stamps before this date count from the start of a simulation, and not from 1970.
YEAR_2000_NS = 946_684_800 * NS_PER_S
# A stream is stamped by /clock if its median stamp is within this margin of the range of /clock.
SIM_CLOCK_MARGIN_NS = NS_PER_S
# Messages that arrive at a shorter mean interval were written in a loop by a script.
MAX_BULK_WRITE_INTERVAL_NS = 10_000

# The spacing of the knots of the map to header time. It is short because a simulation's speed varies.
MAP_WINDOW_NS = 200 * NS_PER_MS
# An interval between arrivals that exceeds this many periods, plus MAP_WINDOW_NS, is a pause.
MIN_PAUSE_PERIODS = 5
# Bounds the extrapolation of the map, so that it cannot overflow int64.
MAX_MAP_SPEED = 10_000
# At a higher speed, the receive times are reported as invalid.
MAX_REPORTED_SPEED = 100
# Mapped arrivals are valid if they span the same time as the stamps to within this fraction, plus the delivery range.
MAX_SPAN_ERROR_FRACTION = 0.02


class HeaderTimeReference(NamedTuple):
    """The topic that defines header time, with its stamps and their arrival times on the recorder's clock."""

    topic: str
    stamp_ns: Ints
    arrival_ns: Ints


class HeaderTimeFit(NamedTuple):
    """The result of putting every stream on header time."""

    # From the recorder's clock to header time.
    clock_map: ClockMap
    clocks: list[ClockModel]
    # The input streams, with their arrival times on header time.
    streams: list[StreamTimestamps]
    # Tells the user that header time is used, and why.
    warning: str


@dataclass(frozen=True)
class _StampProfile:
    """How one stream's distinct stamps behave relative to the recorder's clock."""

    reference: HeaderTimeReference
    is_camera: bool
    is_declared_foreign: bool
    # The stamps run at another speed than the recorder's clock, or pause.
    has_rate_mismatch: bool
    # The initial delay is in the delivery range, as it is for a stream stamped by the recorder's clock.
    starts_synchronized: bool
    # The stream's receive times are so close together that a script must have written them.
    is_bulk_written: bool

    @property
    def has_measurable_rate(self) -> bool:
        return len(self.reference.stamp_ns) >= MIN_RATE_MESSAGE_COUNT

    @property
    def has_simulation_epoch(self) -> bool:
        """Whether the stamps count from about zero while the arrival times are real dates."""
        return bool(self.reference.stamp_ns[-1] < YEAR_2000_NS < self.reference.arrival_ns[0])


def find_header_time_reference(
    streams: Sequence[StreamTimestamps], sim_clock: HeaderTimeReference
) -> HeaderTimeReference | None:
    """Return the topic whose stamps should define the timeline, or None if the recorder's clock should.

    `sim_clock` holds the messages of /clock, and is empty if there are none. Among `streams`, a numeric stream is
    preferred to a camera, and then the one with the most messages.
    """
    profiles = [_profile_stamps(stream) for stream in streams if not find_stamp_fault(stream)]
    if _is_sim_clock_in_use(sim_clock, profiles):
        return sim_clock
    profiles = [profile for profile in profiles if not profile.is_declared_foreign]
    profiles.sort(key=lambda profile: (profile.is_camera, -len(profile.reference.stamp_ns)))
    measurable = [profile for profile in profiles if profile.has_measurable_rate]
    if _is_time_scaled(measurable):
        return next(profile.reference for profile in measurable if profile.has_rate_mismatch)
    if measurable and all(profile.has_simulation_epoch for profile in profiles):
        return measurable[0].reference
    if profiles and not measurable and all(profile.is_bulk_written for profile in profiles):
        return profiles[0].reference
    return None


def fit_on_header_time(streams: Sequence[StreamTimestamps], reference: HeaderTimeReference) -> HeaderTimeFit:
    """Map the arrival times of `streams` onto the stamps of `reference`, and fit each stream's clock on that time.

    Raises ClapboardError for a stream that has neither usable stamps nor distinct receive times.
    """
    reference = reference._replace(stamp_ns=_remove_resets(reference.stamp_ns))
    clock_map = _fit_header_time_map(reference.stamp_ns, reference.arrival_ns)
    mapped_streams, wall_clock_indexes = [], set()
    for index, stream in enumerate(streams):
        mapped = replace(stream, arrival_ns=clock_map(stream.arrival_ns))
        if _is_stamped_by_wall_clock(stream, mapped):
            wall_clock_indexes.add(index)
        mapped_streams.append(_replace_invalid_arrivals(mapped, reference.stamp_ns))
    other_streams = [stream for index, stream in enumerate(mapped_streams) if index not in wall_clock_indexes]
    clocks = fit_clocks_on_header_time(other_streams)
    for index in sorted(wall_clock_indexes):
        clocks.insert(index, ClockModel(streams[index].config.topic, "wall", (ClockSegment(0, clock_map),)))
    for clock, stream in zip(clocks, streams, strict=True):
        if clock.stamp_fault and len(stream.arrival_ns) > 1 and not np.ptp(stream.arrival_ns):
            raise ClapboardError(
                f"{clock.topic} {clock.stamp_fault.value}, and all its receive times are the same, so nothing says "
                "when its messages were sent.",
                advice="Write the bag with real times, or remove the topic from the rig.",
            )
    return HeaderTimeFit(clock_map, clocks, mapped_streams, _format_header_time_warning(reference))


def _profile_stamps(stream: StreamTimestamps) -> _StampProfile:
    """Return the properties of the timestamps of `stream` that indicate a simulation or a replay."""
    stamp_ns, arrival_ns = select_distinct_stamps(stream)
    envelope = DelayEnvelope.from_timestamps(stamp_ns, arrival_ns)
    message_count = len(stream.arrival_ns)
    return _StampProfile(
        HeaderTimeReference(stream.config.topic, stamp_ns, arrival_ns),
        is_camera=stream.is_camera,
        is_declared_foreign=stream.config.clock == "foreign",
        has_rate_mismatch=_has_rate_mismatch(stamp_ns, arrival_ns, envelope),
        starts_synchronized=is_delivery_delay(int(envelope.delay_ns[0])),
        is_bulk_written=message_count > 1
        and int(np.ptp(stream.arrival_ns)) < message_count * MAX_BULK_WRITE_INTERVAL_NS,
    )


def _has_rate_mismatch(stamp_ns: Ints, arrival_ns: Ints, envelope: DelayEnvelope) -> bool:
    """Return whether the stamps run faster or slower than any drifting clock, or pause while arrivals continue."""
    first_delay_ns, last_delay_ns = int(envelope.delay_ns[0]), int(envelope.delay_ns[-1])
    stays_synchronized = is_delivery_delay(first_delay_ns) and is_delivery_delay(last_delay_ns)
    if len(stamp_ns) < MIN_RATE_MESSAGE_COUNT or stays_synchronized:
        return False
    stride = max(1, len(envelope) // RATE_INTERVAL_COUNT)
    intervals_ns, delay_changes_ns = np.diff(envelope.stamp_ns[::stride]), np.diff(envelope.delay_ns[::stride])
    is_forward = intervals_ns > 0
    slope = estimate_median(delay_changes_ns[is_forward] / intervals_ns[is_forward])
    span_ns = int(intervals_ns[is_forward].sum())
    if abs(slope) > MAX_DRIFT_RATE and abs(slope) * span_ns > MIN_ACCUMULATED_DRIFT_NS:
        return True
    # A change in delay that neither the slope nor a clock step explains is a pause.
    unexplained_ns = abs(last_delay_ns - first_delay_ns - slope * span_ns)
    return unexplained_ns > MAX_DELIVERY_DELAY_NS and not len(find_clock_steps(stamp_ns, arrival_ns))


def _is_sim_clock_in_use(sim_clock: HeaderTimeReference, profiles: Sequence[_StampProfile]) -> bool:
    """Return whether /clock differs from the recorder's clock, and stamps a stream (or no stream has stamps)."""
    if len(sim_clock.stamp_ns) <= 1 or np.abs(sim_clock.arrival_ns - sim_clock.stamp_ns).max() <= MAX_DELIVERY_DELAY_NS:
        return False
    min_ns, max_ns = sim_clock.stamp_ns.min() - SIM_CLOCK_MARGIN_NS, sim_clock.stamp_ns.max() + SIM_CLOCK_MARGIN_NS
    return not profiles or any(
        profile.has_rate_mismatch or not profile.starts_synchronized
        for profile in profiles
        if min_ns <= estimate_median(profile.reference.stamp_ns) <= max_ns
    )


def _is_time_scaled(profiles: Sequence[_StampProfile]) -> bool:
    """Return whether the rate mismatches among `profiles` show a simulation or a replay, not one faulty stream."""
    mismatched = [profile for profile in profiles if profile.has_rate_mismatch]
    if mismatched and len(mismatched) == len(profiles):
        return True
    # Other streams run at the recorder's rate. A mismatched stream that starts synchronized is then building a
    # backlog, and a single mismatched camera has a faulty clock.
    unsynchronized = [profile for profile in mismatched if not profile.starts_synchronized]
    return len(unsynchronized) > 1 or any(not profile.is_camera for profile in unsynchronized)


def _remove_resets(stamp_ns: Ints) -> Ints:
    """Return `stamp_ns` with each backward jump, as at a simulation's reset, replaced by one median interval."""
    intervals_ns = np.diff(stamp_ns)
    is_reset = intervals_ns < -MAX_DELIVERY_DELAY_NS
    corrections_ns = np.where(is_reset, round(estimate_median(intervals_ns)) - intervals_ns, 0)
    continuous_ns: Ints = stamp_ns + np.r_[0, np.cumsum(corrections_ns)]
    return continuous_ns


def _fit_header_time_map(stamp_ns: Ints, arrival_ns: Ints) -> ClockMap:
    """Return the non-decreasing map from receive time to header time that passes through the fastest messages."""
    arrival_span_ns, stamp_span_ns = int(arrival_ns[-1] - arrival_ns[0]), int(stamp_ns[-1] - stamp_ns[0])
    if arrival_span_ns <= 0 or stamp_span_ns <= 0:
        return ClockMap.from_knots(arrival_ns[:1], stamp_ns[:1] - arrival_ns[:1])
    delay_slope = arrival_span_ns / stamp_span_ns - 1
    envelope = DelayEnvelope.from_timestamps(stamp_ns, arrival_ns, MAP_WINDOW_NS, delay_slope)
    # The messages on both sides of a pause become knots too, so that the pause is not spread over a whole window.
    intervals_ns = np.diff(arrival_ns)
    pause_indexes = np.flatnonzero(intervals_ns > MIN_PAUSE_PERIODS * estimate_median(intervals_ns) + MAP_WINDOW_NS)
    edge_indexes = np.r_[pause_indexes, pause_indexes + 1]
    knot_ns, order = np.unique(
        np.r_[envelope.stamp_ns + envelope.delay_ns, arrival_ns[edge_indexes]], return_index=True
    )
    header_ns = np.maximum.accumulate(np.r_[envelope.stamp_ns, stamp_ns[edge_indexes]][order])
    offset_slope = min(stamp_span_ns / arrival_span_ns, MAX_MAP_SPEED) - 1
    return ClockMap.from_knots(knot_ns, header_ns - knot_ns, offset_slope, offset_slope)


def _is_stamped_by_wall_clock(stream: StreamTimestamps, mapped: StreamTimestamps) -> bool:
    """Return whether the stamps match the original arrival times of `stream` clearly better than the `mapped` ones."""
    if find_stamp_fault(stream) or stream.config.clock:
        return False
    has_stamp = stream.stamp_ns != 0
    wall_errors_ns = np.abs(stream.arrival_ns - stream.stamp_ns)[has_stamp]
    header_errors_ns = np.abs(mapped.arrival_ns - mapped.stamp_ns)[has_stamp]
    is_close = estimate_median(wall_errors_ns) <= MAX_DELIVERY_DELAY_NS
    return bool(is_close and wall_errors_ns.mean() < header_errors_ns.mean() / 2)


def _replace_invalid_arrivals(stream: StreamTimestamps, header_ns: Ints) -> StreamTimestamps:
    """Return `stream` with its stamps as arrival times, if they overlap `header_ns` but its arrivals do not match them.

    A script that writes a bag one topic at a time produces such receive times.
    """
    if find_stamp_fault(stream):
        return stream
    stamp_ns, arrival_ns = select_distinct_stamps(stream)
    if len(stamp_ns) < 2 or stamp_ns[-1] < header_ns[0] or stamp_ns[0] > header_ns[-1]:
        return stream
    stamp_intervals_ns = np.diff(stamp_ns)
    is_forward = stamp_intervals_ns > 0
    stamp_span_ns, arrival_span_ns = stamp_intervals_ns[is_forward].sum(), np.diff(arrival_ns)[is_forward].sum()
    has_same_span = (
        abs(arrival_span_ns - stamp_span_ns) < MAX_DELIVERY_DELAY_NS + MAX_SPAN_ERROR_FRACTION * stamp_span_ns
    )
    if has_same_span and abs(estimate_median(arrival_ns - stamp_ns)) < (header_ns[-1] - header_ns[0]) / 2:
        return stream
    return replace(stream, arrival_ns=np.where(stream.stamp_ns == 0, stream.arrival_ns, stream.stamp_ns))


def _format_header_time_warning(reference: HeaderTimeReference) -> str:
    arrival_span_ns = int(np.ptp(reference.arrival_ns))
    speed = int(np.ptp(reference.stamp_ns)) / arrival_span_ns if arrival_span_ns else np.inf
    if speed < MAX_REPORTED_SPEED:
        cause = f"runs at {speed:.3g} times the recorder's clock"
    else:
        cause = "does not match the receive times"
    return (
        f"Header time ({reference.topic}) {cause}, as in a simulation or a replay; "
        "everything is aligned on header time."
    )
