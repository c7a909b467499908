"""Recordings with known takes, for tests of segmentation and review."""
