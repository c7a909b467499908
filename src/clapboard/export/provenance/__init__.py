"""The sidecar files that link each row to its source messages: building them, and tracing a row."""
