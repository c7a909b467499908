"""Read the rows of an annotation file in JSON, YAML, or any spreadsheet's dialect of CSV."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from clapboard.common.files.user_files import MAX_FILE_BYTES, parse_json, parse_yaml, read_text
from clapboard.errors import ClapboardError, format_choices, require_known_version

ANNOTATIONS_FORMAT_VERSION = 1
MAX_ANNOTATION_BYTES = 16 << 20
MAX_ROW_COUNT = 100_000
MAX_LINES_BEFORE_HEADER = 20
CSV_DELIMITERS = ",;\t|"
WORKBOOK_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers")
# In JSON and YAML, the top-level keys that may contain the list of rows.
ROW_LIST_KEYS = ("annotations", "episodes", "takes")
BOUNDARY_KEYS = ("start", "end", "start_s", "end_s")
BOUNDARY_LIKE_PATTERN = re.compile(r"(^|_)(end|stop|until|to|finish|duration|length)")
KEY_ALIASES = {
    "start_frame": "start",
    "end_frame": "end",
    "start_frames": "start",
    "end_frames": "end",
    "start_sec": "start_s",
    "end_sec": "end_s",
    "start_seconds": "start_s",
    "end_seconds": "end_s",
    "sub_task": "subtask",
    "subtask_name": "subtask",
    "sub_tasks": "subtasks",
}
# A spreadsheet evaluates a cell that starts with one of these signs. Leading apostrophes match too, so that escaping
# is reversible.
FORMULA_PATTERN = re.compile(r"'*\s*[=+\-@]")
# Pasted text may contain these, which would make two equal tasks differ.
INVISIBLE_CHARACTER_TABLE = str.maketrans("\u00a0", " ", "\0\u200b\ufeff")
# An unquoted task such as `pick cube #2`.
CUT_AT_HASH_PATTERN = re.compile(r"(?m)^[ -]*(?:task|subtask|name): +[^\s\"'#|>][^#\n]* #\w")
JSON_EXAMPLE = '[{"start": 120, "end": 380, "task": "pick the cube"}]'


@dataclass(frozen=True)
class RowLocation:
    """Where a row is, for error messages. As a string it reads "takes.csv, row 3"."""

    path: Path
    # From 1. In a CSV file this counts the header too, as a spreadsheet does.
    number: int
    # The recording whose list contains the row, in a file with one list per recording.
    recording: str | None = None

    def format_row(self) -> str:
        """Return the location without the path."""
        return f"row {self.number} of {self.recording}" if self.recording else f"row {self.number}"

    def __str__(self) -> str:
        return f"{self.path}, {self.format_row()}"


@dataclass(frozen=True)
class Row:
    """One row of an annotation file, with its values not yet interpreted."""

    location: RowLocation
    # By normalized key. Empty cells are omitted.
    cells: dict[str, Any]
    # False in a CSV file with another delimiter than the comma, where a comma in a number is a decimal separator.
    allows_thousands_comma: bool = True


class _CsvHeader(NamedTuple):
    line_index: int
    delimiter: str
    # Normalized; empty for a column without a heading.
    keys: list[str]


def read_rows(path: Path) -> list[Row]:
    """Return the rows of the file at `path`, whose format is detected from its suffix, or else from its content."""
    suffix = path.suffix.lower()
    if suffix in WORKBOOK_SUFFIXES:
        raise ClapboardError(f"{path} is a workbook.", "Save the sheet as CSV (UTF-8).")
    text = read_text(path, limit_bytes=MAX_ANNOTATION_BYTES)
    is_structured = suffix in (".json", ".yaml", ".yml") or (
        suffix not in (".csv", ".tsv") and text.lstrip().startswith(("[", "{", "-"))
    )
    iter_rows = _iter_structured_rows if is_structured else _iter_csv_rows
    rows = list(islice(iter_rows(text, path), MAX_ROW_COUNT + 1))
    if len(rows) > MAX_ROW_COUNT:
        raise ClapboardError(
            f"{path} has over {MAX_ROW_COUNT:,} rows.", "Split it, and export the parts with --append."
        )
    return rows


def read_nested_subtasks(row: Row) -> list[Row]:
    """Return a row for each entry of the list `subtasks` in `row`, with the entry's name under `subtask`."""
    entries, nested_rows = row.cells.get("subtasks", []), []
    for entry in entries if isinstance(entries, list) else [None]:
        cells = _build_row(row.location, list(entry.items())).cells if isinstance(entry, dict) else {}
        name_keys = cells.keys() & {"subtask", "name"}
        if len(name_keys) != 1:
            raise ClapboardError(
                f"{row.location}: subtasks is not a list of entries with one name each.",
                'Write [{"start": 120, "name": "reach"}], or give each subtask a row, with its name under `subtask`.',
            )
        # Other keys are harmless, but ignoring one such as `end_time` would extend the subtask.
        if unknown_keys := sorted(filter(BOUNDARY_LIKE_PATTERN.search, cells.keys() - {*BOUNDARY_KEYS})):
            advice = format_choices(unknown_keys[0], ("name", *BOUNDARY_KEYS), "keys")
            raise ClapboardError(f"{row.location}: a subtask has the unknown key '{unknown_keys[0]}'.", advice)
        nested_rows.append(Row(row.location, cells | {"subtask": cells[name_keys.pop()]}))
    return nested_rows


def escape_formula(text: str) -> str:
    """Prefix an apostrophe if a spreadsheet would evaluate `text` as a formula. `read_rows` removes it."""
    return f"'{text}" if FORMULA_PATTERN.match(text) else text


def _unescape_formula(text: str) -> str:
    return text[1:] if text.startswith("'") and FORMULA_PATTERN.match(text) else text


def _normalize_key(heading: Any) -> str:
    """Convert a heading such as "Start (s)" to its key, "start_s"."""
    key = re.sub(r"[\W_]+", "_", str(heading).lower()).strip("_")
    return KEY_ALIASES.get(key, key)


def _build_row(location: RowLocation, items: list[tuple[Any, Any]], allows_thousands_comma: bool = True) -> Row:
    """Build a row from (heading, value) pairs. Raises ClapboardError if two nonempty values have the same key."""
    cells = {}
    for heading, raw_value in items:
        value = raw_value.translate(INVISIBLE_CHARACTER_TABLE).strip() if isinstance(raw_value, str) else raw_value
        if value is None or value == "":
            continue
        key = _normalize_key(heading)
        if key in cells:
            raise ClapboardError(f"{location}: '{key}' is given twice.", "Remove one.")
        cells[key] = value
    return Row(location, cells, allows_thousands_comma)


def _iter_structured_rows(text: str, path: Path) -> Iterator[Row]:
    """Yield each nonempty entry of the JSON or YAML `text`, with the file's shared values as defaults."""
    entries_by_recording, shared_values = _group_by_recording(_parse_json_or_yaml(text, path), path)
    shared_cells = _build_row(RowLocation(path, 1), list(shared_values.items())).cells
    for recording, entries in entries_by_recording.items():
        if not isinstance(entries, list):
            raise ClapboardError(f"{path} contains no list of annotations.", f"Write one, such as {JSON_EXAMPLE}.")
        for number, entry in enumerate(entries, 1):
            location = RowLocation(path, number, str(recording) if recording else None)
            if not isinstance(entry, dict | None):
                raise ClapboardError(f"{location}: write keys with values, as in {JSON_EXAMPLE}.")
            if entry:
                cells = _build_row(location, [*entry.items(), ("recording", recording)]).cells
                yield Row(location, shared_cells | cells)


def _group_by_recording(document: Any, path: Path) -> tuple[dict[Any, Any], dict[str, Any]]:
    """Return {recording name or None: its rows} for each of the layouts that a JSON or YAML `document` may have.

    The second result has the top-level keys beside a list of rows, which are defaults for every row.
    """
    if not isinstance(document, dict):
        return {None: document}, {}
    if isinstance(version := document.get("format_version"), int):
        require_known_version(version, ANNOTATIONS_FORMAT_VERSION, str(path))
    values = {_normalize_key(heading): value for heading, value in document.items() if heading != "format_version"}
    list_keys = [key for key in ROW_LIST_KEYS if key in values]
    if not list_keys:
        is_single_row = bool(values.keys() & BOUNDARY_KEYS)
        return {None: [document]} if is_single_row else document, {}
    if len(list_keys) > 1:
        raise ClapboardError(f"{path} has both '{list_keys[0]}' and '{list_keys[1]}'.", "Put all rows in one list.")
    recording, entries = values.pop("recording", None), values.pop(list_keys[0])
    if isinstance(recording, list | dict):
        raise ClapboardError(f"{path}: recording is not a name.", "Give one list of rows for each recording.")
    return {recording: entries}, values


def _parse_json_or_yaml(text: str, path: Path) -> Any:
    """Parse `text` as JSON, or else as YAML. Raise if a YAML comment would truncate a task."""
    try:
        return parse_json(text)
    except ValueError as error:
        if len(text) > MAX_FILE_BYTES:
            raise ClapboardError(
                f"{path} is not JSON ({error}), and is too large for YAML.", "Save it as CSV."
            ) from None
    # The YAML parser also accepts JSON with trailing commas, and its errors name the line.
    if path.suffix.lower() == ".json":
        text = re.sub(r"(?m)^[ \t]*//", "#", text)
    if match := CUT_AT_HASH_PATTERN.search(text):
        line_number = text.count("\n", 0, match.start()) + 1
        raise ClapboardError(
            f"{path}, line {line_number}: YAML reads everything from ' #' on as a comment, which shortens the task.",
            "Put quotes around the task, or a space after a comment's #.",
        )
    return parse_yaml(text, str(path)).data


def _iter_csv_rows(text: str, path: Path) -> Iterator[Row]:
    """Yield the nonempty rows below the header of the CSV `text`, skipping comments and repeated headers."""
    lines = io.StringIO(text).readlines()
    line_index, delimiter, keys = _find_csv_header(lines, path)
    reader = csv.reader(lines[line_index + 1 :], delimiter=delimiter, skipinitialspace=delimiter != "\t")
    number = line_index + 1
    try:
        for number, cells in enumerate(reader, line_index + 2):
            location = RowLocation(path, number)
            is_repeated_header = [_normalize_key(cell) for cell in cells] == keys
            if is_repeated_header or (cells and cells[0].startswith(("# ", "```"))):
                continue
            if any("\n" in cell for cell in cells) and text.count('"') % 2:
                raise ClapboardError(f"{location}: a quote is opened and never closed.", "Close it.")
            if any(cell.strip() for cell in cells[len(keys) :]):
                raise ClapboardError(
                    f"{location} has {len(cells)} cells under {len(keys)} headings.",
                    f"Put quotes around a text or a number that contains {delimiter!r}.",
                )
            items = [
                (key or f"column_{index + 1}", _unescape_formula(cell))
                for index, (key, cell) in enumerate(zip(keys, cells, strict=False))
                # A first column without a heading holds row numbers, as pandas writes them.
                if key or index or not cell.strip().isdecimal()
            ]
            row = _build_row(location, items, allows_thousands_comma=delimiter == ",")
            if row.cells:
                yield row
    except csv.Error as error:
        raise ClapboardError(f"{path}, row {number + 1}: {error}.", "Check the quotes there.") from None


def _find_csv_header(lines: list[str], path: Path) -> _CsvHeader:
    """Return the first of `lines` that has two boundary keys when split at one of CSV_DELIMITERS."""
    for line_index, line in enumerate(lines[:MAX_LINES_BEFORE_HEADER]):
        for delimiter in CSV_DELIMITERS:
            keys = [_normalize_key(cell) for cell in line.split(delimiter)]
            if len(set(keys) & set(BOUNDARY_KEYS)) >= 2:
                return _CsvHeader(line_index, delimiter, keys)
    first_line = next((line.strip() for line in lines if line.strip()), "")
    raise ClapboardError(
        f"{path} has no header row; it starts with {first_line[:60]!r}." if first_line else f"{path} is empty.",
        "Begin it with start,end,task for frame numbers, or start_s,end_s,task for seconds.",
    )
