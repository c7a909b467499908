"""Running a policy on a robot: its observations, and the arbiter that limits its commands. Imports no ROS."""
