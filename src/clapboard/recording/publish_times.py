"""Corrects log times with the publish times that an MCAP file also stores.

A recorder that timestamps a message when it takes it from a queue adds a varying delay. The publish times do not have
that delay, but they are on the publisher's clock.
"""

import numpy as np

from clapboard.common.arrays import NS_PER_MS, NS_PER_S, Ints

MIN_MESSAGE_COUNT = 64
# Log times are corrected only if a tenth of them are later than the least delayed ones by more than this.
MIN_CORRECTED_DELAY_NS = 2 * NS_PER_MS
CORRECTED_DELAY_QUANTILE = 0.9
# The fastest that two computers' clocks are expected to diverge.
MAX_CLOCK_DRIFT = 100e-6
# Every window must have a message with under this much added delay. Otherwise a clock steps or has another rate.
MAX_WINDOW_DELAY_NS = 25 * NS_PER_MS
WINDOW_DURATION_NS = 5 * NS_PER_S
MIN_WINDOW_COUNT, MIN_WINDOW_MESSAGE_COUNT = 4, 16


def correct_log_times(log_ns: Ints, publish_ns: Ints) -> Ints | None:
    """Return the time at which each message would have been logged with the least delay, on the clock of `log_ns`.

    Returns None if `publish_ns` is no better: missing, repeated, from several clocks, or at least as irregular.
    """
    publish_intervals_ns, log_intervals_ns = np.diff(publish_ns), np.diff(log_ns)
    if len(log_ns) < MIN_MESSAGE_COUNT or publish_intervals_ns.min() <= 0 or log_intervals_ns.min() < 0:
        return None
    if np.abs(np.diff(publish_intervals_ns)).mean() >= np.abs(np.diff(log_intervals_ns)).mean():
        return None
    elapsed_ns = publish_ns - publish_ns[0]
    delay_ns, drift_ns = log_ns - log_ns[0] - elapsed_ns, (MAX_CLOCK_DRIFT * elapsed_ns).astype(np.int64)
    # The highest curve under `delay_ns` whose slope is at most MAX_CLOCK_DRIFT.
    envelope_ns = np.minimum(
        np.minimum.accumulate(delay_ns - drift_ns) + drift_ns,
        np.minimum.accumulate((delay_ns + drift_ns)[::-1])[::-1] - drift_ns,
    )
    added_ns = delay_ns - envelope_ns
    window_count = np.clip(
        elapsed_ns[-1] // WINDOW_DURATION_NS, MIN_WINDOW_COUNT, len(log_ns) // MIN_WINDOW_MESSAGE_COUNT
    )
    if any(window_ns.min() > MAX_WINDOW_DELAY_NS for window_ns in np.array_split(added_ns, int(window_count))):
        return None
    corrected_ns: Ints = log_ns - added_ns
    return corrected_ns if np.quantile(added_ns, CORRECTED_DELAY_QUANTILE) > MIN_CORRECTED_DELAY_NS else None
