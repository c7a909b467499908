"""Lens calibration from a recording of a chessboard or ChArUco board."""
