"""Subtasks: the named steps within a take, where they come from, and where they probably change."""
