"""Measures one recorded stream: its rate, its last message, and whether it is frozen."""

from dataclasses import dataclass

import numpy as np

from clapboard.common.arrays import NS_PER_S, Ints
from clapboard.common.rates import compute_rate_hz
from clapboard.recording.storage.blocks import Records

RATE_WINDOW_NS = 2 * NS_PER_S
MIN_FREEZE_TIMEOUT_S = 0.45
# Sensor noise changes every image, or every second one if the driver doubles the frame rate. So a working stream has
# at least MIN_CHANGE_COUNT changes in CHANGE_WINDOW_SIZE messages.
CHANGE_WINDOW_SIZE = 20
MIN_CHANGE_COUNT = 9
# A stream that has recovered from this many freezes repeats values in normal operation, like a noiseless simulation.
MAX_RECOVERY_COUNT = 3


@dataclass(frozen=True)
class StreamStatus:
    """Times are the recorder's receive times."""

    rate_hz: float = 0.0
    # None before the first message.
    last_receive_ns: int | None = None
    # The time of the last change, if the stream is frozen.
    frozen_since_ns: int | None = None
    # Whether its recent values alternate between two publishers of the same joints.
    has_publisher_conflict: bool = False


class StreamMonitor:
    """Detects a freeze: content that used to change with every message has not changed for over `max_gap_s`.

    The content is the image for a camera, and the header timestamp for any other stream.
    """

    def __init__(self, max_gap_s: float) -> None:
        self._freeze_timeout_ns = round(max(MIN_FREEZE_TIMEOUT_S, max_gap_s) * NS_PER_S)
        self._last_change_ns = 0
        self._was_changing = False
        self._is_frozen = False
        self._recovery_count = 0

    def update_status(self, records: Records, flushed_ns: int) -> StreamStatus:
        """Return the status from the stream's latest index `records`, which must overlap those of the previous call.

        `flushed_ns` is the receive time up to which the recording has been written.
        """
        if not len(records):
            return StreamStatus()
        receive_ns = records["receive_ns"]
        self._update_freeze_state(records)
        return StreamStatus(
            self._compute_recent_rate_hz(receive_ns, flushed_ns),
            int(receive_ns[-1]),
            self._last_change_ns if self._is_frozen else None,
        )

    def _update_freeze_state(self, records: Records) -> None:
        """Mark the stream as frozen if its images or timestamps were changing, and have repeated past the timeout."""
        receive_ns = records["receive_ns"]
        content = records["fingerprint" if "fingerprint" in (records.dtype.names or ()) else "stamp_ns"]
        change_indices = np.flatnonzero(content[1:] != content[:-1]) + 1
        if len(change_indices) and (change_ns := int(receive_ns[change_indices[-1]])) != self._last_change_ns:
            self._last_change_ns = change_ns
            recent_change_count = int(np.count_nonzero(change_indices > change_indices[-1] - CHANGE_WINDOW_SIZE))
            self._was_changing = recent_change_count >= MIN_CHANGE_COUNT
            if self._is_frozen:
                self._recovery_count += 1
        self._is_frozen = (
            self._was_changing
            and self._recovery_count < MAX_RECOVERY_COUNT
            and int(receive_ns[-1]) - self._last_change_ns > self._freeze_timeout_ns
        )

    def _compute_recent_rate_hz(self, receive_ns: Ints, flushed_ns: int) -> float:
        """Return the rate over the `RATE_WINDOW_NS` before `flushed_ns`. An ongoing dropout lowers it."""
        recent_ns = receive_ns[receive_ns > flushed_ns - RATE_WINDOW_NS]
        if len(recent_ns) > 1:
            # The timeout is subtracted, because the messages of a working stream also take time to reach the file.
            recent_ns[-1] = max(recent_ns[-1], flushed_ns - self._freeze_timeout_ns)
        return compute_rate_hz(recent_ns)
