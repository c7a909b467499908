"""The export benchmark, and the LeRobot converter that it compares with."""
