"""A half-duplex servo bus: one request at a time, over a link that can lose and corrupt replies."""

import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from clapboard.devices.serial_port import open_serial_port, read_available_bytes
from clapboard.devices.servos.protocol import Reply, ServoProtocol
from clapboard.errors import ClapboardError

# The timeout of a sync read adapts between these bounds. A short one keeps a lost reply from causing a gap in the
# recording. After a success it decays toward a multiple of the round trip, and after a failure it doubles.
MIN_REPLY_TIMEOUT_S, MAX_REPLY_TIMEOUT_S = 0.008, 0.05
TIMEOUT_ROUND_TRIP_COUNT = 3
TIMEOUT_DECAY_FACTOR = 0.8
# For reading or writing one register of one servo.
MAX_ATTEMPT_COUNT = 10
# Assumed to be less than the time that a servo needs to lose power and restart.
MAX_RECENT_REPLY_AGE_S = 0.02
# One start bit, eight data bits and one stop bit.
BITS_PER_BYTE = 10


class BusReading(NamedTuple):
    """The result of one sync read in which every servo replied."""

    # Per register name, one value for each servo, in the order of the request.
    registers: dict[str, list[int]]
    # Wall clock, midway between the request and the reply. Its uncertainty is half the round trip.
    stamp_ns: int
    round_trip_ns: int
    # The hardware faults that servos reported, by servo id.
    alarms: dict[int, str]

    @property
    def ticks(self) -> list[int]:
        """The position of each servo, in encoder ticks."""
        return self.registers["position"]


class _Transaction(NamedTuple):
    """One request and the replies that it got, by servo id."""

    replies: dict[int, Reply]
    sent_ns: int
    round_trip_ns: int
    is_within_timeout: bool


class ServoBus:
    """The servos on the serial port `path`, which stays open and locked until `close`."""

    def __init__(self, path: Path, protocol: ServoProtocol, baud: int) -> None:
        self.path, self.protocol = path, protocol
        self._byte_duration_s = BITS_PER_BYTE / baud
        self._port = open_serial_port(path, baud)
        self._sync_timeout_s = MAX_REPLY_TIMEOUT_S
        self._last_reading_s = -math.inf

    @property
    def has_recent_reading(self) -> bool:
        """Whether a sync read succeeded so recently that no servo can have restarted since."""
        return time.monotonic() - self._last_reading_s <= MAX_RECENT_REPLY_AGE_S

    def close(self) -> None:
        """Close the serial port. The servos keep their state."""
        self._port.close()

    def read_positions(self, servo_ids: Sequence[int], extra_registers: Sequence[str] = ()) -> BusReading | None:
        """Read the position and `extra_registers` of all `servo_ids`, as `sync_read` does."""
        return self.sync_read(servo_ids, ["position", *extra_registers])

    def sync_read(self, servo_ids: Sequence[int], register_names: Sequence[str]) -> BusReading | None:
        """Read registers of all `servo_ids` in one request, which also transfers the bytes between the registers.

        Makes one attempt. Returns None if any reply is missing, rejected or late.
        """
        protocol = self.protocol
        span = protocol.compute_register_span(register_names)
        request = protocol.build_sync_read_packet(servo_ids, span)
        transaction = self._run_transaction(request, servo_ids, span.size, self._sync_timeout_s)
        replies, round_trip_ns = transaction.replies, transaction.round_trip_ns
        # Late replies can be valid, if this thread was descheduled, but their timestamp is then unknown.
        if (
            not transaction.is_within_timeout
            or len(replies) < len(servo_ids)
            or any(protocol.is_rejection(reply.error_byte) for reply in replies.values())
        ):
            self._sync_timeout_s = min(2 * self._sync_timeout_s, MAX_REPLY_TIMEOUT_S)
            return None
        self._last_reading_s = time.monotonic()
        timeout_s = max(TIMEOUT_ROUND_TRIP_COUNT * round_trip_ns / 1e9, TIMEOUT_DECAY_FACTOR * self._sync_timeout_s)
        self._sync_timeout_s = min(max(timeout_s, MIN_REPLY_TIMEOUT_S), MAX_REPLY_TIMEOUT_S)
        values = {}
        for name in register_names:
            register = protocol.registers[name]
            offset = register.address - span.address
            fields = (replies[servo_id].data[offset : offset + register.size] for servo_id in servo_ids)
            values[name] = [protocol.decode_value(register, field) for field in fields]
        alarms = {
            reply.servo_id: alarm
            for reply in replies.values()
            if reply.error_byte and (alarm := protocol.describe_alarm(reply.error_byte))
        }
        return BusReading(values, transaction.sent_ns + round_trip_ns // 2, round_trip_ns, alarms)

    def send_goals(self, ticks_by_id: Mapping[int, int]) -> None:
        """Write the goal positions of several servos in one packet, which they do not acknowledge."""
        self._port.write(self.protocol.build_sync_write_packet(ticks_by_id, self.protocol.registers["goal"]))

    def read_register(self, servo_id: int, name: str) -> int:
        """Return the register `name` of one servo, with retries. Raises ClapboardError if that fails."""
        register = self.protocol.registers[name]
        request = self.protocol.build_read_packet(servo_id, register)
        reply = self._require_reply(request, servo_id, register.size, f"read its {name}")
        return self.protocol.decode_value(register, reply.data)

    def write_register(self, servo_id: int, name: str, value: int) -> None:
        """Write the register `name` of one servo, with retries. Raises ClapboardError unless it is acknowledged."""
        request = self.protocol.build_write_packet(servo_id, self.protocol.registers[name], value)
        self._require_reply(request, servo_id, 0, f"set its {name} to {value}")

    def update_registers(self, servo_id: int, values: Mapping[str, int]) -> None:
        """Write those of `values` that differ from the servo's registers, which limits wear of its EEPROM."""
        for name, value in values.items():
            if self.read_register(servo_id, name) != value:
                self.write_register(servo_id, name, value)

    @contextmanager
    def unlock_eeprom(self, servo_id: int) -> Iterator[None]:
        """Make the writes in the `with` block persist across a power loss. The servo's torque must be disabled."""
        has_lock = "lock" in self.protocol.registers
        if has_lock:
            self.write_register(servo_id, "lock", 0)
        yield
        if has_lock:
            self.write_register(servo_id, "lock", 1)

    def find_responding_ids(self, servo_ids: Iterable[int], attempt_count: int = 3) -> list[int]:
        """Return those of `servo_ids` that reply to a read within `attempt_count` attempts."""
        register = self.protocol.registers["model"]
        requests = ((servo_id, self.protocol.build_read_packet(servo_id, register)) for servo_id in servo_ids)
        return [
            servo_id
            for servo_id, request in requests
            if self._request_reply(request, servo_id, register.size, attempt_count)
        ]

    def _require_reply(self, request: bytes, servo_id: int, data_size: int, description: str) -> Reply:
        """Return the reply to `request`, or raise ClapboardError. `description` names the request in the error."""
        reply = self._request_reply(request, servo_id, data_size, MAX_ATTEMPT_COUNT)
        if reply is None:
            raise ClapboardError(f"Servo {servo_id} on {self.path} does not respond. Check its cable and the power.")
        if self.protocol.is_rejection(reply.error_byte):
            raise ClapboardError(
                f"Servo {servo_id} on {self.path} rejected the request to {description}. Switch the arm off and on."
            )
        return reply

    def _request_reply(self, request: bytes, servo_id: int, data_size: int, attempt_count: int) -> Reply | None:
        """Send `request` up to `attempt_count` times, and return the first reply."""
        for failed_count in range(attempt_count):
            if replies := self._run_transaction(request, [servo_id], data_size, MAX_REPLY_TIMEOUT_S).replies:
                # This may be the late reply to an earlier attempt. The replies to later attempts are then still in
                # transit, and must not be mistaken for the reply to the next request.
                for _ in range(failed_count):
                    if not read_available_bytes(self._port.fileno(), MAX_REPLY_TIMEOUT_S):
                        break
                return replies[servo_id]
        return None

    def _run_transaction(
        self, request: bytes, servo_ids: Sequence[int], data_size: int, timeout_s: float
    ) -> _Transaction:
        """Send `request`, and read until the last of `servo_ids` replies or `timeout_s` plus the wire time passes."""
        descriptor = self._port.fileno()
        # A reply does not identify its request, so late replies to the previous request are discarded first.
        read_available_bytes(descriptor, 0)
        expected_size = len(servo_ids) * (data_size + self.protocol.reply_overhead_bytes)
        sent_s = received_s = time.monotonic()
        sent_ns = time.time_ns()
        self._port.write(request)
        allowed_s = timeout_s + (len(request) + expected_size) * self._byte_duration_s
        deadline_s = time.monotonic() + allowed_s
        received = b""
        replies: dict[int, Reply] = {}
        while servo_ids[-1] not in replies and (
            data := read_available_bytes(descriptor, deadline_s - time.monotonic())
        ):
            received_s = time.monotonic()
            received += data
            # A single servo's rejection can be shorter than the expected reply.
            if len(received) >= expected_size or len(servo_ids) == 1:
                parsed = self.protocol.parse_replies(received, data_size)
                replies = {reply.servo_id: reply for reply in parsed if reply.servo_id in servo_ids}
            if received_s > deadline_s:
                break
        round_trip_s = received_s - sent_s
        return _Transaction(replies, sent_ns, round(round_trip_s * 1e9), round_trip_s <= allowed_s)
