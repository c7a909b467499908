"""`clapboard doctor`: checks a rig before recording. The checks only read, so no arm moves."""
