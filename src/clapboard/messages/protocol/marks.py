"""Marks: the JSON messages on `MARKS_TOPIC` that start, stop, discard and label takes.

Any program may publish marks, so the parser is lenient: it ignores unknown keys, and the case of the event name.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, get_args

from clapboard.errors import ClapboardError, format_choices

META_KEYS = ("operator", "robot_id", "note")
# Readers ignore a longer mark.
MAX_MARK_CHARACTERS = 65_536
# A sender reserves this much of the limit, because a timestamp may be added to the mark later.
STAMP_RESERVE_CHARACTERS = 100
# 50 minutes: longer than any take, and shorter than a time zone's offset. A timestamp that is further than this from
# the mark's receive time is on another clock or in another unit.
MAX_STAMP_OFFSET_NS = 3000 * 10**9
STAMP_OFFSET_WARNING = "Marks whose stamp_ns is not in nanoseconds on the recorder's clock use their receive time."
# A mark cannot arrive before its event, so one that is stamped later than this after its arrival is on another clock.
MAX_STAMP_LEAD_NS = 5 * 10**6

MarkEvent = Literal["start", "stop", "discard", "task", "meta", "subtask"]


@dataclass(frozen=True)
class Mark:
    """One event of a recording session."""

    event: MarkEvent
    # When the pedal or key was pressed, on the recorder's wall clock. A sender leaves it None to use the receive time.
    stamp_ns: int | None = None
    task: str | None = None
    # Only a `stop` mark uses this.
    success: bool = True
    # Values for any of META_KEYS.
    meta: dict[str, str] = field(default_factory=dict)
    # The subtask that a `subtask` mark starts. None is the next step of the task, and "" ends the current subtask.
    subtask: str | None = None


class ParsedMarks(NamedTuple):
    """The valid marks in a sequence of messages, and warnings about the messages that were ignored or corrected."""

    marks: list[Mark]
    warnings: list[str]


def encode_mark(mark: Mark) -> str:
    """Return `mark` as the JSON text of a message on `MARKS_TOPIC`."""
    document: dict[str, Any] = {"event": mark.event, **mark.meta}
    if mark.task is not None:
        document["task"] = mark.task
    if mark.subtask is not None:
        document["subtask"] = mark.subtask
    if mark.event == "stop":
        document["success"] = mark.success
    if mark.stamp_ns is not None:
        document["stamp_ns"] = int(mark.stamp_ns)
    return json.dumps(document, ensure_ascii=False)


def encode_mark_within_limit(mark: Mark) -> str:
    """Encode a mark that contains user input. Raises ClapboardError if it is so long that readers would ignore it."""
    text = _sanitize_text(encode_mark(mark))
    max_characters = MAX_MARK_CHARACTERS - STAMP_RESERVE_CHARACTERS
    if len(text) > max_characters:
        raise ClapboardError(
            f"The task, subtask or note is too long: the mark has {len(text)} characters, and the limit is "
            f"{max_characters}."
        )
    return text


def parse_mark(text: str, receive_ns: int) -> Mark:
    """Parse the JSON text of one mark. Its `stamp_ns` defaults to `receive_ns`. Raises ClapboardError if invalid."""
    try:
        document = json.loads(text) if len(text) <= MAX_MARK_CHARACTERS else None
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict):
        raise _build_parse_error(text, 'Send one JSON object, such as {"event": "start"}.')
    event: Any = str(document.get("event", "")).strip().lower()
    if event not in get_args(MarkEvent):
        raise _build_parse_error(text, format_choices(event, get_args(MarkEvent), "events"))
    stamp_ns = document.get("stamp_ns") or receive_ns
    if isinstance(stamp_ns, bool) or not isinstance(stamp_ns, int | float) or not 0 <= stamp_ns < 2**63:
        raise _build_parse_error(text, "stamp_ns must be a non-negative number of nanoseconds that fits an int64.")
    success = document.get("success", True)
    if success not in (True, False):
        raise _build_parse_error(text, "success must be true or false, without quotes.")
    task = document.get("task")
    if not isinstance(task, str | None) or (event == "task" and task is None):
        raise _build_parse_error(text, "task must be a string.")
    meta = {key: _sanitize_text(str(document[key])) for key in META_KEYS if document.get(key) is not None}
    subtask = document.get("subtask") if event == "subtask" else None
    if not isinstance(subtask, str | None):
        raise _build_parse_error(text, "subtask must be a string.")
    subtask = subtask and _sanitize_text(subtask)
    return Mark(event, int(stamp_ns), _sanitize_text(task or "") or None, bool(success), meta, subtask)


def parse_marks(messages: Iterable[tuple[int, str]]) -> ParsedMarks:
    """Parse (receive_ns, text) pairs, skipping each invalid mark with a warning.

    A `stamp_ns` that is after the receive time, or more than MAX_STAMP_OFFSET_NS before it, is replaced by that time.
    """
    marks: list[Mark] = []
    warnings: list[str] = []
    for receive_ns, text in messages:
        try:
            mark = parse_mark(text, receive_ns)
        except ClapboardError as error:
            warnings.append(str(error))
            continue
        if not -MAX_STAMP_OFFSET_NS <= (mark.stamp_ns or 0) - receive_ns <= MAX_STAMP_LEAD_NS:
            mark = replace(mark, stamp_ns=receive_ns)
            if STAMP_OFFSET_WARNING not in warnings:
                warnings.append(STAMP_OFFSET_WARNING)
        marks.append(mark)
    return ParsedMarks(marks, warnings)


def _sanitize_text(text: str) -> str:
    """Strip whitespace, and replace unpaired surrogates, which JSON can escape but UTF-8 cannot encode."""
    return text.strip().encode(errors="replace").decode()


def _build_parse_error(text: str, advice: str) -> ClapboardError:
    return ClapboardError(f"Ignored the mark {text[:80]!r}. {advice}")
