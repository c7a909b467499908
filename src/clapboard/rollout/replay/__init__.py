"""Replaying a take or an episode on the robot, and comparing the resulting state with the recorded one."""
