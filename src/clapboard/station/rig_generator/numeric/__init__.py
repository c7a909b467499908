"""Ranks the numeric topics, and selects the state, the action and further observations."""
