"""Detects a follower's servos that have restarted. A power loss can be so short that no reply is lost."""

import math
import time
from collections.abc import Sequence

from clapboard.devices.servos.bus import BusReading, ServoBus

POLL_PERIOD_S = 0.1


class PowerMonitor:
    """Watches the protocol's `restart_indicator_registers`.

    A restart resets a servo's RAM, so an indicator that was nonzero and has changed identifies a restarted servo.
    """

    def __init__(self, bus: ServoBus, servo_ids: Sequence[int]) -> None:
        self._bus, self._servo_ids = bus, servo_ids
        # The registers that the caller must read with every position. Where a goal can enable the torque, a restart
        # has to be detected before the next goal is sent. Other servos are polled every POLL_PERIOD_S.
        self.per_cycle_registers = (
            bus.protocol.restart_indicator_registers if bus.protocol.goal_may_enable_torque else ()
        )
        self._previous_values: dict[str, list[int]] = {}
        self._last_poll_s = -math.inf

    def record_torque_enabled(self) -> None:
        """Record that every servo's torque was just enabled, so that a restart before the next read is detected."""
        self._previous_values["torque"] = [1] * len(self._servo_ids)

    def detect_restarted_servos(self, reading: BusReading) -> list[int]:
        """Return the ids of the servos that restarted since the last call. `reading` has `per_cycle_registers`."""
        indicators = {name: reading.registers[name] for name in self.per_cycle_registers} or self._poll_if_due()
        restarted_ids = {
            servo_id
            for name, values in indicators.items()
            for servo_id, previous, current in zip(
                self._servo_ids, self._previous_values.get(name, values), values, strict=True
            )
            if previous and current != previous
        }
        self._previous_values |= indicators
        return sorted(restarted_ids)

    def _poll_if_due(self) -> dict[str, list[int]]:
        """Read the indicator registers. The result is empty if no poll is due or the read fails."""
        if time.monotonic() - self._last_poll_s < POLL_PERIOD_S:
            return {}
        reading = self._bus.sync_read(self._servo_ids, self._bus.protocol.restart_indicator_registers)
        if reading is None:
            return {}
        self._last_poll_s = time.monotonic()
        return reading.registers
