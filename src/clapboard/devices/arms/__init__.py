"""Leader and follower arms, and their calibration."""
