"""Synthetic robot scenes with known exposure times, for testing and benchmarking latency measurement."""
