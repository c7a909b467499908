"""Checks of the video files of a dataset and of their decoded frames."""
