from itertools import chain, repeat
from types import SimpleNamespace

import pytest

from clapboard.common import clock_pair

WALL_OFFSET_NS = 10**18


def build_pausing_clocks(pauses_ns):
    """Return a replacement for `time` that advances by the next of `pauses_ns` before each read of either clock."""
    now_ns = 0

    def read_clock(offset_ns):
        nonlocal now_ns
        now_ns += next(pauses_ns)
        return now_ns + offset_ns

    return SimpleNamespace(monotonic_ns=lambda: read_clock(0), time_ns=lambda: read_clock(WALL_OFFSET_NS))


@pytest.mark.parametrize("preceding_read_count", range(4))
@pytest.mark.parametrize("default_pause_ns", [100, 200_000])
def test_read_clock_pair_with_pause_between_reads_keeps_offset(monkeypatch, preceding_read_count, default_pause_ns):
    pauses_ns = chain([default_pause_ns] * preceding_read_count, [5_000_000], repeat(default_pause_ns))
    monkeypatch.setattr(clock_pair, "time", build_pausing_clocks(pauses_ns))
    monotonic_ns, wall_ns = clock_pair.read_clock_pair()
    assert wall_ns - monotonic_ns == WALL_OFFSET_NS + default_pause_ns
