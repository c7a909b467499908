"""The browser interface: review of recordings, and the live view."""
