"""The row type of the scale benchmark's table."""

from typing import NamedTuple


class ResultRow(NamedTuple):
    """One measurement as text, and the project's performance target for it, if there is one."""

    workload: str
    measurement: str
    target: str = ""
