"""The operator's console: take status, alerts and the task list of a running recording. Imports no ROS."""
