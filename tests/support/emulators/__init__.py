"""Emulated cameras, servo arms, pedals and sysfs, for testing the drivers without hardware."""
