"""The rig file and its calibration, parsed and validated once."""
