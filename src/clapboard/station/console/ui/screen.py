"""Lays out a console state as lines of text. In a small window, the sections of lowest priority are dropped."""

import textwrap
from collections.abc import Sequence
from enum import IntEnum, auto
from functools import lru_cache
from typing import NamedTuple

from rich.cells import cell_len, chop_cells, set_cell_size

from clapboard.station.console.state import ConsoleState, StreamSummary, TakeSummary
from clapboard.station.console.ui import font

# ANSI Select Graphic Rendition codes.
NORMAL, BOLD, DIM, RED, GREEN, YELLOW, CYAN, WHITE_ON_RED = "0", "1", "2", "1;31", "1;32", "33", "1;36", "1;97;41"


class Line(NamedTuple):
    """One line of text, and the SGR code to draw it with."""

    text: str
    style: str = NORMAL


PHASE_LABELS = {
    "waiting": Line("WAIT", YELLOW),
    "blocked": Line("NOT READY", YELLOW),
    "ready": Line("READY", GREEN),
    "recording": Line("REC", RED),
    "stopped": Line("STOPPED", RED),
}
TAKE_STATUS_STYLES = {"good": GREEN, "redo": RED, "open": BOLD, "checking": BOLD}
KEY_HELP = (
    "space start/stop  f fail  d discard  s step  n/p change task  t task  V views",
    "m note  o operator  r robot  A arm  x disarm  h handover  ! start anyway  q quit",
)
MAX_WRAPPED_LINES = 3
MAX_LISTED_TAKES = 8
MIN_TOPIC_WIDTH, MAX_TOPIC_WIDTH = 8, 40


class _Priority(IntEnum):
    """The order in which sections are allocated lines of the window."""

    SUMMARY = auto()
    PROMPT = auto()
    ALERTS = auto()
    NOTICE = auto()
    SUBTASK = auto()
    TASK = auto()
    LAST_TAKE = auto()
    KEY_HELP = auto()
    LARGE_BANNER = auto()
    STREAMS = auto()
    LARGE_TASK = auto()
    WARNINGS = auto()
    DETAILS = auto()
    SPACING = auto()
    OLDER_TAKES = auto()


class _Section(NamedTuple):
    priority: _Priority
    lines: list[Line]
    # Large text is unreadable unless all its lines are shown.
    can_truncate: bool = True


def render_screen(
    state: ConsoleState, width: int, height: int, prompt: str = "", use_large_font: bool = True
) -> list[Line]:
    """Return exactly `height` lines of `width` cells. A non-empty `prompt` replaces the key help at the bottom."""
    spacing = _Section(_Priority.SPACING, [Line("")])
    banner = _render_banner(state, width) if use_large_font else []
    # During a take, the operator needs the current subtask more than the task.
    instruction = state.subtask if state.subtask and state.state == "recording" else state.task
    large_task = _render_large_task(instruction, width) if use_large_font else []
    newest_takes = [_render_take(take, width) for take in reversed(state.takes[-MAX_LISTED_TAKES:])]
    faulty_streams_first = sorted(state.streams, key=lambda stream: stream.ok)
    sections = [
        _Section(_Priority.LARGE_BANNER, banner, can_truncate=False),
        _Section(_Priority.SUMMARY, [Line(_format_summary(state), _get_headline(state).style)]),
        _Section(_Priority.ALERTS, _wrap_texts([f"! {alert}" for alert in state.alerts], WHITE_ON_RED, width)),
        _Section(_Priority.NOTICE, _wrap_text(state.notice, YELLOW, width)),
        spacing,
        _Section(_Priority.LARGE_TASK, large_task, can_truncate=False),
        _Section(_Priority.TASK, _wrap_text(_format_task(state), CYAN, width)),
        _Section(_Priority.SUBTASK, _wrap_text(_format_subtask(state), BOLD, width)),
        spacing,
        _Section(_Priority.STREAMS, [_render_stream(stream, width) for stream in faulty_streams_first]),
        _Section(_Priority.WARNINGS, _wrap_texts(state.warnings, YELLOW, width)),
        _Section(_Priority.DETAILS, _wrap_text(_format_details(state), DIM, width)),
        spacing,
        _Section(_Priority.LAST_TAKE, newest_takes[0] if newest_takes else []),
        _Section(_Priority.OLDER_TAKES, [line for lines in newest_takes[1:] for line in lines]),
        _Section(_Priority.PROMPT, _wrap_text(prompt, BOLD, width))
        if prompt
        else _Section(_Priority.KEY_HELP, [Line(text, DIM) for text in KEY_HELP]),
    ]
    return [Line(_fit_to_width(line.text, width), line.style) for line in _fit_to_height(sections, height)]


def _fit_to_height(sections: Sequence[_Section], height: int) -> list[Line]:
    """Allocate `height` lines to `sections` by priority. Unused lines go above the last section."""
    remaining_count = height
    visible_lines: list[list[Line]] = [[] for _ in sections]
    for index, section in sorted(enumerate(sections), key=lambda item: item[1].priority):
        if section.can_truncate or len(section.lines) <= remaining_count:
            visible_lines[index] = section.lines[:remaining_count]
            remaining_count -= len(visible_lines[index])
    visible_lines.insert(-1, [Line("")] * remaining_count)
    return [line for lines in visible_lines for line in lines]


def _format_phase(state: ConsoleState) -> str:
    """Return the phase's label, followed during a take by the elapsed time."""
    label = PHASE_LABELS[state.state].text
    minutes, seconds = divmod(int(state.elapsed_s), 60)
    return f"{label} {minutes}:{seconds:02}" if state.state == "recording" else label


def _get_headline(state: ConsoleState) -> Line:
    """Return the result of the last take while the station is ready for the next, and otherwise the phase."""
    last_take = next((take for take in reversed(state.takes) if take.verdict != "open"), None)
    if state.state == "ready" and last_take and last_take.verdict in ("good", "redo", "failed"):
        return Line(last_take.verdict.upper(), TAKE_STATUS_STYLES.get(last_take.verdict, YELLOW))
    return Line(_format_phase(state), PHASE_LABELS[state.state].style)


def _render_banner(state: ConsoleState, width: int) -> list[Line]:
    headline = _get_headline(state)
    text = f"{headline.text}  {_format_progress(state.kept, state.target, '/')}"
    return _render_large_lines((text,), WHITE_ON_RED if state.alerts else headline.style, width)


def _format_summary(state: ConsoleState) -> str:
    fields = [_format_phase(state), f"kept {_format_progress(state.kept, state.target)}"]
    if state.disk_seconds_left is not None:
        hours, minutes = divmod(int(state.disk_seconds_left) // 60, 60)
        fields.append(f"disk {hours} h {minutes} min" if hours > 0 else f"disk {minutes} min")
    if state.driver:
        fields.append(f"control: {state.driver}")
    fields += [f"{arm_name} {mode}" for arm_name, mode in state.arms.items()]
    return "   ".join(fields)


def _format_task(state: ConsoleState) -> str:
    text = f"Task: {state.task or 'none. Press t to type one'}"
    return f"{text} ({_format_progress(state.task_kept, state.task_target)} kept)" if state.task_target else text


def _format_subtask(state: ConsoleState) -> str:
    if state.step_number:
        return f"Step {_format_progress(state.step_number, state.step_count)}: {state.subtask}"
    return state.subtask and f"Subtask: {state.subtask}"


def _format_details(state: ConsoleState) -> str:
    fields = [f"{key.removesuffix('_id')}: {value}" for key, value in state.meta.items() if value]
    return "   ".join([*fields, state.folder])


def _format_progress(count: int, target_count: int | None, separator: str = " of ") -> str:
    return f"{count}{separator}{target_count}" if target_count else str(count)


def _render_stream(stream: StreamSummary, width: int) -> Line:
    age = "nothing yet" if stream.age_s is None else f"{stream.age_s:5.1f} s ago"
    statistics = f"{stream.rate_hz:7.1f} Hz {age}" + (f"  {stream.lost} lost" if stream.lost else "")
    topic_width = max(MIN_TOPIC_WIDTH, min(MAX_TOPIC_WIDTH, width - len(statistics)))
    return Line(_fit_to_width(stream.topic, topic_width) + statistics, NORMAL if stream.ok else RED)


def _render_take(take: TakeSummary, width: int) -> list[Line]:
    """Return the lines for one take. A reason is wrapped, and a task is cut off after one line."""
    duration = "" if take.verdict == "open" else f"{take.duration_s:.1f} s"
    text = f"Take {take.number:<3} {take.verdict.upper():10} {duration:>7}  {take.reason or take.task}"
    lines = _wrap_text(text, TAKE_STATUS_STYLES.get(take.verdict, DIM), width)
    return lines if take.reason else lines[:1]


def _render_large_task(task: str, width: int) -> list[Line]:
    glyphs_per_line = max(1, width // font.CELLS_PER_GLYPH)
    if len(task) > glyphs_per_line * MAX_WRAPPED_LINES:
        return []
    return _render_large_lines(tuple(textwrap.wrap(task, glyphs_per_line)), CYAN, width)


@lru_cache(maxsize=16)
def _render_large_lines(texts: tuple[str, ...], style: str, width: int) -> list[Line]:
    """Draw `texts` below each other in the large font. Returns no lines if one lacks a glyph or exceeds `width`."""
    lines = []
    for text in texts:
        rows = font.render_large_text(text)
        if not rows or len(rows[0]) > width:
            return []
        lines += [Line(row, style) for row in rows]
    return lines


def _wrap_texts(texts: Sequence[str], style: str, width: int) -> list[Line]:
    return [line for text in texts for line in _wrap_text(text, style, width)]


@lru_cache(maxsize=128)
def _wrap_text(text: str, style: str, width: int) -> list[Line]:
    """Wrap `text` into at most `MAX_WRAPPED_LINES` lines of `width` cells."""
    text = _replace_control_characters(text[: width * MAX_WRAPPED_LINES])
    # textwrap counts characters, which is wrong for double-width ones.
    rows = textwrap.wrap(text, width) if cell_len(text) == len(text) else chop_cells(text, max(width, 2))
    return [Line(row, style) for row in rows[:MAX_WRAPPED_LINES]]


@lru_cache(maxsize=256)
def _fit_to_width(text: str, width: int) -> str:
    """Pad or truncate `text` to exactly `width` cells."""
    return set_cell_size(_replace_control_characters(text), width)


def _replace_control_characters(text: str) -> str:
    """Replace unprintable characters by spaces, so that a task or a note cannot inject escape sequences."""
    return text if text.isprintable() else "".join(char if char.isprintable() else " " for char in text)
