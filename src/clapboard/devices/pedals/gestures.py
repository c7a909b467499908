"""Converts contact levels to debounced edges, edges to gestures, and gestures to marks."""

from collections.abc import Mapping
from typing import NamedTuple

from clapboard.messages.protocol.marks import Mark
from clapboard.rig.devices import PedalAction

# The button name of every key of a keyboard pedal that has no `buttons` in the rig file.
ANY_BUTTON = "any"


class ButtonEdge(NamedTuple):
    """A press or a release, with its wall-clock time."""

    button: str
    # None if input events were lost, so that the state of every button is unknown.
    is_pressed: bool | None
    stamp_ns: int


class Gesture(NamedTuple):
    """An action that the operator requested with a tap or a hold."""

    action: PedalAction
    # When the pedal was pressed, even if the gesture was recognized later.
    stamp_ns: int


class Debouncer:
    """Debounces one contact without delaying it.

    The first change of level is reported immediately. Further changes are ignored until the level has been constant
    for `debounce_ns`.
    """

    def __init__(self, button: str, debounce_ns: int) -> None:
        self._button, self._debounce_ns = button, debounce_ns
        self._reported_level = self.level = False
        self._last_change_ns: int | None = None

    def process_level(self, is_pressed: bool, now_ns: int) -> list[ButtonEdge]:
        """Record the contact's level at `now_ns`, and return the resulting edges."""
        edges = []
        is_stable = self._last_change_ns is None or not 0 <= now_ns - self._last_change_ns < self._debounce_ns
        # The contact stabilized at the other level, so its last ignored change was a real one.
        if is_stable and self._last_change_ns is not None and self.level != self._reported_level:
            self._reported_level = self.level
            edges.append(ButtonEdge(self._button, self.level, self._last_change_ns))
        if is_pressed != self.level:
            self.level, self._last_change_ns = is_pressed, now_ns
            if is_stable:
                self._reported_level = is_pressed
                edges.append(ButtonEdge(self._button, is_pressed, now_ns))
        return edges


class GestureDetector:
    """Recognizes gestures in the edges of the buttons in `actions_by_button`.

    A button normally acts when it is pressed. If no button is bound to `discard`, holding a `start_stop` button for
    `hold_s` discards, so that button acts when it is released.
    """

    def __init__(self, actions_by_button: Mapping[str, PedalAction], hold_s: float) -> None:
        self._actions_by_button = actions_by_button
        self._hold_ns = round(hold_s * 1e9)
        self._discards_on_hold = "discard" not in actions_by_button.values()
        # The press time of each button that is down and can still become either a tap or a hold.
        self._pending_press_ns: dict[str, int] = {}

    def process_edge(self, edge: ButtonEdge) -> list[Gesture]:
        """Return the gestures that are complete at the time of `edge`."""
        if edge.is_pressed is None:
            self._pending_press_ns.clear()
            return []
        gestures = self.detect_holds(edge.stamp_ns)
        action = self._actions_by_button.get(edge.button)
        if not edge.is_pressed:
            if edge.button in self._pending_press_ns:
                gestures.append(Gesture("start_stop", self._pending_press_ns.pop(edge.button)))
        elif action == "start_stop" and self._discards_on_hold:
            self._pending_press_ns.setdefault(edge.button, edge.stamp_ns)
        elif action:
            gestures.append(Gesture(action, edge.stamp_ns))
        return gestures

    def detect_holds(self, now_ns: int) -> list[Gesture]:
        """Return a `discard` for each hold that is complete at `now_ns`. All earlier edges must have been processed."""
        pending = self._pending_press_ns
        held_buttons = [button for button, press_ns in pending.items() if now_ns - press_ns >= self._hold_ns]
        return [Gesture("discard", pending.pop(button)) for button in held_buttons]


def build_mark(gesture: Gesture, is_take_open: bool) -> Mark | None:
    """Return the mark for `gesture`. It is None for a handover, a start in a take, and a stop or step outside one."""
    action, stamp_ns = gesture
    if action == "discard":
        return Mark("discard", stamp_ns)
    if is_take_open and action in ("start_stop", "stop", "fail"):
        return Mark("stop", stamp_ns, success=action != "fail")
    if is_take_open and action == "step":
        return Mark("subtask", stamp_ns)
    if not is_take_open and action in ("start_stop", "start"):
        return Mark("start", stamp_ns)
    return None
