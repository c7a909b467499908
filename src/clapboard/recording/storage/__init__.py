"""Indexes and reads single bag files in the MCAP, SQLite and ROS 1 container formats."""
