"""Programs for developing Clapboard. They are not installed."""
