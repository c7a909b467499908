"""Helpers for tests of the console, the setup commands and rollouts."""
