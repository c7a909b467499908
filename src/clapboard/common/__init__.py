"""Helpers and constants that every other package may import."""
