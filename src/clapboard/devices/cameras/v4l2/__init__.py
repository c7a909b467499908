"""Cameras that are read through the Linux V4L2 interface."""
