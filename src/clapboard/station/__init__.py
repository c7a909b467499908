"""A recording station: its nodes and their supervision, the console, and the tools that set up a rig."""
