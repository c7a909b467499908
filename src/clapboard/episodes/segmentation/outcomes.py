"""Assign an environment's `success` and `reward` messages to takes, however the takes were found."""

from dataclasses import replace

import numpy as np

from clapboard.episodes.segmentation.done import SAME_STEP_TOLERANCE_NS, compute_step_tolerance_ns
from clapboard.episodes.segmentation.signals import ScalarSignal, read_scalar_signal
from clapboard.episodes.take import Take
from clapboard.rig.features import Source
from clapboard.timeline.timeline import Timeline

# A topic with this median period or more is published on events, not at every step.
MIN_SPARSE_PERIOD_NS = 2 * SAME_STEP_TOLERANCE_NS


def assign_outcomes(takes: list[Take], timeline: Timeline, source: Source) -> list[Take]:
    """Set each finished take to success if its last `source` message is true, and otherwise to failed.

    `takes` must be in time order. Discarded and unfinished takes are unchanged.
    """
    signals = _split_by_take(takes, read_scalar_signal(timeline, source), accept_late_message=True)
    labeled_takes = []
    for take, signal in zip(takes, signals, strict=True):
        is_success = bool(signal.values.size and signal.values[-1])
        is_finished = take.outcome in ("success", "failed")
        labeled_takes.append(replace(take, outcome="success" if is_success else "failed") if is_finished else take)
    return labeled_takes


def assign_rewards(takes: list[Take], timeline: Timeline, source: Source) -> list[Take]:
    """Set the `rewards` of the sorted `takes`. A reward just outside its take gets the time of the nearer boundary."""
    signals = _split_by_take(takes, read_scalar_signal(timeline, source), accept_late_message=False)
    rewarded_takes = []
    for take, signal in zip(takes, signals, strict=True):
        times_ns = np.clip(signal.times_ns, take.start_ns, take.end_ns).tolist()
        rewarded_takes.append(replace(take, rewards=tuple(zip(times_ns, signal.values.tolist(), strict=True))))
    return rewarded_takes


def _split_by_take(takes: list[Take], signal: ScalarSignal, *, accept_late_message: bool) -> list[ScalarSignal]:
    """Return the messages of `signal` that belong to each of the sorted `takes`. No message belongs to two.

    A take gets the messages inside it or within `compute_step_tolerance_ns` of it. With `accept_late_message`, on a
    sparse topic, a take that does not end on a true value also gets the next message, if no later take has started.
    """
    times_ns, values = signal
    period_ns = int(np.median(np.diff(times_ns))) if len(times_ns) > 1 else MIN_SPARSE_PERIOD_NS
    tolerance_ns = compute_step_tolerance_ns(period_ns)
    is_sparse = period_ns >= MIN_SPARSE_PERIOD_NS
    signals, stop = [], 0
    for index, take in enumerate(takes):
        start = max(stop, int(np.searchsorted(times_ns, take.start_ns - tolerance_ns)))
        stop = max(start, int(np.searchsorted(times_ns, take.end_ns + tolerance_ns, "right")))
        if accept_late_message and is_sparse and stop < len(times_ns):
            precedes_next_take = index + 1 == len(takes) or times_ns[stop] < takes[index + 1].start_ns
            # After a true value, the next message only clears the flag for the next take.
            ends_true = stop > start and bool(values[stop - 1])
            if precedes_next_take and not ends_true:
                stop += 1
        signals.append(ScalarSignal(times_ns[start:stop], values[start:stop]))
    return signals
