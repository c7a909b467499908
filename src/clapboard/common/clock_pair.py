"""The monotonic and wall clocks read at one instant, for converting a time from one to the other."""

import time

# A thread that is preempted between the two reads would shift the converted time by that pause.
MAX_READ_DURATION_NS = 100_000
MAX_READ_ATTEMPTS = 100

# (monotonic_ns, wall_ns)
ClockPair = tuple[int, int]


def read_clock_pair() -> ClockPair:
    """Return (monotonic_ns, wall_ns), retrying while the read takes longer than MAX_READ_DURATION_NS.

    If every attempt is slow, as under a debugger, the fastest one is returned.
    """
    attempts = []
    for _ in range(MAX_READ_ATTEMPTS):
        before_ns, wall_ns, after_ns = time.monotonic_ns(), time.time_ns(), time.monotonic_ns()
        attempts.append((after_ns - before_ns, before_ns, wall_ns))
        if after_ns - before_ns <= MAX_READ_DURATION_NS:
            break
    _, monotonic_ns, wall_ns = min(attempts)
    return monotonic_ns, wall_ns
