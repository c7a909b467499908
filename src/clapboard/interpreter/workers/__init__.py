"""The code that runs in LeRobot's interpreter, where Clapboard is not installed.

These modules import only each other (relatively), the standard library, and what LeRobot depends on.
"""
