"""Alignment of streams as their messages arrive."""

from clapboard.timeline.live.aligner import LiveAligner

__all__ = ["LiveAligner"]
