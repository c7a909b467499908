"""Errors that the user can act on. Commands print them without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches

from clapboard.common.text import format_truncated_list

MAX_LISTED_CHOICES = 40


class ClapboardError(Exception):
    """Invalid input or usage. The message is `cause`, followed by `advice` if there is any.

    Both are full sentences. A caller that reports the error in another context reads the two attributes, and so never
    parses the message. A `cause` that ends with a newline, such as a list, puts `advice` on a line of its own.
    """

    exit_status = 2

    def __init__(self, cause: str, advice: str = "") -> None:
        super().__init__(f"{cause} {advice}" if advice and not cause.endswith("\n") else cause + advice)
        self.cause = cause
        self.advice = advice


class NothingToExportError(ClapboardError):
    """The input is readable, but every take in it is excluded."""

    exit_status = 1


class ExistingDatasetError(ClapboardError):
    """An export conflicts with the dataset in its output directory, and would not with a new directory."""


class AppendRequiredError(ExistingDatasetError):
    """An export would lose part of the existing dataset, which `--append` preserves."""


def format_choices(invalid_value: str, choices: Iterable[str], plural_noun: str) -> str:
    """Return sentences that suggest the choice closest to `invalid_value`, and list `choices` as `plural_noun`."""
    valid_values = list(choices)
    if not valid_values:
        return f"There are no {plural_noun}."
    by_lower_case = {value.lower(): value for value in valid_values}
    matches = get_close_matches(invalid_value.lower(), by_lower_case, n=1)
    suggestion = f"Did you mean '{by_lower_case[matches[0]]}'? " if matches else ""
    return f"{suggestion}The {plural_noun} are: {format_truncated_list(valid_values, MAX_LISTED_CHOICES)}."


def require_known_version(version: int, max_version: int, subject: str) -> None:
    """Raise ClapboardError if the format `version` of `subject`, a file or a message, exceeds `max_version`."""
    if version > max_version:
        raise ClapboardError(
            f"{subject} has format version {version}, and this Clapboard reads up to {max_version}.",
            advice="Upgrade Clapboard.",
        )
