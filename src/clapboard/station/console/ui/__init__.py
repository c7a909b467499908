"""Terminal input and output of the console: keys, screen layout and sounds."""
