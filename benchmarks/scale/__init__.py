"""Benchmarks of whole commands on large or repeated inputs."""
