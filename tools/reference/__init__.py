"""Generates the pages of docs/reference that follow from the code. Run `make docs`."""
