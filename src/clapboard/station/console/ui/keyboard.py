"""Decodes terminal input into console commands."""

import codecs
import re
from typing import Literal, NamedTuple

from clapboard.rig.sections import MAX_TASK_LENGTH
from clapboard.station.console.state import RequestAction

KeyAction = RequestAction | Literal["start_stop", "arm", "disarm", "handover", "quit"]

# A USB pedal that no node has grabbed types a, b or c, so those are unbound. Arming needs Shift, to prevent accidents.
KEY_BINDINGS: dict[str, KeyAction] = {
    " ": "start_stop", "f": "fail", "d": "discard", "!": "force_start", "n": "next", "p": "previous",
    "\x1b[B": "next", "\x1bOB": "next", "\x1b[A": "previous", "\x1bOA": "previous",
    "s": "step", "\x1b[C": "step", "\x1bOC": "step",
    "A": "arm", "x": "disarm", "X": "disarm", "h": "handover", "V": "reset_views", "q": "quit",
}  # fmt: skip
# Keys that open a text prompt.
PROMPT_BINDINGS: dict[str, RequestAction] = {"t": "task", "m": "note", "o": "operator", "r": "robot_id"}
# Auto-repeat of these keys is ignored: it would stop the take that the key started, reverse a handover or skip
# steps.
NON_REPEATING_ACTIONS = ("start_stop", "handover", "step")
# A held key first repeats after up to 0.66 s.
KEY_REPEAT_TIMEOUT_S = 0.7

PASTE_START, PASTE_END = "\x1b[200~", "\x1b[201~"
ESCAPE = "\x1b"
ENTER_KEYS = ("\r", "\n")
BACKSPACE_KEYS = ("\x7f", "\b")
# Ctrl-U
CLEAR_LINE_KEY = "\x15"
# One key: a CSI sequence, an SS3 sequence, Alt with a character, or a single character.
_KEY_PATTERN = re.compile(r"\x1b\[\[?[0-?]*[ -/]*[@-~]|\x1bO.|\x1b[^\x1b]|.", re.DOTALL)
_INCOMPLETE_SEQUENCE_PATTERN = re.compile(r"\x1b(\[\[?[0-?]{0,16}|O)?\Z")


class KeyCommand(NamedTuple):
    """What the operator requested. `text` is what was typed, if the action has a prompt."""

    action: KeyAction
    text: str = ""


class KeyDecoder:
    """A stateful decoder of terminal input. Pasted text never triggers a key binding."""

    def __init__(self) -> None:
        # The action whose prompt is open, and the text typed into it so far.
        self.prompt_action: RequestAction | None = None
        self.prompt_text = ""
        self._utf8_decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._incomplete_sequence = ""
        self._is_pasting = False
        self._last_key = ""
        self._last_key_time_s = 0.0

    def decode_input(self, data: bytes, now_s: float) -> list[KeyCommand]:
        """Return the commands that `data`, read at the monotonic time `now_s`, completes.

        Call it with empty `data` too: that distinguishes the Escape key from the start of an escape sequence.
        """
        text, self._incomplete_sequence = self._incomplete_sequence + self._utf8_decoder.decode(data), ""
        is_escape_key = not data and text == ESCAPE
        if not is_escape_key and (match := _INCOMPLETE_SEQUENCE_PATTERN.search(text)):
            text, self._incomplete_sequence = text[: match.start()], match.group()
        return [command for key in _KEY_PATTERN.findall(text) if (command := self._handle_key(key, now_s))]

    def _handle_key(self, key: str, now_s: float) -> KeyCommand | None:
        """Return the command for `key`, or None if it only edits a prompt, or is pasted, auto-repeated or unbound."""
        is_auto_repeat = (
            KEY_BINDINGS.get(key) in NON_REPEATING_ACTIONS
            and key == self._last_key
            and now_s - self._last_key_time_s < KEY_REPEAT_TIMEOUT_S
        )
        self._last_key, self._last_key_time_s = key, now_s
        if key in (PASTE_START, PASTE_END):
            self._is_pasting = key == PASTE_START
        elif self.prompt_action:
            return self._edit_prompt(self.prompt_action, " " if self._is_pasting and key.isspace() else key)
        elif key in PROMPT_BINDINGS and not self._is_pasting:
            self.prompt_action, self.prompt_text = PROMPT_BINDINGS[key], ""
        elif key in KEY_BINDINGS and not self._is_pasting and not is_auto_repeat:
            return KeyCommand(KEY_BINDINGS[key])
        return None

    def _edit_prompt(self, action: RequestAction, key: str) -> KeyCommand | None:
        """Apply `key` to the open prompt. Returns the command if `key` is Enter."""
        if key in ENTER_KEYS:
            self.prompt_action = None
            return KeyCommand(action, self.prompt_text.strip())
        if key == ESCAPE:
            self.prompt_action = None
        elif key in BACKSPACE_KEYS:
            self.prompt_text = self.prompt_text[:-1]
        elif key == CLEAR_LINE_KEY:
            self.prompt_text = ""
        elif key.isprintable() and len(self.prompt_text) < MAX_TASK_LENGTH:
            self.prompt_text += key
        return None
