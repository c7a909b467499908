"""Parse and validate annotations: takes of one or more recordings, in lead camera frames or in seconds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from clapboard.common.files.identity import FileIdentity
from clapboard.episodes.annotations.columns import normalize_columns, parse_boolean
from clapboard.episodes.annotations.file_reader import Row, read_nested_subtasks, read_rows
from clapboard.episodes.annotations.model import AnnotatedSubtask, Annotation, Boundary
from clapboard.episodes.annotations.numbers import (
    AmbiguousNumberError,
    has_decimal_comma,
    parse_frame_number,
    parse_seconds,
)
from clapboard.episodes.annotations.subtask_rows import SubtaskRow, attach_subtask_rows
from clapboard.errors import ClapboardError, format_choices
from clapboard.messages.protocol.marks import META_KEYS

MAX_TEXT_LENGTH = 65_536


@dataclass(frozen=True)
class AnnotationFile:
    """The content of an annotation file."""

    entries: tuple[Annotation, ...]
    warnings: tuple[str, ...]


def load_annotations(path: Path) -> AnnotationFile:
    """Read the file at `path`, and validate everything that does not depend on the recordings."""
    try:
        identity = FileIdentity.from_path(path)
    except OSError as error:
        raise ClapboardError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from None
    return _parse_file(path, identity)


def validate_recording_names(path: Path, recording_paths: Sequence[Path]) -> list[str]:
    """Check that each row of the annotation file `path` identifies at most one recording, and return warnings.

    Raises ClapboardError for a missing or ambiguous name, and for a name that is probably misspelled.
    """
    annotations = load_annotations(path)
    first_entries: dict[str | None, Annotation] = {}
    for entry in annotations.entries:
        first_entries.setdefault(entry.recording, entry)
    if None in first_entries and len(recording_paths) > 1:
        raise ClapboardError(
            f"{first_entries[None].location} does not say which of the {len(recording_paths)} recordings it is for.",
            "Add a `recording` column with each one's directory or file name.",
        )
    unmatched_entries = []
    for name, entry in first_entries.items():
        matches = [recording_path for recording_path in recording_paths if entry.applies_to(recording_path)]
        if len(matches) > 1:
            raise ClapboardError(
                f"{entry.location}: '{name}' matches both {matches[0]} and {matches[1]}.", "Give more of its path."
            )
        if not matches:
            unmatched_entries.append(entry)
    unannotated_names = [
        recording_path.name
        for recording_path in recording_paths
        if not any(entry.applies_to(recording_path) for entry in first_entries.values())
    ]
    # Rows for other recordings are normal when only some are exported. Beside a recording without rows, they are not.
    if unmatched_entries and unannotated_names:
        entry = unmatched_entries[0]
        raise ClapboardError(
            f"{entry.location}: there is no recording '{entry.recording}'.",
            format_choices(str(entry.recording), unannotated_names, "recordings without rows"),
        )
    return [
        *annotations.warnings,
        *(
            f"{entry.location}: '{entry.recording}' is not among the recordings, so its rows are not used."
            for entry in unmatched_entries
        ),
    ]


@lru_cache(maxsize=1)
def _parse_file(path: Path, _file_identity: FileIdentity) -> AnnotationFile:
    """Parse the file once for all recordings of an export. `_file_identity` is only part of the cache key."""
    rows = read_rows(path)
    if not rows:
        raise ClapboardError(f"{path} lists no takes.", "Add a row with start, end and task.")
    rows, unknown_keys = normalize_columns(rows)
    uses_decimal_comma = has_decimal_comma(str(row.cells.get(key, "")) for row in rows for key in ("start_s", "end_s"))
    warnings = (f"{path}: not used: {', '.join(unknown_keys)}.",) if unknown_keys else ()
    entries, subtask_warnings = attach_subtask_rows(list(_parse_rows(rows, uses_decimal_comma)))
    return AnnotationFile(tuple(entries), (*warnings, *subtask_warnings))


def _parse_rows(rows: Sequence[Row], uses_decimal_comma: bool) -> Iterator[Annotation | SubtaskRow]:
    """Yield each row as a take or a subtask. A subtask row without a recording has that of the row above."""
    recording = None
    for row in rows:
        if "subtask" not in row.cells:
            recording = _parse_text(row, "recording")
            yield _parse_annotation(row, uses_decimal_comma)
            continue
        recording, subtask = _parse_text(row, "recording") or recording, _parse_subtask(row, uses_decimal_comma)
        take = _parse_annotation(row, uses_decimal_comma) if subtask.end and row.cells["task"] else None
        yield SubtaskRow(row.location, recording, subtask, take and replace(take, recording=recording))


def _parse_subtask(row: Row, uses_decimal_comma: bool) -> AnnotatedSubtask:
    """Return the subtask in `row`, whose end is optional."""
    has_end = not row.cells.keys().isdisjoint(("end", "end_s"))
    return AnnotatedSubtask(
        name=_parse_text(row, "subtask") or "",
        start=_parse_boundary(row, "start", uses_decimal_comma),
        end=_parse_boundary(row, "end", uses_decimal_comma) if has_end else None,
    )


def _parse_annotation(row: Row, uses_decimal_comma: bool) -> Annotation:
    """Return the annotation in `row`. Raise if it is empty or reversed, when both boundaries have one unit."""
    start, end = _parse_boundary(row, "start", uses_decimal_comma), _parse_boundary(row, "end", uses_decimal_comma)
    # Both frames are included, so equal frame numbers are a take of one frame.
    if start.in_frames == end.in_frames and (end.value < start.value or (end == start and not end.in_frames)):
        raise ClapboardError(
            f"{row.location}: it ends at {end}, not after its start at {start}.", "Swap or correct them."
        )
    return Annotation(
        location=row.location,
        start=start,
        end=end,
        outcome=row.cells["outcome"],
        meta={key: text for key in META_KEYS if (text := _parse_text(row, key))},
        is_exact=parse_boolean(row, "exact"),
        recording=_parse_text(row, "recording"),
        task=_parse_text(row, "task"),
        subtasks=tuple(_parse_subtask(nested_row, uses_decimal_comma) for nested_row in read_nested_subtasks(row)),
    )


def _parse_boundary(row: Row, frame_key: Literal["start", "end"], uses_decimal_comma: bool) -> Boundary:
    """Parse the cell `frame_key` in frames or `<frame_key>_s` in seconds, of which `row` must have exactly one."""
    seconds_key = f"{frame_key}_s"
    in_frames = frame_key in row.cells
    if in_frames == (seconds_key in row.cells):
        raise ClapboardError(
            f"{row.location}: give '{frame_key}' in frames or '{seconds_key}' in seconds; "
            f"{'both are' if in_frames else 'neither is'} given."
        )
    key = frame_key if in_frames else seconds_key
    value = row.cells[key]
    try:
        if in_frames:
            number = parse_frame_number(value)
        else:
            number = parse_seconds(
                value, uses_decimal_comma=uses_decimal_comma, allows_thousands_comma=row.allows_thousands_comma
            )
    except AmbiguousNumberError:
        raise ClapboardError(
            f"{row.location}: {key} is {_format_value(value)}, which may be a fraction or thousands.",
            "Write numbers without thousands separators, and with a decimal point throughout the file.",
        ) from None
    except (ValueError, OverflowError):
        frame_advice = f"Write an integer frame number, such as 1200, or use '{seconds_key}' for seconds."
        raise ClapboardError(
            f"{row.location}: {key} is {_format_value(value)}.",
            frame_advice if in_frames else "Write seconds, such as 1234.5.",
        ) from None
    if number < 0:
        raise ClapboardError(f"{row.location}: {key} is {number:g}, before the recording.", "Count from 0.")
    return Boundary(number, in_frames)


def _parse_text(row: Row, key: str) -> str | None:
    """Return the cell `key` as text of at most MAX_TEXT_LENGTH characters, or None if it is absent."""
    value = row.cells.get(key)
    if isinstance(value, list | dict) or len(str(value)) > MAX_TEXT_LENGTH:
        raise ClapboardError(
            f"{row.location}: {key} is {_format_value(value)}.",
            f"Write text of at most {MAX_TEXT_LENGTH:,} characters, in quotes if necessary.",
        )
    # JSON can contain an unpaired surrogate, which UTF-8 cannot encode.
    return None if value is None else str(value).encode(errors="replace").decode()


def _format_value(value: Any) -> str:
    """Describe a cell's value briefly, for an error message."""
    return "a list" if isinstance(value, list) else "a mapping" if isinstance(value, dict) else f"{value!r:.60}"
