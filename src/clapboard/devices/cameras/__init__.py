"""V4L2 cameras, and video files that are played in place of a camera."""
