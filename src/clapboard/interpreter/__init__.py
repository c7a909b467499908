"""Runs code that needs LeRobot in a separate process, under the Python of the environment that has LeRobot."""
