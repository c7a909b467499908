"""How the messages of numeric sources become the values of rows. Export and the live aligner share this code."""
