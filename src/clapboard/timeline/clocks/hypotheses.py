"""The hypotheses about each stream's clock that its stamps and arrivals permit. `decision.py` chooses among them.

A steady delay is either slow delivery or a clock that is behind, and a growing one is either a queue or drift.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from clapboard.common.arrays import NS_PER_MS, NS_PER_S, Ints
from clapboard.timeline.clocks.envelope import MIN_DELIVERY_DELAY_NS, DelayEnvelope, is_delivery_delay
from clapboard.timeline.clocks.fit import fit_clocks
from clapboard.timeline.clocks.model import ClockModel, StreamTimestamps, format_duration
from clapboard.timeline.clocks.segments import MAX_IN_RANGE_DRIFT_RATE
from clapboard.timeline.clocks.stamp_validation import select_distinct_stamps

# Times that differ by up to this much are the same hypothesis.
MIN_SHIFT_DIFFERENCE_NS = 8 * NS_PER_MS
# Streams whose delays differ by up to this much share a clock or a link, and so are decided together.
MAX_GROUP_DIFFERENCE_NS = 5 * NS_PER_MS
# With fewer messages, one stall could have delayed them all.
MIN_MESSAGE_COUNT = 20
# A link that is steadily slower than the first limit is unlikely, and one slower than the second is not considered.
MAX_LIKELY_LINK_DELAY_NS = 950 * NS_PER_MS
MAX_LINK_DELAY_NS = 5 * NS_PER_S
# Quartz clocks drift apart by up to this rate, so a delay that changes more slowly is not a queue.
MAX_QUARTZ_DRIFT_RATE = 0.00015

SHARED_KEY = "clock: shared"
FOREIGN_KEY = "clock: foreign"
RECEIVE_KEY = "stamp: receive"


class TimeShift(NamedTuple):
    """How much later a hypothesis times a stream than its default fit does: a line through two instants."""

    first_time_ns: int = 0
    last_time_ns: int = 1
    first_ns: int = 0
    last_ns: int = 0

    def interpolate_ns(self, time_ns: int) -> float:
        """Return the shift at `time_ns`."""
        fraction = (time_ns - self.first_time_ns) / max(self.last_time_ns - self.first_time_ns, 1)
        return self.first_ns + min(max(fraction, 0), 1) * (self.last_ns - self.first_ns)

    def compute_distance_ns(self, other: "TimeShift") -> int:
        """Return the largest difference from `other` at either end."""
        return max(abs(self.first_ns - other.first_ns), abs(self.last_ns - other.last_ns))


@dataclass(frozen=True, eq=False)
class Hypothesis:
    """One explanation of the delay of a group of streams."""

    # The rig setting that states it.
    rig_key: str
    # The models that replace the default fits, by stream index. It is empty for the default hypothesis.
    clocks: Mapping[int, ClockModel]
    # By topic. A topic without an entry keeps its default times.
    shifts: Mapping[str, TimeShift]
    # Whether to reject it unless a measured lag supports it.
    is_unlikely: bool = False


@dataclass(frozen=True, eq=False)
class ClockAmbiguity:
    """Streams with the same delay, and at least two hypotheses about it. The first is the default fit."""

    topics: tuple[str, ...]
    hypotheses: tuple[Hypothesis, ...]
    # The minimum delay under the stamps' own clock, at the start and at the end.
    first_delay_ns: int
    last_delay_ns: int

    @property
    def has_trend(self) -> bool:
        """Whether the delay changes over the recording."""
        return abs(self.last_delay_ns - self.first_delay_ns) > MIN_SHIFT_DIFFERENCE_NS

    def compute_likely_range_ns(self) -> int:
        """Return the largest difference in time between two hypotheses that are not unlikely."""
        shifts = [item.shifts.get(self.topics[0], TimeShift()) for item in self.hypotheses if not item.is_unlikely]
        return max((first.compute_distance_ns(second) for first in shifts for second in shifts), default=0)

    def describe_delay(self) -> str:
        """Return a clause that states the delay and its two explanations."""
        topics = " and ".join(self.topics)
        # Rounded, so that an export can deduplicate the text across recordings.
        first, last = (format_duration(round(ns, -7)) for ns in (self.first_delay_ns, self.last_delay_ns))
        if self.has_trend:
            return f"The delay of {topics} changes from about {first} to {last}, from a queue or a drifting clock"
        return f"The delay of {topics} is steadily about {first}, from slow delivery or a clock that is behind"

    def format_undecided(self) -> str:
        """Return the sentences that report this ambiguity as undecided."""
        consequence = "The cause is undecided, so rows can be misaligned by that delay."
        return f"{self.describe_delay()}. {consequence} {self.format_advice()}"

    def get_rig_key(self, is_synchronized: bool) -> str:
        """Return the rig setting for a publisher whose clock is, or is not, the one that the stamps suggest."""
        if any(hypothesis.rig_key == SHARED_KEY for hypothesis in self.hypotheses):
            return SHARED_KEY if is_synchronized else FOREIGN_KEY
        # The streams share a foreign clock with others, or have one of their own.
        return FOREIGN_KEY if is_synchronized else RECEIVE_KEY

    def format_advice(self) -> str:
        """Return a sentence that names the rig keys which settle the ambiguity."""
        return (
            f"In the rig, give {' and '.join(self.topics)} '{self.get_rig_key(True)}' if the publisher's clock is "
            f"synchronized with the other computers, or '{self.get_rig_key(False)}' if it is not."
        )


def find_clock_ambiguities(streams: Sequence[StreamTimestamps], clocks: Sequence[ClockModel]) -> list[ClockAmbiguity]:
    """Return the groups of `streams` for which the default fits `clocks` are not the only explanation.

    The arrival times must be on the recorder's clock. A stream whose `clock` the rig sets is never ambiguous.
    """
    groups: list[ClockAmbiguity] = []
    for index, (stream, clock) in enumerate(zip(streams, clocks, strict=True)):
        if ambiguity := _find_stream_ambiguity(index, stream, clock):
            match = next((group for group in groups if _has_same_hypotheses(group, ambiguity)), None)
            groups = [_merge_groups(group, ambiguity) if group is match else group for group in groups]
            groups += [] if match else [ambiguity]
    return [_add_camera_hypothesis(group, streams, clocks) for group in groups]


def _is_fit_open(stream: StreamTimestamps, clock: ClockModel) -> bool:
    """Return whether neither the rig nor a clock step has already determined the clock of `stream`."""
    is_fitted = clock.kind in ("shared", "foreign") and not clock.step_count and clock.has_valid_arrivals
    return is_fitted and not stream.config.clock and int(np.count_nonzero(stream.stamp_ns)) >= MIN_MESSAGE_COUNT


def _find_stream_ambiguity(index: int, stream: StreamTimestamps, clock: ClockModel) -> ClockAmbiguity | None:
    """Return the hypotheses about one stream, or None if only its default fit `clock` is possible."""
    # A camera's delay includes readout and encoding, so only a small message is expected to arrive at once.
    has_excess_delay = not stream.is_camera and clock.delay_ns > MIN_SHIFT_DIFFERENCE_NS
    if not (has_excess_delay or clock.kind == "foreign") or not _is_fit_open(stream, clock):
        return None
    stamp_ns, arrival_ns = select_distinct_stamps(stream)
    envelope = DelayEnvelope.from_timestamps(stamp_ns, arrival_ns)
    trend = envelope.fit_trend()
    is_growing = trend.last_ns - trend.first_ns > MIN_SHIFT_DIFFERENCE_NS
    starts_synchronized = is_delivery_delay(int(envelope.delay_ns[0]))
    is_queue = is_growing and starts_synchronized and trend.slope >= MAX_IN_RANGE_DRIFT_RATE
    hypotheses = [Hypothesis(SHARED_KEY if clock.kind == "shared" else FOREIGN_KEY, {}, {})]

    def add_hypothesis(rig_key: str, model: ClockModel, is_unlikely: bool) -> None:
        shift = _compute_shift(stamp_ns, arrival_ns, model, clock)
        known_shifts = (item.shifts.get(clock.topic, TimeShift()) for item in hypotheses)
        if all(shift.compute_distance_ns(known) > MIN_SHIFT_DIFFERENCE_NS for known in known_shifts):
            hypotheses.append(Hypothesis(rig_key, {index: model}, {clock.topic: shift}, is_unlikely))

    is_drifting = clock.kind == "foreign" and trend.change_ns > MIN_SHIFT_DIFFERENCE_NS
    is_causal = envelope.delay_ns.min() >= MIN_DELIVERY_DELAY_NS and envelope.delay_ns[0] <= MAX_LINK_DELAY_NS
    if clock.kind == "foreign" and is_causal and not (is_drifting and abs(trend.slope) <= MAX_QUARTZ_DRIFT_RATE):
        is_likely = is_growing and starts_synchronized if is_drifting else trend.first_ns <= MAX_LIKELY_LINK_DELAY_NS
        add_hypothesis(SHARED_KEY, ClockModel(clock.topic, delay_ns=envelope.min_delay_ns), not is_likely)
        hypotheses[0] = replace(hypotheses[0], is_unlikely=is_queue)
    # A clock cannot be further behind than the fastest message is late.
    fitted_ns = clock.correct_stamps(stamp_ns, arrival_ns)
    if has_excess_delay and (arrival_ns - fitted_ns).min() > MIN_SHIFT_DIFFERENCE_NS:
        (alone,) = fit_clocks([replace(stream, config=stream.config.model_copy(update={"clock": "foreign"}))])
        add_hypothesis(RECEIVE_KEY if clock.shared_with else FOREIGN_KEY, alone, is_queue)
    if len(hypotheses) == 1:
        return None
    is_common_clock = all(hypothesis.rig_key != SHARED_KEY for hypothesis in hypotheses) and clock.shared_with
    delays_ns = (clock.delay_ns,) * 2 if is_common_clock else (trend.first_ns, trend.last_ns)
    return ClockAmbiguity((clock.topic,), tuple(hypotheses), *delays_ns)


def _compute_shift(stamp_ns: Ints, arrival_ns: Ints, model: ClockModel, default: ClockModel) -> TimeShift:
    """Return how much later `model` times the first and the last of the messages than `default` does."""
    ends = stamp_ns[[0, -1]], arrival_ns[[0, -1]]
    default_ns = default.correct_stamps(*ends)
    return TimeShift(*default_ns.tolist(), *(model.correct_stamps(*ends) - default_ns).tolist())


def _has_same_hypotheses(first: ClockAmbiguity, second: ClockAmbiguity) -> bool:
    if [item.rig_key for item in first.hypotheses] != [item.rig_key for item in second.hypotheses]:
        return False
    return all(
        one.shifts[first.topics[0]].compute_distance_ns(other.shifts[second.topics[0]]) <= MAX_GROUP_DIFFERENCE_NS
        for one, other in zip(first.hypotheses[1:], second.hypotheses[1:], strict=True)
    )


def _merge_groups(first: ClockAmbiguity, second: ClockAmbiguity) -> ClockAmbiguity:
    hypotheses = tuple(
        replace(one, clocks={**one.clocks, **other.clocks}, shifts={**other.shifts, **one.shifts})
        for one, other in zip(first.hypotheses, second.hypotheses, strict=True)
    )
    return replace(first, topics=tuple(dict.fromkeys(first.topics + second.topics)), hypotheses=hypotheses)


def _add_camera_hypothesis(
    group: ClockAmbiguity, streams: Sequence[StreamTimestamps], clocks: Sequence[ClockModel]
) -> ClockAmbiguity:
    """Add the hypothesis that the foreign clock of `group` also stamps every camera that is late enough for that."""
    default, foreign = group.hypotheses[0], group.hypotheses[-1]
    if default.rig_key != SHARED_KEY:
        return group
    model, shift = next(iter(foreign.clocks.values())), foreign.shifts[group.topics[0]]
    shift_ns = max(shift.first_ns, shift.last_ns)
    cameras = {
        index: replace(model, topic=clock.topic, delay_ns=max(clock.delay_ns - shift_ns, 0), shared_with=group.topics)
        for index, (stream, clock) in enumerate(zip(streams, clocks, strict=True))
        if stream.is_camera and clock.kind == "shared" and _is_fit_open(stream, clock)
        if clock.delay_ns >= shift_ns - MAX_GROUP_DIFFERENCE_NS
    }
    if not cameras:
        return group
    shifts = {**foreign.shifts, **{camera.topic: shift for camera in cameras.values()}}
    with_cameras = replace(foreign, clocks={**foreign.clocks, **cameras}, shifts=shifts)
    return replace(group, hypotheses=(*group.hypotheses, with_cameras))


def list_unsettled_ambiguities(
    ambiguities: Sequence[ClockAmbiguity], topics: Sequence[str], fps: float
) -> list[ClockAmbiguity]:
    """Return those of `ambiguities` that move some of `topics` against the others by more than a row at `fps`.

    This is for callers that cannot measure lags, such as those that see only a few seconds of live messages.
    """
    return [
        ambiguity
        for ambiguity in ambiguities
        if ambiguity.compute_likely_range_ns() > NS_PER_S / fps and set(topics) - set(ambiguity.topics)
    ]
