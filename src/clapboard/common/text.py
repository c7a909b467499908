"""Formatting of values in messages."""

import signal
from collections.abc import Iterable


def format_truncated_list(items: Iterable[object], max_count: int, separator: str = ", ") -> str:
    """Join the first `max_count` of `items` with `separator`, and count the others: "a, b and 3 more"."""
    texts = [str(item) for item in items]
    joined = separator.join(texts[:max_count])
    return f"{joined} and {len(texts) - max_count} more" if len(texts) > max_count else joined


def format_exit_status(exit_status: int) -> str:
    """Return a verb phrase for a subprocess's `exit_status`, which is negative if a signal ended it."""
    if exit_status < 0:
        return f"was ended by signal {-exit_status} ({signal.strsignal(-exit_status)})"
    return f"failed with exit status {exit_status}" if exit_status else "has ended"
