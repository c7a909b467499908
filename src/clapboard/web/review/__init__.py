"""The server side of `clapboard review`: sessions, edits, images, plots, checks and export."""
