"""Interpret the columns that give an annotation's outcome or task under another name, and reject the unclear ones.

Ignoring such a column would export a failed take as a success, or under the wrong task.
"""

from collections.abc import Sequence
from dataclasses import replace
from difflib import get_close_matches
from typing import Any, get_args

from clapboard.episodes.annotations.file_reader import BOUNDARY_KEYS, Row
from clapboard.episodes.take import Outcome
from clapboard.errors import ClapboardError, format_choices
from clapboard.messages.protocol.marks import META_KEYS

ANNOTATION_KEYS = ("recording", *BOUNDARY_KEYS, "task", "subtask", "success", "outcome", "exact", *META_KEYS)
# These include what spreadsheets write for a boolean in the most common locales.
TRUE_WORDS = {"true", "yes", "y", "t", "1", "1.0", "wahr", "vrai", "verdadero", "vero", "истина"}
FALSE_WORDS = {"false", "no", "n", "f", "0", "0.0", "falsch", "faux", "falso", "ложь"}
OUTCOMES_BY_WORD: dict[str, Outcome] = {
    **{outcome: outcome for outcome in get_args(Outcome)},
    **dict.fromkeys(("ok", "succeeded", "successful", "pass", "passed"), "success"),
    **dict.fromkeys(("fail", "failure", "unsuccessful"), "failed"),
    "discard": "discarded",
}
TASK_KEYS = ("task", "instruction", "language_instruction", "task_description", "task_name", "prompt")
# Columns whose cells are words of OUTCOMES_BY_WORD.
OUTCOME_KEYS = ("outcome", "result", "status")
# Boolean columns. True means a success in the first, and the given outcome in the second.
SUCCESS_KEYS = ("success", "succeeded", "successful", "is_success", "is_successful", "passed")
OUTCOMES_BY_FLAG_KEY: dict[str, Outcome] = {
    **dict.fromkeys(("failed", "fail", "failure", "is_failed", "is_failure"), "failed"),
    **dict.fromkeys(("discarded", "discard", "is_discarded"), "discarded"),
}
# A column whose key starts with this is not read.
IGNORED_KEY_PREFIX = "ignore"
# An unknown key that is at least this similar to a known one, by difflib's ratio, is treated as a misspelling.
MIN_MISSPELLING_SIMILARITY = 0.75

_KNOWN_KEYS = {*ANNOTATION_KEYS, "subtasks", *TASK_KEYS, *OUTCOME_KEYS, *SUCCESS_KEYS, *OUTCOMES_BY_FLAG_KEY}
# A key that consists of these words is bookkeeping.
_BOOKKEEPING_WORDS = {
    *("id", "index", "idx", "no", "nr", "number", "row", "take", "episode", "version", "format", "unnamed", "0"),
    *("date", "time", "duration", "length", "frames", "s", "fps", "camera", "annotator", "author", "reviewer"),
    *("comment", "comments", "notes", "remark", "remarks"),
}
# A key suggests an outcome if one of its words starts with one of these.
_OUTCOME_STEMS = (
    *("succe", "fail", "outcome", "result", "status", "verdict", "discard", "reject", "accept", "keep", "skip"),
    *("exclu", "valid", "invalid", "usable", "good", "bad", "abort", "error", "quality", "rating", "score", "reward"),
)
_OUTCOME_LIKE_WORDS = {*OUTCOMES_BY_WORD, "good", "bad", "keep", "skip", "reject", "rejected", "abort", "aborted"}
_FLAG_WORDS = {*TRUE_WORDS, *FALSE_WORDS, "x", "✓", "✔", "✗", "✘", "ja", "nein", "oui", "non", "si", "sí"}


def normalize_columns(rows: Sequence[Row]) -> tuple[list[Row], list[str]]:
    """Return `rows` with each one's task under `task` and its Outcome under `outcome`, and the keys that are not read.

    Raises ClapboardError for an unknown column that may give an outcome or a task, and for cells that disagree.
    """
    rows_by_key: dict[str, list[Row]] = {}
    for row in rows:
        for key in row.cells:
            rows_by_key.setdefault(key, []).append(row)
    unknown_keys = sorted(rows_by_key.keys() - _KNOWN_KEYS)
    for key in unknown_keys:
        if not key.startswith(IGNORED_KEY_PREFIX):
            _require_harmless_column(key, rows_by_key[key])
    for key in sorted((rows_by_key.keys() & SUCCESS_KEYS) - {"success"}):
        _require_clear_blanks(key, rows)
    return [replace(row, cells=row.cells | _read_labels(row)) for row in rows], unknown_keys


def _read_labels(row: Row) -> dict[str, Any]:
    """Return the cells `task` and `outcome` that the columns of `row` give."""
    task_keys = [key for key in TASK_KEYS if key in row.cells]
    outcomes = {key: _parse_outcome(row, key) for key in (*SUCCESS_KEYS, *OUTCOME_KEYS) if key in row.cells}
    flags = {key: _parse_flag(row, key) for key in OUTCOMES_BY_FLAG_KEY if key in row.cells}
    outcomes |= {key: OUTCOMES_BY_FLAG_KEY[key] for key, is_set in flags.items() if is_set}
    # A false `success` agrees with every other outcome, so the more specific one comes last.
    outcome_key, outcome = list(outcomes.items())[-1] if outcomes else ("", "success")
    conflicting_keys = [
        *(key for key, other in outcomes.items() if (other == "success") != (outcome == "success")),
        *(key for key, is_set in flags.items() if not is_set and OUTCOMES_BY_FLAG_KEY[key] == outcome),
    ]
    if conflicting_keys:
        raise ClapboardError(f"{row.location}: {conflicting_keys[0]} and {outcome_key} disagree.", "Remove one.")
    for key in task_keys[1:]:
        if row.cells[key] != row.cells[task_keys[0]]:
            raise ClapboardError(
                f"{row.location}: {task_keys[0]} and {key} give different tasks.",
                f"Name the one to export 'task', and put '{IGNORED_KEY_PREFIX}_' before the other's name.",
            )
    return {"outcome": outcome, "task": row.cells[task_keys[0]] if task_keys else None}


def _parse_outcome(row: Row, key: str) -> Outcome:
    """Return the outcome in the cell `key`: an outcome word, true or false, or a boolean under one of SUCCESS_KEYS."""
    word = _get_word(row, key)
    if word in OUTCOMES_BY_WORD:
        return OUTCOMES_BY_WORD[word]
    # Under `result` or `status`, a number may be an exit code, for which 0 means success.
    if key in SUCCESS_KEYS or word in ("true", "false"):
        return "success" if parse_boolean(row, key) else "failed"
    raise ClapboardError(
        f"{row.location}: unknown {key} {word!r:.60}.", format_choices(word, get_args(Outcome), "outcomes")
    )


def _parse_flag(row: Row, key: str) -> bool:
    word = _get_word(row, key)
    return word == "x" or OUTCOMES_BY_WORD.get(word) == OUTCOMES_BY_FLAG_KEY[key] or parse_boolean(row, key)


def parse_boolean(row: Row, key: str) -> bool:
    """Return the cell `key` of `row`, or False if it is empty. Raises ClapboardError if it is not a boolean."""
    word = _get_word(row, key) or "false"
    if word not in TRUE_WORDS and word not in FALSE_WORDS:
        raise ClapboardError(f"{row.location}: {key} is {word!r:.60}.", "Write true or false.")
    return word in TRUE_WORDS


def _get_word(row: Row, key: str) -> str:
    return str(row.cells.get(key, "")).lower()


def _require_harmless_column(key: str, rows: Sequence[Row]) -> None:
    """Raise ClapboardError if the unknown column `key`, which has a value in `rows`, may give an outcome or a task."""
    key_words = key.split("_")
    if _BOOKKEEPING_WORDS.issuperset(key_words):
        return
    first_row, values = rows[0], {_get_word(row, key) for row in rows}
    ignore_advice = f"To ignore it, name it '{IGNORED_KEY_PREFIX}_{key}'."
    similar_keys = get_close_matches(key, ANNOTATION_KEYS, n=1, cutoff=MIN_MISSPELLING_SIMILARITY)
    if similar_keys and similar_keys[0] not in first_row.cells:
        choices = format_choices(key, ANNOTATION_KEYS, "keys")
        raise ClapboardError(f"{first_row.location}: unknown key '{key}'.", f"{choices} {ignore_advice}")
    if (
        any(word.startswith(_OUTCOME_STEMS) for word in key_words)
        or values & _OUTCOME_LIKE_WORDS
        or values <= _FLAG_WORDS
    ):
        raise ClapboardError(
            f"{first_row.location}: unknown key '{key}', which may say whether a take succeeded.",
            f"If so, name it 'success' or 'failed' (true or false), or 'outcome' ({', '.join(get_args(Outcome))}). "
            + ignore_advice,
        )
    for row in rows:
        if row.cells.keys().isdisjoint((*TASK_KEYS, "subtask")) and any(map(str.isalpha, _get_word(row, key))):
            raise ClapboardError(
                f"{row.location}: unknown key '{key}', which may be the task, since the row has none.",
                f"If so, name it 'task'. {ignore_advice}",
            )


def _require_clear_blanks(key: str, rows: Sequence[Row]) -> None:
    """Reject a column such as `succeeded` that is true or empty: its empty cells may well be the failures."""
    empty_row = next((row for row in rows if row.cells.keys().isdisjoint((key, "subtask"))), None)
    if empty_row and all(_parse_outcome(row, key) == "success" for row in rows if key in row.cells):
        raise ClapboardError(
            f"{empty_row.location}: {key} is empty, which may mean true or false.", "Write true or false in every row."
        )
