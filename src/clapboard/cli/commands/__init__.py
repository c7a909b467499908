"""One module per command. Each imports its implementation inside the function, which keeps `--help` fast."""
