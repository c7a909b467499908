"""The MCAP container format: its records, a scanner that tolerates corruption, and a writer."""
