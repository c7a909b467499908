"""Calibration files of the shipped rigs, installed as clapboard.calibration."""
