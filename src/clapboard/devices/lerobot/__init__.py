"""LeRobot's robots, teleoperators and cameras as devices. They run in LeRobot's interpreter."""
