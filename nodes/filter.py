"""A replacement for message_filters.ApproximateTimeSynchronizer that corrects clocks and waits for the best match.

Method and parameter names that are not in this project's style are those of message_filters.
"""

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from clapboard.common.arrays import NS_PER_MS, NS_PER_S, Ints
from clapboard.errors import ClapboardError
from clapboard.messages.streams import MessageTimes
from clapboard.rig.features import TopicTimingConfig
from clapboard.timeline.clocks.statistics import estimate_period_ns
from clapboard.timeline.live.aligner import REFIT_PERIOD_NS, WARM_UP_NS
from clapboard.timeline.live.buffers import TimestampBuffer, is_sample_final, refit_clocks
from clapboard.timeline.tracks import compute_capture_order
from clapboard.timeline.values.resample import find_nearest

# The first input whose period is at least this fraction of the longest leads, so jitter cannot change the lead.
MIN_LEAD_PERIOD_FRACTION = 0.8


class _InputBuffer(TimestampBuffer):
    """The recent messages of one input, and their capture times."""

    def __init__(self, input_index: int, latency_ms: float) -> None:
        super().__init__(TopicTimingConfig(topic=f"input_{input_index}"))
        self._latency_ns = round(latency_ms * NS_PER_MS)
        self._message_count = 0
        # Keyed by message index, in arrival order.
        self.messages: dict[int, Any] = {}
        # The capture times of `messages`, strictly increasing, and the index of each.
        self.capture_ns: Ints = np.empty(0, np.int64)
        self.message_index: Ints = np.empty(0, np.int64)

    def add_message(self, message: Any, stamp_ns: int, receive_ns: int) -> None:
        """Append `message`, and evict the messages that have expired."""
        self.append_times(MessageTimes(*np.array([[stamp_ns], [receive_ns], [self._message_count]], dtype=np.int64)))
        self.messages[self._message_count] = message
        self._message_count += 1
        self.release_messages(int(self.times.message_index[0]))

    def release_messages(self, before_index: int) -> None:
        """Free the messages whose index is below `before_index`."""
        while self.messages and (oldest_index := next(iter(self.messages))) < before_index:
            del self.messages[oldest_index]
        self.update_capture_times()

    def update_capture_times(self) -> None:
        """Recompute `capture_ns` and `message_index` for the retained messages, under the current clock model."""
        capture_ns = self.apply_clock().fitted_ns - self._latency_ns
        if not self.is_fitted:
            self.period_ns = estimate_period_ns(capture_ns)
        is_retained = self.times.message_index >= next(iter(self.messages), 0)
        order = compute_capture_order(capture_ns[is_retained])
        self.capture_ns = capture_ns[is_retained][order]
        self.message_index = self.times.message_index[is_retained][order]


class AlignedTimeSynchronizer:
    """Calls back once per message of the lead input, with the nearest message of every input, in input order.

    Clocks are fitted as in export. The messages themselves are not modified.
    """

    def __init__(
        self,
        fs: Sequence[Any],
        queue_size: int,
        slop: float,
        allow_headerless: bool = False,
        *,
        lead: int | None = None,
        latencies_ms: Sequence[float] | None = None,
        now_ns: Callable[[], int] = time.time_ns,
    ) -> None:
        """Connect to the input filters `fs`.

        Args:
            queue_size: The number of lead messages that can wait for the other inputs.
            slop: The largest time between the lead message and any other message of a set, in seconds.
            allow_headerless: Whether a message without a header is timed by its arrival. Otherwise it is an error.
            lead: The index of the input that sets the rate, by default the slowest. A slower input's messages repeat.
            latencies_ms: The latency to subtract from the stamps of each input.
            now_ns: The clock that arrival times are read from.
        """
        if latencies_ms is not None and len(latencies_ms) != len(fs):
            raise ClapboardError(
                f"latencies_ms has {len(latencies_ms)} values for {len(fs)} inputs.", advice="Give one for each."
            )
        if lead is not None and not 0 <= lead < len(fs):
            raise ClapboardError(f"lead is {lead}, but the inputs are numbered 0 to {len(fs) - 1}.")
        self.queue_size, self.allow_headerless = queue_size, allow_headerless
        self.callbacks: dict[int, tuple[Callable[..., object], tuple[object, ...]]] = {}
        # The number of lead messages that had no match within `slop`.
        self.unmatched = 0
        self._slop_ns = slop * NS_PER_S
        self._lead_index, self._latencies_ms, self._read_clock_ns = lead, latencies_ms, now_ns
        self._lock = threading.Lock()
        self.connectInput(fs)

    def connectInput(self, fs: Sequence[Any]) -> None:
        """Register with the input filters `fs`, and discard any buffered messages."""
        latencies_ms = self._latencies_ms or [0.0] * len(fs)
        self._inputs = [_InputBuffer(index, latency_ms) for index, latency_ms in enumerate(latencies_ms)]
        self._last_fit_ns: int | None = None
        # The last message index that each input used. Unlike a time, an index is not changed by a new clock fit.
        self._last_used_indexes: dict[_InputBuffer, int] = {}
        self.input_connections = [
            input_filter.registerCallback(self.add, buffer)
            for input_filter, buffer in zip(fs, self._inputs, strict=True)
        ]

    def registerCallback(self, cb: Callable[..., object], *args: object) -> int:
        """Call `cb(*messages, *args)` for each matched set. Returns the callback's key in `callbacks`."""
        self.callbacks[connection := len(self.callbacks)] = (cb, args)
        return connection

    def signalMessage(self, *messages: object) -> None:
        """Pass `messages` to every registered callback."""
        for callback, args in list(self.callbacks.values()):
            callback(*messages, *args)

    def add(self, message: Any, buffer: _InputBuffer) -> None:
        """Receive `message` from the input that owns `buffer`, and signal any sets that it completes. Thread-safe."""
        stamp = getattr(getattr(message, "header", None), "stamp", None)
        if stamp is None and not self.allow_headerless:
            raise ClapboardError(
                f"{type(message).__name__} has no header.", advice="Pass allow_headerless=True to use arrival times."
            )
        with self._lock:
            now_ns = self._read_clock_ns()
            buffer.add_message(message, stamp.sec * NS_PER_S + stamp.nanosec if stamp else 0, now_ns)
            self._refit_if_due(now_ns)
            message_sets = self._take_ready_sets() if all(buffer.messages for buffer in self._inputs) else []
        # Signal outside the lock, so that a callback can raise or can feed this filter.
        for messages in message_sets:
            self.signalMessage(*messages)

    def _refit_if_due(self, now_ns: int) -> None:
        """Fit the clocks WARM_UP_NS after the first message, and every REFIT_PERIOD_NS after that."""
        self._last_fit_ns = self._last_fit_ns or now_ns + WARM_UP_NS - REFIT_PERIOD_NS
        if abs(now_ns - self._last_fit_ns) >= REFIT_PERIOD_NS:
            self._last_fit_ns = now_ns
            refit_clocks(self._inputs)
            for buffer in self._inputs:
                buffer.update_capture_times()

    def _select_lead(self) -> _InputBuffer:
        """Return the configured lead input, or else the slowest. An input with an unknown period counts as slowest."""
        if self._lead_index is not None:
            return self._inputs[self._lead_index]
        periods_ns = {buffer: buffer.period_ns or np.inf for buffer in self._inputs}
        min_period_ns = MIN_LEAD_PERIOD_FRACTION * max(periods_ns.values())
        return next(buffer for buffer, period_ns in periods_ns.items() if period_ns >= min_period_ns)

    def _take_ready_sets(self) -> list[list[Any]]:
        """Match each unused lead message whose nearest messages are final, or that has overflowed `queue_size`."""
        lead, message_sets = self._select_lead(), []
        pending_ns = lead.capture_ns[lead.message_index > self._last_used_indexes.get(lead, -1)].tolist()
        for pending_index, time_ns in enumerate(pending_ns):
            can_wait = len(pending_ns) - pending_index <= self.queue_size
            if can_wait and not all(is_sample_final(b.capture_ns, time_ns, b.period_ns) for b in self._inputs):
                break
            nearest = {buffer: int(find_nearest(buffer.capture_ns, np.array([time_ns]))[0]) for buffer in self._inputs}
            message_indexes = {buffer: int(buffer.message_index[index]) for buffer, index in nearest.items()}
            if all(abs(buffer.capture_ns[index] - time_ns) <= self._slop_ns for buffer, index in nearest.items()):
                message_sets.append([buffer.messages[index] for buffer, index in message_indexes.items()])
                self._last_used_indexes = message_indexes
            else:
                self.unmatched += 1
                self._last_used_indexes[lead] = message_indexes[lead]
        if message_sets:
            for buffer in self._inputs:
                buffer.release_messages(self._last_used_indexes[buffer])
        return message_sets
