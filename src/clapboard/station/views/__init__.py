"""The reference view of each camera of a station: its file, and the console's comparison with it."""
