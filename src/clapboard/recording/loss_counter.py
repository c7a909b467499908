"""Counts a topic's lost messages: from its publishers' sequence numbers, or else from their publish times."""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from statistics import fmean, median_low

from clapboard.messages.streams import ReceivedMessage

MAX_TRACKED_PUBLISHER_COUNT = 256
# A jump in sequence numbers is a change of counter if losing those messages implies over this multiple of the rate.
MAX_RATE_RATIO = 4

# A stream's period is estimated from its latest intervals, of which there must be at least the minimum.
MIN_INTERVAL_COUNT, MAX_INTERVAL_COUNT = 32, 256
# Publish times are evaluated on request, or when this many are waiting, in blocks of BLOCK_LENGTH intervals.
MAX_PENDING_COUNT, BLOCK_LENGTH = 1024, 12
# An interval is regular if it is within this fraction of a period from a positive multiple of the period.
PERIOD_TOLERANCE = 0.25
# A stream is periodic if this fraction of its intervals is regular. Random intervals reach about a third.
MIN_REGULAR_FRACTION = 0.55
# A shorter median interval is that of a burst.
MIN_PERIOD_NS = 200_000
# A longer interval cannot be told from a publisher that paused. It is reported as a dropout, and not as a loss.
MAX_LOSS_INTERVAL_NS = 1_000_000_000


@dataclass
class _PublisherState:
    # When the first and the latest message were published, and how many intervals lie between, lost ones included.
    first_publish_ns: int
    last_publish_ns: int
    interval_count: int = -1
    # The last number of each sequence, least recently active first.
    last_numbers: list[int] = field(default_factory=list)


class LossCounter:
    """Each publisher numbers its messages consecutively, so each skipped number is a lost message.

    Before ROS 2 Kilted, a message does not identify its publisher. Then the counter tracks one sequence per publisher
    that `count_publishers` reports, and assigns each number to the sequence with the nearest lower number. With
    `has_two_counters`, each publisher may alternate between two sequences.
    """

    def __init__(self, count_publishers: Callable[[], int], has_two_counters: bool = False) -> None:
        self.lost_count = 0
        self._count_publishers, self._has_two_counters = count_publishers, has_two_counters
        # Least recently active first.
        self._states: dict[Hashable, _PublisherState] = {}

    def add_messages(self, publisher: Hashable, messages: Sequence[ReceivedMessage]) -> None:
        """Update `lost_count` from the non-empty `messages`, in arrival order. `publisher` is None if it is unknown."""
        first, last = messages[0], messages[-1]
        state = self._states.pop(publisher, None) or _PublisherState(first.publish_ns, first.publish_ns)
        self._states[publisher] = state
        if len(self._states) > MAX_TRACKED_PUBLISHER_COUNT:
            del self._states[next(iter(self._states))]
        # Fast path: the batch continues the only sequence without a gap.
        if state.last_numbers == [first.sequence - 1] and last.sequence - first.sequence + 1 == len(messages):
            state.last_numbers[0], state.last_publish_ns = last.sequence, last.publish_ns
            state.interval_count += len(messages)
            return
        for message in messages:
            self._add_message(state, message, is_known_publisher=publisher is not None)

    def _add_message(self, state: _PublisherState, message: ReceivedMessage, is_known_publisher: bool) -> None:
        number, last_numbers = message.sequence, state.last_numbers
        predecessor = max((last for last in last_numbers if last < number), default=None)
        if last_numbers and predecessor != number - 1:
            if not is_known_publisher:
                max_sequence_count = max(1, self._count_publishers())
                is_new_sequence = predecessor is None or len(last_numbers) < max_sequence_count
            elif self._has_two_counters and message.publish_ns > state.last_publish_ns:
                max_sequence_count = 2
                is_new_sequence = predecessor is None or not _is_plausible_gap(state, message, number - predecessor)
            elif predecessor is None:
                # The message arrived out of order, after it was counted as lost.
                self.lost_count = max(0, self.lost_count - 1)
                return
            else:
                is_new_sequence = False
            if is_new_sequence:
                # It replaces the stalest sequence if there are too many.
                predecessor = None
                del last_numbers[: max(0, len(last_numbers) + 1 - max_sequence_count)]
        if predecessor is not None:
            self.lost_count += number - predecessor - 1
            last_numbers.remove(predecessor)
        last_numbers.append(number)
        state.interval_count += 1 if predecessor is None else number - predecessor
        state.last_publish_ns = message.publish_ns


def _is_plausible_gap(state: _PublisherState, message: ReceivedMessage, interval_count: int) -> bool:
    """Return whether `interval_count` intervals fit between the publisher's previous message and `message`."""
    history_ns, elapsed_ns = state.last_publish_ns - state.first_publish_ns, message.publish_ns - state.last_publish_ns
    return interval_count * history_ns <= MAX_RATE_RATIO * elapsed_ns * state.interval_count


@dataclass
class _PeriodicStream:
    # The last publish time that has been evaluated, followed by those that have not.
    publish_times_ns: list[int] = field(default_factory=list)
    intervals_ns: deque[int] = field(default_factory=lambda: deque(maxlen=MAX_INTERVAL_COUNT))
    # None unless the stream is periodic.
    period_ns: float | None = None
    # By how many periods the latest message was late. A publisher that catches up returns this to zero.
    lateness: float = 0.0
    # Whether an interval that can hide a loss has contributed to `lateness`.
    has_long_interval: bool = False

    def count_new_losses(self) -> int:
        """Evaluate the whole blocks of `publish_times_ns`. Returns the losses in them."""
        interval_count = (len(self.publish_times_ns) - 1) // BLOCK_LENGTH * BLOCK_LENGTH
        if not interval_count or len(self.intervals_ns) + interval_count < MIN_INTERVAL_COUNT:
            return 0
        intervals_ns = [end - start for start, end in pairwise(self.publish_times_ns[: interval_count + 1])]
        del self.publish_times_ns[:interval_count]
        self.intervals_ns.extend(intervals_ns)
        self._update_period()
        if (period_ns := self.period_ns) is None:
            self.lateness = 0.0
            return 0
        ratios = [interval / period_ns if 0 <= interval <= MAX_LOSS_INTERVAL_NS else 1.0 for interval in intervals_ns]
        return sum(
            self._evaluate_block(ratios[start : start + BLOCK_LENGTH])
            for start in range(0, interval_count, BLOCK_LENGTH)
        )

    def _update_period(self) -> None:
        median_ns = median_low(self.intervals_ns)
        # A burst, an outage or the loss of most messages says nothing about the period.
        if median_ns < MIN_PERIOD_NS or fmean(self.intervals_ns) > 2 * median_ns:
            return
        period_ns = median_low(
            interval for interval in self.intervals_ns if abs(interval / median_ns - 1) <= PERIOD_TOLERANCE
        )
        ratios = [interval / period_ns for interval in self.intervals_ns]
        regular_count = sum(abs(ratio - max(1, round(ratio))) <= PERIOD_TOLERANCE for ratio in ratios)
        self.period_ns = period_ns if regular_count >= MIN_REGULAR_FRACTION * len(ratios) else None

    def _evaluate_block(self, ratios: list[float]) -> int:
        """Return the losses in a block of intervals, given in periods: the lateness that no recent message is under."""
        lateness = list(accumulate((ratio - 1 for ratio in ratios), initial=self.lateness))
        self.has_long_interval |= round(max(ratios)) > 1
        if round(min(ratios)) > 1:
            # No interval is one period long, so the rate has changed.
            self.lateness = 0.0
            return 0
        if round(min(ratios)) < 1 and lateness[-1] > -1:
            # The publisher is being delayed and catching up, so even the least late message may not be on time.
            self.lateness = lateness[-1]
            return 0
        min_lateness = min(lateness[BLOCK_LENGTH // 2 + 1 :])
        lost_count = max(0, round(min_lateness)) if self.has_long_interval else 0
        self.lateness = lateness[-1] - min_lateness
        self.has_long_interval = round(self.lateness) > 0
        return lost_count


class PeriodicLossEstimator:
    """Infers losses from the publish times, which network delay does not affect, of publishers with a constant rate.

    A message that such a publisher skips counts as lost too. No loss is found in a stream that is not periodic.
    """

    def __init__(self) -> None:
        self._lost_count = 0
        self._streams: dict[Hashable, _PeriodicStream] = {}

    def add_publish_time(self, publisher: Hashable, publish_ns: int) -> None:
        """Add the next message of `publisher`, which is None if it is unknown."""
        if (stream := self._streams.get(publisher)) is None:
            if len(self._streams) >= MAX_TRACKED_PUBLISHER_COUNT:
                self.end_streams()
            stream = self._streams[publisher] = _PeriodicStream()
        stream.publish_times_ns.append(publish_ns)
        if len(stream.publish_times_ns) > MAX_PENDING_COUNT:
            self._lost_count += stream.count_new_losses()

    def end_streams(self) -> None:
        """Treat each publisher's next message as its first."""
        self.count_lost_messages()
        self._streams.clear()

    def count_lost_messages(self) -> int:
        """Return the total so far. A loss is included within two blocks of messages after it."""
        for stream in self._streams.values():
            self._lost_count += stream.count_new_losses()
        return self._lost_count
