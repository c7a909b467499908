"""Samples the monotonic and wall clocks during a recording, so that a reader can undo steps of the wall clock."""

from clapboard.common.clock_pair import ClockPair, read_clock_pair

SAMPLE_PERIOD_NS = 1_000_000_000
# A larger change in the offset between the two clocks, from one read to the next, is a step.
MIN_CLOCK_STEP_NS = 1_000_000


class ClockSampler:
    """Selects the clock pairs to record: one per SAMPLE_PERIOD_NS, and one on each side of a wall clock step."""

    def __init__(self) -> None:
        self._previous_pair: ClockPair | None = None
        self._last_recorded_pair: ClockPair | None = None

    def sample_clocks(self, is_final: bool = False) -> list[ClockPair]:
        """Read the clocks, and return the pairs to record now. With `is_final`, the current pair is always included.

        A step is located to within the interval between calls, so call this frequently.
        """
        monotonic_ns, wall_ns = pair = read_clock_pair()
        previous_pair, self._previous_pair = self._previous_pair or pair, pair
        previous_monotonic_ns, previous_wall_ns = previous_pair
        if abs((wall_ns - monotonic_ns) - (previous_wall_ns - previous_monotonic_ns)) > MIN_CLOCK_STEP_NS:
            pairs = [pair] if previous_pair == self._last_recorded_pair else [previous_pair, pair]
        elif is_final or self._is_period_elapsed(monotonic_ns):
            pairs = [pair]
        else:
            return []
        self._last_recorded_pair = pair
        return pairs

    def _is_period_elapsed(self, monotonic_ns: int) -> bool:
        if self._last_recorded_pair is None:
            return True
        last_monotonic_ns, _ = self._last_recorded_pair
        return monotonic_ns - last_monotonic_ns >= SAMPLE_PERIOD_NS
