"""Pedals and buttons: sources produce edges, edges become gestures, and gestures become marks."""
