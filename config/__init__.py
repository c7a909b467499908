"""Shipped rig files, the DDS profile and the udev rule, installed as clapboard.config."""
