"""The checks of `clapboard check`, which find defects in a LeRobot dataset."""
