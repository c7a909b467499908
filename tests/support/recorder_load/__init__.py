"""A synthetic load for the recorder, shared by its tests and its benchmark."""
