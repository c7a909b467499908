"""Assigns receive times to messages from a middleware that reports only when they were taken."""

from clapboard.common.arrays import NS_PER_S

# A message that is taken this soon after its publish time shows that the two clocks agree and the link is fast.
MAX_LOCAL_DELAY_NS = 1_000_000
# Such evidence applies for this long. Clocks that drift by 100 ppm diverge by 0.5 ms in that time.
EVIDENCE_LIFETIME_NS = 5 * NS_PER_S
# With older evidence, messages are taken on arrival again, which renews it.
EVIDENCE_RENEWAL_NS = NS_PER_S // 2
# A message that was published this long before the queue was last empty contradicts the evidence.
MAX_LATE_DELIVERY_NS = 20_000_000


class ReceiveTimeEstimator:
    """A message arrived after its queue was last empty, and before it was taken. All times are wall-clock times.

    If its publisher is local, which means on this clock and under MAX_LOCAL_DELAY_NS away, the result is its publish
    time, so the take may be late. Otherwise it is the time of the take, which must then follow the arrival at once.
    """

    def __init__(self) -> None:
        self._evidence_ns = self._empty_ns = self._last_receive_ns = 0

    def is_local(self, now_ns: int) -> bool:
        """Return whether the publisher is known to be local at `now_ns`."""
        return abs(now_ns - self._evidence_ns) < EVIDENCE_LIFETIME_NS

    def can_defer_take(self, now_ns: int) -> bool:
        """Return whether the messages that arrive just after `now_ns` can be taken late without loss of precision."""
        return abs(now_ns - self._evidence_ns) < EVIDENCE_RENEWAL_NS

    def on_queue_empty(self, now_ns: int) -> None:
        """Record that every message which arrived before `now_ns` has been passed to `estimate_receive_ns`."""
        self._empty_ns = now_ns

    def estimate_receive_ns(self, publish_ns: int, take_ns: int, is_only_publisher: bool) -> int:
        """Return the receive time of the next message. Evidence on one publisher says nothing about a second one."""
        if not is_only_publisher or not self._empty_ns - MAX_LATE_DELIVERY_NS <= publish_ns <= take_ns:
            self._evidence_ns = 0
        elif take_ns - publish_ns <= MAX_LOCAL_DELAY_NS:
            self._evidence_ns = take_ns
        earliest_ns = max(publish_ns, self._empty_ns, self._last_receive_ns)
        self._last_receive_ns = min(earliest_ns, take_ns) if self.is_local(take_ns) else take_ns
        return self._last_receive_ns
