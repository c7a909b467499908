"""The benchmark of latency measurement on real episodes, whose true latencies are unknown."""
