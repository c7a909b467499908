"""Reading, writing, locking and protecting files."""
