"""The cache directory: stored values, their eviction, and buffers that overflow to disk."""
