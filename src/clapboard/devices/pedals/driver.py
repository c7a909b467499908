"""The driver of one set of pedals, of any kind."""

import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from queue import SimpleQueue

from clapboard.devices.discovery import find_pedals
from clapboard.devices.driver import DeviceDriver, resolve_device_path
from clapboard.devices.health import DeviceHealth, HealthLevel
from clapboard.devices.pedals.gestures import ANY_BUTTON, Gesture, GestureDetector
from clapboard.devices.pedals.sources import BytePedal, JoyPedal, JoyState, KeyboardPedal, ModemLinePedal
from clapboard.errors import ClapboardError
from clapboard.rig.devices import PedalDevice


class PedalDriver(DeviceDriver):
    """Calls `on_gesture` in the driver's thread. For a `joy` pedal, the caller puts each message into `joy_states`."""

    def __init__(self, pedal: PedalDevice, rig_directory: Path, on_gesture: Callable[[Gesture], None]) -> None:
        super().__init__()
        self.pedal, self._rig_directory, self._on_gesture = pedal, rig_directory, on_gesture
        self.joy_states: SimpleQueue[JoyState] = SimpleQueue()
        self.press_count = 0
        # The last pressed button, if the rig binds no action to it.
        self._unbound_button: str | None = None
        self._was_plugged_in = False
        if pedal.kind == "joy":
            self.connecting_message = f"Nothing has arrived on {pedal.topic}. Start the joystick's driver."

    def run_connection(self) -> None:
        """Open the pedal and pass each gesture that it makes to the callback, until stopped."""
        # One detector per connection, so that a pedal that is unplugged while pressed causes neither a tap nor a hold.
        detector = GestureDetector(self.pedal.buttons or {ANY_BUTTON: "start_stop"}, self.pedal.hold_s)
        with closing(self._open_source()) as source:
            while not self.stop_event.is_set():
                # The read returns every edge up to this time, so a stall of this thread cannot turn a tap into a hold.
                read_start_ns = time.time_ns()
                for edge in source.read_edges():
                    if edge.is_pressed:
                        self.press_count += 1
                        self._unbound_button = None if edge.button in (*self.pedal.buttons, ANY_BUTTON) else edge.button
                    for gesture in detector.process_edge(edge):
                        self._on_gesture(gesture)
                for gesture in detector.detect_holds(read_start_ns):
                    self._on_gesture(gesture)
                if not isinstance(source, JoyPedal) or source.has_baseline:
                    self.record_activity()

    def get_connected_status(self) -> tuple[HealthLevel, str]:
        if button := self._unbound_button:
            return HealthLevel.WARN, f"The pedal sent the key '{button}', which has no action. Add it to 'buttons'."
        return HealthLevel.OK, "Ready."

    def get_diagnostic_values(self) -> dict[str, object]:
        return {"presses": self.press_count}

    def get_health(self) -> DeviceHealth:
        """Return the pedal's health, which is OK for an optional pedal that has never been plugged in."""
        health = super().get_health()
        if self.pedal.optional and not (self._was_plugged_in or self.connection_count):
            return DeviceHealth(HealthLevel.OK, f"Not in use. {health.message}", health.values)
        return health

    def _open_source(self) -> KeyboardPedal | ModemLinePedal | BytePedal | JoyPedal:
        pedal = self.pedal
        if pedal.kind == "joy":
            return JoyPedal(self.joy_states, pedal)
        path = resolve_device_path(pedal.path, self._rig_directory) if pedal.path else self._discover_pedal_path()
        self._was_plugged_in |= path.exists()
        if pedal.kind == "keyboard":
            return KeyboardPedal(path, pedal)
        return BytePedal(path, pedal) if pedal.kind == "bytes" else ModemLinePedal(path, pedal)

    def _discover_pedal_path(self) -> Path:
        """Return the path of the connected USB pedal. Raises ClapboardError unless there is exactly one."""
        pedals = find_pedals()
        self._was_plugged_in |= bool(pedals)
        if not pedals:
            raise ClapboardError("No known USB pedal is plugged in. Plug it in, or set its 'path' in /dev/input/by-id.")
        if len(pedals) > 1:
            paths = ", ".join(str(pedal.path) for pedal in pedals)
            raise ClapboardError(f"Several pedals are plugged in. Set 'path' to one of: {paths}.")
        return pedals[0].path
