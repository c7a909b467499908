"""Dataset formats on disk: LeRobot, HDF5 and npz, with their video, statistics and sidecar."""
