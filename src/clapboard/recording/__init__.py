"""Reads, writes and repairs recordings, each of which is one or more bag files."""
