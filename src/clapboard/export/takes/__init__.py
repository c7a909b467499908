"""The takes of the given recordings: identifying the recordings, selecting their options, and deriving episodes."""
