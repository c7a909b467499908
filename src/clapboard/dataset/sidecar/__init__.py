"""The files that Clapboard adds to a dataset to record its provenance."""
