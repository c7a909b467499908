"""The dataset that is already in the output directory: protecting it, and appending to it."""
