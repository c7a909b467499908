"""Names of topics, features and files. They are here so that worker processes need not import the rig's models."""

import re

STATE = "observation.state"
ACTION = "action"
# Groups: the name prefix, the split number if there is one, and the container's extension.
BAG_FILE_PATTERN = re.compile(
    r"(.+?)(?:_(\d{1,9}))?\.(mcap|db3|sqlite3|bag)(?:\.zstd?|\.active)?", re.IGNORECASE | re.DOTALL
)


def normalize_topic(topic: str) -> str:
    """Return `topic` as recordings spell it, with exactly one leading slash. No namespace is applied."""
    return "/" + topic.lstrip("/")
