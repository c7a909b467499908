"""Services for workers, and LeRobot plug-ins, for the tests of code that runs in another interpreter."""
