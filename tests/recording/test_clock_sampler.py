from clapboard.common.arrays import NS_PER_MS
from clapboard.recording import clock_sampler


def test_sampler_records_each_second_and_on_both_sides_of_step(monkeypatch):
    sampler, recorded_pairs = clock_sampler.ClockSampler(), []
    for monotonic_ms in range(0, 2600, 50):
        wall_ms = monotonic_ms + (9000 if monotonic_ms < 1500 else 7000)
        pair = (monotonic_ms * NS_PER_MS, wall_ms * NS_PER_MS)
        monkeypatch.setattr(clock_sampler, "read_clock_pair", lambda pair=pair: pair)
        recorded_pairs += sampler.sample_clocks()
    pairs_ms = [(monotonic_ns // NS_PER_MS, wall_ns // NS_PER_MS) for monotonic_ns, wall_ns in recorded_pairs]
    assert pairs_ms == [(0, 9000), (1000, 10000), (1450, 10450), (1500, 8500), (2500, 9500)]
