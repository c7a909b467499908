"""Pose actions: their columns, their limits, and the pose or twist commands that they become. It loads SciPy."""
