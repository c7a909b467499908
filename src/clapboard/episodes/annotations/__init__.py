"""Annotation files: takes listed in CSV, JSON or YAML."""
