"""Converts serialized ROS messages to arrays and images, and back, without ROS."""
