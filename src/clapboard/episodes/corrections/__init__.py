"""Corrections: the edits made in review, a corrected rig, and the file that stores them."""
