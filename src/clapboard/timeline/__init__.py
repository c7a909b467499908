"""Align the streams of a recording, or live streams, into rows on one clock."""
