"""Drivers for cameras, servo arms and pedals. Nothing here imports ROS."""
