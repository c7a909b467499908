"""Clean demonstrations and injectable faults, for the tests and the benchmark of the dataset checks."""
